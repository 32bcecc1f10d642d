"""Write a large file to disk or to object storage, and hash it on the way."""

import fcntl
import hashlib
import mmap
import os
from collections import deque
from collections.abc import Iterable
from concurrent.futures import Future
from contextlib import suppress
from types import TracebackType
from typing import Any, Self, TypedDict

from tokenmill.concurrency import Threads
from tokenmill.storage.location import Location
from tokenmill.storage.s3 import S3Upload
from tokenmill.storage.sync import sync_descriptor

#: A file goes to the disk in blocks of this size, each while the next one fills.
WRITE_BACK_BYTES = 16 << 20


def _copy(target: memoryview, source: memoryview) -> None:
    """Copy bytes. NumPy lets go of Python's lock meanwhile, and an assignment to a view would not."""
    import numpy as np

    np.frombuffer(target, np.uint8)[:] = np.frombuffer(source, np.uint8)


class DiskWrite:
    """Writes a new file on disk.

    Whole blocks bypass the page cache where the system allows it: filling that costs more than the disk takes.
    """

    def __init__(self, path: str) -> None:
        self._file = open(path, "wb", buffering=0)  # noqa: SIM115
        self._writer = Threads(1)
        self._writing: Future[None] | None = None
        self._block, self._spare = (memoryview(mmap.mmap(-1, WRITE_BACK_BYTES, mmap.MAP_PRIVATE)) for _ in range(2))
        self._filled = 0

    def _past_the_cache(self, wanted: bool) -> None:
        with suppress(OSError, AttributeError):  # macOS and some file systems have no such flag
            fcntl.fcntl(self._file, fcntl.F_SETFL, os.O_DIRECT * wanted)

    def _write(self, data: memoryview, aligned: bool) -> None:
        self._past_the_cache(aligned)
        while len(data := data[self._file.write(data) :]):
            self._past_the_cache(False)  # what a full disk has left over is not aligned

    def _write_back(self, block: memoryview) -> None:
        """Write a block and sync it. Otherwise the drive's own cache would leave its work for the end."""
        self._write(block, len(block) % (1 << 20) == 0)
        os.fsync(self._file.fileno())

    def _wait(self) -> None:
        """Wait for the sync under way. The kernel reports a failed write once: the next sync would succeed."""
        if self._writing is not None:
            self._writing.result()

    def write(self, data: memoryview) -> None:
        while count := min(len(data), len(self._block) - self._filled):
            _copy(self._block[self._filled : self._filled + count], data[:count])
            data, self._filled = data[count:], self._filled + count
            if self._filled == len(self._block):
                self._wait()
                self._writing = self._writer.submit(self._write_back, self._block)
                self._block, self._spare, self._filled = self._spare, self._block, 0

    def close(self) -> None:
        self._wait()
        self._write(self._block[: self._filled], False)
        sync_descriptor(self._file.fileno())
        self._release()

    def _release(self) -> None:
        self._writer.shutdown()
        self._block = self._spare = memoryview(b"")
        self._file.close()

    def abort(self) -> None:
        try:
            self._release()
        finally:
            os.remove(self._file.name)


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
