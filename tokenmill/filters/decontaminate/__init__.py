"""Keep the words of the evaluation sets that `decontaminate` names out of training."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from threading import Lock
from weakref import WeakKeyDictionary

import numpy as np
import pyarrow as pa

from tokenmill.digest import checksum
from tokenmill.errors import TokenmillError, redact
from tokenmill.filters.decontaminate.ngrams import CLEAN, NgramIndex
from tokenmill.filters.rule import Candidates, Rule
from tokenmill.format.manifest import EvaluationRecord, Manifest
from tokenmill.inputs.units import Unit
from tokenmill.parts.columns import Column
from tokenmill.plan.plan import EvaluationSets, Plan
from tokenmill.recipe.model import Evaluation
from tokenmill.sources.documents import EXAMPLES_KEPT, Documents
from tokenmill.sources.faults import BadRowLimit
from tokenmill.sources.read import read_unit
from tokenmill.sources.reading import Reading
from tokenmill.tokenizer.utf8 import text_buffer

#: The n-grams are held in memory, at some fifteen times the size of their text.
MAX_EVALUATION_BYTES = 256 << 20


def _items(given: Evaluation, units: Sequence[Unit], room: int) -> pa.LargeBinaryArray:
    batches, bad_rows = [Documents.none()], BadRowLimit(given)
    for unit in units:
        for batch in read_unit(unit, Reading.of(given)):
            bad_rows.check(unit, batch.tally, batch.members)
            batches.append(batch)
            if (room := room - batch.text_bytes) < 0:
                raise TokenmillError(
                    f"the evaluation sets are above the limit of {MAX_EVALUATION_BYTES >> 20} MiB of text."
                )
    if not len(items := Documents.joined(batches).texts):
        raise TokenmillError("it has no item. Check its text and where.")
    return items


def read_evaluations(
    evaluations: Sequence[tuple[Evaluation, Sequence[Unit], str | None]], pinned: Manifest | None
) -> EvaluationSets:
    sets: list[pa.LargeBinaryArray] = []
    records: list[EvaluationRecord] = []
    for index, (given, units, revision) in enumerate(evaluations):
        name = given.name or redact(given.hub or ", ".join(given.path))
        try:
            sets.append(_items(given, units, MAX_EVALUATION_BYTES - sum(each.nbytes for each in sets)))
            items_digest = checksum(text_buffer(sets[-1]))
            if pinned and pinned["evaluations"][index]["digest"] != items_digest:
                raise TokenmillError("it has changed since the build. Put it back, or build from the recipe.")
        except TokenmillError as error:
            raise error.reworded(f'evaluation set "{name}": {error}') from None
        records.append(
            EvaluationRecord(
                name=name,
                ngram=given.ngram,
                items=len(sets[-1]),
                too_short=0,
                dropped=0,
                examples=[],
                revision=revision,
                digest=items_digest,
            )
        )
    return EvaluationSets(pa.concat_arrays(sets), records)


_making = Lock()
_made: WeakKeyDictionary[EvaluationSets, NgramIndex] = WeakKeyDictionary()


def ngram_index_of(sets: EvaluationSets) -> NgramIndex:
    """Build the index once in each process that needs it: it is many times the size of the items that are sent."""
    with _making:
        if sets not in _made:
            owners = np.repeat(np.arange(len(sets.records)), [record["items"] for record in sets.records])
            _made[sets] = NgramIndex(sets.items, owners, [record["ngram"] for record in sets.records])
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
        return ngram_index_of(self.sets).find(documents.texts)


def _overlapping(documents: Candidates) -> np.ndarray | None:
    found = documents.columns.get(OverlapColumn.name)
    return None if found is None else documents.training & (found != CLEAN)


def _column(plan: Plan, source: str) -> OverlapColumn | None:
    return OverlapColumn(plan.evaluation_sets) if plan.evaluation_sets else None


CONTAMINATED = Rule(
    "contaminated",
    "shares words with an evaluation set",
    _overlapping,
    _column,
    outranks=True,
    training_only=True,
)


@dataclass
class OverlapTally:
    """The contaminated documents of all sources, by evaluation set."""

    sets: np.ndarray  # of each n-gram
    dropped: Counter[int] = field(default_factory=Counter)
    examples: dict[int, list[tuple[int, int]]] = field(default_factory=dict)  # file and n-gram

    def add(self, files: np.ndarray, entries: np.ndarray) -> None:
        sets = self.sets[entries]
        for number in np.unique(sets).tolist():
            own = np.flatnonzero(sets == number)
            self.dropped[number] += len(own)
            examples = self.examples.setdefault(number, [])
            first = own[: EXAMPLES_KEPT - len(examples)]
            examples += zip(files[first].tolist(), entries[first].tolist(), strict=True)
