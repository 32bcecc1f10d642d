"""Cut texts into normalised words, a whole batch at a time.

A word is a run of letters, digits and marks. Letter case and compatibility forms are folded, apostrophes are
left out, and every other character separates words.
"""

import re
import unicodedata
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tokenmill.format.arrays import runs
from tokenmill.sources.arrays import true_rows
from tokenmill.tokenizer.utf8 import APOSTROPHES, UNSPACED, binary_array, code_points, text_buffer

_LEFT_OUT = 0xFF  # UTF-8 never holds this byte
_PADDING = 8

Ranges = tuple[tuple[int, int], ...]


def _any_of(ranges: Ranges) -> str:
    return "[" + "".join(f"{chr(first)}-{chr(last)}" for first, last in ranges) + "]"


def holding(texts: pa.LargeBinaryArray, ranges: Ranges) -> np.ndarray:
    """Tell which texts have a character in one of the ranges."""
    return true_rows(pc.match_substring_regex(texts.view(pa.large_string()), _any_of(ranges)))


def closed_up(words: bytes) -> bytes:
    """Join words without the spaces that cutting by characters put in."""
    return re.sub(f"(?<={_any_of(UNSPACED)}) | (?={_any_of(UNSPACED)})", "", words.decode()).encode()


_UNSEEN, _SAME, _REPLACED = 0, 1, 2
_state = np.zeros(0x110000, np.uint8)
_replacement = np.zeros((0x110000, 4), np.uint8)


def _folded(character: str) -> bytes:
    """Return what stands for a character, in no more bytes than it takes."""
    size = len(character.encode())
    if character in APOSTROPHES:
        return b""
    if unicodedata.category(character)[0] not in "LMN":
        return b" " * size
    forms = unicodedata.normalize("NFKC", character).casefold(), character.casefold(), character
    return next(form.encode() for form in forms if len(form.encode()) <= size)


def _fold_beyond_ascii(data: np.ndarray) -> None:
    at, points = code_points(data)
    for point in np.unique(points[_state[points] == _UNSEEN]).tolist():
        folded, own = _folded(chr(point)), chr(point).encode()
        _replacement[point, : len(own)] = list(folded.ljust(len(own), bytes([_LEFT_OUT])))
        _state[point] = _SAME if folded == own else _REPLACED
    changed = np.flatnonzero(_state[points] == _REPLACED)
    at, points = at[changed], points[changed]
    for byte, lowest in enumerate((0, 0, 0x800, 0x10000)):
        long_enough = points >= lowest
        data[at[long_enough] + byte] = _replacement[points[long_enough], byte]


@dataclass(frozen=True)
class Words:
    data: np.ndarray  # zeros stand between the words, after each text, and eight times at the end
    offsets: np.ndarray  # each text's first byte, and then where the last one ends

    @cached_property
    def starts(self) -> np.ndarray:
        in_word = self.data != 0
        in_word[1:] &= self.data[:-1] == 0
        return np.flatnonzero(in_word)

    @cached_property
    def ends(self) -> np.ndarray:
        in_word = self.data != 0
        return np.flatnonzero(in_word[:-1] > in_word[1:]) + 1

    @cached_property
    def firsts(self) -> np.ndarray:
        """Return each text's first word, and then the count of words."""
        return np.searchsorted(self.starts, self.offsets)

    def text(self, first: int, count: int) -> bytes:
        run = self.data[self.starts[first] : self.ends[first + count - 1]]
        return b" ".join(run.tobytes().replace(b"\0", b" ").split())

    def excerpts(self, firsts: np.ndarray, lasts: np.ndarray) -> "Words":
        """Return each run of words, from a first to a last, as a text."""
        after = np.where(lasts + 1 < len(self.starts), self.starts.take(lasts + 1, mode="clip"), self.offsets[-1])
        sizes = after - self.starts[firsts]
        data = np.concatenate([self.data[runs(self.starts[firsts], sizes)], np.zeros(_PADDING, np.uint8)])
        return Words(data, np.concatenate([[0], np.cumsum(sizes)]))

    def initials(self) -> np.ndarray:
        """Return a byte for each word, from its first four, and then padding.

        It needs no word's end, and so is cheap.
        """
        initials = np.zeros(len(self.starts) + _PADDING, np.uint8)
        mixed, going_on = initials[: len(self.starts)], np.ones(len(self.starts), np.uint8)
        for place, factor in enumerate((1, 29, 103, 181)):
            byte = self.data[place:].take(self.starts, mode="wrap")  # the mode that checks least
            going_on &= (byte != 0).view(np.uint8)
            mixed += byte * going_on * factor
        return initials

    def running_sums(self) -> np.ndarray:
        """Return running sums of a hash of each word's length and first eight bytes. A run of words is a difference."""
        lengths = self.ends - self.starts
        eights = np.ndarray(len(self.data) - 7, "<u8", self.data, strides=(1,))
        hashes = eights[self.starts]
        hashes <<= ((8 - np.minimum(lengths, 8)) << 3).view(np.uint64)
        hashes += lengths.view(np.uint64)
        hashes ^= hashes >> np.uint64(32)
        hashes *= np.uint64(0x9E3779B97F4A7C15)
        hashes ^= hashes >> np.uint64(29)
        sums = np.zeros(len(hashes) + 1, np.uint64)
        np.cumsum(hashes, out=sums[1:])
        return sums


def _spaced_out(data: np.ndarray, offsets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    at, points = code_points(data, 0xE0)
    edges = [edge for first, last in UNSPACED for edge in (first, last + 1)]
    unspaced = np.searchsorted(edges, points, "right") & 1 == 1
    at, points = at[unspaced], points[unspaced]
    gaps = np.column_stack([at, at + 3 + (points >= 0x10000)]).reshape(-1)
    return np.insert(data, gaps, 0), offsets + np.searchsorted(gaps, offsets)


def words_of(texts: pa.LargeBinaryArray, by_characters: bool = False) -> Words:
    """Cut texts into words. With `by_characters`, each character of a script that has no spaces is a word."""
    nothing, gap = binary_array([b"", b" "])
    data, offsets = text_buffer(pc.binary_join_element_wise(texts, nothing, gap))  # a copy, which is ours to change
    _fold_beyond_ascii(data)
    # Fresh memory costs more than a pass over it, so these three serve throughout.
    folded, flags, more = np.empty(len(data) + _PADDING, np.uint8), np.empty(len(data), bool), np.empty(len(data), bool)
    np.equal(data, _LEFT_OUT, out=flags)
    for apostrophe in b"'`":
        flags |= np.equal(data, apostrophe, out=more)
    if len(at := np.flatnonzero(flags)):
        data, offsets = data[np.logical_not(flags, out=flags)], offsets - np.searchsorted(at, offsets)
        folded, flags, more = folded[: len(data) + _PADDING], flags[: len(data)], more[: len(data)]
    scratch, folded[len(data) :] = folded[: len(data)], 0
    np.less(np.subtract(data, ord("A"), out=scratch), 26, out=flags)
    data += np.multiply(flags.view(np.uint8), ord("a") - ord("A"), out=scratch)
    np.greater_equal(data, 128, out=flags)
    for first, count in ((ord("a"), 26), (ord("0"), 10)):
        flags |= np.less(np.subtract(data, first, out=scratch), count, out=more)
    np.multiply(data, flags.view(np.uint8), out=scratch)
    return Words(*_spaced_out(folded, offsets)) if by_characters else Words(folded, offsets)
