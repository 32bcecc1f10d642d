"""Put a stage's chosen documents in their final order, a bounded table at a time."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from itertools import groupby
from typing import NamedTuple

import numpy as np

from tokenmill.concurrency import read_ahead
from tokenmill.digest import salt
from tokenmill.mixing.layout import ChosenDocuments, SpanDocuments, tokens_of
from tokenmill.mixing.stream import shuffled_order
from tokenmill.mixing.windows import WINDOW_DOCUMENTS, windows
from tokenmill.recipe.model import Recipe
from tokenmill.sources.scores import sort_keys
from tokenmill.storage.spill import Spill
from tokenmill.tables.records import DOCUMENT, ends, joined, rows_of
from tokenmill.tables.sorting import sorted_by_key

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


#: With more sources than this, their windows wait on disk.
SOURCES_IN_MEMORY = 4


def _keyed(
    chosen: Sequence[ChosenDocuments], share: float, spill: Spill, seed: int | None
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield tables of documents, shuffled when there is a seed, each with its scores or else its lengths."""

    def as_stored() -> Iterator[tuple[np.ndarray, np.ndarray]]:
        for each in chosen:
            documents = spill.get(each.documents)
            yield spill.get(each.scores) if each.scores else documents["length"], documents

    def shuffled(seed: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        # No window holds two epochs, so no document comes again before all have come.
        for epoch, own in groupby(chosen, lambda each: each.epoch):
            for number, table in enumerate(windows(list(own), share, spill, salt(seed, epoch))):
                table = rows_of(table, shuffled_order(table["document"]["length"], salt(seed, epoch, number)))
                yield table.get("score", table["document"]["length"]), table["document"]

    tables = as_stored() if seed is None else shuffled(seed)
    # The next window is shuffled while this one is packed. Small shares are quick, and there may be many.
    return read_ahead(tables, 1) if share > 1 / SOURCES_IN_MEMORY else tables


def _ascending(
    keyed: Iterator[tuple[np.ndarray, np.ndarray]], descending: bool
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    return ((sort_keys(keys, descending), documents) for keys, documents in keyed)


def _from_disk(tables: Iterator[np.ndarray], scratch: Spill, rows: int) -> Iterator[np.ndarray]:
    for stored in [scratch.put(table) for table in tables]:
        yield from (scratch.get(stored, start, start + rows) for start in range(0, stored.count, rows))


def in_order(span: SpanDocuments, split: str, number: int, recipe: Recipe, spill: Spill) -> Iterator[np.ndarray]:
    """The `number`-th span of a split. It depends on no other span."""
    total = sum(map(tokens_of, span.chosen.values()))
    seed = salt("layout", recipe.seed, split, number) if recipe.shuffle else None
    strands = []
    with closing(Spill()) as scratch:
        for name, chosen in span.chosen.items():
            if tokens := tokens_of(chosen):
                keyed = _keyed(chosen, tokens / total, spill, seed)
                if split == "train" and (order_by := recipe.sources[name].order_by):
                    tables = sorted_by_key(_ascending(keyed, order_by.startswith("-")), scratch)
                else:
                    tables = (documents for _, documents in keyed)
                documents, rows = sum(each.documents.count for each in chosen), WINDOW_DOCUMENTS // len(span.chosen)
                if len(span.chosen) > SOURCES_IN_MEMORY and documents > rows:
                    tables = _from_disk(tables, scratch, max(rows, 1))
                strands.append(Strand(tables, tokens, documents, span.ramp.get(name)))
        yield from interleave(strands)
