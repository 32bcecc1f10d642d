"""The signatures that have been claimed, in bounded memory at any size."""

import math
from collections.abc import Iterator
from itertools import pairwise

import numpy as np

from tokenmill.cleaning.minhash import SLOTS
from tokenmill.concurrency import check_stop
from tokenmill.mixing.near.buckets import Buckets
from tokenmill.mixing.near.kernels import BUCKET, NO_MATCH, NUMBER_BITS, band_keys, confirm, match_within
from tokenmill.storage.spill import Spill, Stored

#: Documents are looked up, and their signatures go to disk, this many at a time.
BLOCK = 1 << 14
#: Bands are as wide as leaves this chance of proposing a pair at the very threshold. Above it the chance soars.
PROPOSED = 0.94


def _band_width(similarity: float) -> int:
    return max(width for width in range(1, SLOTS + 1) if (1 - similarity**width) ** (SLOTS // width) <= 1 - PROPOSED)


def _blocks(signatures: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    for start in range(0, len(signatures), BLOCK):
        check_stop()
        yield start, np.array(signatures["slots"][start : start + BLOCK], order="C")  # one type for numba


class NearIndex:
    def __init__(self, spill: Spill, similarity: float) -> None:
        self._spill, self._similarity = spill, similarity
        self._width, self._needed = _band_width(similarity), math.ceil(similarity * SLOTS)
        self._buckets = Buckets()
        self._on_disk: list[Stored] = []
        self._latest = np.empty((BLOCK, SLOTS), np.uint16)
        self._count = 0

    def __len__(self) -> int:
        return self._count

    def add(self, signatures: np.ndarray) -> None:
        """Claim them, numbered on from `len(self)`."""
        for _, slots in _blocks(signatures):
            self._claim(slots, band_keys(slots, self._width))

    def matches(self, signatures: np.ndarray) -> np.ndarray:
        """For each, -1 if it is new, or the earliest that it matches. Nothing is claimed.

        A match is a claimed signature's number, or `len(self) + i` for the i-th of these, which is itself new.
        The verdicts are those of asking for one at a time, and adding each new one.
        """
        found = np.full(len(signatures), NO_MATCH)
        # It holds the new ones of the blocks so far.
        ahead = NearIndex(Spill(), self._similarity) if len(signatures) > BLOCK else None
        for start, slots in _blocks(signatures):
            keys, earliest = band_keys(slots, self._width), found[start : start + BLOCK]
            room = np.full(keys.shape, BUCKET, np.uint8)
            self._search(slots, keys, room, 0, earliest)
            if ahead:
                ahead._search(slots, keys, room, len(self), earliest)
            match_within(slots, keys, room, len(self) + len(ahead or ()), self._needed, earliest)
            if ahead is not None and start + BLOCK < len(signatures) and (new := earliest == NO_MATCH).any():
                ahead._claim(slots[new], keys[new])
        new = found == NO_MATCH
        among_these = ~new & (found >= len(self))
        found[among_these] = len(self) + np.flatnonzero(new)[found[among_these] - len(self)]
        found[new] = -1
        return found

    def _claim(self, slots: np.ndarray, keys: np.ndarray) -> None:
        self._buckets.add(keys, self._count)
        while len(slots):
            filled = self._count % BLOCK
            some, slots = slots[: BLOCK - filled], slots[BLOCK - filled :]
            self._latest[filled : filled + len(some)] = some
            self._count += len(some)
            if not self._count % BLOCK:
                self._on_disk.append(self._spill.put(self._latest.reshape(-1)))

    def _block(self, number: int) -> np.ndarray:
        if number == len(self._on_disk):
            return self._latest
        # Copy on write, though nothing writes: numba would compile again for a read-only array.
        return np.asarray(np.memmap(self._spill.file, np.uint16, "c", self._on_disk[number].offset, (BLOCK, SLOTS)))

    def _search(self, slots: np.ndarray, keys: np.ndarray, room: np.ndarray, first: int, earliest: np.ndarray) -> None:
        """Lower `earliest` to each confirmed match, as if this index's documents were numbered from `first`."""
        pairs = self._buckets.propose(keys, room)
        blocks = (pairs >> NUMBER_BITS) // BLOCK
        pairs += first << NUMBER_BITS
        for start, end in pairwise([*np.flatnonzero(np.diff(blocks, prepend=-1)).tolist(), len(pairs)]):
            number = int(blocks[start])
            confirm(slots, self._block(number), first + number * BLOCK, pairs[start:end], self._needed, earliest)
