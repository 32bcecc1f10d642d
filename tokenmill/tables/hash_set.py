"""An exact set of 128-bit text hashes, in bounded memory at any size."""

from collections.abc import Iterator

import numpy as np

from tokenmill.storage.spill import Spill, Stored

#: Sorted runs merge in memory up to this size, and then go to disk.
RUN_HASHES = 1 << 21
#: A filter in front of the runs on disk turns away most new texts: 95% of them at 50M hashes.
FILTER_BYTES = 1 << 27

Run = tuple[np.ndarray, np.ndarray]  # high and low halves, sorted by the high


def found_at(run: Run, high: np.ndarray, low: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Which of the hashes the run holds, and where. A second round needs two entries that share 64 bits."""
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
        self._on_disk: list[tuple[Stored, Stored]] = []
        self._filter = np.empty(0, np.uint8)

    def __bool__(self) -> bool:
        return bool(self._in_memory or self._on_disk)

    def _bits(self, high: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """From the top bits, so that sorted hashes walk the filter in order."""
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
