"""Which run of an evaluation set's words each document holds, if any."""

from dataclasses import dataclass
from threading import Lock
from weakref import WeakKeyDictionary

import numpy as np

from tokenmill.parts.columns.column import Column
from tokenmill.parts.columns.needles import Needles
from tokenmill.plan.evaluations import EvaluationSets
from tokenmill.sources.documents import Documents

_making = Lock()
_made: WeakKeyDictionary[EvaluationSets, Needles] = WeakKeyDictionary()


def needles_of(sets: EvaluationSets) -> Needles:
    """Made once in each process that needs them: they are many times the size of the items that are sent."""
    with _making:
        if sets not in _made:
            owners = np.repeat(np.arange(len(sets.records)), [record["items"] for record in sets.records])
            _made[sets] = Needles(sets.items, owners, [record["ngram"] for record in sets.records])
        return _made[sets]


@dataclass(frozen=True)
class OverlapColumn(Column):
    sets: EvaluationSets

    name = "overlap"
    dtype = np.dtype("<i4")

    @property
    def key_values(self) -> list[tuple[str, int]]:
        return [(each["digest"], each["ngram"]) for each in self.sets.records]

    def values(self, documents: Documents) -> np.ndarray:
        return needles_of(self.sets).find(documents.texts)
