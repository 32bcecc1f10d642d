"""Count a text's lines by how they begin and end, and list its lines and paragraphs."""

import numpy as np

from tokenmill.cleaning.compiled import kernel
from tokenmill.cleaning.kernels.characters import DOT, ELLIPSIS, NEWLINE, SPACE, STOP
from tokenmill.cleaning.kernels.counts import PRIME, SEED
from tokenmill.recipe.quality import SHORT_LINE

_HASH, _BULLET, _HYPHEN = map(ord, "#•-")


@kernel
def count_lines(points: np.ndarray, kinds: np.ndarray, bounds: np.ndarray, counts: np.ndarray) -> None:
    for text in range(len(counts)):
        own, at, end = counts[text], bounds[text], bounds[text + 1] - 1
        own.chars = end - at
        hashes = ellipses = dots = 0
        while at < end:
            start = at
            while points[at] != NEWLINE:
                dots = dots % 3 + 1 if points[at] == DOT else 0
                ellipses += (dots == 3) + (points[at] == ELLIPSIS)
                hashes += points[at] == _HASH
                at += 1
            dots = 0
            own.lines += 1
            own.breaks += at < end
            first, last = start, at - 1
            while first < at and kinds[first] & SPACE:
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
            at += 1
        own.hashes, own.ellipses = hashes, ellipses


@kernel
def list_blocks(
    points: np.ndarray,
    kinds: np.ndarray,
    bounds: np.ndarray,
    breaks: int,
    hashes: np.ndarray,
    sizes: np.ndarray,
    blank: np.ndarray,
    listed: np.ndarray,
) -> None:
    """What stands between runs of at least `breaks` line breaks: 1 gives lines, and 2 paragraphs."""
    count = 0
    for text in range(len(bounds) - 1):
        listed[text] = count
        at, end = bounds[text], bounds[text + 1] - 1
        if breaks > 1:
            while at < end and kinds[at] & SPACE:
                at += 1
            while at < end and kinds[end - 1] & SPACE:
                end -= 1
        while True:
            start, value, spaces = at, SEED, SPACE
            while at < end and (points[at] != NEWLINE or points[at + breaks - 1] != NEWLINE):
                value = (value ^ points[at]) * PRIME
                spaces &= kinds[at]
                at += 1
            hashes[count], sizes[count], blank[count] = value, at - start, spaces
            count += 1
            if at == end:
                break
            while at < end and points[at] == NEWLINE:
                at += 1
    listed[len(bounds) - 1] = count
