"""Put a source's documents in the order in which they are taken, a bounded table at a time."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, pairwise

import numpy as np

from tokenmill.filters.splits import GroupColumn
from tokenmill.parts.waves import TimedPart, Wave
from tokenmill.tables.hashing import permutation, scramble
from tokenmill.tables.records import (
    Spill,
    Table,
    UntakenDocuments,
    ends,
    joined_tables,
    reaching,
    rows_of,
    source_order,
)

#: With more documents than this, a plain shuffle is even enough.
MOST_DOCUMENTS = 1 << 17
#: Strata are merged this many at a time. A small sample then takes a fair amount from each group of
#: them, even where one stratum's next document is too long to fit.
FAN_IN = 8
LEAST_STRATUM = 16


def _merged(order: np.ndarray, lengths: np.ndarray, strata: np.ndarray) -> np.ndarray:
    """Sort by how far each document's middle lies through its stratum, taken in this order."""
    sizes, own = lengths[order].astype(np.int64), strata[order]
    grouped, totals = np.argsort(own, kind="stable"), np.bincount(own, sizes)
    middles = np.empty(len(order))
    middles[grouped] = np.cumsum(sizes[grouped]) - sizes[grouped] / 2
    return order[np.argsort((middles - (np.cumsum(totals) - totals)[own]) / totals[own], kind="stable")]


def stratified_order(lengths: np.ndarray, luck: np.ndarray) -> np.ndarray:
    """Return a permutation of documents that are given in the source's order, each with a random number."""
    order, count = np.argsort(luck, kind="stable"), len(luck)
    strata = next((each for each in (FAN_IN**2, FAN_IN) if count >= each * LEAST_STRATUM), 1)
    if strata == 1:
        return order
    # A stratum ends at a document that its luck picks, so that removing another moves no border.
    blocks = pairwise((np.arange(strata) * count // (strata - 1)).tolist())
    borders = [start + int(luck[start:end].argmax()) for start, end in blocks]
    numbers = np.searchsorted(borders, np.arange(count), "right").astype(np.uint8)
    order = _merged(order, lengths, numbers)
    return _merged(order, lengths, numbers // FAN_IN) if strata > FAN_IN else order


def shuffled_order(lengths: np.ndarray, seed: int) -> np.ndarray:
    """Return a seeded permutation of documents that are given in the source's order."""
    if len(lengths) > MOST_DOCUMENTS:
        return permutation(len(lengths), seed)
    return stratified_order(lengths, scramble(np.arange(len(lengths), dtype=np.uint64), seed))


_TIME, _LUCK = "time", "luck"


def _by_luck(origins: np.ndarray, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the order of the documents' luck, and that luck. Each copy of a text draws its own."""
    order = np.argsort(luck := scramble(origins, seed))
    ranked = luck[order]
    if (repeated := np.append(False, ranked[1:] == ranked[:-1])).any():
        order, rows = np.argsort(luck, kind="stable"), np.arange(len(luck))
        copies = rows - np.maximum.accumulate(np.where(repeated, 0, rows))
        luck[order[repeated]] = scramble(ranked[repeated] + copies[repeated].astype(np.uint64), seed)
        order = np.argsort(luck)
    return order, luck[order]


def _started(table: Table, part: TimedPart, seed: int | None, spill: Spill) -> UntakenDocuments:
    """Spread a part's documents over its time, so that its tokens come at an even pace."""
    if seed is not None:
        order, luck = _by_luck(table["document"]["origin"], seed)
        table = rows_of(table, order) | {_LUCK: luck}
    middles = ends(table["document"]) - table["document"]["length"] / 2
    pace = (part.end - part.start) / max(part.part.receipt.tokens, 1)
    untaken = UntakenDocuments(table | {_TIME: part.start + middles * pace}, spill)
    untaken.set_aside()
    return untaken


def _ordered(table: Table, stratify: bool) -> Table:
    times, luck = table.pop(_TIME), table.pop(_LUCK, None)
    if luck is None or not stratify:
        return rows_of(table, np.argsort(times, kind="stable"))
    stored = source_order(table["document"])
    return rows_of(table, stored[stratified_order(table["document"]["length"][stored], luck[stored])])


def document_stream(waves: Sequence[Wave], tables: Iterable[Table], seed: int | None, spill: Spill) -> Iterator[Table]:
    """Merge the waves' parts, whose `tables` come in the same order. Without a seed, rows keep their order."""
    start, opened, started = 0.0, iter(tables), list[UntakenDocuments]()
    for wave in waves:
        started += [_started(next(opened), part, seed, spill) for part in wave.parts]
        slabs = -(-sum(each.count_below(_TIME, wave.end) for each in started) // MOST_DOCUMENTS)
        for end in np.linspace(start, wave.end, slabs + 1)[1:].tolist():
            counts = [each.count_below(_TIME, end) for each in started]
            heads = [each.take(count) for each, count in zip(started, counts, strict=True) if count]
            if heads:
                slab, heads = [_ordered(joined_tables(heads), stratify=slabs == 1)], []
                yield slab.pop()  # so that a source which waits for its turn holds no table here
        start, started = wave.end, [each for each in started if each]


#: The groups are picked among this many times the count, so at most about one in so many is held out.
LOOKED_AT = 20


def groups_first(
    tables: Iterator[Table], count: int, usable: Callable[[Table], np.ndarray], seed: int, spill: Spill
) -> tuple[Iterator[Table], int]:
    """Bring some groups, which hold `count` usable tokens, to the head of a stream.

    Returns the stream, and how many more tokens it should have had to pick among.
    """

    def luck(table: Table) -> np.ndarray:
        return scramble(table[GroupColumn.name], seed)

    held, lucks, lengths, lacking = list[UntakenDocuments](), [], [], LOOKED_AT * count
    while lacking > 0 and (table := next(tables, None)):
        held.append(UntakenDocuments(table, spill))
        held[-1].set_aside()
        lucks.append(luck(table))
        lengths.append(np.where(usable(table), table["document"]["length"], 0))
        lacking -= int(lengths[-1].sum(dtype=np.int64))
    if not held:
        return tables, lacking
    order = np.argsort(every := np.concatenate(lucks))
    limit = every[order[reaching(np.concatenate(lengths)[order], count) - 1]]

    def sides(is_head: bool) -> Iterator[Table]:
        for each, own in zip(held, lucks, strict=True):
            if len(rows := np.flatnonzero((own <= limit) == is_head)):
                yield rows_of(each.head(len(each)), rows)

    head = joined_tables(list(sides(True)))
    return chain([rows_of(head, np.argsort(luck(head), kind="stable"))], sides(False), tables), max(lacking, 0)
