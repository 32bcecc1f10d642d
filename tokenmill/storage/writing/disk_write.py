"""Write a new file so that the disk stores it as it grows, and holds all of it once it is closed."""

import fcntl
import mmap
import os
from concurrent.futures import Future
from contextlib import suppress

from tokenmill.concurrency import Threads
from tokenmill.storage.writing.sync import sync_descriptor

#: A file goes to the disk in blocks of this size, each while the next one fills.
WRITE_BACK_BYTES = 16 << 20


def _copy(target: memoryview, source: memoryview) -> None:
    """NumPy lets go of Python's lock meanwhile, and an assignment to a view would not."""
    import numpy as np

    np.frombuffer(target, np.uint8)[:] = np.frombuffer(source, np.uint8)


class DiskWrite:
    """Whole blocks bypass the page cache where the system allows it: filling that costs more than the disk takes."""

    def __init__(self, path: str) -> None:
        self._file = open(path, "wb", buffering=0)  # noqa: SIM115
        self._writer = Threads(1)
        self._writing: Future[None] | None = None
        self._block, self._spare = (memoryview(mmap.mmap(-1, WRITE_BACK_BYTES, mmap.MAP_PRIVATE)) for _ in range(2))
        self._filled = 0

    def _past_the_cache(self, wanted: bool) -> bool:
        with suppress(OSError, AttributeError):  # macOS and some file systems have no such flag
            fcntl.fcntl(self._file, fcntl.F_SETFL, os.O_DIRECT * wanted)
            return wanted
        return False

    def _write(self, data: memoryview, aligned: bool) -> bool:
        """Whether it went straight to the disk."""
        direct = self._past_the_cache(aligned)
        while len(data := data[self._file.write(data) :]):
            direct = self._past_the_cache(False)  # what a full disk has left over is not aligned
        return direct

    def _write_back(self, block: memoryview) -> None:
        if not self._write(block, len(block) % (1 << 20) == 0):
            os.fsync(self._file.fileno())

    def _wait(self) -> None:
        """The kernel reports a failed write once: the next sync would succeed."""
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
