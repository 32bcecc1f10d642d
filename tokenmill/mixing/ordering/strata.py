"""Shuffle documents so that any stretch of them holds each region of their source in its share of tokens.

A plain shuffle misses by many points where documents are long. Here neighbours in the source form
strata, and the strata are merged so that each advances evenly through its tokens.
"""

from itertools import pairwise

import numpy as np

from tokenmill.mixing.tables.hashing import permutation, scramble

#: With more documents than this, a plain shuffle is even enough.
MOST_DOCUMENTS = 1 << 17
#: Strata are merged this many at a time. A small sample then takes a fair amount from each group of
#: them, even where one stratum's next document is too long to fit.
FAN_IN = 8
LEAST_STRATUM = 16


def _merged(order: np.ndarray, lengths: np.ndarray, strata: np.ndarray) -> np.ndarray:
    """Sort by how far each document's middle lies through its stratum, taken in this order."""
    sizes, own = lengths[order].astype(np.int64), strata[order]
    grouped, totals = np.argsort(own, kind="stable"), np.bincount(own, sizes)
    middles = np.empty(len(order))
    middles[grouped] = np.cumsum(sizes[grouped]) - sizes[grouped] / 2
    return order[np.argsort((middles - (np.cumsum(totals) - totals)[own]) / totals[own], kind="stable")]


def stratified_order(lengths: np.ndarray, luck: np.ndarray) -> np.ndarray:
    """Return a permutation of documents that are given in the source's order, each with a random number."""
    order, count = np.argsort(luck, kind="stable"), len(luck)
    strata = next((each for each in (FAN_IN**2, FAN_IN) if count >= each * LEAST_STRATUM), 1)
    if strata == 1:
        return order
    # A stratum ends at a document that its luck picks, so that removing another moves no border.
    blocks = pairwise((np.arange(strata) * count // (strata - 1)).tolist())
    borders = [start + int(luck[start:end].argmax()) for start, end in blocks]
    numbers = np.searchsorted(borders, np.arange(count), "right").astype(np.uint8)
    order = _merged(order, lengths, numbers)
    return _merged(order, lengths, numbers // FAN_IN) if strata > FAN_IN else order


def shuffled_order(lengths: np.ndarray, seed: int) -> np.ndarray:
    """Return a seeded permutation of documents that are given in the source's order."""
    if len(lengths) > MOST_DOCUMENTS:
        return permutation(len(lengths), seed)
    return stratified_order(lengths, scramble(np.arange(len(lengths), dtype=np.uint64), seed))
