"""Put a span's chosen documents in their final order, a bounded table at a time."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from itertools import groupby

import numpy as np

from tokenmill.concurrency import read_ahead
from tokenmill.digest import salt
from tokenmill.mixing.layout import ChosenDocuments, SpanDocuments, tokens_of
from tokenmill.mixing.ordering.interleave import Strand, interleave
from tokenmill.mixing.tables.hashing import permutation
from tokenmill.mixing.tables.sorting import sorted_by_key
from tokenmill.recipe.model import Recipe
from tokenmill.sources.comparing.scores import sort_keys
from tokenmill.storage.spill import Spill

#: A span is shuffled in windows of about this size, which its sources divide by their shares. The parts of
#: one window are all that packing has open, so reads stay nearly sequential.
WINDOW_TOKENS = 128 << 20
WINDOW_DOCUMENTS = 2 << 20
#: So that a source with a small share still mixes several parts.
MIN_WINDOW_TOKENS = 32 << 20
#: A window holds at least one part's documents, so with more sources than this, their windows wait on disk.
SOURCES_IN_MEMORY = 4


def _windows(chosen: Sequence[ChosenDocuments], share: float) -> Iterator[list[ChosenDocuments]]:
    """Of about equal size. No window holds two epochs, so no document comes again before all have come."""
    most_tokens = max(share * WINDOW_TOKENS, MIN_WINDOW_TOKENS)
    for _, group in groupby(chosen, lambda each: each.epoch):
        epoch = list(group)
        loads = [max(each.tokens / most_tokens, each.documents.count / (share * WINDOW_DOCUMENTS)) for each in epoch]
        ends = np.cumsum(loads)
        numbers = ((ends - np.array(loads) / 2) * np.ceil(ends[-1]) / ends[-1]).astype(int)
        for _, window in groupby(zip(numbers.tolist(), epoch, strict=True), lambda pair: pair[0]):
            yield [each for _, each in window]


def _keyed(
    chosen: Sequence[ChosenDocuments], share: float, spill: Spill, seed: int | None
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Tables of documents, shuffled when there is a seed, each with its scores or else its lengths."""

    def table(numbered: tuple[int, list[ChosenDocuments]]) -> tuple[np.ndarray, np.ndarray]:
        number, window = numbered
        documents = spill.get_joined([each.documents for each in window])
        scores = [each.scores for each in window if each.scores]
        order = slice(None) if seed is None else permutation(len(documents), salt(seed, number))
        documents = documents if isinstance(order, slice) else documents.take(order)
        return spill.get_joined(scores)[order] if scores else documents["length"], documents

    tables = map(table, enumerate([[each] for each in chosen] if seed is None else _windows(chosen, share)))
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
