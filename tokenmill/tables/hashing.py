"""The cache of parts: tokenized units, each with a receipt that vouches for it.

`KEY.part` holds the tokens, then the index: for each document its text's hash, its origin, its place, its length
and its file, column after column. The index can be read without the tokens. `KEY.notes` holds its notes, and
`KEY.receipt` the receipt, written last.
"""

import numpy as np

#: A text's 128-bit hash.
HASH = np.dtype([("high", "<u8"), ("low", "<u8")])


def scramble(values: np.ndarray, salt: int) -> np.ndarray:
    """SplitMix64's finaliser: one-to-one on uint64, so distinct values never tie."""
    mixed = values * np.uint64(0x9E3779B97F4A7C15) + np.uint64(salt)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        mixed ^= mixed >> np.uint64(shift)
        mixed *= np.uint64(factor)
    return mixed ^ (mixed >> np.uint64(31))


def permutation(count: int, salt: int) -> np.ndarray:
    """Each index rides in the low bits of its own key, since sorting values is far quicker than `argsort`."""
    indices, mask = np.arange(count, dtype=np.uint64), np.uint64((1 << count.bit_length()) - 1)
    keys = scramble(indices, salt) & ~mask | indices
    keys.sort()
    return (keys & mask).view(np.int64)


def widened(values: np.ndarray, kind: int = 0) -> np.ndarray:
    """Turn 64-bit hashes into records of `HASH`, with the kind as their low half."""
    hashes = np.empty(len(values), HASH)
    hashes["high"], hashes["low"] = values, kind
    return hashes


def repeats(hashes: np.ndarray) -> np.ndarray:
    """Which hashes equal an earlier one."""
    repeated = np.zeros(len(hashes), bool)
    highs = np.sort(hashes["high"])
    suspects = np.flatnonzero(np.isin(hashes["high"], highs[1:][highs[1:] == highs[:-1]]))
    order = suspects[np.lexsort((hashes["low"][suspects], hashes["high"][suspects]))]  # stable
    repeated[order[1:][hashes[order[1:]] == hashes[order[:-1]]]] = True
    return repeated


class DistinctCounter:
    """Estimates the share of repeated texts from the smallest hashes. Exact up to `KEPT` distinct texts."""

    KEPT = 1 << 18  # a standard error of 0.2 points

    def __init__(self) -> None:
        self._smallest = np.empty(0, np.uint64)
        self._waiting: list[np.ndarray] = []
        self._seen = 0

    def add(self, hashes: np.ndarray) -> None:
        self._seen += len(hashes)
        self._keep(hashes["low"])

    def merge(self, other: "DistinctCounter") -> None:
        self._seen += other._seen
        for values in (other._smallest, *other._waiting):
            self._keep(values)

    def _keep(self, values: np.ndarray) -> None:
        self._waiting.append(values[values < self._smallest[-1]] if len(self._smallest) == self.KEPT else values.copy())
        if len(self._waiting) > 1000 or sum(map(len, self._waiting)) >= self.KEPT // 2:
            self._sort_in()

    def _sort_in(self) -> None:
        merged, self._waiting = np.sort(np.concatenate([self._smallest, *self._waiting])), []
        self._smallest = merged[np.append(True, merged[1:] != merged[:-1])[: len(merged)]][: self.KEPT].copy()

    def duplicate_rate(self) -> float:
        self._sort_in()
        distinct = float(len(self._smallest))
        if distinct == self.KEPT:
            distinct = (self.KEPT - 1) * 2.0**64 / float(self._smallest[-1])
        return round(max(1 - distinct / self._seen, 0.0), 4) if self._seen else 0.0
