"""The tables that the kernels share: what they count, and the class of each character."""

from functools import cache
from unicodedata import ucd_3_2_0  # frozen, where `str.isalpha` and its kin change with each Python

import numpy as np

from tokenmill.filters.compiled import kernel, unsigned

COUNTS = np.dtype(
    [
        (name, np.int64)
        for name in (
            "chars",
            "pieces",  # words and punctuation marks
            "words",
            "word_chars",
            "alphabetic",
            "stop_words",  # a bit for each
            "hashes",
            "ellipses",
            "breaks",
            "lines",
            "bullet_lines",
            "ellipsis_lines",
            "written_lines",  # not blank
            "punctuated_lines",
            "short_lines",
        )
    ]
)

#: A hash starts at SEED, and takes in a character as `(hash ^ point) * PRIME`.
SEED = np.uint64(0xCBF29CE484222325)
PRIME = np.uint64(0x9E3779B97F4A7C15)


@kernel
def chained(first: np.uint64, second: np.uint64) -> np.uint64:
    """Combine two hashes, in order."""
    return (first ^ first >> np.uint64(32)) * PRIME + second


def hashes_of(words: list[str]) -> np.ndarray:
    hashes = []
    for word in words:
        value = int(SEED)
        for character in word:
            value = (value ^ ord(character)) * int(PRIME) % 2**64
        hashes.append(value)
    return np.array(hashes, np.uint64)


SPACE = 1 << 0
LETTER = 1 << 1
UPPER = 1 << 2
LOWER = 1 << 3  # or a letter of a script that has no case
DIGIT = 1 << 4
SOLID = 1 << 5  # not punctuation
QUOTE = 1 << 6
EDGE = 1 << 7  # comes off either end of a word
SIGN = 1 << 8  # comes off the start of a word, and the end of a number
PICTURE = 1 << 9  # always stands alone
DASH = 1 << 10
LINK = 1 << 11  # parts the words on its two sides
STOP = 1 << 12  # ends a sentence

NEWLINE, RETURN, DOT, ELLIPSIS = map(ord, "\n\r.…")

_POINTS = 1 << 21
_CATEGORIES = {
    "Lu": LETTER | UPPER | SOLID,
    "Lt": LETTER | UPPER | SOLID,
    # Most of what Unicode has added since is letters.
    **dict.fromkeys(("Ll", "Lm", "Lo", "Cn"), LETTER | LOWER | SOLID),
    **dict.fromkeys(("Pc", "Pd", "Ps", "Pe", "Pi", "Pf", "Po", "Cc"), 0),
    "Sc": SIGN | SOLID,
    "So": PICTURE | EDGE | SOLID,
}
_MEMBERS = {
    SPACE: "\t\n\v\f\r\x1c\x1d\x1e\x1f \x85\xa0\u1680\u2028\u2029\u202f\u205f\u3000"
    + "".join(map(chr, range(0x2000, 0x200B))),
    DIGIT: "0123456789",
    QUOTE | EDGE: "\"'`´‘’‚“”„«»「」『』《》〈〉【】〔〕（）",
    EDGE: "()[]{}<>,:;!?#&*_…–—¡¿·。、，：；！？～،؛؟۔।",
    SIGN: "%=§",
    DASH: "-~–—",
    LINK: "/:<=>",
    STOP: ".!?‼‽⁇⁈⁉。．！？｡﹒﹖﹗։؟۔܀܁܂।॥၊။።፧፨᙮។៕᠃᠉",
}


@cache
def character_kinds() -> np.ndarray:
    """Return the kind of each code point. It is the same on every machine."""
    kinds = np.full(_POINTS, _CATEGORIES["Lo"], np.uint16)
    kinds[:0x10000] = [_CATEGORIES.get(ucd_3_2_0.category(chr(point)), SOLID) for point in range(0x10000)]
    for first, last in ((0x2600, 0x2767), (0x2B00, 0x2BFF), (0x1F000, 0x1FAFF)):
        kinds[first : last + 1] = _CATEGORIES["So"]
    kinds[0x20A0:0x20D0] = _CATEGORIES["Sc"]
    kinds[[*map(ord, "$+<=>^`|~´～")]] &= ~np.uint16(SOLID)
    for kind, members in _MEMBERS.items():
        kinds[[*map(ord, members)]] |= kind
    kinds[kinds & SPACE > 0] = SPACE
    return kinds


@kernel
def decode(
    data: np.ndarray, offsets: np.ndarray, table: np.ndarray, points: np.ndarray, kinds: np.ndarray, bounds: np.ndarray
) -> None:
    """Decode UTF-8 texts into code points and their kinds.

    CRLF and CR become LF. One more LF closes each text, so that no scan needs to watch for the end.
    """
    size = 0
    for text in range(len(offsets) - 1):
        bounds[text] = size
        point = more = 0
        for byte in data[offsets[text] : offsets[text + 1]]:
            if RETURN < byte < 0x80:
                point = byte
            elif byte >= 0xC0:
                more = 1 + (byte >= 0xE0) + (byte >= 0xF0)
                point = byte & 0x3F >> more
                continue
            elif byte >= 0x80:
                point, more = (point << 6 | byte & 0x3F) & _POINTS - 1, more - 1
                if more:
                    continue
            elif byte == NEWLINE and point == RETURN:
                point = NEWLINE
                continue
            else:
                point = byte
            points[unsigned(size)] = NEWLINE if point == RETURN else point
            kinds[unsigned(size)] = table[unsigned(point)]
            size += 1
        points[size], kinds[size] = NEWLINE, SPACE
        size += 1
    bounds[len(offsets) - 1] = size
