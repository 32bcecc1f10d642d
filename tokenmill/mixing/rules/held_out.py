"""No text is in two splits. A share needs no rule for that, since it goes by the text's hash."""

import numpy as np

from tokenmill.mixing.rules.rule import Candidates, Rule
from tokenmill.parts.columns.identity import IdentityColumn
from tokenmill.plan.plan import Plan
from tokenmill.recipe.model import Source

#: A column that the cursor adds: whether the document is in a split that `splits_from` carries over.
CARRIED = "carried"


def _column(plan: Plan, source: Source) -> IdentityColumn | None:
    return IdentityColumn() if plan.splits_from else None


def _in_another_split(documents: Candidates) -> np.ndarray | None:
    held = documents.claims.held if documents.claims else {}
    found = [
        (documents.fates != split) & texts.contains(documents.columns["hash"]) for split, texts in held.items() if texts
    ]
    if CARRIED in documents.columns:
        found.append(documents.columns[CARRIED])
    return np.logical_or.reduce(found) if found else None


HELD_OUT = Rule("held_out", _in_another_split, _column, outranks=True)
