"""Open an input file as bytes, wherever it lies, and notice when it changes."""

import io
import lzma
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import lru_cache, partial
from tempfile import TemporaryFile
from typing import IO, Any, cast

import pyarrow as pa

from tokenmill.concurrency import check_stop
from tokenmill.errors import TokenmillError, TransientError
from tokenmill.retry import retrying
from tokenmill.sources import hub
from tokenmill.sources.identity import UNKNOWN, details, look_up
from tokenmill.sources.remote import RemoteFile
from tokenmill.sources.units import InputFile
from tokenmill.storage.location import Location

Ranges = Iterable[tuple[int, int]]

#: Collects the stored files behind the streams opened in this context, for an estimate to ask how far they are.
OPENED: ContextVar[list[IO[bytes]] | None] = ContextVar("opened", default=None)


class InputChanged(TokenmillError):
    """The file is no longer the one that was listed."""


def check_unchanged(file: InputFile) -> None:
    if file.url.startswith(hub.PINNED) or file.identity.startswith(UNKNOWN):
        return
    try:
        now = look_up(Location(file.url))
    except FileNotFoundError:
        now = None
    if now != (file.size, file.identity):
        raise InputChanged(f"{file.name} has changed or gone since the build listed it. Run the build again.")


def _fetch(file: InputFile, start: int, end: int) -> bytes:
    if file.url.startswith(hub.PINNED):
        data = retrying(lambda: hub.fetch(file.url, start, end), f"reading {file.name}")
    else:
        data = Location(file.url).read(start, end)
    if len(data) != end - start:
        check_unchanged(file)
        raise TransientError(f"reading {file.name}: asked for {end - start} bytes and got {len(data)}.")
    return data


@lru_cache(maxsize=1024)
def _serves_ranges(file: InputFile) -> bool:
    return not Location(file.url).is_http or bool(details(Location(file.url))["ranges"])


def _download(file: InputFile) -> IO[bytes]:
    location, copy = Location(file.url), TemporaryFile()  # noqa: SIM115

    def attempt() -> None:
        copy.seek(0)
        location.fs.get_file(location.url, copy)

    retrying(attempt, f"reading {file.name}")
    copy.seek(0)
    return copy


def open_bytes(file: InputFile, wanted: Ranges = ()) -> IO[bytes]:
    """The file as stored, seekable. `wanted` lets a remote file merge its requests and read ahead."""
    if Location(file.url).is_local:
        return open(file.url, "rb")
    if not _serves_ranges(file):
        return _download(file)
    return cast(IO[bytes], RemoteFile(partial(_fetch, file), file.size, wanted))


@contextmanager
def open_stream(file: InputFile, wanted: Ranges | None = None) -> Iterator[io.BufferedReader]:
    """The file's content, decompressed. Every codec used here raises when its input ends early."""
    with open_bytes(file, [(0, file.size)] if wanted is None else wanted) as stored:
        if (opened := OPENED.get()) is not None:
            opened.append(stored)
        stream: Any = stored
        if file.compression and not stored.seek(0, io.SEEK_END):
            raise EOFError("it is empty")
        stored.seek(0)
        if file.compression == "xz":
            stream = lzma.LZMAFile(stored)  # noqa: SIM115  # closing `stored` is enough
        elif file.compression:
            stream = _Readable(pa.CompressedInputStream(stored, file.compression))
        yield stream if isinstance(stream, io.BufferedReader) else io.BufferedReader(stream, 1 << 20)


def unpacked_copy(stream: IO[bytes]) -> IO[bytes]:
    """For a format that is read from its end, inside a codec that cannot seek."""
    copy = TemporaryFile()  # noqa: SIM115
    while block := stream.read(1 << 20):
        check_stop()
        copy.write(block)
    copy.seek(0)
    return copy


class _Readable(io.RawIOBase):
    def __init__(self, stream: Any) -> None:
        self._stream = stream

    def readinto(self, buffer: Any) -> int:
        return self._stream.readinto(buffer)

    def readable(self) -> bool:
        return True


def count_lines(file: InputFile, starts: Sequence[int]) -> list[int]:
    """How many lines of a plain file end before each of these bytes, which are in ascending order."""
    counts, lines, position = [], 0, 0
    with open_stream(file, [(0, starts[-1])]) as stream:
        for start in starts:
            while position < start and (block := stream.read(min(start - position, 1 << 20))):
                lines, position = lines + block.count(b"\n"), position + len(block)
            counts.append(lines)
    return counts
