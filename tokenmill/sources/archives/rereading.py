"""Read at any position of a compressed stream, in flat memory and with nothing on disk."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import IO

from tokenmill.sources.content.seekable import SeekableBytes

ReadAt = Callable[[int, int], bytes]  # from a position, a count of bytes; fewer only at the end

#: A reader needs a pass for each column that it reads side by side, and one or two for a footer.
MAX_PASSES = 16
#: What a pass keeps before its last piece, so that a buffered reader which drops its buffer starts no other pass.
KEPT_BYTES = 1 << 20


@dataclass(eq=False)
class _Pass:
    pieces: Iterator[bytes]
    start: int = 0
    held: bytearray = field(default_factory=bytearray)


class Rereader:
    """A read is served by the nearest pass over the stream that has not gone by it, or else by a new one.

    Passes last from one member to the next, so reading every member twice costs two passes in all.
    """

    def __init__(self, begin: Callable[[], Iterator[bytes]]) -> None:
        self._begin = begin
        self._passes: list[_Pass] = []

    def _nearest(self, position: int) -> _Pass:
        if behind := [each for each in self._passes if each.start <= position]:
            return max(behind, key=lambda each: each.start)
        self._passes = [*self._passes[1 - MAX_PASSES :], _Pass(self._begin())]
        return self._passes[-1]

    def read_at(self, position: int, size: int) -> bytes:
        nearest, end, found = self._nearest(position), position + size, []
        while True:
            found.append(nearest.held[position - nearest.start : end - nearest.start])
            position += len(found[-1])
            if position == end:
                break
            try:
                piece = next(nearest.pieces, None)
            except Exception:
                self._passes.remove(nearest)  # a generator that has failed would seem to have ended
                raise
            if piece is None:
                break
            nearest.start += max(len(nearest.held) - KEPT_BYTES, 0)
            del nearest.held[:-KEPT_BYTES]
            nearest.held += piece
        return b"".join(found)


def positional(stored: IO[bytes]) -> ReadAt:
    """Lets several readers share one descriptor, or one download."""

    def read_at(position: int, size: int) -> bytes:
        stored.seek(position)
        return stored.read(size)

    return read_at


class ByteRange(SeekableBytes):
    """`size` bytes from `start`, as a file."""

    def __init__(self, read_at: ReadAt, start: int, size: int) -> None:
        super().__init__(size)
        self._read_at, self._start = read_at, start

    def read(self, size: int = -1) -> bytes:
        left = max(self._size - self._position, 0)
        size = left if size < 0 else min(size, left)
        data = self._read_at(self._start + self._position, size) if size else b""
        if len(data) < size:
            raise EOFError("the archive stops in the middle of a member")
        self._position += size
        return data
