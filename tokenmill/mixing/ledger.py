"""Account for every row that a source's parts hold, with examples of those that were dropped."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from tokenmill.filters import OUTCOMES
from tokenmill.filters.dedup import DUPLICATE, NEAR_DUPLICATE, SignatureColumn
from tokenmill.filters.language import LANGUAGE, LanguageColumn
from tokenmill.filters.quality import SignalsColumn
from tokenmill.filters.quality.thresholds import edges, fails, values
from tokenmill.format.manifest import NoteRecord, ThresholdRecord
from tokenmill.inputs.units import InputFile, Unit
from tokenmill.parts.job import Part
from tokenmill.recipe.quality import RULE_SETS, Threshold
from tokenmill.sources.documents import BAD_ROWS_LISTED, EXAMPLES_KEPT
from tokenmill.sources.faults import describe_places
from tokenmill.tables.hashing import DistinctCounter
from tokenmill.tables.records import Destination, Table

JUST_DROPPED, JUST_KEPT = "dropped", "kept"


class DroppedDocument(NamedTuple):
    document: Any  # a `DOCUMENT`
    value: float | str | None = None
    high: int | None = None  # of a duplicate's hash
    signature: np.ndarray | None = None
    match: Any = None  # the `DOCUMENT` that it is a copy of, sought once the layout is whole


def _record(threshold: Threshold) -> ThresholdRecord:
    bins = [float(edge) for edge in edges(threshold)]
    return ThresholdRecord(
        rule_set=threshold.rule_set,
        name=threshold.name,
        meaning=threshold.meaning,
        bound=threshold.bound,
        limit=threshold.limit,
        dropped=0,
        dropped_tokens=0,
        edges=bins,
        counts=[0] * (len(bins) - 1),
    )


def _code(language: bytes) -> str:
    return language.decode() or "unknown"


@dataclass
class Losses:
    thresholds: list[Threshold]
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

    def _cut(self, table: Table, outcomes: np.ndarray) -> None:
        """A histogram holds the documents that came as far as the first rule set."""
        reached = np.flatnonzero((outcomes < len(Destination)) | (outcomes >= OUTCOMES.index(RULE_SETS[0])))
        signals, documents = table[SignalsColumn.name].take(reached), table["document"].take(reached)
        left = np.ones(len(reached), bool)
        for threshold in self.thresholds:
            record = self.records[threshold] = self.records.get(threshold) or _record(threshold)
            measured, dropped = values(signals, threshold), fails(signals, threshold) & left
            left &= ~dropped
            record["dropped"] += int(dropped.sum())
            record["dropped_tokens"] += int(documents["length"].sum(where=dropped, dtype=np.int64))
            bins = np.searchsorted(record["edges"][1:-1], measured, "right")
            record["counts"] = (record["counts"] + np.bincount(bins, minlength=len(record["counts"]))).tolist()
            for row in self._first(key := f"{threshold.rule_set}.{threshold.name}", dropped):
                example = DroppedDocument(documents[row].copy(), round(float(measured[row]), 6))
                self.examples.setdefault(key, []).append(example)
            for side, among in ((JUST_DROPPED, dropped), (JUST_KEPT, left)):
                if among.any():
                    row = int(np.where(among, np.abs(measured - threshold.limit), np.inf).argmin())
                    found = DroppedDocument(documents[row].copy(), round(float(measured[row]), 6))
                    known = self.nearest.get((key, side))
                    if not known or abs(measured[row] - threshold.limit) < abs(known.value - threshold.limit):
                        self.nearest[key, side] = found

    def add(self, table: Table, outcomes: np.ndarray) -> None:
        for outcome in np.flatnonzero(np.bincount(outcomes)).tolist():
            if outcome >= len(Destination) and (reason := OUTCOMES[outcome]) not in RULE_SETS:
                for row in self._first(reason, outcomes == outcome):
                    self.examples.setdefault(reason, []).append(self._example(table, row, reason))
        if SignalsColumn.name in table:
            self._cut(table, outcomes)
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
    lengths: np.ndarray = field(default_factory=lambda: np.zeros(33, np.int64))
    distinct: DistinctCounter = field(default_factory=DistinctCounter)

    def open(self, unit: Unit, part: Part, specials: int, own_validation: bool) -> None:
        """The part's documents count as unused until they meet an outcome."""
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

    def deliver(self, split: Destination, lengths: np.ndarray) -> None:
        self.delivered[split.name] += int(lengths.sum(dtype=np.int64))
        if split == Destination.train:
            self.lengths += np.bincount(np.frexp(lengths)[1] - 1, minlength=len(self.lengths))
