"""Which documents each split holds. No token is in it, and its tables lie on disk."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tokenmill.mixing.accounts.ledger import Ledger, OverlapTally
from tokenmill.mixing.history.recall import History
from tokenmill.mixing.inputs import InputTable
from tokenmill.mixing.supply import SourceParts
from tokenmill.mixing.tables.records import source_order
from tokenmill.parts.job import Part
from tokenmill.storage.spill import Spill, Stored


class ChosenDocuments(NamedTuple):
    """Some documents of one source, sorted by part and by their order in it."""

    documents: Stored
    scores: Stored | None
    epoch: int
    parts: np.ndarray
    part_edges: np.ndarray  # the row at which each of those parts starts, with the end last
    part_tokens: np.ndarray

    @staticmethod
    def of(documents: np.ndarray, scores: np.ndarray | None, epoch: int, spill: Spill) -> "ChosenDocuments":
        documents = documents.take(order := source_order(documents))
        parts = documents["part"]
        firsts = np.flatnonzero(np.append(True, parts[1:] != parts[:-1]))
        return ChosenDocuments(
            spill.put(documents),
            None if scores is None else spill.put(scores.take(order)),
            epoch,
            parts[firsts],
            np.append(firsts, len(documents)),
            np.add.reduceat(documents["length"], firsts, dtype=np.int64),
        )

    @property
    def tokens(self) -> int:
        return int(self.part_tokens.sum())


def tokens_of(chosen: Iterable[ChosenDocuments]) -> int:
    return sum(each.tokens for each in chosen)


class SpanDocuments(NamedTuple):
    name: str
    asked: dict[str, int | None]
    chosen: dict[str, list[ChosenDocuments]]  # by source
    ramp: dict[str, tuple[float, float]]  # each source's first and last share, if any moves


@dataclass(frozen=True)
class Layout:
    splits: dict[str, list[SpanDocuments]]
    spill: Spill
    parts: list[Part]  # by the numbers that documents know them by
    files: InputTable
    ledgers: dict[str, Ledger]
    overlaps: OverlapTally
    sources: dict[str, SourceParts]
    history: History | None
