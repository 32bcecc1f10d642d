"""Compute MinHash signatures with compiled kernels."""

from unicodedata import ucd_3_2_0 as unicode

import numpy as np
from numpy import uint32, uint64

from tokenmill.filters.compiled import kernel, signed
from tokenmill.tokenizer.utf8 import APOSTROPHES, UNSPACED

#: An entry of the table is a kind, and above it the code point with its case and compatibility form folded.
LETTER, ALONE, LEFT_OUT, SIGN, SPACE = range(1, 6)
KIND_BITS = 3
CODE_POINTS = 0x110000
_EMOJI = range(0x1F000, 0x1FB00)

_table = np.zeros(CODE_POINTS, np.uint32)


def _kind(character: str) -> int:
    if character.isspace():
        return SPACE
    if character in APOSTROPHES or character == "\N{SOFT HYPHEN}":
        return LEFT_OUT
    category = unicode.category(character)
    if category == "Cf":  # joiners and marks of direction
        return LEFT_OUT
    if category[0] in "PS" or category == "Cc" or ord(character) in _EMOJI:
        return SIGN
    return ALONE if any(first <= ord(character) <= last for first, last in UNSPACED) else LETTER


def _folded(character: str) -> str:
    if unicode.category(character) == "Cn":
        return character
    forms = unicode.normalize("NFKC", character).casefold(), character.lower(), character
    return next(form for form in forms if len(form) == 1)


def table_for(present: np.ndarray) -> np.ndarray:
    """Return the table of characters, filled in for those that are `present`. Filling all of it would take seconds."""
    points = np.flatnonzero(present)
    for point in points[_table[points] == 0].tolist():
        _table[point] = ord(_folded(chr(point))) << KIND_BITS | _kind(chr(point))
    return _table


GRAM = 5
#: Past this many characters a word is cut into pieces, at places that its content picks, so an edit moves few.
LONG_WORD = 32
_ODD = uint64(0x9E3779B97F4A7C15)


@kernel
def _scrambled(value: uint64) -> uint64:
    value = (value ^ value >> uint64(30)) * uint64(0xBF58476D1CE4E5B9)
    value = (value ^ value >> uint64(27)) * uint64(0x94D049BB133111EB)
    return value ^ value >> uint64(31)


@kernel
def _decoded(data: np.ndarray, at: int) -> tuple[int, int]:
    """Decode a code point beyond ASCII, and return its size too."""
    lead = signed(data[at])
    size = 2 + (lead >= 0xE0) + (lead >= 0xF0)
    point = lead & 0x7F >> size
    for more in range(at + 1, min(at + size, len(data))):
        point = point << 6 | data[more] & 0x3F
    return min(point, CODE_POINTS - 1), size


@kernel
def characters_in(data: np.ndarray) -> np.ndarray:
    present = np.empty(CODE_POINTS, np.bool_)
    for point in range(CODE_POINTS):
        present[point] = point < 0x80
    for at in range(len(data)):
        if data[at] >= 0xC0:
            present[_decoded(data, at)[0]] = True
    return present


@kernel
def _lower(least: np.ndarray, factors: np.ndarray, gram: uint64) -> None:
    """Lower each slot's minimum by one n-gram.

    Both halves of the hash enter every slot: with one, short texts would collide by the thousand.
    """
    low, high = uint32(gram), uint32(gram >> uint64(32))
    for slot in range(len(least)):
        least[slot] = min(least[slot], uint32(low * factors[slot] + high))


@kernel
def _spelling(data: np.ndarray, start: int, end: int, table: np.ndarray) -> uint64:
    """Hash all that a text says, signs too, with its case and spacing folded."""
    spelling, gap, at = uint64(0), False, start
    while at < end:
        point, size = (signed(data[at]), 1) if data[at] < 0x80 else _decoded(data, at)
        at += size
        if table[point] & (1 << KIND_BITS) - 1 == SPACE:
            gap = spelling != 0
        else:
            spelling, gap = _scrambled(spelling + uint64(table[point] << 1 | gap)), False
    return spelling


@kernel
def sign(data: np.ndarray, offsets: np.ndarray, table: np.ndarray, slots: np.ndarray) -> None:
    factors, least = np.empty(slots.shape[1], uint32), np.empty(slots.shape[1], uint32)
    for slot in range(len(factors)):
        factors[slot] = _scrambled(uint64(slot + 1) * _ODD) | uint64(1)
    for text in range(len(slots)):
        for slot in range(len(least)):
            least[slot] = 0xFFFFFFFF
        at, end = offsets[text], offsets[text + 1]
        word = recent = one = two = three = four = uint64(0)  # the last four: hashes of that many latest words
        words = run = 0
        in_word = cut = False
        while at <= end:
            point, size = 0x20, 1
            if at < end:
                point = data[uint64(at)]
                if point >= 0x80:
                    point, size = _decoded(data, at)
            at += size
            entry = uint64(table[uint64(point)])
            kind = entry & uint64((1 << KIND_BITS) - 1)
            if kind == LEFT_OUT:
                continue
            if in_word and (cut or kind != LETTER):
                word, words = _scrambled(word), words + 1
                if words >= GRAM:
                    _lower(least, factors, _scrambled(four * _ODD + word))
                one, two, three, four = word, one * _ODD + word, two * _ODD + word, three * _ODD + word
                word, in_word = uint64(0), False
            run = run + 1 if kind == LETTER else 0
            if kind in (LETTER, ALONE):
                word, in_word = (word ^ entry) * _ODD, True
                recent = (recent << uint64(8)) + entry  # which forgets a character after eight more
                cut = kind == ALONE or (run > LONG_WORD and _scrambled(recent) & uint64(3) == 0)
        if words < GRAM:  # no 5-gram to compare, and "1 + 1" is not "1 - 1"
            _lower(least, factors, _spelling(data, offsets[text], end, table))
        for slot in range(len(least)):
            slots[text, slot] = uint64(least[slot]) * _ODD >> uint64(48)
