"""Write a large file as a stream, with its SHA-256, to disk or object storage."""

import hashlib
import os
from collections import deque
from concurrent.futures import Future
from contextlib import suppress
from types import TracebackType
from typing import Any, Self, TypedDict

from tokenmill.concurrency import Threads
from tokenmill.storage.location import Location
from tokenmill.storage.s3 import S3Upload
from tokenmill.storage.sync import sync_descriptor

#: The disk is asked to store a file's new bytes whenever there are this many, so little is left for the end.
WRITE_BACK_BYTES = 16 << 20
_HASH_ASIDE_BYTES = 1 << 19
_HASHES_BEHIND = 4


class StoredFile(TypedDict):
    bytes: int
    sha256: str


class _DiskWrite:
    """A new file, which the disk holds once it is closed."""

    def __init__(self, path: str) -> None:
        self._file = open(path, "wb")  # noqa: SIM115
        self._syncer = Threads(1)
        self._syncing: Future[None] | None = None
        self._unsynced = 0

    def write(self, data: memoryview) -> None:
        self._file.write(data)
        self._unsynced += data.nbytes
        if self._unsynced >= WRITE_BACK_BYTES and (self._syncing is None or self._syncing.done()):
            self._raise_failed_sync()
            self._syncing, self._unsynced = self._syncer.submit(os.fsync, self._file.fileno()), 0

    def _raise_failed_sync(self) -> None:
        """The kernel reports a failed write once: the next sync would succeed."""
        if self._syncing is not None:
            self._syncing.result()

    def close(self) -> None:
        self._file.flush()
        self._raise_failed_sync()
        sync_descriptor(self._file.fileno())
        self._release()

    def _release(self) -> None:
        self._syncer.shutdown()
        self._file.close()

    def abort(self) -> None:
        try:
            self._release()
        finally:
            os.remove(self._file.name)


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
            self._file = _DiskWrite(location.url)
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
