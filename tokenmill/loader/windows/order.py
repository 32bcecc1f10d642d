"""The sequence of windows: a function from a count of windows to a token position. No I/O.

It depends on neither batch size nor world size, which is why one integer resumes a run.
"""

from collections.abc import Sequence

import numpy as np

from tokenmill.loader.windows.shuffle import hashed, permuted
from tokenmill.storage.pinned.folder import Array

ORDERS = ("curriculum", "stages", "sequential", "shuffled", "random")

# A block is a small share of its stage, so that an order inside the stage survives the shuffle.
_BLOCKS_PER_STAGE = 64
_MIN_BLOCK_WINDOWS = 16
_MAX_BLOCK_TOKENS = 1 << 22


class WindowOrder:
    """Windows over `stretches`, the token ranges that no window may leave.

    `stage_starts` are token positions in the first stretch. A packed window is one row and needs no
    token after it. With `short`, a lone stretch too small for a window still gives one.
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
        short: bool,
    ) -> None:
        self.name = name
        self._seq_len, self._seed, self._packed = seq_len, seed, packed
        self._firsts, ends = np.array(stretches, np.int64).reshape(-1, 2).T
        lengths = ends - self._firsts
        #: The tokens that each window reads.
        self.width = seq_len if packed else seq_len + 1
        if short and len(lengths) == 1 and 2 <= lengths[0] < self.width:
            self.width = int(lengths[0])
        spare = lengths - self.width
        self._window_edges = np.cumsum([0, *np.maximum(spare // seq_len + 1, 0)])
        self._offset_edges = np.cumsum([0, *np.maximum(spare + 1, 0)])
        #: Windows in an epoch.
        self.windows = int(self._window_edges[-1])
        #: The first window of each stage.
        self.stage_windows = [-(-start // seq_len) for start in stage_starts] or [0]
        # The last window of a stage reads on into the next, so it stays last. The shuffle of the others
        # depends on the edges of their own stage alone: a build with other later stages has the same order.
        stage_ends = [window - (not packed) for window in self.stage_windows[1:]] + [self.windows]
        self._shuffled = np.maximum(np.array(stage_ends) - self.stage_windows, 0)
        most = max(_MAX_BLOCK_TOKENS // seq_len, _MIN_BLOCK_WINDOWS)
        blocks = np.clip(self._shuffled // _BLOCKS_PER_STAGE, _MIN_BLOCK_WINDOWS, most).tolist()
        self._block = np.array([1 << size.bit_length() - 1 for size in blocks])  # quickest to permute
        if name == "stages":
            self._block = np.maximum(self._shuffled, 1)

    def starts(self, counts: Array) -> Array:
        """The first token of the window that comes after each count of windows."""
        if self.name == "random" and not self._packed:
            return self._locate(self._draw(counts, self._offset_edges[-1]), self._offset_edges, 1)
        epochs, windows = np.divmod(counts, self.windows)
        windows = self._draw(counts, self.windows) if self.name == "random" else self._shuffle(windows, epochs)
        return self._locate(windows, self._window_edges, self._seq_len)

    def counts(self, windows: Array, epochs: Array | int) -> Array:
        """How many windows come before each of these in its epoch, earlier epochs included. Not for "random"."""
        epochs = np.broadcast_to(epochs, windows.shape)
        return epochs * self.windows + self._shuffle(windows, epochs, inverse=True)

    def touching(self, starts: Array, ends: Array) -> tuple[Array, Array]:
        """For each token range, the range of windows that read any of it. There must be one stretch."""
        starts, ends = starts - self._firsts[0], ends - self._firsts[0]
        lows = np.clip((starts - self.width) // self._seq_len + 1, 0, self.windows)
        return lows, np.clip(-(-ends // self._seq_len), lows, self.windows)

    def _shuffle(self, windows: Array, epochs: Array, inverse: bool = False) -> Array:
        if self.name == "shuffled":
            return permuted(windows, self.windows, hashed(self._seed, 1, epochs), inverse=inverse)
        return windows if self.name == "sequential" else self._shuffle_blocks(windows, epochs, inverse)

    def _draw(self, counts: Array, choices: int) -> Array:
        return (hashed(self._seed, 2, counts) % np.uint64(choices)).astype(np.int64)

    def _locate(self, choices: Array, edges: Array, stride: int) -> Array:
        stretch = np.searchsorted(edges, choices, side="right") - 1
        return self._firsts[stretch] + (choices - edges[stretch]) * stride

    def _shuffle_blocks(self, windows: Array, epochs: Array, inverse: bool) -> Array:
        firsts = np.array(self.stage_windows)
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
