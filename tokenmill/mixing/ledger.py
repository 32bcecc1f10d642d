"""Account for every row that a source's parts hold, with examples of those that were dropped."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from tokenmill.filters import OUTCOMES
from tokenmill.filters.dedup import DUPLICATE, NEAR_DUPLICATE, SignatureColumn
from tokenmill.filters.language import LANGUAGE, LanguageColumn
from tokenmill.filters.quality import SignalsColumn
from tokenmill.filters.quality.thresholds import edges, fails, values
from tokenmill.filters.score import LOW_SCORE, Cutoff, ScoreColumn, falls_short
from tokenmill.format.manifest import NoteRecord, ThresholdRecord
from tokenmill.inputs.units import InputFile, Unit
from tokenmill.mixing.ranking import Ranking
from tokenmill.parts.job import Part
from tokenmill.recipe.amounts import parse_rank
from tokenmill.recipe.model import Source
from tokenmill.recipe.quality import RULE_SETS, Threshold, thresholds
from tokenmill.sources.documents import BAD_ROWS_LISTED, EXAMPLES_KEPT
from tokenmill.sources.faults import describe_places
from tokenmill.tables.hashing import DistinctCounter
from tokenmill.tables.records import Destination, Table, rows_of, with_own_columns

JUST_DROPPED, JUST_KEPT = "fails", "passes"


_Sides = tuple[np.ndarray, np.ndarray]  # the documents that fail a threshold, and those that pass it


class DroppedDocument(NamedTuple):
    document: Any  # a `DOCUMENT`
    value: float | str | None = None
    high: int | None = None  # of a duplicate's hash
    signature: np.ndarray | None = None
    match: Any = None  # the `DOCUMENT` that it is a copy of, sought once the layout is whole


def _record(threshold: Threshold, bins: Sequence[float]) -> ThresholdRecord:
    return ThresholdRecord(
        rule_set=threshold.rule_set,
        name=threshold.name,
        meaning=threshold.meaning,
        bound=threshold.bound,
        limit=threshold.limit,
        dropped=0,
        dropped_tokens=0,
        edges=list(map(float, bins)),
        counts=[0] * (len(bins) - 1),
    )


def _code(language: bytes) -> str:
    return language.decode() or "unknown"


@dataclass
class Losses:
    source: Source
    ranking: Ranking | None
    examples: dict[str, list[DroppedDocument]] = field(default_factory=dict)  # by reason, or by threshold
    records: dict[Threshold, ThresholdRecord] = field(default_factory=dict)
    nearest: dict[tuple[str, str], Any] = field(default_factory=dict)  # by threshold and side, a `DroppedDocument`
    languages: Counter[str] = field(default_factory=Counter)

    def _first(self, key: str, dropped: np.ndarray) -> list[int]:
        return np.flatnonzero(dropped)[: EXAMPLES_KEPT - len(self.examples.get(key, ()))].tolist()

    def _example(self, table: Table, row: int, reason: str) -> DroppedDocument:
        example = DroppedDocument(table["document"][row].copy())
        if reason == LANGUAGE.reason:
            return example._replace(value=_code(table[LanguageColumn.name][row]))
        if reason in (DUPLICATE.reason, NEAR_DUPLICATE.reason):
            signature = table[SignatureColumn.name][[row]] if SignatureColumn.name in table else None
            return example._replace(high=int(table["hash"]["high"][row]), signature=signature)
        return example

    def _cut(
        self, threshold: Threshold, bins: Sequence[float], documents: np.ndarray, measured: np.ndarray, sides: _Sides
    ) -> None:
        """Add documents to a threshold's histogram, with the nearest one on each side of it."""
        record = self.records[threshold] = self.records.get(threshold) or _record(threshold, bins)
        key, places = (
            f"{threshold.rule_set}.{threshold.name}",
            np.searchsorted(record["edges"][1:-1], measured, "right"),
        )
        record["counts"] = (record["counts"] + np.bincount(places, minlength=len(record["counts"]))).tolist()

        def example(row: int) -> DroppedDocument:
            return DroppedDocument(documents[row].copy(), round(float(measured[row]), 6))

        if threshold.rule_set in OUTCOMES:
            record["dropped"] += int(sides[0].sum())
            record["dropped_tokens"] += int(documents["length"].sum(where=sides[0], dtype=np.int64))
            for row in self._first(key, sides[0]):
                self.examples.setdefault(key, []).append(example(row))
        for side, among in zip((JUST_DROPPED, JUST_KEPT), sides, strict=True):
            if among.any():
                row = int(np.where(among, np.abs(measured - threshold.limit), np.inf).argmin())
                known = self.nearest.get((key, side))
                if not known or abs(measured[row] - threshold.limit) < abs(known.value - threshold.limit):
                    self.nearest[key, side] = example(row)

    def _cut_by_signals(self, table: Table) -> None:
        signals, left = table[SignalsColumn.name], np.ones(len(table["document"]), bool)
        for threshold in thresholds(self.source.quality):
            dropped = fails(signals, threshold) & left
            left &= ~dropped
            self._cut(
                threshold, edges(threshold).tolist(), table["document"], values(signals, threshold), (dropped, left)
            )

    def _cut_by_score(self, table: Table, ranking: Ranking) -> None:
        table = with_own_columns(rows_of(table, np.flatnonzero(np.isfinite(table[ScoreColumn.name]))))
        conditions = [(LOW_SCORE.reason, self.source.keep, "score")] if self.source.keep else []
        conditions += [("repeat", rank, f"score; {times} times in all") for rank, times in self.source.repeat.items()]
        for key, rank, meaning in conditions or [("score", "top 100%", "score; keep can cut by it")]:
            cutoff = ranking.cutoffs.get(rank, Cutoff(ranking.edges[0], 1))
            failing = falls_short(rank, cutoff, table) & bool(conditions)
            limit = float(np.clip(cutoff.score, ranking.edges[0], None)) if rank == "top 100%" else cutoff.score
            threshold = Threshold(key, rank, meaning, "min" if parse_rank(rank).sign > 0 else "max", limit)
            self._cut(threshold, ranking.edges, table["document"], table[ScoreColumn.name], (failing, ~failing))

    def add(self, table: Table, outcomes: np.ndarray) -> None:
        def reached(reason: str) -> Table:
            return rows_of(table, np.flatnonzero((outcomes < len(Destination)) | (outcomes >= OUTCOMES.index(reason))))

        for outcome in np.flatnonzero(np.bincount(outcomes)).tolist():
            if outcome >= len(Destination) and (reason := OUTCOMES[outcome]) not in (*RULE_SETS, LOW_SCORE.reason):
                for row in self._first(reason, outcomes == outcome):
                    self.examples.setdefault(reason, []).append(self._example(table, row, reason))
        if SignalsColumn.name in table:
            self._cut_by_signals(reached(RULE_SETS[0]))
        if self.ranking:
            self._cut_by_score(reached(LOW_SCORE.reason), self.ranking)
        if LanguageColumn.name in table:
            codes, counts = np.unique(table[LanguageColumn.name], return_counts=True)
            self.languages.update(dict(zip(map(_code, codes.tolist()), counts.tolist(), strict=True)))


@dataclass
class Ledger:
    losses: Losses
    opened: list[tuple[Unit, Part]] = field(default_factory=list)
    opened_for_validation: list[tuple[Unit, Part]] = field(default_factory=list)
    rows_read: int = 0
    kept: Counter[str] = field(default_factory=Counter)
    dropped: Counter[str] = field(default_factory=Counter)
    dropped_tokens: Counter[str] = field(default_factory=Counter)
    dropped_bytes: Counter[str] = field(default_factory=Counter)  # of rows that were never encoded
    examples: dict[str, list[tuple[InputFile, int, str]]] = field(default_factory=dict)  # of those
    served: Counter[str] = field(default_factory=Counter)  # documents, tokens, tokens times passes, and tokens left
    delivered: Counter[str] = field(default_factory=Counter)
    repaired: int = 0
    bad_rows: list[tuple[InputFile, int, str]] = field(default_factory=list)
    left_out: list[str] = field(default_factory=list)  # members of archives
    notes: dict[str, tuple[int, InputFile, int, str]] = field(default_factory=dict)  # a count, and the first example
    text_bytes: int = 0
    text_tokens: int = 0
    first_epoch_tokens: int = 0
    repeated: int = 0  # tokens that `repeat` has added to the first epoch
    lengths: np.ndarray = field(default_factory=lambda: np.zeros(33, np.int64))
    distinct: DistinctCounter = field(default_factory=DistinctCounter)

    def open(self, unit: Unit, part: Part, specials: int, own_validation: bool) -> None:
        """Enter a part in the ledger. Its documents count as unused until they meet an outcome."""
        (self.opened_for_validation if own_validation else self.opened).append((unit, part))
        receipt = part.receipt
        self.rows_read += receipt.documents + sum(receipt.dropped.values())
        self.dropped.update(receipt.dropped, unused=receipt.documents)
        self.dropped_tokens["unused"] += receipt.tokens
        self.dropped_bytes.update(part.notes.dropped_bytes)
        for reason, rows in part.notes.examples.items():
            own = self.examples.setdefault(reason, [])
            first = rows[: EXAMPLES_KEPT - len(own)]
            own += [(unit.file(file, part.notes.members), place, text) for file, place, text in first]
        self.repaired += receipt.repaired
        self.text_bytes += receipt.text_bytes
        self.text_tokens += receipt.tokens - receipt.documents * specials
        listed = receipt.bad_rows[: BAD_ROWS_LISTED - len(self.bad_rows)]
        self.bad_rows += [(unit.file(file, part.notes.members), place, why) for file, place, why in listed]
        self.left_out += part.notes.left_out[: BAD_ROWS_LISTED - len(self.left_out)]
        for kind, note in part.notes.rows.items():
            known = self.notes.get(kind) or (0, unit.file(note.file, part.notes.members), note.place, note.detail)
            self.notes[kind] = known[0] + note.rows, *known[1:]

    def note_records(self) -> dict[str, NoteRecord]:
        wholes = {"unknown_token": self.text_tokens, "lost_text": self.text_bytes}
        examples = describe_places([(file, place) for _, file, place, _ in self.notes.values()])
        return {
            kind: NoteRecord(count=count, of=wholes.get(kind, self.rows_read), example=example, detail=detail)
            for (kind, (count, _, _, detail)), example in zip(self.notes.items(), examples, strict=True)
        }

    def settle(self, table: Table, outcomes: np.ndarray) -> None:
        self.losses.add(table, outcomes)
        tokens = np.bincount(outcomes, table["document"]["length"]).astype(np.int64).tolist()
        self.dropped_tokens["unused"] -= sum(tokens)
        self.dropped_tokens.update(dict(list(zip(OUTCOMES, tokens, strict=False))[len(Destination) :]))
        self.dropped["unused"] -= len(outcomes)
        for outcome, count in enumerate(np.bincount(outcomes).tolist()):
            (self.kept if outcome < len(Destination) else self.dropped)[OUTCOMES[outcome]] += count

    def take_back(self, reason: str, lengths: np.ndarray) -> None:
        """Undo the count of documents that were dropped from the first epoch, and come in a later one."""
        self.dropped[reason] -= len(lengths)
        self.dropped_tokens[reason] -= (tokens := int(lengths.sum(dtype=np.int64)))
        self.kept[Destination.train.name] += len(lengths)
        self.first_epoch_tokens += tokens

    def deliver(self, split: Destination, lengths: np.ndarray, times: int = 1) -> None:
        tokens = int(lengths.sum(dtype=np.int64))
        self.delivered[split.name] += times * tokens
        self.repeated += (times - 1) * tokens
        if split == Destination.train:
            self.lengths += times * np.bincount(np.frexp(lengths)[1] - 1, minlength=len(self.lengths))
