"""Read the number that `order_by` sorts by, and drop a training document that has none."""

from dataclasses import dataclass, replace

import numpy as np

from tokenmill.filters.rule import Candidates, Rule
from tokenmill.parts.columns import Column
from tokenmill.plan.plan import Plan, score_column
from tokenmill.recipe.model import Source
from tokenmill.sources.documents import Documents
from tokenmill.sources.rows import Reading
from tokenmill.sources.scores import SCORE, has_no_score


@dataclass(frozen=True)
class ScoreColumn(Column):
    field: str

    name = "score"
    dtype = SCORE

    def reading(self, reading: Reading) -> Reading:
        return replace(reading, score=self.field)

    def values(self, documents: Documents) -> np.ndarray:
        return documents.exact_scores


def _unscored(documents: Candidates) -> np.ndarray | None:
    """Find the documents that have no score.

    Unless bad rows are skipped, such a document stops the build when it is chosen.
    """
    scores = documents.columns.get(ScoreColumn.name)
    return (
        None if scores is None or documents.source.on_bad_row != "skip" else documents.training & has_no_score(scores)
    )


def _column(plan: Plan, source: Source) -> ScoreColumn | None:
    return ScoreColumn(field) if (field := score_column(source)) else None


NO_SCORE = Rule("no_score", _unscored, _column, training_only=True)
