"""What became of every row that a source's needed parts hold."""

from collections import Counter
from dataclasses import dataclass, field

import numpy as np

from tokenmill.mixing.hashing import DistinctCounter
from tokenmill.mixing.sieve import Fate
from tokenmill.sources.documents import BAD_ROWS_LISTED
from tokenmill.sources.units import InputFile
from tokenmill.steps.stream import Entry

SPLITS = {Fate.TRAIN: "train", Fate.VAL: "val", Fate.TEST: "test"}


@dataclass
class Ledger:
    rows_read: int = 0
    kept: Counter[str] = field(default_factory=Counter)
    dropped: Counter[str] = field(default_factory=Counter)
    delivered: Counter[str] = field(default_factory=Counter)
    repaired: int = 0
    bad_rows: list[tuple[InputFile, int, str]] = field(default_factory=list)
    text_bytes: int = 0
    text_tokens: int = 0
    first_epoch_tokens: int = 0
    lengths: np.ndarray = field(default_factory=lambda: np.zeros(33, np.int64))
    distinct: DistinctCounter = field(default_factory=DistinctCounter)

    def open(self, entry: Entry) -> None:
        """The part's documents count as unused until they meet a fate."""
        receipt = entry.part.receipt
        self.rows_read += receipt.documents + sum(receipt.dropped.values())
        self.dropped.update(receipt.dropped, unused=receipt.documents)
        self.repaired += receipt.repaired
        self.text_bytes += receipt.text_bytes
        self.text_tokens += receipt.tokens - receipt.documents * entry.job.tokenizer.specials
        listed = receipt.bad_rows[: BAD_ROWS_LISTED - len(self.bad_rows)]
        self.bad_rows += [(entry.job.unit.files[file], place, why) for file, place, why in listed]

    def settle(self, fates: np.ndarray) -> None:
        self.dropped["unused"] -= len(fates)
        for fate, count in zip(Fate, np.bincount(fates).tolist(), strict=False):
            (self.kept if fate in SPLITS else self.dropped)[SPLITS.get(fate, fate.name.lower())] += count

    def deliver(self, fate: Fate, lengths: np.ndarray) -> None:
        self.delivered[SPLITS[fate]] += int(lengths.sum(dtype=np.int64))
        if fate == Fate.TRAIN:
            self.lengths += np.bincount(np.frexp(lengths)[1] - 1, minlength=len(self.lengths))
