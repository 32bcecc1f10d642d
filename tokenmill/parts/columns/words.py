"""Cut texts into normalised words, a whole batch at a time.

A word is a run of letters, digits and marks. Letter case and compatibility forms are folded, apostrophes are
left out, and every other character separates words.
"""

import unicodedata
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import pyarrow as pa

from tokenmill.tokenizer.utf8 import code_points, text_buffer

APOSTROPHES = "'’‘ʼ`´"
# UTF-8 never holds the bytes 0xFE and 0xFF, so they are free to mark things.
_LEFT_OUT, _TEXT_END = 0xFF, 0xFE
_ASCII = bytes(ord(chr(b).lower()) if chr(b).isalnum() else 32 for b in range(128)) + bytes(range(128, 256))
_SPACE = 32
_END_MARK = 1  # what the end of a text becomes: no word byte, and not a space
_TABLE = _ASCII[:_TEXT_END] + bytes([_END_MARK, _LEFT_OUT])
_DELETED = bytes([_LEFT_OUT]) + bytes(ord(mark) for mark in APOSTROPHES if mark.isascii())

_UNSEEN, _SAME, _REPLACED = 0, 1, 2
_state = np.zeros(0x110000, np.uint8)
_replacement = np.zeros((0x110000, 4), np.uint8)


def _folded(character: str) -> bytes:
    """What stands for a character, in no more bytes than it takes."""
    size = len(character.encode())
    if character in APOSTROPHES:
        return b""
    if unicodedata.category(character)[0] not in "LMN":
        return b" "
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
    data: bytes
    starts: np.ndarray
    ends: np.ndarray
    firsts: np.ndarray  # each text's first word, and then the count of words

    def text(self, first: int, count: int) -> bytes:
        return b" ".join(self.data[self.starts[first] : self.ends[first + count - 1]].split())

    def running_sums(self) -> np.ndarray:
        """Of a hash of each word's length and first eight bytes, from 0. A run of words is a difference."""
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


def words_of(texts: pa.LargeBinaryArray) -> Words:
    data, offsets = text_buffer(texts)
    data = data.copy()
    _fold_beyond_ascii(data)
    mark, padding = bytes([_TEXT_END]), b" " * 8
    view, edges = data.data, offsets.tolist()
    marked = mark.join([b" ", *(view[start:end] for start, end in pairwise(edges)), padding])
    folded = marked.translate(_TABLE, _DELETED)
    as_array = np.frombuffer(folded, np.uint8)
    in_word = as_array > _SPACE
    turns = np.flatnonzero(in_word[1:] != in_word[:-1]) + 1
    starts = np.ascontiguousarray(turns[0::2])
    return Words(folded, starts, turns[1::2], np.searchsorted(starts, np.flatnonzero(as_array == _END_MARK)))
