"""Merge the sources of a stage so that every stretch holds their shares in tokens."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from tokenmill.mixing.tables.records import DOCUMENT, ends, joined

#: The size of the tables that come out. It does not change their order.
TABLE_TOKENS = 1 << 22
TABLE_DOCUMENTS = 1 << 17


class Strand(NamedTuple):
    """One source's documents for the stage, in their final order."""

    tables: Iterator[np.ndarray]
    tokens: int
    documents: int
    ramp: tuple[float, float] | None = None  # its share at the start and at the end


def _along_ramp(passed: np.ndarray, first: float, last: float) -> np.ndarray:
    """When a share that moves evenly from `first` to `last` has given this much of its tokens."""
    return passed * (first + last) / (first + np.sqrt(first * first + (last * last - first * first) * passed))


class _Timed:
    """A document's time is how far its middle lies through its own source, from 0 to 1, unless it has a ramp."""

    def __init__(self, strand: Strand) -> None:
        self._strand, self._passed = strand, 0
        self._documents, self._times = np.empty(0, DOCUMENT), np.empty(0)

    def before(self, time: float) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        while True:
            count = int(np.searchsorted(self._times, time))
            yield self._documents[:count], self._times[:count]
            self._documents, self._times = self._documents[count:], self._times[count:]
            if len(self._times) or (table := next(self._strand.tables, None)) is None:
                return
            stops = self._passed + ends(table)
            self._documents, self._times = table, (stops - table["length"] / 2) / self._strand.tokens
            if self._strand.ramp:
                self._times = _along_ramp(self._times, *self._strand.ramp)
            self._passed = int(stops[-1]) if len(table) else self._passed


def interleave(strands: Sequence[Strand]) -> Iterator[np.ndarray]:
    tokens, documents = sum(s.tokens for s in strands), sum(s.documents for s in strands)
    steps = max(-(-tokens // TABLE_TOKENS), -(-documents // TABLE_DOCUMENTS))
    timed = [_Timed(strand) for strand in strands]
    for step in range(1, steps + 1):
        tables, times = zip(*(due for each in timed for due in each.before(step / steps)), strict=True)
        table = joined(list(tables))
        if len(table):
            yield table if len(strands) == 1 else table.take(np.argsort(np.concatenate(times), kind="stable"))
