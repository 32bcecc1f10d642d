"""Keep a text in one split, and leave out what earlier runs were served."""

import numpy as np

from tokenmill.filters.rule import Candidates, Rule
from tokenmill.parts.columns import IdentityColumn
from tokenmill.plan.plan import Plan
from tokenmill.recipe.model import Source

#: A column that the cursor adds: whether the document is in a split that `splits_from` carries over.
CARRIED = "carried"


def _column(plan: Plan, source: Source) -> IdentityColumn | None:
    return IdentityColumn() if plan.splits_from else None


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
        found += [_after_another_split(documents)] if claims.holds_shares else []
    if CARRIED in documents.columns:
        found.append(documents.columns[CARRIED])
    return np.logical_or.reduce(found) if found else None


HELD_OUT = Rule("held_out", _in_another_split, _column, outranks=True)


#: A column that the cursor adds: how often the document was served.
PASSES_MADE = "passes"


def _served(documents: Candidates) -> np.ndarray | None:
    return documents.columns[PASSES_MADE] > 0 if PASSES_MADE in documents.columns else None


SERVED = Rule("served", _served, outranks=True)
