"""Keep a text, and a group of `split_by`, in one split, and leave out what earlier runs were served."""

from dataclasses import dataclass

import numpy as np

from tokenmill.filters.rule import Candidates, Rule
from tokenmill.filters.score import TIMES
from tokenmill.parts.columns import Column, IdentityColumn, text_hashes
from tokenmill.plan.plan import Plan
from tokenmill.sources.documents import Documents
from tokenmill.sources.reading import Reading
from tokenmill.tokenizer.utf8 import binary_array


@dataclass(frozen=True)
class GroupColumn(Column):
    """A hash of the value that `split_by` names. A row with none is a group of its own."""

    field: str
    name = "group"
    dtype = np.dtype("<u8")

    def reading(self, reading: Reading) -> Reading:
        return reading.with_fields(self.field)

    def values(self, documents: Documents) -> np.ndarray:
        cells = (
            int(each) if isinstance(each, float) and each.is_integer() else each
            for each in documents.column(self.field)
        )
        names = [str("" if cell is None else cell).strip().encode(errors="replace") for cell in cells]
        groups, unnamed = text_hashes(binary_array(names))["high"], np.array([not name for name in names], bool)
        return np.where(unnamed, documents.origins(), groups) if unnamed.any() else groups


#: A column that the cursor adds: whether the document is in a split that `splits_from` carries over.
CARRIED = "carried"


def _column(plan: Plan, source: str) -> IdentityColumn | None:
    return IdentityColumn() if plan.splits_from or plan.goes_by_tokens else None


def _after_another_split(documents: Candidates) -> np.ndarray:
    """Find the documents whose text an earlier one of this table has taken to another split."""
    kept, dropped = np.flatnonzero(documents.kept), np.zeros(len(documents.outcomes), bool)
    _, firsts, inverse = np.unique(documents.columns["hash"]["high"][kept], True, True)
    dropped[kept] = documents.outcomes[kept] != documents.outcomes[kept[firsts[inverse]]]
    return dropped


def _in_another_split(documents: Candidates) -> np.ndarray | None:
    found = []
    if (claims := documents.claims) and "origin" in documents.columns:
        hashes, origins = documents.columns["hash"], documents.columns["origin"]
        splits = [split for split, texts in claims.held.items() if texts]
        found = [(documents.outcomes != split) & claims.is_held(split, hashes, origins) for split in splits]
        if GroupColumn.name in documents.columns:
            groups = documents.columns[GroupColumn.name]
            found += [(documents.outcomes != split) & claims.has_group(split, groups) for split in claims.groups]
        found += [_after_another_split(documents)] if claims.holds_shares else []
    if CARRIED in documents.columns:
        found.append(documents.columns[CARRIED])
    return np.logical_or.reduce(found) if found else None


HELD_OUT = Rule("held_out", "its text, or its group, is in another split", _in_another_split, _column, outranks=True)


#: A column that the cursor adds: how often the document was served.
PASSES_MADE = "passes"


def _served(documents: Candidates) -> np.ndarray | None:
    return (
        documents.columns[PASSES_MADE] >= documents.columns.get(TIMES, 1) if PASSES_MADE in documents.columns else None
    )


SERVED = Rule("served", "an earlier run was served it", _served, outranks=True)
