"""A remote file read by ranges: few large requests, one of them ahead, and bounded memory."""

from bisect import bisect_right
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from contextvars import ContextVar

from tokenmill.concurrency import Threads, result_of
from tokenmill.sources.content.seekable import SeekableBytes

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
    """`wanted` names the ranges that will be read. Other reads work too, a request each."""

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
