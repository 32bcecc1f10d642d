"""Find the entries of a sorted table that lie near given token positions, without reading all of it."""

import numpy as np

from tokenmill.format.arrays import StoredArray
from tokenmill.storage.pinned.folder import Array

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
        """Entries in order: all whose keys lie in `length` positions from any start, the one before, and others.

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
        """Where in the whole table these of the entries from `around` lie."""
        return pages[chosen // self._page] + chosen % self._page


def runs(starts: Array, lengths: Array) -> Array:
    """`arange(start, start + length)` for each pair, end to end."""
    result = np.repeat(starts - (np.cumsum(lengths) - lengths), lengths)
    result += np.arange(len(result))
    return result
