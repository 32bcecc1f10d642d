"""Put a source's documents in the order in which they are taken, a bounded table at a time."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from tokenmill.mixing.ordering.strata import MOST_DOCUMENTS, stratified_order
from tokenmill.mixing.tables.hashing import scramble
from tokenmill.mixing.tables.records import ends, source_order
from tokenmill.mixing.tables.untaken import Table, Untaken, joined_tables, rows_of
from tokenmill.parts.waves import TimedPart, Wave
from tokenmill.storage.spill import Spill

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


def _started(table: Table, part: TimedPart, seed: int | None, spill: Spill) -> Untaken:
    """Spread a part's documents over its time, so that its tokens come at an even pace."""
    if seed is not None:
        order, luck = _by_luck(table["document"]["origin"], seed)
        table = rows_of(table, order) | {_LUCK: luck}
    middles = ends(table["document"]) - table["document"]["length"] / 2
    pace = (part.end - part.start) / max(part.part.receipt.tokens, 1)
    untaken = Untaken(table | {_TIME: part.start + middles * pace}, spill)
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
    start, opened, started = 0.0, iter(tables), list[Untaken]()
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
