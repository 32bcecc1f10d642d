"""Find the documents that share a run of words with an evaluation item.

A quick look at every few words picks the stretches of text that may hold a run, and hashes of those propose
matches. Every match is confirmed on the words themselves, so nothing is dropped by a collision.
"""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np
import pyarrow as pa

from tokenmill.filters.decontaminate.words import Words, closed_up, holding, words_of
from tokenmill.format.arrays import runs
from tokenmill.format.documents import arrow_array
from tokenmill.sources.documents import ITEM_JOINER
from tokenmill.tokenizer.utf8 import UNSPACED, UNSPACED_ALPHABETS, binary_array, text_buffer

#: An item shorter than its set's n-gram must match whole. Below this many words it is too common to mean anything.
MIN_WORDS = 5
MIN_CHARACTERS = 8  # the same, in scripts that have no spaces
#: A run is an instruction, and no part of any item, once this many rows hold it and they are this share of their set.
SHARED_ROWS, SHARED_SHARE = 5, 0.05
#: A letter of Thai says far less than a character of Chinese, so it takes this many to count as a word.
LETTERS_IN_A_WORD = 3
CLEAN = -1
_JOINER = ITEM_JOINER.encode()
#: The quick look is at this many words. Fewer would allow longer strides, but are shared by chance too often.
GLANCE_WORDS = 6
#: Texts are searched in pieces of about this size, since a search takes several times their memory.
PIECE_BYTES = 2 << 20


class _BitFilter:
    """A Bloom filter: it tells of a hash that it is not among these, or that it may be."""

    def __init__(self, hashes: np.ndarray) -> None:
        self._size_bits = max((16 * len(hashes)).bit_length(), 16)
        self._table = np.zeros(1 << (self._size_bits - 3), np.uint8)
        np.bitwise_or.at(self._table, *self._bits(hashes))

    def _bits(self, hashes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Map each hash to a byte of the table and three bits in it, so that a lookup costs one cache miss."""
        byte = (hashes >> np.uint64(67 - self._size_bits)).view(np.int64)
        middle = (hashes >> np.uint64(24)).astype(np.uint16)
        one = np.uint16(1)
        return byte, (one << (middle & 7) | one << (middle >> 3 & 7) | one << (middle >> 6 & 7)).astype(np.uint8)

    def may_hold(self, hashes: np.ndarray) -> np.ndarray:
        """Return the indices of the hashes that may be in the filter."""
        byte, bits = self._bits(hashes)
        return np.flatnonzero(self._table.take(byte) & bits == bits)


def _glances(words: Words, width: int, stride: int) -> np.ndarray:
    """Hash the `width` words that start at every `stride`-th word."""
    initials = words.initials()
    hashes = np.ndarray(-(-len(words.starts) // stride), "<u8", initials, strides=(stride,)) << np.uint64(
        64 - 8 * width
    )
    hashes ^= hashes >> np.uint64(32)
    hashes *= np.uint64(0x9E3779B97F4A7C15)
    return hashes


def _are_shared(hashes: np.ndarray, sets: np.ndarray, rows: np.ndarray, set_rows: np.ndarray) -> np.ndarray:
    """Find the runs that many rows of one set hold. Runs come in the order of their rows."""
    order = np.argsort(keys := hashes + sets.astype(np.uint64), kind="stable")
    opens = np.ones(len(order), bool)
    opens[1:] = keys[order][1:] != keys[order][:-1]
    groups = np.cumsum(opens) - 1
    holders = np.bincount(groups, opens | (np.diff(rows[order], prepend=-1) != 0))
    shared = np.empty(len(order), bool)
    shared[order] = holders[groups] >= np.maximum(SHARED_ROWS, SHARED_SHARE * set_rows[sets[order]])
    return shared


def _with_pieces(items: pa.LargeBinaryArray, sets: np.ndarray) -> tuple[pa.LargeBinaryArray, np.ndarray, np.ndarray]:
    """Return each distinct row whole and piece by piece, with the row that each is from, and every row's first copy."""
    firsts: dict[tuple[int, bytes], int] = {}
    copies = [firsts.setdefault(key, row) for row, key in enumerate(zip(sets.tolist(), items.to_pylist(), strict=True))]
    texts, rows = list[bytes](), list[int]()
    for (_, text), row in firsts.items():
        own = dict.fromkeys([text.replace(_JOINER, b"\n\n"), *text.split(_JOINER)])
        texts += own
        rows += [row] * len(own)
    return binary_array(texts), np.array(rows, np.int64), np.array(copies, np.int64)


class _WordRuns:
    """The runs of one way to cut words. They are numbered in the order of the items."""

    def __init__(self, words: Words, sets: np.ndarray, rows: np.ndarray, ngram: np.ndarray, fewest: np.ndarray) -> None:
        """Index the items. For each: its set, its row, its runs' length, and the fewest words that are checked."""
        self._words, sizes = words, np.diff(words.firsts)
        lengths = np.minimum(sizes, ngram)
        counts = np.where(sizes >= fewest, sizes - lengths + 1, 0)
        item = np.repeat(np.arange(len(sizes)), counts)
        self._firsts = runs(words.firsts[:-1], counts)
        self._lengths, self.sets = lengths[item], sets[item]

        sums = words.running_sums()
        hashes = sums[self._firsts + self._lengths] - sums[self._firsts]
        own = ~_are_shared(hashes, self.sets, rows[item], np.bincount(sets[np.unique(rows, return_index=True)[1]]))
        self._firsts, self._lengths, self.sets, hashes = (
            self._firsts[own],
            self._lengths[own],
            self.sets[own],
            hashes[own],
        )
        self._kinds = np.unique(self._lengths).tolist()
        self.checked = np.bincount(item[own], minlength=len(sizes)) > 0
        self._order = np.argsort(hashes, kind="stable")
        self._hashes = hashes[self._order]
        self._head = min(self._kinds, default=1)
        self._wholes = _BitFilter(hashes)
        self._heads = _BitFilter(sums[self._firsts + self._head] - sums[self._firsts])
        # Whatever its place in a text, the shortest run holds a whole glance among its first `stride` words.
        self._width = min(self._head, GLANCE_WORDS)
        self._stride = self._head - self._width + 1
        inside = runs(words.firsts[:-1], np.where(self.checked, sizes - self._width + 1, 0))
        self._glances = _BitFilter(_glances(words, self._width, 1)[inside])

    def words(self, entry: int) -> bytes:
        return self._words.text(self._firsts[entry], self._lengths[entry])

    def _stretches(self, words: Words) -> tuple[np.ndarray, Words]:
        """Return the stretches that hold every run which the texts share with an item, and each one's text."""
        places = self._glances.may_hold(_glances(words, self._width, self._stride)) * self._stride
        owners = np.searchsorted(words.firsts, places, "right") - 1
        firsts = np.maximum(places - self._stride + 1, words.firsts[owners])
        lasts = np.minimum(places + self._kinds[-1], words.firsts[owners + 1]) - 1
        apart = np.ones(len(places) + 1, bool)
        apart[1:-1] = firsts[1:] > lasts[:-1]
        return owners[apart[:-1]], words.excerpts(firsts[apart[:-1]], lasts[apart[1:]])

    def find(self, texts: Words) -> np.ndarray:
        found = np.full(len(texts.offsets) - 1, CLEAN, np.int64)
        if not self._kinds:
            return found
        texts_of, words = self._stretches(texts)
        if len(sums := words.running_sums()) <= self._head:
            return found
        places = self._heads.may_hold(sums[self._head :] - sums[: -self._head])
        stretches = np.searchsorted(words.firsts, places, "right") - 1
        owners, room = texts_of[stretches], words.firsts[stretches + 1] - places
        for length in self._kinds if len(places) else ():
            fits = np.flatnonzero(room >= length)
            hashes = sums[places[fits] + length] - sums[places[fits]]
            likely = self._wholes.may_hold(hashes)
            fits, hashes = fits[likely], hashes[likely]
            at = np.searchsorted(self._hashes, hashes)
            hit = np.flatnonzero(self._hashes.take(at, mode="clip") == hashes)
            at, fits = at[hit], fits[hit]
            best: dict[int, int] = {}  # the earliest set found in each text
            for text, place, first, its_set in np.array(
                [owners[fits], places[fits], at, self.sets[self._order[at]]]
            ).T.tolist():
                if its_set < best.get(text, its_set + 1):
                    found[text] = entry = self._confirm(words.text(place, length), first, found[text])
                    if entry != CLEAN:
                        best[text] = int(self.sets[entry])
        return found

    def _confirm(self, run: bytes, first: int, so_far: int) -> int:
        for at in range(first, np.searchsorted(self._hashes, self._hashes[first], "right")):
            if self.words(entry := self._order[at]) == run:
                return entry if so_far == CLEAN or self.sets[entry] < self.sets[so_far] else so_far
        return so_far


class NgramIndex:
    """An index of the n-grams to look for: of words, and of characters for the items that have no spaces."""

    def __init__(self, items: pa.LargeBinaryArray, sets: np.ndarray, ngrams: Sequence[int]) -> None:
        """Index the items. `sets` is the evaluation set of each item, and `ngrams` the run length of each set."""
        items, rows, copies = _with_pieces(items, sets)
        own_sets = sets[rows]
        ngram = np.asarray(ngrams)[own_sets]
        self._spaced = _WordRuns(words_of(items), own_sets, rows, ngram, np.minimum(ngram, MIN_WORDS))
        self._unspaced, self.sets, checked = None, self._spaced.sets, self._spaced.checked.copy()
        if (chosen := holding(items, UNSPACED)).any():
            items = items.filter(arrow_array(chosen))
            scale = np.where(holding(items, UNSPACED_ALPHABETS), LETTERS_IN_A_WORD, 1)
            # A small ngram suits whole clauses. As a count of characters, it would match nearly every text.
            lengths = np.maximum(ngram[chosen], MIN_CHARACTERS) * scale
            characters = words_of(items, by_characters=True)
            self._unspaced = _WordRuns(characters, own_sets[chosen], rows[chosen], lengths, MIN_CHARACTERS * scale)
            self.sets = np.concatenate([self.sets, self._unspaced.sets])
            checked[chosen] |= self._unspaced.checked
        self.too_short = np.bincount(sets[~np.isin(copies, rows[checked])], minlength=len(ngrams)).tolist()

    def words(self, entry: int) -> bytes:
        if self._unspaced and entry >= len(self._spaced.sets):
            return closed_up(self._unspaced.words(entry - len(self._spaced.sets)))
        return self._spaced.words(entry)

    def _find(self, texts: pa.LargeBinaryArray) -> np.ndarray:
        found = self._spaced.find(words_of(texts))
        if self._unspaced:
            other = self._unspaced.find(words_of(texts, by_characters=True))
            at = np.flatnonzero(other != CLEAN)
            at = at[(found[at] == CLEAN) | (self._unspaced.sets[other[at]] < self.sets[found[at]])]
            found[at] = other[at] + len(self._spaced.sets)
        return found

    def find(self, texts: pa.LargeBinaryArray) -> np.ndarray:
        """Return for each text an n-gram of the earliest set that it holds, or CLEAN."""
        pieces = np.flatnonzero(np.diff(text_buffer(texts)[1][:-1] // PIECE_BYTES)) + 1
        return np.concatenate([self._find(texts[a:b]) for a, b in pairwise([0, *pieces.tolist(), len(texts)])])
