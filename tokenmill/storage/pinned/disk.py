"""Files on disk, read in flat memory and with few descriptors."""

import mmap
import os
import stat
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import pairwise
from typing import Any

import numpy as np

from tokenmill.errors import TokenmillError
from tokenmill.storage.pinned import Array, VersionCheck, replaced

#: A page fault can map a whole huge page, so resident memory is counted in regions of that size.
REGION_BITS = 21
RESIDENT_REGIONS = 16
#: A map has a descriptor of its own, so a folder holds up to OPEN_FILES + RESIDENT_REGIONS: two fit macOS's 256.
OPEN_FILES = 64
FEWEST_OPEN_FILES = 4  # a shard, its masks, an index, and the next shard


@contextmanager
def _reading(path: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise TokenmillError(f"cannot read {path}: {error.strerror}.") from None


def _version(status: os.stat_result) -> tuple[int, int, int]:
    return status.st_ino, status.st_size, status.st_mtime_ns


class _Handle:
    """An open file. It closes with its last reference, so one thread cannot close it under another."""

    def __init__(self, path: str) -> None:
        self.descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self.descriptor)
        self._map: weakref.ref[mmap.mmap] | None = None

    def map(self) -> mmap.mmap:
        """Map the file. It lasts while the folder counts it as resident, or while a caller holds a view of it."""
        if self._map is None or (mapped := self._map()) is None:
            mapped = mmap.mmap(self.descriptor, 0, access=mmap.ACCESS_READ)
            self._map = weakref.ref(mapped)
        return mapped


class DiskFolder:
    def __init__(self, url: str, sharers: int = 1) -> None:
        """Open a folder. `sharers` folders, read together, hold about the descriptors of one."""
        self.url, self._sharers = url, sharers
        self._open_files = max(OPEN_FILES // sharers, min(OPEN_FILES, FEWEST_OPEN_FILES))
        # Not by the file itself, which knows its folder: that cycle would keep a dropped reader's files open.
        self._handles: dict[tuple[str, tuple[int, int, int]], _Handle] = {}
        self._resident: set[tuple[mmap.mmap, int]] = set()

    def __reduce__(self) -> tuple[Any, ...]:
        return DiskFolder, (self.url, self._sharers)

    def read(self, name: str) -> bytes | None:
        path = os.path.join(self.url, name)
        with _reading(path):
            try:
                with open(path, "rb") as file:
                    return file.read()
            except (FileNotFoundError, NotADirectoryError):
                return None

    def names(self) -> list[str]:
        if not os.path.isdir(self.url):
            return []
        with _reading(self.url):
            return sorted(entry.name for entry in os.scandir(self.url) if not entry.is_dir())

    def pin(
        self, names: Sequence[str], witness: VersionCheck | None = None, sampled: bool = True
    ) -> list["DiskFile | None"]:
        return [self._pin(os.path.join(self.url, name)) for name in names]

    def _pin(self, path: str) -> "DiskFile | None":
        with _reading(path):
            try:
                status = os.stat(path)
            except (FileNotFoundError, NotADirectoryError):
                return None
        if not stat.S_ISREG(status.st_mode):
            return None
        file = DiskFile(self, path, status)
        if len(self._handles) < self._open_files:
            self.handle(file)  # an open file outlives a publish
        return file

    def handle(self, file: "DiskFile") -> _Handle:
        if (handle := self._handles.get(file.key)) is not None:
            return handle
        with _reading(file.url):
            try:
                handle = _Handle(file.url)
            except FileNotFoundError:
                raise replaced(file.url) from None
        if len(self._handles) >= self._open_files:
            for oldest in list(self._handles)[:1]:
                self._handles.pop(oldest, None)
        self._handles[file.key] = handle
        return handle

    def touch(self, mapped: mmap.mmap, regions: Sequence[int]) -> None:
        """Note regions about to be read. Past the limit, unmap the earlier ones: the page cache has them."""
        wanted = {(mapped, region) for region in regions}
        resident = self._resident | wanted
        if len(resident) > RESIDENT_REGIONS or len({each for each, _ in resident}) > self._open_files:
            earlier, self._resident = list(self._resident), set()
            for each in {each for each, _ in earlier}:
                each.madvise(mmap.MADV_DONTNEED)
        self._resident |= wanted

    def close(self) -> None:
        self._handles, self._resident = {}, set()


class DiskFile:
    remote = False

    def __init__(self, folder: DiskFolder, url: str, status: os.stat_result) -> None:
        self.url = url
        self.size = status.st_size
        self._folder = folder
        self._version = _version(status)
        self.key = url, self._version

    def label(self) -> None:
        return None

    def _check(self, handle: _Handle) -> None:
        try:
            same = _version(os.fstat(handle.descriptor)) == self._version
        except OSError:  # a stale handle on NFS
            same = False
        if not same:
            raise replaced(self.url)

    def _open(self) -> _Handle:
        handle = self._folder.handle(self)
        self._check(handle)  # reading the map of a shortened file would kill the process
        return handle

    def _map(self, handle: _Handle) -> mmap.mmap:
        try:
            return handle.map()
        except OSError as error:
            raise TokenmillError(f"cannot read {self.url}: {error.strerror}.") from None

    def read(self, start: int, end: int) -> Array:
        data = self._copy(np.array([start]), end - start)[0]
        data.flags.writeable = False
        return data

    def view(self, start: int, end: int) -> Array:
        if start == end:
            return self.read(start, end)
        mapped = self._map(self._open())
        self._folder.touch(mapped, range(start >> REGION_BITS, ((end - 1) >> REGION_BITS) + 1))
        return np.frombuffer(mapped, np.uint8, end - start, start)

    def gather(self, starts: Array, length: int, spread: int) -> Array:
        regions, region_of = np.unique(starts >> REGION_BITS, return_inverse=True)
        if 2 * len(regions) > len(starts) or length >> REGION_BITS:
            return self._copy(starts, length)  # so scattered that each row would cost a page fault
        handle = self._open()
        mapped = self._map(handle)
        rows = np.ndarray((self.size - length + 1, length), np.uint8, mapped, strides=(1, 1))
        if len(regions) <= RESIDENT_REGIONS:
            self._folder.touch(mapped, regions.tolist())
            gathered = rows[starts]
        else:
            gathered = np.empty((len(starts), length), np.uint8)
            for low, high in pairwise(range(0, len(regions) + RESIDENT_REGIONS, RESIDENT_REGIONS)):
                self._folder.touch(mapped, regions[low:high].tolist())
                chosen = np.flatnonzero((region_of >= low) & (region_of < high))
                gathered[chosen] = rows[starts[chosen]]
        self._check(handle)
        return gathered

    def _copy(self, starts: Array, length: int) -> Array:
        handle = self._open()
        rows = np.empty((len(starts), length), np.uint8)
        with _reading(self.url):
            for row, start in zip(rows, starts.tolist(), strict=True):
                done = os.preadv(handle.descriptor, [row.data], start)
                while done < length:  # one call moves at most 2 GiB
                    if not (more := os.preadv(handle.descriptor, [row[done:].data], start + done)):
                        raise replaced(self.url)
                    done += more
        self._check(handle)
        return rows
