"""Count a text's lines by how they begin and end, and list its lines and paragraphs."""

import numpy as np

from tokenmill.cleaning.compiled import kernel, unsigned
from tokenmill.cleaning.kernels.characters import DOT, ELLIPSIS, NEWLINE, SPACE, STOP
from tokenmill.cleaning.kernels.counts import PRIME, SEED, chained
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
    """Also lists the blocks: in row 0 of each array the lines, and in row 1 the paragraphs.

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
