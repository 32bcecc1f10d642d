"""`order_by` cannot place a training document that has no number."""

import numpy as np

from tokenmill.mixing.rules.rule import Candidates, Rule
from tokenmill.parts.columns.score import ScoreColumn
from tokenmill.plan.plan import Plan, score_column
from tokenmill.recipe.model import Source
from tokenmill.sources.comparing.scores import has_no_score


def _unscored(documents: Candidates) -> np.ndarray | None:
    """Unless bad rows are skipped, such a document stops the build when it is chosen."""
    scores = documents.columns.get(ScoreColumn.name)
    return (
        None if scores is None or documents.source.on_bad_row != "skip" else documents.training & has_no_score(scores)
    )


def _column(plan: Plan, source: Source) -> ScoreColumn | None:
    return ScoreColumn(field) if (field := score_column(source)) else None


NO_SCORE = Rule("no_score", _unscored, _column, training_only=True)
