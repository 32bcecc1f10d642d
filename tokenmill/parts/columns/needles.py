"""Find the documents that share a run of words with an evaluation item.

Hashes only propose: every match is confirmed on the words themselves, so nothing is dropped by a collision.
"""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from tokenmill.format.search import runs
from tokenmill.parts.columns.words import words_of

#: An item shorter than its set's n-gram must match whole. Below this many words it is too common to mean anything.
MIN_WORDS = 8
CLEAN = -1


class Needles:
    """Every run of words to look for. They are numbered set by set, in the order of the items."""

    def __init__(self, items: pa.LargeBinaryArray, sets: np.ndarray, ngrams: Sequence[int]) -> None:
        """`sets` is the evaluation set of each item, and `ngrams` the run length of each set."""
        self._words = words_of(items)
        sizes, ngram = np.diff(self._words.firsts), np.asarray(ngrams)[sets]
        checked = sizes >= np.minimum(ngram, MIN_WORDS)
        self.too_short = np.bincount(sets[~checked], minlength=len(ngrams)).tolist()
        lengths = np.minimum(sizes, ngram)
        counts = np.where(checked, sizes - lengths + 1, 0)
        item = np.repeat(np.arange(len(sizes)), counts)
        self._firsts = runs(self._words.firsts[:-1], counts)
        self._lengths, self.sets = lengths[item], sets[item]

        sums = self._words.running_sums()
        hashes = sums[self._firsts + self._lengths] - sums[self._firsts]
        self._order = np.argsort(hashes, kind="stable")
        self._hashes = hashes[self._order]
        self._kinds = np.unique(self._lengths).tolist()
        # One pass over the text asks a table of bits about the shortest run; few places get further.
        self._head = min(self._kinds, default=1)
        self._filter_bits = max((16 * len(hashes)).bit_length(), 16)
        self._filter = np.zeros(1 << (self._filter_bits - 3), np.uint8)
        heads = sums[self._firsts + self._head] - sums[self._firsts]
        np.bitwise_or.at(self._filter, *self._bits(heads))

    def _bits(self, hashes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """A byte of the filter and three bits in it, so that a question costs one cache miss."""
        byte = (hashes >> np.uint64(67 - self._filter_bits)).view(np.int64)
        low = hashes.astype(np.uint8)
        high = hashes.view(np.uint8)[1::8]
        one = np.uint8(1)
        return byte, one << (low & 7) | one << (low >> 5) | one << (high & 7)

    def words(self, needle: int) -> bytes:
        return self._words.text(self._firsts[needle], self._lengths[needle])

    def find(self, texts: pa.LargeBinaryArray) -> np.ndarray:
        """For each text a needle of the earliest set that it holds, or CLEAN."""
        found = np.full(len(texts), CLEAN, np.int64)
        words = words_of(texts)
        sums = words.running_sums()
        if len(sums) <= self._head or not self._kinds:
            return found
        byte, bits = self._bits(sums[self._head :] - sums[: -self._head])
        places = np.flatnonzero(self._filter.take(byte) & bits == bits)
        owners = np.searchsorted(words.firsts, places, "right") - 1
        room = words.firsts[owners + 1] - places
        for length in self._kinds:
            fits = np.flatnonzero(room >= length)
            hashes = sums[places[fits] + length] - sums[places[fits]]
            ascending = np.argsort(hashes)  # so that the search walks the needles in order
            fits, hashes = fits[ascending], hashes[ascending]
            at = np.searchsorted(self._hashes, hashes)
            hit = np.flatnonzero(self._hashes.take(at, mode="clip") == hashes)
            hit = hit[np.argsort(fits[hit])]
            for text, place, first in zip(
                owners[fits[hit]].tolist(), places[fits[hit]].tolist(), at[hit].tolist(), strict=True
            ):
                if found[text] == CLEAN or self.sets[self._order[first]] < self.sets[found[text]]:
                    found[text] = self._confirm(words.text(place, length), first, found[text])
        return found

    def _confirm(self, run: bytes, first: int, so_far: int) -> int:
        for at in range(first, np.searchsorted(self._hashes, self._hashes[first], "right")):
            if self.words(needle := self._order[at]) == run:
                return needle if so_far == CLEAN or self.sets[needle] < self.sets[so_far] else so_far
        return so_far
