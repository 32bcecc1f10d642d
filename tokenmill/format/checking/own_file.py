"""A pinned file that is held against its manifest before any of its bytes is used. `belonging` has the rules."""

import hashlib

import numpy as np

from tokenmill.errors import TokenmillError
from tokenmill.storage.pinned.folder import Array, PinnedFile
from tokenmill.storage.sample import sample_spans

#: As a `spread`, it keeps a sample's ranges out of a remote file's cache.
_SCATTERED = 1 << 62


class OwnFile:
    def __init__(self, file: PinnedFile, sha256: str, *, whole: bool, sample: str | None) -> None:
        self.url, self.size, self.remote = file.url, file.size, file.remote
        self._file, self._sha256, self._whole, self._sample = file, sha256, whole, sample
        self._checked = False

    def label(self) -> str | None:
        return self._file.label()

    def _belongs(self) -> bool:
        if label := self.label():
            return label == self._sha256
        if self._whole:
            return hashlib.sha256(self._file.read(0, self.size).data).hexdigest() == self._sha256
        if self._sample is None:
            return True
        starts, ends = np.array(sample_spans(self.size)).T
        rows = self._file.gather(starts, int(ends[0] - starts[0]), _SCATTERED)
        return hashlib.sha256(rows.tobytes()).hexdigest() == self._sample

    def checked(self) -> PinnedFile:
        if not self._checked and not self._belongs():
            raise TokenmillError(
                f"{self.url} is not the file that its manifest describes: it is damaged, or belongs to another build. "
                "Copy the build again, or rebuild it."
            )
        self._checked = True
        return self._file

    def read(self, start: int, end: int) -> Array:
        return self.checked().read(start, end)

    def view(self, start: int, end: int) -> Array:
        return self.checked().view(start, end)

    def gather(self, starts: Array, length: int, spread: int) -> Array:
        return self.checked().gather(starts, length, spread)
