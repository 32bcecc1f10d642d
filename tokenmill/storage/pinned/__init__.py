"""Read ranges of files that may be replaced at any moment, and never mix two versions."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from numpy.typing import NDArray

from tokenmill.errors import TokenmillError

Array = NDArray[Any]


class VersionCheck(NamedTuple):
    """A small file of the folder that changes whenever the others do."""

    name: str
    data: bytes


class PinnedFile(Protocol):
    """A single version of a file. Once it is replaced, reads give that version's bytes or raise."""

    url: str
    size: int
    remote: bool

    def label(self) -> str | None:
        """Return the SHA-256 under which it was published, where the storage keeps that."""

    def read(self, start: int, end: int) -> Array:
        """Read a range of bytes, as read-only uint8."""

    def view(self, start: int, end: int) -> Array:
        """Read a range of bytes, without a copy where the file can be mapped."""

    def gather(self, starts: Array, length: int, spread: int) -> Array:
        """Return `length` bytes from each start, as the rows of a new uint8 array.

        `spread` is the width in bytes of the caller's whole read, other files included: a hint for caching.
        """


class PinnedFolder(Protocol):
    url: str

    def read(self, name: str) -> bytes | None:
        """Read a whole small file, or return None if there is none."""

    def names(self) -> list[str]:
        """List the files in the folder, sorted."""

    def pin(
        self, names: Sequence[str], witness: VersionCheck | None = None, sampled: bool = True
    ) -> Sequence[PinnedFile | None]:
        """Pin the present version of each file, with None for one that is missing.

        Where a server does not tell versions apart, the `witness` does, and a sample of the file if `sampled`.
        """

    def close(self) -> None: ...


def replaced(url: str) -> TokenmillError:
    return TokenmillError(
        f"{url} was replaced or removed while it was being read. Open it again. To publish "
        "beside a running job, put {id} in the recipe's `output`."
    )
