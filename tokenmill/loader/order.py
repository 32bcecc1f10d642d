"""Map a count of windows to a token position.

It depends on neither batch size nor world size, which is why one integer resumes a run.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tokenmill.storage.pinned import Array

_ROUNDS = 8
_GOLDEN = np.uint64(0x9E3779B97F4A7C15)
_ONE = np.uint64(1)
_KEY_OFFSETS = np.arange(_ROUNDS // 2, dtype=np.uint64) * _GOLDEN  # one for each pair of rounds


def _scramble(values: Array) -> Array:
    """Apply SplitMix64's output function."""
    values = values + _GOLDEN
    values ^= values >> 30
    values *= 0xBF58476D1CE4E5B9
    values ^= values >> 27
    values *= 0x94D049BB133111EB
    values ^= values >> 31
    return values


def hashed(seed: int, *words: Any) -> Array:
    """Hash the seed with integer arrays, element by element, to 64 bits."""
    state = _scramble(np.array([seed % 2**64], np.uint64))
    for word in words:
        state = _scramble(state ^ np.asarray(word).astype(np.uint64))
    return state


def permuted(indices: Array, sizes: Any, keys: Array, *, inverse: bool = False) -> Array:
    """Return each index's image under the permutation of `range(size)` that its key picks.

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


ORDERS = ("curriculum", "stages", "sequential", "shuffled", "random")

# A block is a small share of its stage, so that an order inside the stage survives the shuffle.
_BLOCKS_PER_STAGE = 64
_MIN_BLOCK_WINDOWS = 16
_MAX_BLOCK_TOKENS = 1 << 22


class WindowOrder:
    """Windows over `stretches`, the token ranges that no window may leave.

    `stage_starts` are token positions in the first stretch. A packed window is one row and needs no
    token after it. With `tails`, what is left of each stretch is a short window at the epoch's end.
    With `max_seq_len`, the order is one of windows of that length, each served in pieces of `seq_len`.
    """

    def __init__(
        self,
        stretches: Sequence[tuple[int, int]],
        stage_starts: Sequence[int],
        *,
        name: str,
        seq_len: int,
        seed: int,
        packed: bool,
        tails: bool = False,
        max_seq_len: int | None = None,
    ) -> None:
        self.name, self._seq_len, self._seed, self._packed = name, seq_len, seed, packed
        self._long = long = max_seq_len or seq_len
        self._pieces = long // seq_len
        self._firsts, self._ends = np.array(stretches, np.int64).reshape(-1, 2).T
        #: The tokens that a whole window reads.
        self.width = seq_len + (not packed)
        spare = self._ends - self._firsts - long - (not packed)
        whole = np.maximum(spare // long + 1, 0)
        self._window_edges = np.cumsum([0, *whole])
        self._offset_edges = np.cumsum([0, *np.maximum(spare + 1, 0)])
        self._whole, rests = int(self._window_edges[-1]), self._firsts + whole * long
        self._tails = rests[(self._ends - rests > 1) & tails]
        #: Windows in an epoch.
        self.windows = (self._whole + len(self._tails)) * self._pieces
        self._stage_firsts = [-(-start // long) for start in stage_starts] or [0]
        #: The first window of each stage.
        self.stage_windows = [first * self._pieces for first in self._stage_firsts]
        # The last window of a stage reads on into the next, so it stays last. The shuffle of the others
        # depends on the edges of their own stage alone: a build with other later stages has the same order.
        stage_ends = [window - (not packed) for window in self._stage_firsts[1:]] + [self._whole]
        self._shuffled = np.maximum(np.array(stage_ends) - self._stage_firsts, 0)
        most = max(_MAX_BLOCK_TOKENS // long, _MIN_BLOCK_WINDOWS)
        blocks = np.clip(self._shuffled // _BLOCKS_PER_STAGE, _MIN_BLOCK_WINDOWS, most).tolist()
        self._block = np.array([1 << size.bit_length() - 1 for size in blocks])  # quickest to permute
        if name == "stages":
            self._block = np.maximum(self._shuffled, 1)

    def starts(self, counts: Array) -> Array:
        """Return the first token of the window that comes after each count of windows."""
        counts, pieces = np.divmod(counts, self._pieces)
        if self.name == "random" and not self._packed and self._whole:
            starts = self._locate(self._draw(counts, self._offset_edges[-1]), self._offset_edges, 1)
            return starts + pieces * self._seq_len
        epochs, windows = np.divmod(counts, per_epoch := self.windows // self._pieces)
        windows = self._draw(counts, per_epoch) if self.name == "random" else self._shuffle(windows, epochs)
        starts, whole = np.empty_like(windows), windows < self._whole
        starts[whole] = self._locate(windows[whole], self._window_edges, self._long)
        starts[~whole] = self._tails[windows[~whole] - self._whole]
        # A piece past the end of a tail is padding.
        return np.minimum(starts + pieces * self._seq_len, self._ends[self._stretch_of(starts)] - 1)

    def _stretch_of(self, starts: Array) -> Array:
        return np.searchsorted(self._firsts, starts, side="right") - 1

    def widths(self, starts: Array) -> Array:
        """Return the tokens that each window reads: fewer in a tail, or in the rest of one that was begun."""
        stretch = self._stretch_of(starts)
        begun = 0 if self.name == "random" else (starts - self._firsts[stretch]) % self._seq_len
        return np.minimum(self.width - begun, self._ends[stretch] - starts)

    def counts(self, windows: Array, epochs: Array | int) -> Array:
        """Count the windows that come before each of these, earlier epochs included. It does not work for "random"."""
        epochs, (long, pieces) = np.broadcast_to(epochs, windows.shape), np.divmod(windows, self._pieces)
        return epochs * self.windows + self._shuffle(long, epochs, inverse=True) * self._pieces + pieces

    def touching(self, starts: Array, ends: Array) -> tuple[Array, Array]:
        """Return, for each token range, the range of windows that read any of it. There must be one stretch."""
        starts, ends = starts - self._firsts[0], ends - self._firsts[0]
        lows = np.clip((starts - self.width) // self._seq_len + 1, 0, self.windows)
        return lows, np.clip(-(-ends // self._seq_len), lows, self.windows)

    def _shuffle(self, windows: Array, epochs: Array, inverse: bool = False) -> Array:
        moved, whole = windows.copy(), windows < self._whole
        if self.name == "shuffled" and self._whole:
            moved[whole] = permuted(windows[whole], self._whole, hashed(self._seed, 1, epochs[whole]), inverse=inverse)
        elif self.name != "sequential":
            moved[whole] = self._shuffle_blocks(windows[whole], epochs[whole], inverse)
        return moved

    def _draw(self, counts: Array, choices: int) -> Array:
        return (hashed(self._seed, 2, counts) % np.uint64(choices)).astype(np.int64)

    def _locate(self, choices: Array, edges: Array, stride: int) -> Array:
        stretch = np.searchsorted(edges, choices, side="right") - 1
        return self._firsts[stretch] + (choices - edges[stretch]) * stride

    def _shuffle_blocks(self, windows: Array, epochs: Array, inverse: bool) -> Array:
        firsts = np.array(self._stage_firsts)
        stage = np.searchsorted(firsts, windows, side="right") - 1
        inside = windows - firsts[stage]
        place = inside % self._block[stage]
        size = np.minimum(self._block[stage], self._shuffled[stage] - (inside - place))
        moved = np.flatnonzero(place < size)  # all but each stage's last window
        block_first = (windows - place)[moved]
        keys = hashed(self._seed, 4 if self.name == "stages" else 3, epochs[moved], block_first)
        shuffled = windows.copy()
        shuffled[moved] = block_first + permuted(place[moved], size[moved], keys, inverse=inverse)
        return shuffled
