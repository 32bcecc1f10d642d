"""Read ranges of remote files and of compressed streams, in bounded memory."""

import io
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import IO, Any

from tokenmill.concurrency import Threads, result_of


class SeekableBytes(io.RawIOBase):
    """The base of our seekable files. A subclass reads from `_position`, and moves it on."""

    def __init__(self, size: int) -> None:
        self._size, self._position = size, 0

    def readinto(self, buffer: Any) -> int:
        data = self.read(len(buffer)) or b""
        buffer[: len(data)] = data
        return len(data)

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True


BLOCK_BYTES = 24 << 20
#: A request costs more than this many unwanted bytes. The Hub allows about ten requests a second.
GAP_BYTES = 4 << 20
UNPLANNED_BYTES = 1 << 20
BLOCKS_HELD = 4  # the columns of a large row group are read in turns
#: About how much of a file is needed. A reader that wants only its head makes smaller requests.
NEEDED_BYTES: ContextVar[float] = ContextVar("needed_bytes", default=BLOCK_BYTES)


def merged_blocks(ranges: Iterable[tuple[int, int]]) -> list[tuple[int, int]]:
    merged: list[tuple[int, int]] = []
    for start, end in sorted(ranges):
        if merged and start - merged[-1][1] <= GAP_BYTES:
            merged[-1] = merged[-1][0], max(end, merged[-1][1])
        else:
            merged.append((start, end))
    size = int(min(max(NEEDED_BYTES.get(), UNPLANNED_BYTES), BLOCK_BYTES))
    return [(at, min(at + size, end)) for start, end in merged for at in range(start, end, size)]


class RangeReader(SeekableBytes):
    """Reads a remote file ahead. `wanted` names the ranges that will be read. Other reads work too, a request each."""

    def __init__(self, fetch: Callable[[int, int], bytes], size: int, wanted: Iterable[tuple[int, int]]) -> None:
        super().__init__(size)
        self._fetch = fetch
        self._blocks = merged_blocks((start, min(end, size)) for start, end in wanted)
        self._held: dict[tuple[int, int], Future[bytes]] = {}  # least recently used first
        self._threads = Threads(2)

    def _request(self, block: tuple[int, int]) -> Future[bytes]:
        known = block in self._held
        self._held[block] = self._held.pop(block) if known else self._threads.submit(self._fetch, *block)
        if len(self._held) > BLOCKS_HELD:
            del self._held[next(iter(self._held))]
        return self._held[block]

    def _block_at(self, position: int, size: int) -> tuple[int, bytes]:
        index = bisect_right(self._blocks, (position, self._size + 1)) - 1
        if index >= 0 and position < self._blocks[index][1]:
            block = self._blocks[index]
            future = self._request(block)
            if index + 1 < len(self._blocks):
                self._request(self._blocks[index + 1])
            return block[0], result_of(future)
        start = max(min(position, self._size - UNPLANNED_BYTES), 0)  # a footer is read from its end backwards
        fresh = start, min(position + max(size, UNPLANNED_BYTES), self._size)
        block = next((held for held in self._held if held[0] <= position < held[1]), fresh)
        return block[0], result_of(self._request(block))

    def read(self, size: int = -1) -> bytes:
        end = self._size if size < 0 else min(self._position + size, self._size)
        pieces = []
        while self._position < end:
            start, data = self._block_at(self._position, end - self._position)
            pieces.append(memoryview(data)[self._position - start : end - start])
            self._position += len(pieces[-1])
        return b"".join(pieces)

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        self._held.clear()
        super().close()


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
    """Seeks in a stream that can only be read forwards.

    A read is served by the nearest pass over the stream that has not gone by it, or else by a new one.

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
    """Wrap a file as a function of position, so that several readers can share one descriptor or download."""

    def read_at(position: int, size: int) -> bytes:
        stored.seek(position)
        return stored.read(size)

    return read_at


class ByteRange(SeekableBytes):
    """A view of `size` bytes from `start`, as a file."""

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
