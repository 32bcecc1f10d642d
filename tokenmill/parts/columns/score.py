"""The number that `order_by` sorts by."""

from dataclasses import dataclass, replace

import numpy as np

from tokenmill.parts.columns.column import Column
from tokenmill.sources.comparing.scores import SCORE
from tokenmill.sources.documents import Documents
from tokenmill.sources.rows import Reading


@dataclass(frozen=True)
class ScoreColumn(Column):
    field: str

    name = "score"
    dtype = SCORE

    def reading(self, reading: Reading) -> Reading:
        return replace(reading, score=self.field)

    def values(self, documents: Documents) -> np.ndarray:
        return documents.exact_scores
