"""A source's later epochs: the first one's documents again, in another order."""

from collections.abc import Iterator
from itertools import count

from tokenmill.digest import salt
from tokenmill.mixing.layout import ChosenDocuments, tokens_of
from tokenmill.mixing.ordering.strata import shuffled_order
from tokenmill.mixing.tables.hashing import permutation
from tokenmill.mixing.tables.untaken import Table, rows_of
from tokenmill.parts.columns.score import ScoreColumn
from tokenmill.storage.spill import Spill


def allowed_tokens(documents: list[ChosenDocuments], max_epochs: float) -> int:
    """A document that earlier runs served n times has epoch n, and has used up that many passes."""
    return int(tokens_of(documents) * max_epochs) - sum(each.tokens * each.epoch for each in documents)


def later_epochs(documents: list[ChosenDocuments], spill: Spill, seed: int | None) -> Iterator[tuple[int, bool, Table]]:
    """Endless. Each table comes with its epoch, and with whether this build meets it for the first time."""
    for epoch in count(1):
        due = [each for each in documents if each.epoch <= epoch]
        for number, index in enumerate(range(len(due)) if seed is None else permutation(len(due), salt(seed, epoch))):
            again = due[index]
            table = {"document": spill.get(again.documents)}
            table |= {ScoreColumn.name: spill.get(again.scores)} if again.scores else {}
            if seed is not None:
                table = rows_of(table, shuffled_order(table["document"]["length"], salt(seed, epoch, number)))
            yield epoch, again.epoch == epoch, table
