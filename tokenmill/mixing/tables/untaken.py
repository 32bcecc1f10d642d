"""What has not yet been taken of a table. Between two takes it lies on disk, since there may be many sources."""

import numpy as np

from tokenmill.mixing.tables.records import joined
from tokenmill.storage.spill import Spill, Stored

#: Columns by name. "document" is a table of `DOCUMENT`.
Table = dict[str, np.ndarray]
HELD_ROWS = 4096


def rows_of(table: Table, which: slice | np.ndarray) -> Table:
    return {name: each[which] if isinstance(which, slice) else each.take(which) for name, each in table.items()}


def joined_tables(tables: list[Table]) -> Table:
    return {name: joined([each[name] for each in tables]) for name in tables[0]}


class Untaken:
    def __init__(self, table: Table, spill: Spill) -> None:
        self._columns: dict[str, np.ndarray | Stored] = dict(table)
        self._spill, self._start = spill, 0
        lengths = table["document"]["length"] if table else np.empty(0)
        self._end, self._mean_length = len(lengths), float(lengths.mean()) if len(lengths) else 1.0

    def __len__(self) -> int:
        return self._end - self._start

    def likely_rows(self, tokens: int | None) -> int:
        return len(self) if tokens is None else int(1.2 * tokens / self._mean_length) + 64

    def count_below(self, name: str, limit: float) -> int:
        """Count the rows left whose value in a sorted column is below the limit."""
        column = self._columns[name]
        values = self._spill.mapped(column) if isinstance(column, Stored) else column
        return int(np.searchsorted(values[self._start : self._end], limit))

    def head(self, count: int) -> Table:
        start, end = self._start, self._start + count
        return {
            name: self._spill.get(each, start, end) if isinstance(each, Stored) else each[start:end]
            for name, each in self._columns.items()
        }

    def advance(self, count: int) -> None:
        self._start += count

    def take(self, count: int) -> Table:
        table = self.head(count)
        self.advance(count)
        return table

    def set_aside(self) -> None:
        if not any(isinstance(each, Stored) for each in self._columns.values()):
            keep = self._spill.put if len(self) > HELD_ROWS else np.copy
            self._columns = {name: keep(each) for name, each in self.head(len(self)).items()}
            self._start, self._end = 0, len(self)
