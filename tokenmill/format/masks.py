"""Which tokens of a split are trained as targets.

`SPLIT.mask.bin` has a bit for each stored token, by position in the split, across shards. Padding is 0.

    trained = np.unpackbits(np.fromfile("train.mask.bin", np.uint8), count=tokens, bitorder="little")
"""

from copy import copy

import numpy as np

from tokenmill.errors import TokenmillError
from tokenmill.format.files import BuildFiles
from tokenmill.storage.pinned.folder import Array

MASK_SUFFIX = ".mask.bin"


class Masks:
    def __init__(self, build: BuildFiles, split: str) -> None:
        name = build.split_name(split) + MASK_SUFFIX
        self._bytes, self._tokens = build.array(name, np.uint8), build.split(split)["tokens"]
        if len(self._bytes) != -(-self._tokens // 8):
            raise TokenmillError(
                f"{build.url}/{name} has {len(self._bytes):,} bytes, which is not a bit for each of "
                f"{self._tokens:,} tokens. Copy the build again, or rebuild it."
            )

    def _check(self, start: int, end: int) -> None:
        if not 0 <= start <= end <= self._tokens:
            raise IndexError(f"the range {start} to {end} is outside 0 to {self._tokens}")

    def read(self, start: int, end: int) -> Array:
        """For positions `start` to `end`, True where the token is trained."""
        start, end = int(start), int(end)
        self._check(start, end)
        bits = np.unpackbits(self._bytes.read(start // 8, -(-end // 8)), bitorder="little")
        return bits[start % 8 :][: end - start].view(bool)

    def gather(self, starts: Array, length: int) -> Array:
        """The same for `length` positions from each start, as the rows of a new array."""
        return np.unpackbits(self.gather_bits(starts, length), axis=1, count=length, bitorder="little").view(bool)

    def gather_bits(self, starts: Array, length: int) -> Array:
        """Those rows, still eight to a byte. The bits of a row's last byte past `length` mean nothing."""
        starts, size = np.asarray(starts, np.int64), -(-length // 8)
        if not len(starts) or not length:
            return np.zeros((len(starts), size), np.uint8)
        self._check(int(starts.min()), int(starts.max()) + length)
        firsts, shifts = starts >> 3, (starts & 7).astype(np.uint8)[:, None]
        if not shifts.any():
            return self._bytes.gather(firsts, size)
        last = firsts + size == len(self._bytes)  # these rows have no byte after them to shift in
        rows = np.zeros((len(starts), size + 1), np.uint8)
        rows[~last] = self._bytes.gather(firsts[~last], size + 1)
        rows[last, :size] = self._bytes.gather(firsts[last], size)
        return (rows[:, :-1] >> shifts) | (rows[:, 1:] << 1 << 7 - shifts)

    def in_memory(self) -> "Masks":
        """A copy in RAM, which no longer depends on the file."""
        held = copy(self)
        held._bytes = self._bytes.in_memory()
        return held


def masks_of(build: BuildFiles, split: str) -> Masks | None:
    """None where every token but the padding is trained."""
    return Masks(build, split) if "trained" in build.split(split) else None
