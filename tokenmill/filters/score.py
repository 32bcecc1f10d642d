"""Give documents a score, drop those that `keep` leaves out, and say how often `repeat` takes the others.

A share becomes a cut-off: a score, and a tie-break by each document's luck, so that equal scores are cut too.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Real
from typing import NamedTuple

import numpy as np

from tokenmill.digest import salt
from tokenmill.filters.rule import Candidates, Rule
from tokenmill.parts.columns import Column, NamedColumns
from tokenmill.parts.transforms import RowFault, call_on_row
from tokenmill.plan.modules import UserCode
from tokenmill.plan.plan import Plan, sort_column
from tokenmill.plan.side_files import SideFile, probabilities
from tokenmill.plan.uses import Uses
from tokenmill.recipe.amounts import parse_rank
from tokenmill.recipe.model import Source
from tokenmill.sources.documents import Documents
from tokenmill.sources.reading import Reading
from tokenmill.sources.rows import SORT_KEY
from tokenmill.sources.scores import SCORE, exact_scores, has_no_score
from tokenmill.sources.where import floats_of
from tokenmill.tables.hashing import scramble
from tokenmill.tokenizer.utf8 import strings


@dataclass(frozen=True)
class SortKeyColumn(Column):
    """The number that `order_by` sorts by."""

    field: str
    name = "sort_key"
    dtype = SCORE

    def reading(self, reading: Reading) -> Reading:
        return replace(reading, score=self.field)

    def values(self, documents: Documents) -> np.ndarray:
        return documents.column(SORT_KEY)


class ScoreColumn(Column):
    """Each document's score. NaN stands for none."""

    name = "score"
    dtype = np.dtype("<f8")


@dataclass(frozen=True)
class FieldScore(ScoreColumn):
    field: str

    def reading(self, reading: Reading) -> Reading:
        return reading.with_fields(self.field)

    def values(self, documents: Documents) -> np.ndarray:
        return floats_of(documents.column(self.field).tolist())[0]


@dataclass(frozen=True)
class ModelScore(ScoreColumn):
    model: SideFile
    label: str | None

    def values(self, documents: Documents) -> np.ndarray:
        return np.array(probabilities(self.model, self.label, strings(documents.texts)))


@dataclass(frozen=True)
class FunctionScore(ScoreColumn):
    code: UserCode

    def uses(self) -> Uses:
        return self.code.used()

    def values(self, documents: Documents) -> np.ndarray:
        (function, modules), scores = self.code.load(), []
        with modules.recording():
            for index, text in enumerate(strings(documents.texts)):
                scores.append(score := call_on_row(self.code, function, index, text))
                if not isinstance(score, Real | None):
                    raise RowFault(index, f"score: {self.code} returned a {type(score).__name__}. Return a number")
        return np.array(scores, np.float64)


def score_column(plan: Plan, name: str) -> ScoreColumn | None:
    score, scorer = plan.recipe.sources[name].score, plan.tools[name].scorer
    if isinstance(scorer, UserCode):
        return FunctionScore(scorer)
    if score and scorer:
        return ModelScore(scorer, score.label)
    return FieldScore(score.column) if score and score.column else None


class Cutoff(NamedTuple):
    score: float
    tie: float  # a document with exactly that score passes if its luck, from 0 to 1, is no more than this


#: A document's score, its luck and its tokens.
SCORED = np.dtype([("score", "<f8"), ("luck", "<f8"), ("tokens", "<f8")])
#: Above this many, neighbours in score are merged, which moves a cut-off by a few thousandths of a point.
MOST_SCORED = 1 << 20
MERGED = 16


def _luck(columns: NamedColumns) -> np.ndarray:
    origins = columns.get("origin", np.arange(len(columns["length"]), dtype=np.uint64))
    return scramble(origins, salt("keep")) / 2.0**64


def scored(columns: NamedColumns, weights: np.ndarray) -> np.ndarray:
    """Return the documents that have a finite score and a weight, as records of `SCORED`."""
    records = np.empty(len(weights), SCORED)
    records["score"], records["luck"], records["tokens"] = columns[ScoreColumn.name], _luck(columns), weights
    return records[np.isfinite(records["score"]) & (weights > 0)]


def _best_first(records: np.ndarray, sign: int) -> np.ndarray:
    return records[np.lexsort((records["luck"], -sign * records["score"]))]


def merged(tables: Iterable[np.ndarray]) -> np.ndarray:
    held = [np.empty(0, SCORED)]
    for table in tables:
        held.append(table)
        if sum(map(len, held)) > MOST_SCORED:
            records = _best_first(np.concatenate(held), 1)
            passed = np.cumsum(records["tokens"])
            lasts = np.unique(np.searchsorted(passed, np.linspace(0, passed[-1], MOST_SCORED // MERGED)))
            held = [records[lasts]]
            held[0]["tokens"] = np.diff(passed[lasts], prepend=0)
    return np.concatenate(held)


def cutoffs_of(ranks: Sequence[str], sample: np.ndarray) -> dict[str, Cutoff]:
    found = {}
    for rank in map(parse_rank, ranks):
        if rank.share is None or not len(sample):
            found[rank.text] = Cutoff(rank.limit, 1.0 if rank.inclusive else -1.0)
        elif rank.share == 1:
            found[rank.text] = Cutoff(-rank.sign * float(np.finfo(np.float64).max), 1.0)
        else:
            records = _best_first(sample, rank.sign)
            passed = np.cumsum(records["tokens"])
            last = records[np.abs(passed - rank.share * passed[-1]).argmin()]
            is_tied = np.count_nonzero(records["score"] == last["score"]) > 1
            found[rank.text] = Cutoff(float(last["score"]), float(last["luck"]) if is_tied else 1.0)
    return found


def falls_short(rank: str, cutoff: Cutoff, columns: NamedColumns) -> np.ndarray:
    """Tell which documents have a score on the wrong side of a cut-off."""
    scores = columns[ScoreColumn.name]
    worse = scores < cutoff.score if parse_rank(rank).sign > 0 else scores > cutoff.score
    return worse | ((scores == cutoff.score) & (_luck(columns) > cutoff.tie))


#: The columns that `ranked` adds: whether `keep` leaves a document out, and how many times in all it is trained on.
IS_LOW, TIMES = "is_low", "times"


def ranked(source: Source, columns: NamedColumns, cutoffs: Mapping[str, Cutoff] | None) -> NamedColumns:
    """Add what follows from the scores. With no cut-offs, these documents give their own, which serves an estimate."""
    if ScoreColumn.name not in columns or TIMES in columns:
        return columns
    scores = columns[ScoreColumn.name]
    cutoffs = cutoffs_of(source.ranks, scored(columns, columns["length"])) if cutoffs is None else cutoffs
    added = {TIMES: np.ones(len(scores), np.uint8)}
    for rank, times in sorted(source.repeat.items(), key=lambda pair: pair[1]):
        added[TIMES][~falls_short(rank, cutoffs[rank], columns) & ~np.isnan(scores)] = times
    if source.keep:
        added[IS_LOW] = falls_short(source.keep, cutoffs[source.keep], columns)
    if (source.order_by or "").removeprefix("-") == "score":
        added[SortKeyColumn.name] = exact_scores(scores)
    return {**columns, **added}


def lack_a_number(columns: NamedColumns) -> np.ndarray | None:
    """Tell which documents lack a number that the source goes by."""
    found = [has_no_score(columns[SortKeyColumn.name])] if SortKeyColumn.name in columns else []
    found += [np.isnan(columns[ScoreColumn.name])] if ScoreColumn.name in columns else []
    return np.logical_or.reduce(found) if found else None


def _unscored(documents: Candidates) -> np.ndarray | None:
    """Mark the documents with no score, where bad rows are skipped.

    Otherwise such a one stops the build when chosen.
    """
    lacking = lack_a_number(documents.columns) if documents.source.on_bad_row == "skip" else None
    return None if lacking is None else lacking & (documents.training | (ScoreColumn.name in documents.columns))


def _sort_key(plan: Plan, name: str) -> SortKeyColumn | None:
    return SortKeyColumn(field) if (field := sort_column(plan.recipe.sources[name])) else None


LOW_SCORE = Rule("low_score", "outside what keep takes", lambda documents: documents.columns.get(IS_LOW), score_column)
NO_SCORE = Rule("no_score", "no number for score or order_by", _unscored, _sort_key, training_only=True)
