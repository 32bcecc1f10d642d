"""Cut texts into words and punctuation marks, much as a tokenizer for English does, and count them.

The thresholds were tuned on such words: with white space alone as the separator, a fifth of the verdicts change.
"""

import numpy as np

from tokenmill.filters.compiled import kernel, signed, unsigned
from tokenmill.filters.quality.counts import (
    DASH,
    DIGIT,
    DOT,
    EDGE,
    ELLIPSIS,
    LETTER,
    LINK,
    LOWER,
    PICTURE,
    PRIME,
    QUOTE,
    SEED,
    SIGN,
    SOLID,
    SPACE,
    UPPER,
    hashes_of,
)
from tokenmill.recipe.quality import STOP_WORDS

#: Set among a character's kinds, where a piece starts with no space before it.
CUT = 1 << 15

_PLUS, _HYPHEN, _COMMA, _SLASH, _STAR, _CARET, _PERCENT, _UNDERSCORE, _AT = map(ord, "+-,/*^%_@")
_APOSTROPHE, _CURLY, _N, _T = map(ord, "'’nt")
_STOP_WORDS = hashes_of(list(STOP_WORDS))
_CLITICS = hashes_of(["s", "S", "d", "m", "ll", "re", "ve"])
_TITLES = "Mr Mrs Ms Dr Prof St Mt Jr Gen Gov Sen Rep Rev Messrs Co Corp Inc Ltd Bros vs e.g i.e a.m p.m"
_ABBREVIATIONS = hashes_of(f"{_TITLES} Jan Feb Mar Apr Jun Jul Aug Sep Sept Oct Nov Dec".split())


@kernel
def _is_among(points: np.ndarray, start: int, end: int, hashes: np.ndarray) -> bool:
    value = SEED
    for at in range(start, end):
        value = (value ^ points[at]) * PRIME
    found = False
    for index in range(len(hashes)):
        found |= value == hashes[index]
    return found


@kernel
def _peel(points: np.ndarray, kinds: np.ndarray, start: int, end: int) -> tuple[int, int]:
    """Cut the marks off both ends of what stands between two spaces. Gives what is left."""
    while end - start > 1:
        if points[start] == DOT and points[start + 1] == DOT:
            while points[start] == DOT:
                start += 1
        elif kinds[start] & (EDGE | SIGN) or (points[start] == _PLUS and not kinds[start + 1] & DIGIT):
            start += 1
        else:
            break
        kinds[start] |= CUT
    while end - start > 1:
        last, before = end - 1, kinds[end - 2]
        if points[last] == DOT:
            if points[last - 1] == DOT:
                while last > start and points[last - 1] == DOT:
                    last -= 1
            elif before & UPPER:
                if last - start < 2 or not kinds[last - 2] & UPPER:
                    break
            elif before & LOWER:
                if last - start == 1 or (last - start < 7 and _is_among(points, start, last, _ABBREVIATIONS)):
                    break
            elif not before & (DIGIT | EDGE | DASH) and points[last - 1] != _PLUS and points[last - 1] != _PERCENT:
                break
        elif not (kinds[last] & EDGE or (before & DIGIT and (kinds[last] & SIGN or points[last] == _PLUS))):
            mark = last - 1 if before & QUOTE else last - 2
            if mark <= start or (points[mark] != _APOSTROPHE and points[mark] != _CURLY):
                break
            if points[mark + 1] == _T and points[mark - 1] == _N:
                last = mark - 1
            elif _is_among(points, mark + 1, end, _CLITICS):
                last = mark
            else:
                break
        end = last
        kinds[end] |= CUT
    return start, end


@kernel
def _is_address(points: np.ndarray, kinds: np.ndarray, start: int, end: int) -> bool:
    """Recognise a URL, an email address or a dotted name. Up to its path, it ends in a dot and lower-case letters."""
    ending = -1
    for at in range(start, end):
        point = points[at]
        if point == _SLASH:
            if ending >= 2:
                return True
            return at > start and kinds[at - 1] & LINK != 0 and points[at + 1] == _SLASH
        if point == DOT:
            if at == start or points[at - 1] == DOT:
                return False
            ending = 0
        elif kinds[at] & LOWER:
            ending += ending >= 0
        elif kinds[at] & (LETTER | DIGIT | DASH | LINK) or point in (_AT, _UNDERSCORE):
            ending = -1
        else:
            return False
    return ending >= 2


@kernel
def _cut_inside(points: np.ndarray, kinds: np.ndarray, start: int, end: int) -> None:
    at = start + 1
    while at < end:
        point, kind, before, stop = points[at], kinds[at], kinds[at - 1], at + 1
        if kind & (LETTER | DIGIT):
            at = stop
            continue
        if point == DOT or kind & DASH:
            while stop < end and points[stop] == point:
                stop += 1
        after = kinds[stop] if stop < end else np.uint16(0)
        if kind & PICTURE or point == ELLIPSIS:
            apart = True
        elif point == DOT:
            apart = stop - at > 1 or (before & (LOWER | QUOTE) != 0 and after & (UPPER | QUOTE) != 0)
        elif after & LETTER:
            joined = kind & (DASH | LINK) != 0 and before & (LETTER | DIGIT) != 0
            apart = joined or (point == _COMMA and before & LETTER != 0)
        else:
            operator = point in (_PLUS, _HYPHEN, _STAR, _CARET)
            apart = operator and before & DIGIT != 0 and after & DIGIT != 0
        if apart:
            kinds[at] |= CUT
            kinds[stop] |= CUT
        at = stop


@kernel
def cut_words(points: np.ndarray, kinds: np.ndarray, starts: np.ndarray) -> None:
    """Find where the words start.

    Most words are letters alone. The others are listed first, with no branch for the processor to mispredict.
    """
    count = start = 0
    letters = True
    for at in range(len(kinds)):
        space = kinds[at] & SPACE != 0
        starts[unsigned(count)] = start
        count += space & (not letters) & (at - start > 1)
        start += space * (at + 1 - start)
        letters = space | (letters & (kinds[at] & LETTER != 0))
    for first in starts[:count]:
        end = start = signed(first)
        while not kinds[unsigned(end)] & SPACE:
            end += 1
        start, end = _peel(points, kinds, start, end)
        shared = LETTER
        for at in range(start, end):
            shared &= kinds[unsigned(at)]
        if not shared and end - start > 1 and not _is_address(points, kinds, start, end):
            _cut_inside(points, kinds, start, end)


@kernel
def count_words(
    points: np.ndarray,
    kinds: np.ndarray,
    bounds: np.ndarray,
    hashes: np.ndarray,
    sizes: np.ndarray,
    held: np.ndarray,
    counts: np.ndarray,
) -> None:
    """Count each text's words, and list every piece's hash, size and kinds of character."""
    listed = 0
    for text in range(len(counts)):
        first, value, size, seen = listed, SEED, 0, 0
        for at in range(unsigned(bounds[text]), unsigned(bounds[text + 1] - 1)):
            kind, place = kinds[at], unsigned(listed)
            value, size, seen = (value ^ points[at]) * PRIME, size + 1, seen | kind
            hashes[place], sizes[place], held[place] = value, size, seen
            inside, goes_on = kind & SPACE == 0, kinds[at + unsigned(1)] & (SPACE | CUT) == 0
            listed += inside & (not goes_on)
            kept = -signed(inside & goes_on)
            value, size, seen = value & unsigned(kept), size & kept, seen & kept
            value |= SEED & ~unsigned(kept)
        words = word_chars = alphabetic = stop_words = 0
        for place in range(unsigned(first), unsigned(listed)):
            solid = held[place] & SOLID != 0
            words += solid
            word_chars += solid * sizes[place]
            alphabetic += held[place] & LETTER != 0
        for index in range(len(_STOP_WORDS)):
            for place in range(unsigned(first), unsigned(listed)):
                if hashes[place] == _STOP_WORDS[index]:
                    stop_words |= 1 << index
                    break
        own = counts[text]
        own.pieces, own.words, own.word_chars = listed - first, words, word_chars
        own.alphabetic, own.stop_words = alphabetic, stop_words
