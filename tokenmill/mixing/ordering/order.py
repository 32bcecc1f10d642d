"""Put a span's chosen documents in their final order, a bounded table at a time."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from itertools import groupby

import numpy as np

from tokenmill.concurrency import read_ahead
from tokenmill.digest import salt
from tokenmill.mixing.layout import ChosenDocuments, SpanDocuments, tokens_of
from tokenmill.mixing.ordering.interleave import Strand, interleave
from tokenmill.mixing.ordering.strata import shuffled_order
from tokenmill.mixing.ordering.windows import WINDOW_DOCUMENTS, windows
from tokenmill.mixing.tables.sorting import sorted_by_key
from tokenmill.mixing.tables.untaken import rows_of
from tokenmill.recipe.model import Recipe
from tokenmill.sources.comparing.scores import sort_keys
from tokenmill.storage.spill import Spill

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
