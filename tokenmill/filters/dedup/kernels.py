"""The index's loops over single documents."""

import numpy as np
from numpy import uint64

from tokenmill.filters.compiled import kernel, signed

#: An entry is a band's key, and below it the number of a document. Sorted, a key's documents are in the order of claim.
NUMBER_BITS = 26
NUMBER = (1 << NUMBER_BITS) - 1
#: A key proposes only the first documents that had it. Those of one template share keys, and would all be compared.
BUCKET = 8
NO_MATCH = np.iinfo(np.int64).max


@kernel
def band_keys(slots: np.ndarray, width: int) -> np.ndarray:
    """Return a key for each `width` slots of each document, with room for a number below it."""
    keys = np.empty((len(slots), slots.shape[1] // width), uint64)
    for document in range(len(slots)):
        for band in range(keys.shape[1]):
            key = uint64(band + 1) << uint64(16)
            for slot in range(band * width, (band + 1) * width):
                key = (key ^ key >> uint64(32) ^ uint64(slots[document, slot])) * uint64(0x9E3779B97F4A7C15)
            keys[document, band] = key & ~uint64(NUMBER)
    return keys


@kernel
def _bits(entry: uint64, words: int) -> tuple[uint64, uint64]:
    """Pick two bits of one word by the top of the key, so that sorted entries walk the filter in order."""
    key, last = entry >> uint64(NUMBER_BITS), uint64(63)
    word = (entry >> uint64(32)) * uint64(words) >> uint64(32)
    return word, uint64(1) << (key & last) | uint64(1) << (key >> uint64(6) & last)


@kernel
def mark(filter_words: np.ndarray, entries: np.ndarray) -> None:
    for entry in entries:
        word, bits = _bits(entry, len(filter_words))
        filter_words[word] |= bits


@kernel
def marked(filter_words: np.ndarray, entries: np.ndarray) -> np.ndarray:
    found = np.empty(len(entries), np.bool_)
    for at in range(len(entries)):
        word, bits = _bits(entries[at], len(filter_words))
        found[at] = filter_words[word] & bits == bits
    return found


@kernel
def _agreeing(some: np.ndarray, one: int, others: np.ndarray, other: int) -> int:
    count = 0
    for slot in range(some.shape[1]):
        count += some[one, slot] == others[other, slot]
    return count


@kernel
def confirm(
    slots: np.ndarray, claimed: np.ndarray, first: int, pairs: np.ndarray, needed: int, earliest: np.ndarray
) -> None:
    """Compare the signatures of candidate pairs.

    A pair is the number of a claimed document, and below it a row of `slots`. `claimed` is numbered from `first`.
    """
    for pair in pairs:
        number, row = pair >> NUMBER_BITS, pair & NUMBER
        if number < earliest[row] and _agreeing(slots, row, claimed, number - first) >= needed:
            earliest[row] = number


@kernel
def match_within(
    slots: np.ndarray, keys: np.ndarray, room: np.ndarray, first: int, needed: int, earliest: np.ndarray
) -> None:
    """Compare those with no match yet to the new ones before them, which are numbered from `first`.

    `room` is what each key's bucket has left after the documents that were claimed earlier.
    """
    size = 4
    while size < 3 * keys.size:
        size *= 2
    table, rows = np.empty(size, uint64), np.empty(len(slots), np.int64)
    for at in range(size):
        table[at] = 0
    new = 0
    for row in range(len(slots)):
        if earliest[row] != NO_MATCH:
            continue
        for claiming in (False, True):
            for band in range(keys.shape[1]):
                key, left = keys[row, band], signed(room[row, band])
                at = signed(key >> uint64(NUMBER_BITS)) & size - 1
                while left and table[at]:
                    if table[at] & ~uint64(NUMBER) == key:
                        left, other = left - 1, signed(table[at] & uint64(NUMBER)) - 1
                        if (
                            not claiming
                            and first + other < earliest[row]
                            and _agreeing(slots, row, slots, rows[other]) >= needed
                        ):
                            earliest[row] = first + other
                    at = at + 1 & size - 1
                if claiming and left:
                    table[at] = key | uint64(new + 1)
            if earliest[row] != NO_MATCH:
                break
        else:
            rows[new], new = row, new + 1
