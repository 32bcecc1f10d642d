"""Open an input file as a stream of its content."""

import io
import lzma
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from tempfile import TemporaryFile
from typing import IO, Any

import pyarrow as pa

from tokenmill.concurrency import check_stop
from tokenmill.sources.origins.stored import Ranges, open_bytes
from tokenmill.sources.units import InputFile

#: Collects the stored files behind the streams opened in this context, for an estimate to ask how far they are.
OPENED: ContextVar[list[IO[bytes]] | None] = ContextVar("opened", default=None)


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
