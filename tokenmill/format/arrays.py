"""Long one-dimensional arrays, held in files or in memory and read a piece at a time."""

from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate
from typing import Any, TypeVar

import numpy as np

from tokenmill.concurrency import together
from tokenmill.storage.pinned import Array, PinnedFile

T = TypeVar("T")
REMOTE_FILES_AT_ONCE = 8


def each_file(action: Callable[[Any], T], items: Sequence[Any], files: Sequence[PinnedFile]) -> list[T]:
    """Map over `items`, several at a time if `files` are remote."""
    return together(action, items, REMOTE_FILES_AT_ONCE if files[0].remote else 1)


class MemoryFile:
    """An array in memory, read like a file."""

    remote = False

    def __init__(self, array: Array) -> None:
        self.url = "an array in memory"
        self.size = array.nbytes
        self._bytes = np.ascontiguousarray(array).view(np.uint8)

    def label(self) -> None:
        return None

    def read(self, start: int, end: int) -> Array:
        data = self._bytes[start:end]
        data.flags.writeable = False
        return data

    view = read

    def gather(self, starts: Array, length: int, spread: int) -> Array:
        return np.ndarray((self.size - length + 1, length), np.uint8, self._bytes, strides=(1, 1))[starts]


class StoredArray:
    """The items of one or more files, end to end. `headers` gives the bytes to skip in each."""

    def __init__(self, files: Sequence[PinnedFile], dtype: Any, headers: Sequence[int] = ()) -> None:
        self.dtype: np.dtype[Any] = np.dtype(dtype).newbyteorder("<")
        self._files = list(files)
        self._headers = list(headers) or [0] * len(files)
        sizes = (file.size - header for file, header in zip(files, self._headers, strict=True))
        #: Where each file starts, in items, and where the last one ends.
        self.edges = list(accumulate((size // self.dtype.itemsize for size in sizes), initial=0))
        self._edges = np.array(self.edges, np.int64)

    def __len__(self) -> int:
        return self.edges[-1]

    def _byte(self, shard: int, position: Any) -> Any:
        return (position - self.edges[shard]) * self.dtype.itemsize + self._headers[shard]

    def read(self, start: int, end: int, *, mapped: bool = False) -> Array:
        """Read items `start` to `end`, read-only. With `mapped`, a view of the file where that is possible."""
        start, end = int(start), int(end)
        if not 0 <= start <= end <= len(self):
            raise IndexError(f"the range {start} to {end} is outside 0 to {len(self)}")
        pieces = []
        while start < end:
            shard = bisect_right(self.edges, start) - 1
            stop, file = min(end, self.edges[shard + 1]), self._files[shard]
            pieces.append((file.view if mapped else file.read)(*(self._byte(shard, p) for p in (start, stop))))
            start = stop
        data = pieces[0] if len(pieces) == 1 else np.concatenate([np.empty(0, np.uint8), *pieces])
        data.flags.writeable = False
        return data.view(self.dtype)

    def gather(self, starts: Array, length: int) -> Array:
        """Return `length` items from each start, as the rows of a new array."""
        if len(starts) == 0:
            return np.empty((0, length), self.dtype)
        low, high = int(starts.min()), int(starts.max()) + length
        if low < 0 or high > len(self):
            raise IndexError(f"the range {low} to {high} is outside 0 to {len(self)}")

        def from_shard(shard: int, chosen: Array) -> Array:
            size, spread = length * self.dtype.itemsize, (high - low) * self.dtype.itemsize
            return self._files[shard].gather(self._byte(shard, chosen), size, spread).view(self.dtype)

        shard = bisect_right(self.edges, low) - 1
        if high <= self.edges[shard + 1]:
            return from_shard(shard, starts)
        rows = np.empty((len(starts), length), self.dtype)
        shards = np.searchsorted(self._edges, starts, side="right") - 1
        inside = starts + length <= self._edges[shards + 1]

        def fill(shard: int) -> None:
            chosen = np.flatnonzero(inside & (shards == shard))
            rows[chosen] = from_shard(shard, starts[chosen])

        each_file(fill, np.unique(shards[inside]).tolist(), self._files)
        for row in np.flatnonzero(~inside).tolist():
            rows[row] = self.read(starts[row], starts[row] + length)
        return rows

    def in_memory(self) -> "StoredArray":
        """Return a copy in RAM, which no longer depends on the files."""
        items = np.empty(len(self), self.dtype)
        for start in range(0, len(self), 1 << 22):
            end = min(start + (1 << 22), len(self))
            items[start:end] = self.read(start, end)
        return StoredArray([MemoryFile(items)], self.dtype)


PAGE_ENTRIES = 1024


class SortedTable:
    """A stored array, sorted by its values or by one `field` of them, and read by pages."""

    def __init__(self, table: StoredArray, field: str | None = None) -> None:
        self._table, self._field = table, field
        self._page = max(min(PAGE_ENTRIES, len(table)), 1)
        self._pages = -(-len(table) // self._page)
        self._first_keys = np.zeros(self._pages, np.int64)  # plus one; 0 until read

    def keys(self, entries: Array) -> Array:
        return (entries[self._field] if self._field else entries).astype(np.int64)

    def _first_key(self, pages: Array) -> Array:
        if not (known := self._first_keys[pages]).all():
            unread = np.unique(pages[known == 0])
            self._first_keys[unread] = self.keys(self._table.gather(unread * self._page, 1)[:, 0]) + 1
            known = self._first_keys[pages]
        return known - 1

    def _page_of(self, keys: Array) -> Array:
        if self._pages <= len(keys):  # reading every page's first key then costs no more than the search
            return np.searchsorted(self._first_key(np.arange(1, self._pages)), keys, side="right")
        low, high = np.zeros(len(keys), np.int64), np.full(len(keys), self._pages)
        while (high - low > 1).any():
            middle = (low + high) // 2
            reached = self._first_key(middle) <= keys
            low, high = np.where(reached, middle, low), np.where(reached, high, middle)
        return low

    def around(self, starts: Array, length: int) -> tuple[Array, Array]:
        """Read, in order, the entries whose keys lie within `length` of any start, the entry before, and maybe others.

        They come as whole pages. With them comes the index at which each page begins, for `indices`.
        """
        firsts, lasts = self._page_of(np.concatenate([starts, starts + length - 1])).reshape(2, -1)
        pages = np.unique(runs(firsts, lasts + 1 - firsts)) * self._page
        read_from = np.minimum(pages, len(self._table) - self._page)  # the last page overlaps the one before
        entries = self._table.gather(read_from, self._page).reshape(-1)
        overlap = int(pages[-1] - read_from[-1])
        if overlap:
            entries[-self._page : -overlap] = entries[overlap - self._page :]
        return entries[: len(entries) - overlap], pages

    def indices(self, pages: Array, chosen: Array) -> Array:
        """Return where in the whole table these of the entries from `around` lie."""
        return pages[chosen // self._page] + chosen % self._page


def runs(starts: Array, lengths: Array) -> Array:
    """Return `arange(start, start + length)` for each pair, end to end."""
    result = np.repeat(starts - (np.cumsum(lengths) - lengths), lengths)
    result += np.arange(len(result))
    return result


def ranges(start: int, end: int, step: int) -> Iterator[tuple[int, int]]:
    return ((low, min(low + step, end)) for low in range(start, end, step))
