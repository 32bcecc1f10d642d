"""Find what a text repeats, from the hashes of its lines, paragraphs or words."""

import numpy as np

from tokenmill.cleaning.compiled import kernel, signed, unsigned
from tokenmill.cleaning.kernels.counts import PRIME, chained

LONGEST_TOP = 4
LONGEST_RUN = 10
#: A table has fewer slots than this for each key.
SLOTS = 8

_HALF = unsigned(32)
_EMPTY = 0xFFFFFFFF


@kernel
def _find_firsts(keys: np.ndarray, slots: np.ndarray, firsts: np.ndarray) -> None:
    """For each key, the place of the first that equals it."""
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
    """For each text: how many blocks repeat an earlier one, their characters, and those of the ones not blank."""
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
    """`chars[text, n]`: up to LONGEST_TOP, those of the commonest run of n words; above it, those of repeated runs.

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
