"""Seeded choices as functions of an index. Stored loader states depend on every constant here."""

from typing import Any

import numpy as np

from tokenmill.storage.pinned.folder import Array

_ROUNDS = 8
_GOLDEN = np.uint64(0x9E3779B97F4A7C15)
_ONE = np.uint64(1)
_KEY_OFFSETS = np.arange(_ROUNDS // 2, dtype=np.uint64) * _GOLDEN  # one for each pair of rounds


def _scramble(values: Array) -> Array:
    """SplitMix64's output function."""
    values = values + _GOLDEN
    values ^= values >> 30
    values *= 0xBF58476D1CE4E5B9
    values ^= values >> 27
    values *= 0x94D049BB133111EB
    values ^= values >> 31
    return values


def hashed(seed: int, *words: Any) -> Array:
    """A 64-bit hash of the seed and of integer arrays, element by element."""
    state = _scramble(np.array([seed % 2**64], np.uint64))
    for word in words:
        state = _scramble(state ^ np.asarray(word).astype(np.uint64))
    return state


def permuted(indices: Array, sizes: Any, keys: Array, *, inverse: bool = False) -> Array:
    """Each index's image under the permutation of `range(size)` that its key picks.

    A Feistel network permutes the next power of two, and is applied again until the result is in range.
    """
    values = indices.astype(np.uint64)
    limits = np.broadcast_to(sizes, values.shape).astype(np.uint64)
    bits = np.maximum(np.frexp(limits - _ONE)[1], 2).astype(np.uint64)
    todo = np.arange(len(values))
    while len(todo):
        low_bits, first_key = bits[todo] >> _ONE, keys[todo]
        low_mask, high_mask = (_ONE << low_bits) - _ONE, (_ONE << (bits[todo] - low_bits)) - _ONE
        low, high = values[todo] & low_mask, values[todo] >> low_bits
        if inverse:
            for key in (first_key + offset for offset in _KEY_OFFSETS[::-1]):
                low ^= _scramble(high ^ ~key) & low_mask
                high ^= _scramble(low ^ key) & high_mask
        else:
            for key in (first_key + offset for offset in _KEY_OFFSETS):
                high ^= _scramble(low ^ key) & high_mask
                low ^= _scramble(high ^ ~key) & low_mask
        values[todo] = (high << low_bits) | low
        todo = todo[values[todo] >= limits[todo]]
    return values.astype(np.int64)
