"""Hash documents' places and texts, and hold a set of 128-bit hashes in bounded memory."""

from collections.abc import Iterator

import numpy as np

from tokenmill.tables.records import Spill, SpilledArray

#: A text's 128-bit hash.
HASH = np.dtype([("high", "<u8"), ("low", "<u8")])


def scramble(values: np.ndarray, salt: int) -> np.ndarray:
    """Apply SplitMix64's finaliser. It is one-to-one on uint64, so distinct values never tie."""
    mixed = values * np.uint64(0x9E3779B97F4A7C15) + np.uint64(salt)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        mixed ^= mixed >> np.uint64(shift)
        mixed *= np.uint64(factor)
    return mixed ^ (mixed >> np.uint64(31))


def permutation(count: int, salt: int) -> np.ndarray:
    """Return a seeded permutation.

    Each index rides in the low bits of its own key, since sorting values is far quicker than `argsort`.
    """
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
    """Tell which hashes equal an earlier one."""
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


#: Sorted runs merge in memory up to this size, and then go to disk.
RUN_HASHES = 1 << 21
#: A filter in front of the runs on disk turns away most new texts: 95% of them at 50M hashes.
FILTER_BYTES = 1 << 27

Run = tuple[np.ndarray, np.ndarray]  # high and low halves, sorted by the high


def found_at(run: Run, high: np.ndarray, low: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield which of the hashes the run holds, and where. A second round needs two entries that share 64 bits."""
    asking, at = np.arange(len(high)), np.searchsorted(run[0], high)
    while len(asking):
        level = (at < len(run[0])) & (run[0].take(at, mode="clip") == high[asking])
        asking, at = asking[level], at[level]
        same = run[1][at] == low[asking]
        yield asking[same], at[same]
        asking, at = asking[~same], at[~same] + 1


def _found(run: Run, high: np.ndarray, low: np.ndarray) -> np.ndarray:
    found = np.zeros(len(high), bool)
    for which, _ in found_at(run, high, low):
        found[which] = True
    return found


def _sorted(high: np.ndarray, low: np.ndarray, stable: bool = False) -> Run:
    order = np.argsort(high, stable=stable)
    return high[order], low[order]


class HashSet:
    def __init__(self, spill: Spill) -> None:
        self._spill = spill
        self._in_memory: list[Run] = []
        self._on_disk: list[tuple[SpilledArray, SpilledArray]] = []
        self._filter = np.empty(0, np.uint8)

    def __bool__(self) -> bool:
        return bool(self._in_memory or self._on_disk)

    def _bits(self, high: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Pick the filter's bits from the top bits, so that sorted hashes walk the filter in order."""
        bit = (high >> np.uint64(62 - FILTER_BYTES.bit_length())).view(np.int64)
        return bit >> 3, np.left_shift(1, bit & 7).astype(np.uint8)

    def add(self, hashes: np.ndarray) -> None:
        if not len(hashes):
            return
        run = _sorted(hashes["high"], hashes["low"])
        while self._in_memory and len(self._in_memory[-1][0]) <= 2 * len(run[0]):
            high, low = map(np.concatenate, zip(self._in_memory.pop(), run, strict=True))
            run = _sorted(high, low, stable=True)  # which merges two sorted runs in one pass
        if len(run[0]) < RUN_HASHES:
            self._in_memory.append(run)
            return
        if not self._on_disk:
            self._filter = np.zeros(FILTER_BYTES, np.uint8)
        np.bitwise_or.at(self._filter, *self._bits(run[0]))
        self._on_disk.append((self._spill.put(run[0]), self._spill.put(run[1])))

    def contains(self, hashes: np.ndarray) -> np.ndarray:
        order = np.argsort(hashes["high"])
        high, low = hashes["high"][order], hashes["low"][order]
        found = np.zeros(len(hashes), bool)
        for run in self._in_memory:
            found |= _found(run, high, low)
        if self._on_disk:
            byte, bit = self._bits(high)
            maybe = np.flatnonzero(self._filter[byte] & bit)
            for highs, lows in self._on_disk if len(maybe) else ():
                found[maybe] |= _found((self._spill.mapped(highs), self._spill.mapped(lows)), high[maybe], low[maybe])
        result = np.empty_like(found)
        result[order] = found
        return result
