"""Tables with a row for each document, which spill to disk. A record says where tokens lie, and holds none."""

import os
import weakref
from collections.abc import Iterable, Iterator
from enum import IntEnum
from tempfile import TemporaryFile
from typing import NamedTuple

import numpy as np

from tokenmill.storage.location import home


class SpilledArray(NamedTuple):
    offset: int
    count: int  # type: ignore[assignment]
    dtype: np.dtype

    def rows(self, start: int, end: int) -> "SpilledArray":
        return SpilledArray(self.offset + start * self.dtype.itemsize, end - start, self.dtype)


class Spill:
    """Keeps arrays in a temporary file.

    The file has no name, so nothing is left when the process dies. `/tmp` is often memory, so it is not used.
    """

    def __init__(self) -> None:
        home().make_folder()
        self.file = TemporaryFile(dir=home().url)  # noqa: SIM115
        self._size = 0
        weakref.finalize(self, self.file.close)  # a layout is a value, and nobody closes it

    def put(self, table: np.ndarray) -> SpilledArray:
        stored = SpilledArray(self._size, len(table), table.dtype)
        self._size += self.file.write(np.ascontiguousarray(table).view(np.uint8).data)
        self.file.flush()
        return stored

    def get(self, stored: SpilledArray, start: int = 0, end: int | None = None) -> np.ndarray:
        size, end = stored.dtype.itemsize, stored.count if end is None else min(end, stored.count)
        return np.frombuffer(
            os.pread(self.file.fileno(), (end - start) * size, stored.offset + start * size), stored.dtype
        )

    def mapped(self, stored: SpilledArray) -> np.ndarray:
        """Map it for one question only, so that its pages do not stay resident."""
        return np.memmap(self.file, stored.dtype, "r", stored.offset, stored.count)

    def get_joined(self, tables: list[SpilledArray]) -> np.ndarray:
        joined = np.empty(sum(each.count for each in tables), tables[0].dtype)
        free = joined.view(np.uint8)
        for each in tables:
            os.preadv(self.file.fileno(), [free[: (size := each.count * each.dtype.itemsize)].data], each.offset)
            free = free[size:]
        return joined

    def close(self) -> None:
        self.file.close()


#: `length` tokens from `start` in a part.
COPY = np.dtype([("part", "<u4"), ("start", "<u4"), ("length", "<u4")])
#: A whole document: a copy, with the input file, the place in it, and its origin.
DOCUMENT = np.dtype([*COPY.descr, ("file", "<u4"), ("place", "<i8"), ("origin", "<u8")])
#: The part from which padding is copied.
PADDING = 0xFFFFFFFF


class Destination(IntEnum):
    """A split. A document's outcome is one of these, or the number of the rule that dropped it, after them."""

    train = 0
    val = 1
    test = 2


def token_count(records: np.ndarray) -> int:
    return int(records["length"].sum(dtype=np.int64))


def tokens_by_part(records: np.ndarray) -> dict[int, int]:
    parts, inverse = np.unique(records["part"], return_inverse=True)
    return dict(zip(parts.tolist(), map(int, np.bincount(inverse, records["length"])), strict=True))


def ends(records: np.ndarray) -> np.ndarray:
    return np.cumsum(records["length"], dtype=np.int64)


def joined(tables: list[np.ndarray]) -> np.ndarray:
    """Concatenate records as raw bytes.

    `np.concatenate` copies structured arrays field by field, several times slower than as raw bytes.
    """
    dtype = tables[0].dtype
    return np.concatenate([np.ascontiguousarray(table).view(np.uint8) for table in tables]).view(dtype)


def source_order(records: np.ndarray) -> np.ndarray:
    """Return the permutation that sorts records by part, and by start within a part."""
    return np.argsort(records["part"].astype(np.uint64) << np.uint64(32) | records["start"])


def copies_of(documents: np.ndarray) -> np.ndarray:
    copies = np.empty(len(documents), COPY)
    for name in COPY.names or ():
        copies[name] = documents[name]
    return copies


def reaching(lengths: np.ndarray, tokens: int | None) -> int:
    """Count the documents that it takes to reach `tokens`: all of them if they do not, or if it is None."""
    if tokens is None:
        return len(lengths)
    return min(int(np.searchsorted(np.cumsum(lengths, dtype=np.int64), tokens)) + 1, len(lengths))


def blocks(tables: Iterable[np.ndarray], size: int) -> Iterator[np.ndarray]:
    """Regroup copies into blocks of exactly `size` tokens, but for the last. A copy is cut at a block's edge."""
    held = np.empty(0, COPY)
    for table in tables:
        held = joined([held, table])
        stops = ends(held)
        at, total = 0, int(stops[-1]) if len(held) else 0
        while total - at >= size:
            yield _between(held, stops, at, at + size)
            at += size
        held = _between(held, stops, at, total) if at < total else held[:0]
    if len(held):
        yield held


def _between(copies: np.ndarray, stops: np.ndarray, start: int, end: int) -> np.ndarray:
    first, last = np.searchsorted(stops, start, "right"), np.searchsorted(stops, end)
    cut = copies[first : last + 1].copy()
    skipped = start - (int(stops[first]) - int(cut["length"][0]))
    cut["length"][-1] -= int(stops[last]) - end
    cut["start"][0] += skipped
    cut["length"][0] -= skipped
    return cut


#: Columns by name. "document" is a table of `DOCUMENT`.
Table = dict[str, np.ndarray]
HELD_ROWS = 4096


def rows_of(table: Table, which: slice | np.ndarray) -> Table:
    return {name: each[which] if isinstance(which, slice) else each.take(which) for name, each in table.items()}


def with_own_columns(table: Table) -> Table:
    """Add the lengths and origins as columns, as a part's index has them."""
    return table | {"length": np.ascontiguousarray(table["document"]["length"]), "origin": table["document"]["origin"]}


def joined_tables(tables: list[Table]) -> Table:
    return {name: joined([each[name] for each in tables]) for name in tables[0]}


class UntakenDocuments:
    def __init__(self, table: Table, spill: Spill) -> None:
        self._columns: dict[str, np.ndarray | SpilledArray] = dict(table)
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
        values = self._spill.mapped(column) if isinstance(column, SpilledArray) else column
        return int(np.searchsorted(values[self._start : self._end], limit))

    def head(self, count: int) -> Table:
        start, end = self._start, self._start + count
        return {
            name: self._spill.get(each, start, end) if isinstance(each, SpilledArray) else each[start:end]
            for name, each in self._columns.items()
        }

    def advance(self, count: int) -> None:
        self._start += count

    def take(self, count: int) -> Table:
        table = self.head(count)
        self.advance(count)
        return table

    def set_aside(self) -> None:
        if not any(isinstance(each, SpilledArray) for each in self._columns.values()):
            keep = self._spill.put if len(self) > HELD_ROWS else np.copy
            self._columns = {name: keep(each) for name, each in self.head(len(self)).items()}
            self._start, self._end = 0, len(self)


SORT_ROWS = 1 << 20
MERGE_ROWS = 1 << 20


def sorted_by_key(keyed: Iterable[tuple[np.ndarray, np.ndarray]], spill: Spill) -> Iterator[np.ndarray]:
    """Sort (keys, table) pairs by a stable merge, in bounded memory."""
    runs: list[tuple[SpilledArray, SpilledArray]] = []
    held: list[tuple[np.ndarray, np.ndarray]] = []

    def close_run() -> None:
        keys = np.concatenate([each for each, _ in held])
        order = np.argsort(keys, kind="stable")
        runs.append((spill.put(keys[order]), spill.put(joined([table for _, table in held]).take(order))))
        held.clear()

    for pair in keyed:
        held.append(pair)
        if sum(len(keys) for keys, _ in held) >= SORT_ROWS:
            close_run()
    if held:
        close_run()

    step, at = max(MERGE_ROWS // max(len(runs), 1), 1), [0] * len(runs)
    while live := [run for run, (keys, _) in enumerate(runs) if at[run] < keys.count]:
        heads = {run: spill.get(runs[run][0], at[run], at[run] + step) for run in live}
        # Nothing that is still on disk can come before the earliest of the heads' last keys.
        limit, limiting = min((keys[-1], run) for run, keys in heads.items())
        counts = {
            run: int(np.searchsorted(keys, limit, "right" if run <= limiting else "left"))
            for run, keys in heads.items()
        }
        table = joined([spill.get(runs[run][1], at[run], at[run] + count) for run, count in counts.items()])
        yield table.take(np.argsort(np.concatenate([heads[run][:n] for run, n in counts.items()]), kind="stable"))
        for run, count in counts.items():
            at[run] += count
