"""Order a stage's documents: deal each source's into windows, and merge the sources by their shares.

A plain shuffle misses by many points where documents are long. Here neighbours in the source form
strata, and the strata are merged so that each advances evenly through its tokens.

A window takes about a hundred runs of neighbouring documents, spread evenly over the source's order.
So it has the source's make-up, and packing still reads the cache in large runs.
"""

from collections.abc import Iterator, Sequence
from contextlib import closing
from heapq import heapreplace
from itertools import groupby
from math import ceil
from typing import NamedTuple

import numpy as np

from tokenmill.concurrency import read_ahead
from tokenmill.digest import salt
from tokenmill.mixing.layout import ChosenDocuments, SpanDocuments, tokens_of
from tokenmill.mixing.stream import shuffled_order
from tokenmill.recipe.model import Recipe
from tokenmill.sources.scores import sort_keys
from tokenmill.tables.hashing import permutation
from tokenmill.tables.records import (
    DOCUMENT,
    Spill,
    SpilledArray,
    Table,
    ends,
    joined,
    joined_tables,
    rows_of,
    sorted_by_key,
    source_order,
)

#: The size of a stage's window, which its sources divide by their shares.
WINDOW_TOKENS = 64 << 20
WINDOW_DOCUMENTS = 1 << 20
WINDOW_RUNS = 128
#: A larger stage is dealt into rounds first. One round's parts are all that packing has open,
#: or has copied from a remote cache.
ROUND_TOKENS = 4 << 30
#: A source with a smaller share has windows and rounds as if it had this one, so that it still mixes.
LEAST_SHARE = 1 / 16

#: Some rows of a stored table: the first and the end.
_Rows = tuple[ChosenDocuments, int, int]


class _Dealer:
    """Deals runs of neighbours, each to the hand that holds the fewest tokens. So all stay level all along."""

    def __init__(self, tokens: int, hands: int, share: float, seed: int) -> None:
        self.hands, self._run_tokens, self._passed = hands, tokens / (hands * share * WINDOW_RUNS), 0
        self._held = [(0, rank, hand) for rank, hand in enumerate(permutation(hands, seed).tolist())]

    def deal(self, lengths: np.ndarray) -> np.ndarray:
        """Return the hand of each of the next items."""
        stops = self._passed + np.cumsum(lengths, dtype=np.int64)
        runs, self._passed = (stops - lengths / 2) // self._run_tokens, int(stops[-1])
        firsts, hands = np.flatnonzero(np.diff(runs, prepend=-1)), []
        for tokens in np.add.reduceat(lengths, firsts, dtype=np.int64).tolist():
            held, rank, hand = self._held[0]
            heapreplace(self._held, (held + tokens, rank, hand))
            hands.append(hand)
        return np.repeat(hands, np.diff(firsts, append=len(lengths)))


def _table(rows: Sequence[_Rows], spill: Spill) -> Table:
    """Load one part's documents, in their order."""
    table = {"document": spill.get_joined([each.documents.rows(start, end) for each, start, end in rows])}
    if scores := [each.scores.rows(start, end) for each, start, end in rows if each.scores]:
        table["score"] = spill.get_joined(scores)
    return table if len(rows) == 1 else rows_of(table, source_order(table["document"]))


def _of_round(parts: list[list[_Rows]], dealer: _Dealer, spill: Spill) -> Iterator[Table]:
    if (count := dealer.hands) == 1:
        yield joined_tables([_table(rows, spill) for rows in parts])
        return
    with closing(Spill()) as scratch:
        dealt = list[tuple[dict[str, SpilledArray], list[int]]]()
        for rows in parts:
            table = _table(rows, spill)
            windows = dealer.deal(table["document"]["length"])
            table = rows_of(table, np.argsort(windows, kind="stable"))
            edges = np.cumsum([0, *np.bincount(windows, minlength=count)]).tolist()
            dealt.append(({name: scratch.put(each) for name, each in table.items()}, edges))
        for window in range(count):
            own = [(columns, edges[window], edges[window + 1]) for columns, edges in dealt]
            if own := [(columns, start, end) for columns, start, end in own if start < end]:
                yield {
                    name: scratch.get_joined([columns[name].rows(start, end) for columns, start, end in own])
                    for name in own[0][0]
                }


def windows(chosen: Sequence[ChosenDocuments], share: float, spill: Spill, seed: int) -> Iterator[Table]:
    """Yield each window's documents in the source's order, with their scores if they have any."""
    rows: dict[int, list[_Rows]] = {}
    tokens: dict[int, int] = {}
    for each in chosen:
        edges = each.part_edges.tolist()
        for index, (part, count) in enumerate(zip(each.parts.tolist(), each.part_tokens.tolist(), strict=True)):
            rows.setdefault(part, []).append((each, edges[index], edges[index + 1]))
            tokens[part] = tokens.get(part, 0) + count
    parts, total, scale = np.array(sorted(rows)), tokens_of(chosen), max(share, LEAST_SHARE)
    sizes = np.array([tokens[part] for part in parts.tolist()])
    rounds = _Dealer(total, ceil(total / (scale * ROUND_TOKENS)), 1, seed).deal(sizes)
    for number in np.unique(rounds).tolist():
        own, size = [rows[part] for part in parts[rounds == number].tolist()], int(sizes[rounds == number].sum())
        documents = sum(end - start for part in own for _, start, end in part)
        count = ceil(max(size / WINDOW_TOKENS, documents / WINDOW_DOCUMENTS) / scale)
        yield from _of_round(own, _Dealer(size, count, scale, salt(seed, number)), spill)


#: The size of the tables that come out. It does not change their order.
TABLE_TOKENS = 1 << 22
TABLE_DOCUMENTS = 1 << 17


class StageSource(NamedTuple):
    """The documents that one source gives a stage, in their final order."""

    tables: Iterator[np.ndarray]
    tokens: int
    documents: int
    ramp: tuple[float, float] | None = None  # its share at the start and at the end


def _along_ramp(passed: np.ndarray, first: float, last: float) -> np.ndarray:
    """Return when a share that moves evenly from `first` to `last` has given this much of its tokens."""
    return passed * (first + last) / (first + np.sqrt(first * first + (last * last - first * first) * passed))


class _Timed:
    """A source's documents, each with the time at which it is due.

    A document's time is how far its middle lies through its own source, from 0 to 1, unless it has a ramp.
    """

    def __init__(self, stage_source: StageSource) -> None:
        self._strand, self._passed = stage_source, 0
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


def interleave(stage_sources: Sequence[StageSource]) -> Iterator[np.ndarray]:
    tokens, documents = sum(s.tokens for s in stage_sources), sum(s.documents for s in stage_sources)
    steps = max(-(-tokens // TABLE_TOKENS), -(-documents // TABLE_DOCUMENTS))
    timed = [_Timed(stage_source) for stage_source in stage_sources]
    for step in range(1, steps + 1):
        tables, times = zip(*(due for each in timed for due in each.before(step / steps)), strict=True)
        table = joined(list(tables))
        if len(table):
            yield table if len(stage_sources) == 1 else table.take(np.argsort(np.concatenate(times), kind="stable"))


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
        # No window holds two epochs or two copies, so no document comes again before all have come.
        for (epoch, copy), own in groupby(chosen, lambda each: (each.epoch, each.copy)):
            own_seed = salt(seed, "copy", copy) if copy else seed
            for number, table in enumerate(windows(list(own), share, spill, salt(own_seed, epoch))):
                table = rows_of(table, shuffled_order(table["document"]["length"], salt(own_seed, epoch, number)))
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


def _strands(span: SpanDocuments, recipe: Recipe) -> Iterator[tuple[str, list[ChosenDocuments]]]:
    """Yield what is spread evenly over a span. Documents that come n times have a copy in each n-th of it."""
    for name, chosen in span.chosen.items():
        if not recipe.sources[name].repeat or recipe.sources[name].order_by:
            yield name, chosen
            continue
        ordered = sorted(chosen, key=lambda each: (each.times, each.epoch, each.copy))
        yield from ((name, list(own)) for _, own in groupby(ordered, lambda each: each.times))


def in_order(span: SpanDocuments, split: str, number: int, recipe: Recipe, spill: Spill) -> Iterator[np.ndarray]:
    """Yield the documents of a split's `number`-th span, in their final order. It depends on no other span."""
    total = sum(map(tokens_of, span.chosen.values()))
    seed = salt("layout", recipe.seed, split, number) if recipe.shuffle else None
    stage_sources = []
    with closing(Spill()) as scratch:
        for name, chosen in _strands(span, recipe):
            if tokens := tokens_of(chosen):
                keyed = _keyed(chosen, tokens / total, spill, seed)
                if split == "train" and (order_by := recipe.sources[name].order_by):
                    tables = sorted_by_key(_ascending(keyed, order_by.startswith("-")), scratch)
                else:
                    tables = (documents for _, documents in keyed)
                documents, rows = sum(each.documents.count for each in chosen), WINDOW_DOCUMENTS // len(span.chosen)
                if len(span.chosen) > SOURCES_IN_MEMORY and documents > rows:
                    tables = _from_disk(tables, scratch, max(rows, 1))
                stage_sources.append(StageSource(tables, tokens, documents, span.ramp.get(name)))
        yield from interleave(stage_sources)
