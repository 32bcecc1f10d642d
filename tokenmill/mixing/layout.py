"""Which documents each split holds. No token is in it, and its tables lie on disk."""

from dataclasses import dataclass
from typing import NamedTuple

from tokenmill.mixing.accounts.ledger import Ledger, OverlapTally
from tokenmill.mixing.history.recall import History
from tokenmill.mixing.inputs import InputTable
from tokenmill.mixing.supply import SourceParts
from tokenmill.parts.job import Part
from tokenmill.storage.spill import Spill, Stored


class ChosenDocuments(NamedTuple):
    """Of one part. How they are grouped decides the shuffle's windows, and so the bytes."""

    part: int
    documents: Stored
    scores: Stored | None
    tokens: int
    epoch: int


def tokens_of(chosen: list[ChosenDocuments]) -> int:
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
