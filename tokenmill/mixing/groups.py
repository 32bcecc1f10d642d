"""Hold out a count of tokens by whole groups, so that `split_by` costs the training few of them."""

from collections.abc import Callable, Iterator
from itertools import chain

import numpy as np

from tokenmill.filters.splits import GroupColumn
from tokenmill.storage.spill import Spill
from tokenmill.tables.hashing import scramble
from tokenmill.tables.records import Table, UntakenDocuments, joined_tables, reaching, rows_of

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
