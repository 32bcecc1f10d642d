"""`decontaminate` keeps the words of evaluation sets out of training."""

import numpy as np

from tokenmill.mixing.rules.rule import Candidates, Rule
from tokenmill.parts.columns.needles import CLEAN
from tokenmill.parts.columns.overlap import OverlapColumn
from tokenmill.plan.plan import Plan
from tokenmill.recipe.model import Source


def _overlapping(documents: Candidates) -> np.ndarray | None:
    needles = documents.columns.get(OverlapColumn.name)
    return None if needles is None else documents.training & (needles != CLEAN)


def _column(plan: Plan, source: Source) -> OverlapColumn | None:
    return OverlapColumn(plan.evaluation_sets) if plan.evaluation_sets else None


CONTAMINATED = Rule(
    "contaminated",
    _overlapping,
    _column,
    outranks=True,
    training_only=True,
)
