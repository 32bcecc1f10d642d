"""Open an input file, or a member of an archive, as a stream of its content."""

import io
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from tempfile import TemporaryFile
from typing import IO, Any, cast

from tokenmill.concurrency import check_stop
from tokenmill.inputs.compression import BUFFER_BYTES, decompressed
from tokenmill.inputs.signatures import (
    HEAD_BYTES,
    check_content,
    check_not_a_pointer,
)
from tokenmill.inputs.stored import Ranges, open_bytes
from tokenmill.inputs.units import InputFile
from tokenmill.storage.location import home


def scratch_file() -> IO[bytes]:
    """Open a file with no name, so that nothing is left when the process dies.

    `/tmp` is often memory, and is not used.
    """
    home().make_folder()
    return TemporaryFile(dir=home().url)


#: Collects the stored files behind the streams opened in this context, for an estimate to ask how far they are.
OPENED: ContextVar[list[IO[bytes]] | None] = ContextVar("opened", default=None)


@dataclass(frozen=True, slots=True, kw_only=True)
class OpenMember(InputFile):
    """A member of an archive that is being read. Its `size` is its own."""

    archive: InputFile
    open: Callable[[], IO[bytes]] = field(compare=False)


@contextmanager
def open_stored(file: InputFile, wanted: Ranges = ()) -> Iterator[IO[bytes]]:
    """The file as stored, seekable."""
    if isinstance(file, OpenMember):
        yield file.open()
        return
    with open_bytes(file, wanted) as stored:
        if (opened := OPENED.get()) is not None:
            opened.append(stored)
        yield stored


def stored_head(file: InputFile, stored: IO[bytes]) -> bytes:
    head = stored.read(HEAD_BYTES)
    stored.seek(0)
    check_not_a_pointer(file, head)
    return head


@contextmanager
def open_stream(file: InputFile, wanted: Ranges | None = None) -> Iterator[io.BufferedReader]:
    """The file's content, decompressed. A compressed file raises when it ends early, or goes on after its end."""
    wanted = [(0, file.size)] if wanted is None else list(wanted)
    with open_stored(file, wanted) as stored:
        if file.compression:
            stored_head(file, stored)
            stream = decompressed(stored, file.compression)
        elif isinstance(stored, io.BufferedReader):
            stream = stored
        else:
            stream = io.BufferedReader(cast(io.RawIOBase, stored), BUFFER_BYTES)
        if not wanted or not wanted[0][0]:
            check_content(file, stream.peek(HEAD_BYTES)[:HEAD_BYTES])
        yield stream


@contextmanager
def unpacked_copy(stream: io.BufferedReader, magic: bytes) -> Iterator[IO[bytes]]:
    """Unpack a stream to disk, for a format that is read from its end, inside a codec that cannot seek."""
    head = stream.peek(HEAD_BYTES)[:HEAD_BYTES]
    if not head.startswith(magic) or not head[len(magic) :].strip(b"\0"):
        raise ValueError("what it unpacks to does not begin as that format does")
    with scratch_file() as copy:
        while block := stream.read(1 << 20):
            check_stop()
            copy.write(block)
        copy.seek(0)
        yield copy


def row_ends(file: InputFile, position: int, block: bytes) -> Any:
    """Return the bytes at which a file's line feeds or EOS tokens lie, in a block that starts at `position`."""
    import numpy as np

    items = np.frombuffer(block, file.option("dtype", "uint8"))
    found = position + np.flatnonzero(items == file.option("eos", ord("\n"))) * items.itemsize
    return found[found >= file.option("header", 0)]


def count_rows(file: InputFile, starts: Sequence[int]) -> list[int]:
    """Count the rows of a plain file that end before each of these bytes, which are in ascending order."""
    counts, rows, position = [], 0, 0
    with open_stream(file, [(0, starts[-1])]) as stream:
        for start in starts:
            while position < start and (block := stream.read(min(start - position, 1 << 20))):
                rows, position = rows + len(row_ends(file, position, block)), position + len(block)
            counts.append(rows)
    return counts
