"""Count a text's lines, and the lines and runs of words that it repeats."""

import numpy as np

from tokenmill.filters.compiled import kernel, signed, unsigned
from tokenmill.filters.quality.counts import DOT, ELLIPSIS, NEWLINE, PRIME, SEED, SPACE, STOP, chained
from tokenmill.recipe.quality import SHORT_LINE

_HASH, _BULLET, _HYPHEN = map(ord, "#•-")


@kernel
def count_marks(points: np.ndarray, bounds: np.ndarray, counts: np.ndarray) -> None:
    for text in range(len(counts)):
        own = points[bounds[text] : bounds[text + 1]]
        hashes = ellipses = triples = 0
        for at in range(len(own)):
            hashes += own[at] == _HASH
            ellipses += own[at] == ELLIPSIS
        for at in range(len(own) - 2):
            triples += (own[at] == DOT) & (own[at + 1] == DOT) & (own[at + 2] == DOT)
        if triples:  # they may overlap
            dots = 0
            for at in range(len(own)):
                dots = dots + 1 if own[at] == DOT else 0
                if dots == 3:
                    dots, ellipses = 0, ellipses + 1
        counts[text].hashes, counts[text].ellipses = hashes, ellipses


@kernel
def count_lines(
    points: np.ndarray,
    kinds: np.ndarray,
    bounds: np.ndarray,
    hashes: np.ndarray,
    sizes: np.ndarray,
    blank: np.ndarray,
    listed: np.ndarray,
    counts: np.ndarray,
) -> None:
    """Count each text's lines, and list the blocks: in row 0 of each array the lines, and in row 1 the paragraphs.

    One line break or more parts two lines. Two or more part two paragraphs of the text without its outer space.
    """
    lines = paragraphs = 0
    for text in range(len(counts)):
        own, at, end = counts[text], bounds[text], bounds[text + 1] - 1
        own.chars, listed[0, text], listed[1, text] = end - at, lines, paragraphs
        opening, closing, follows = at, end, False
        while opening < end and kinds[opening] & SPACE:
            opening += 1
        while opening < closing and kinds[closing - 1] & SPACE:
            closing -= 1
        while at <= end:
            start, value = at, SEED
            while points[unsigned(at)] != NEWLINE:
                value = (value ^ points[unsigned(at)]) * PRIME
                at += 1
            own.lines += start < end
            own.breaks += at < end
            first, last = start, at - 1
            while first < at and kinds[unsigned(first)] & SPACE:
                first += 1
            if first < at:
                while kinds[last] & SPACE:
                    last -= 1
                own.written_lines += 1
                own.short_lines += at - start <= SHORT_LINE
                own.punctuated_lines += kinds[at - 1] & STOP != 0
                own.bullet_lines += (points[first] == _BULLET) | (points[first] == _HYPHEN)
                own.ellipsis_lines += points[last] == ELLIPSIS or (
                    last - first >= 2 and points[last] == points[last - 1] == points[last - 2] == DOT
                )
            if start < at or start == bounds[text] or at == end:
                hashes[0, lines], sizes[0, lines], blank[lines] = value, at - start, first == at
                lines += 1
            first, last = max(start, opening), min(at, closing)
            if first < last:
                if last - first < at - start:
                    value = SEED
                    for point in points[first:last]:
                        value = (value ^ point) * PRIME
                if follows:
                    hashes[1, paragraphs - 1] = chained(hashes[1, paragraphs - 1], value)
                    sizes[1, paragraphs - 1] += 1 + last - first
                else:
                    hashes[1, paragraphs], sizes[1, paragraphs] = value, last - first
                    paragraphs += 1
            follows = first < last
            at += 1
    listed[0, len(counts)], listed[1, len(counts)] = lines, paragraphs


LONGEST_TOP = 4
LONGEST_RUN = 10
#: A table has fewer slots than this for each key.
SLOTS = 8

_HALF = unsigned(32)
_EMPTY = 0xFFFFFFFF


@kernel
def _find_firsts(keys: np.ndarray, slots: np.ndarray, firsts: np.ndarray) -> None:
    """Find, for each key, the position of the first that equals it."""
    size = 1
    while size < len(keys) * (SLOTS // 2):
        size *= 2
    for slot in range(size):
        slots[slot] = _EMPTY
    last = unsigned(size - 1)
    for at in range(len(keys)):
        key = keys[at]
        slot = (key ^ key >> _HALF) * PRIME >> _HALF & last
        # An empty slot reads as this key's own place, so that only a collision takes a branch.
        first = min(slots[slot], unsigned(at))
        while keys[first] != key:
            slot = slot + unsigned(1) & last
            first = min(slots[slot], unsigned(at))
        slots[slot] = firsts[at] = first


@kernel
def count_repeated_blocks(
    hashes: np.ndarray,
    sizes: np.ndarray,
    blank: np.ndarray,
    listed: np.ndarray,
    slots: np.ndarray,
    firsts: np.ndarray,
    repeated: np.ndarray,
) -> None:
    """Count each text's blocks that repeat an earlier one, their characters, and those of the ones not blank."""
    for text in range(len(listed) - 1):
        start, end = listed[text], listed[text + 1]
        _find_firsts(hashes[start:end], slots, firsts)
        for at in range(start, end):
            if firsts[at - start] != at - start:
                repeated[text, 0] += 1
                repeated[text, 1] += sizes[at]
                repeated[text, 2] += 0 if blank[at] else sizes[at]


@kernel
def count_repeated_runs(
    hashes: np.ndarray,
    sizes: np.ndarray,
    listed: np.ndarray,
    slots: np.ndarray,
    firsts: np.ndarray,
    places: np.ndarray,
    keys: np.ndarray,
    times: np.ndarray,
    chars: np.ndarray,
) -> None:
    """Count the characters in repeated runs of words.

    `chars[text, n]`: up to LONGEST_TOP, those of the commonest run of n words; above it, those of repeated runs.

    A run can only repeat if the two shorter runs inside it do, so each length looks at few of the places.
    """
    for text in range(len(listed) - 1):
        start, end = listed[text], listed[text + 1]
        count = max(end - start - 1, 0)
        for at in range(count):
            places[at] = start + at
            keys[at] = chained(hashes[unsigned(start + at)], hashes[unsigned(start + at + 1)])
        for n in range(2, min(LONGEST_RUN, end - start) + 1):
            _find_firsts(keys[:count], slots, firsts)
            for at in range(count):
                times[at] = 0
            if n > LONGEST_TOP:
                free = 0  # a word is counted once, so the runs that start inside a repeat are passed over
                for at in range(count):
                    if places[at] < free:
                        continue
                    if times[firsts[at]]:
                        free = signed(places[at]) + n
                        for word in range(free - n, free):
                            chars[text, n] += sizes[word]
                    times[firsts[at]] = 1
                for at in range(count):
                    times[at] = 0
            for at in range(count):
                times[firsts[at]] += 1
            if n <= LONGEST_TOP:
                most, place = 1, start
                for at in range(count):
                    if times[at] > most:
                        most, place = signed(times[at]), signed(places[at])
                chars[text, n] = most * (n - 1)
                for word in range(place, place + n):
                    chars[text, n] += most * sizes[word]
            kept = 0
            for at in range(count - 1):
                one, other, place = firsts[at], firsts[at + 1], signed(places[at])
                again = (times[one] > 1) & (times[other] > 1) & (places[at + 1] == place + 1)
                places[unsigned(kept)], keys[unsigned(kept)] = place, unsigned(one) << _HALF | other
                kept += again
            count = kept
