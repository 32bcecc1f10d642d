"""Which run of an evaluation set's words each document holds, if any."""

from dataclasses import dataclass
from functools import cached_property
from threading import Lock
from weakref import WeakKeyDictionary

import numpy as np

from tokenmill.digest import digest
from tokenmill.parts.columns.needles import MIN_WORDS, Needles, has_unspaced_items
from tokenmill.plan.evaluations import EvaluationSets
from tokenmill.sources.documents import Documents
from tokenmill.sources.rows import Reading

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
class OverlapColumn:
    sets: EvaluationSets

    name = "overlap"
    dtype = np.dtype("<i4")

    @cached_property
    def key(self) -> str:
        sets = [(each["digest"], each["ngram"]) for each in self.sets.records]
        corrections = ["scripts without spaces"] if has_unspaced_items(self.sets.items) else []
        return f"overlap {digest(MIN_WORDS, sets, *corrections)}"

    def reading(self, reading: Reading) -> Reading:
        return reading

    def values(self, documents: Documents) -> np.ndarray:
        return needles_of(self.sets).find(documents.texts)
