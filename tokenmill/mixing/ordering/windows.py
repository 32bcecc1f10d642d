"""Deal one epoch of a source's documents into windows, each of which draws on all of the source.

A window takes a few hundred runs of neighbouring documents, spread evenly over the source's order.
So it has the source's make-up, and packing still reads the cache in large runs.
"""

from collections.abc import Iterator, Sequence
from contextlib import closing
from math import ceil

import numpy as np

from tokenmill.digest import salt
from tokenmill.mixing.layout import ChosenDocuments, tokens_of
from tokenmill.mixing.tables.hashing import permutation
from tokenmill.mixing.tables.records import ends, source_order
from tokenmill.mixing.tables.untaken import Table, joined_tables, rows_of
from tokenmill.storage.spill import Spill, Stored

#: The size of a stage's window, which its sources divide by their shares.
WINDOW_TOKENS = 32 << 20
WINDOW_DOCUMENTS = 1 << 20
RUNS_PER_WINDOW = 256
#: A larger stage is dealt into rounds first. One round's parts are all that packing has open,
#: or has copied from a remote cache.
ROUND_TOKENS = 4 << 30
#: A source with a smaller share has windows and rounds as if it had this one, so that it still mixes.
LEAST_SHARE = 1 / 8

#: Some rows of a stored table: the first and the end.
_Rows = tuple[ChosenDocuments, int, int]


def _dealt(middles: np.ndarray, tokens: int, hands: int, seed: int) -> np.ndarray:
    """Cut `tokens` into equal runs, deal those out in turn, and return the hand of each position."""
    runs = (middles * (hands * RUNS_PER_WINDOW / tokens)).astype(np.int64)
    return permutation(hands, seed)[runs % hands]


def _table(rows: Sequence[_Rows], spill: Spill) -> Table:
    """Load one part's documents, in their order."""
    table = {"document": spill.get_joined([each.documents.rows(start, end) for each, start, end in rows])}
    if scores := [each.scores.rows(start, end) for each, start, end in rows if each.scores]:
        table["score"] = spill.get_joined(scores)
    return table if len(rows) == 1 else rows_of(table, source_order(table["document"]))


def _of_round(parts: list[list[_Rows]], tokens: int, count: int, spill: Spill, seed: int) -> Iterator[Table]:
    if count == 1:
        yield joined_tables([_table(rows, spill) for rows in parts])
        return
    with closing(Spill()) as scratch:
        passed, dealt = 0, list[tuple[dict[str, Stored], list[int]]]()
        for rows in parts:
            documents = (table := _table(rows, spill))["document"]
            stops = passed + ends(documents)
            windows, passed = _dealt(stops - documents["length"] / 2, tokens, count, seed), int(stops[-1])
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
    rounds = _dealt(np.cumsum(sizes) - sizes / 2, total, ceil(total / (scale * ROUND_TOKENS)), seed)
    for number in np.unique(rounds).tolist():
        own, size = [rows[part] for part in parts[rounds == number].tolist()], int(sizes[rounds == number].sum())
        documents = sum(end - start for part in own for _, start, end in part)
        count = ceil(max(size / WINDOW_TOKENS, documents / WINDOW_DOCUMENTS) / scale)
        yield from _of_round(own, size, count, spill, salt(seed, number))
