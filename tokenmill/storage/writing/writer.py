"""Write a large file as a stream, with its SHA-256, to disk or object storage."""

import hashlib
from collections import deque
from collections.abc import Iterable
from concurrent.futures import Future
from contextlib import suppress
from types import TracebackType
from typing import Any, Self, TypedDict

from tokenmill.concurrency import Threads
from tokenmill.storage.location import Location
from tokenmill.storage.s3 import S3Upload
from tokenmill.storage.writing.disk_write import DiskWrite

_HASH_ASIDE_BYTES = 1 << 19
_HASHES_BEHIND = 4


class StoredFile(TypedDict):
    bytes: int
    sha256: str


class FileWriter:
    """A new file, synced on closing. As a context manager it closes on success, and leaves nothing after an error.

    Aim it at a name that nothing reads yet: only on S3 does an older file outlive a failed write.
    """

    def __init__(self, location: Location, expected_bytes: int = 0) -> None:
        self._location = location
        self._sha256 = hashlib.sha256()
        self._hasher = Threads(1)  # its thread starts with the first large write, and ends with us
        self._hashing: deque[Future[None]] = deque()
        self._bytes = 0
        self.closed = False
        location.parent.make_folder()
        self._file: Any
        if location.is_s3:
            self._file = S3Upload(location, expected_bytes)
        elif location.is_local:
            self._file = DiskWrite(location.url)
        else:
            self._file = location.fs.open(location.path, "wb")

    def write(self, data: Any) -> int:
        """Append any contiguous buffer. It is hashed on another thread, so it must not be changed afterwards."""
        view = memoryview(data)
        if view.nbytes:
            view = view.cast("B")
            if self._hashing or view.nbytes >= _HASH_ASIDE_BYTES:
                self._hashing.append(self._hasher.submit(self._sha256.update, view))
                self._wait_for_hashes(_HASHES_BEHIND)
            else:
                self._sha256.update(view)
            self._file.write(view)
            self._bytes += view.nbytes
        return view.nbytes

    def _wait_for_hashes(self, leaving: int) -> None:
        while len(self._hashing) > leaving:
            self._hashing.popleft().result()

    def close(self) -> StoredFile:
        self._wait_for_hashes(0)
        if not self.closed:
            self._file.close()
            self.closed = True
        return {"bytes": self._bytes, "sha256": self._sha256.hexdigest()}

    def abort(self) -> None:
        self.closed = True
        with suppress(Exception):  # the fault that led here is the one to report
            if self._location.is_s3 or self._location.is_local:
                self._file.abort()
            else:
                self._file.close()
                self._location.remove()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        try:
            if error is None:
                self.close()
        finally:
            if not self.closed:
                self.abort()


def staged(location: Location, pieces: Iterable[Any], expected_bytes: int = 0) -> tuple[Location, StoredFile]:
    with FileWriter(location, expected_bytes) as writer:
        for piece in pieces:
            writer.write(piece)
    return location, writer.close()
