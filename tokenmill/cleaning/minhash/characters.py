"""What each character is to a word. Classes are those of Unicode 3.2, which every Python holds unchanged."""

from unicodedata import ucd_3_2_0 as unicode

import numpy as np

from tokenmill.cleaning.scripts import APOSTROPHES, UNSPACED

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
    """Filled as characters are met, since the whole of it would take seconds."""
    points = np.flatnonzero(present)
    for point in points[_table[points] == 0].tolist():
        _table[point] = ord(_folded(chr(point))) << KIND_BITS | _kind(chr(point))
    return _table
