"""What became of every row that a source's needed parts hold."""

from collections import Counter
from dataclasses import dataclass, field

import numpy as np

from tokenmill.format.manifest import NoteRecord
from tokenmill.mixing.accounts.losses import Losses
from tokenmill.mixing.sieve import FATES
from tokenmill.mixing.tables.hashing import DistinctCounter
from tokenmill.mixing.tables.records import Destination
from tokenmill.mixing.tables.untaken import Table
from tokenmill.parts.job import Part
from tokenmill.sources.bad_rows import describe_places
from tokenmill.sources.documents import BAD_ROWS_LISTED, EXAMPLES_KEPT
from tokenmill.sources.units import InputFile, Unit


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
        """The part's documents count as unused until they meet a fate."""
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

    def settle(self, table: Table, fates: np.ndarray) -> None:
        self.losses.add(table, fates)
        tokens = np.bincount(fates, table["document"]["length"]).astype(np.int64).tolist()
        self.dropped_tokens["unused"] -= sum(tokens)
        self.dropped_tokens.update(dict(list(zip(FATES, tokens, strict=False))[len(Destination) :]))
        self.dropped["unused"] -= len(fates)
        for fate, count in enumerate(np.bincount(fates).tolist()):
            (self.kept if fate < len(Destination) else self.dropped)[FATES[fate]] += count

    def take_back(self, reason: str, lengths: np.ndarray) -> None:
        """Of documents that were dropped from the first epoch, and come in a later one."""
        self.dropped[reason] -= len(lengths)
        self.dropped_tokens[reason] -= (tokens := int(lengths.sum(dtype=np.int64)))
        self.kept[Destination.train.name] += len(lengths)
        self.first_epoch_tokens += tokens

    def deliver(self, split: Destination, lengths: np.ndarray) -> None:
        self.delivered[split.name] += int(lengths.sum(dtype=np.int64))
        if split == Destination.train:
            self.lengths += np.bincount(np.frexp(lengths)[1] - 1, minlength=len(self.lengths))


@dataclass
class OverlapTally:
    """The contaminated documents of all sources, by evaluation set."""

    sets: np.ndarray  # of each needle
    dropped: Counter[int] = field(default_factory=Counter)
    examples: dict[int, list[tuple[int, int]]] = field(default_factory=dict)  # file and needle

    def add(self, files: np.ndarray, needles: np.ndarray) -> None:
        sets = self.sets[needles]
        for number in np.unique(sets).tolist():
            own = np.flatnonzero(sets == number)
            self.dropped[number] += len(own)
            examples = self.examples.setdefault(number, [])
            first = own[: EXAMPLES_KEPT - len(examples)]
            examples += zip(files[first].tolist(), needles[first].tolist(), strict=True)
