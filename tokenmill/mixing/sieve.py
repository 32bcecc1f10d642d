"""What becomes of a document by its own length and text, whatever the mix."""

from dataclasses import dataclass
from enum import IntEnum
from fractions import Fraction

import numpy as np

from tokenmill.digest import salt
from tokenmill.mixing.hashing import scramble


class Fate(IntEnum):
    """The first three are splits; the rest, in lower case, are the reasons in the manifest."""

    TRAIN = 0
    VAL = 1
    TEST = 2
    EMPTY = 3
    TOO_SHORT = 4
    TOO_LONG = 5
    HELD_OUT = 6
    CONTAMINATED = 7
    DUPLICATE = 8
    NO_SCORE = 9


@dataclass(frozen=True)
class Sieve:
    specials: int  # the tokens of each length that are not text
    min_length: int = 0
    max_length: int | None = None
    val_share: Fraction = Fraction(0)
    test_share: Fraction = Fraction(0)
    seed: int = 0

    def fates(self, lengths: np.ndarray, hashes: np.ndarray) -> np.ndarray:
        """TRAIN marks the documents that a budget or a count may take."""
        fates = np.zeros(len(lengths), np.uint8)
        if self.val_share or self.test_share:
            # The shares grow from opposite ends, so that changing one leaves the other's texts alone.
            luck = scramble(hashes["high"], salt("split", self.seed))
            fates[luck < int(self.val_share * 2**64)] = Fate.VAL
            fates[~luck < int(self.test_share * 2**64)] = Fate.TEST
        if self.max_length is not None:
            fates[lengths > self.max_length + self.specials] = Fate.TOO_LONG
        fates[lengths < self.min_length + self.specials] = Fate.TOO_SHORT
        fates[lengths == self.specials] = Fate.EMPTY
        return fates

    def usable(self, lengths: np.ndarray, hashes: np.ndarray) -> int:
        return int(lengths.sum(where=self.fates(lengths, hashes) == Fate.TRAIN, dtype=np.int64))
