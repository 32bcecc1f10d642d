"""Deal one epoch of a source's documents into windows, each of which draws on all of the source.

A window takes about a hundred runs of neighbouring documents, spread evenly over the source's order.
So it has the source's make-up, and packing still reads the cache in large runs.
"""

from collections.abc import Iterator, Sequence
from contextlib import closing
from heapq import heapreplace
from math import ceil

import numpy as np

from tokenmill.digest import salt
from tokenmill.mixing.layout import ChosenDocuments, tokens_of
from tokenmill.storage.spill import Spill, Stored
from tokenmill.tables.hashing import permutation
from tokenmill.tables.records import Table, joined_tables, rows_of, source_order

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
        dealt = list[tuple[dict[str, Stored], list[int]]]()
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
