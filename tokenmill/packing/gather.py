"""Copy runs of tokens out of cached parts. Every part is checked against its receipt before it is used."""

import os
from collections import Counter
from collections.abc import Iterator, Mapping
from concurrent.futures import Future
from functools import lru_cache, partial
from threading import Lock
from typing import Any

import numpy as np
import pyarrow as pa

from tokenmill.concurrency import Threads, ordered_map, result_of
from tokenmill.digest import checksum
from tokenmill.mixing.tables.records import PADDING, token_count
from tokenmill.parts.cache import READ_BYTES, DamagedPart, PartCache, Receipt, reading_part
from tokenmill.sources.arrays import index_array
from tokenmill.storage.home import scratch_folder
from tokenmill.storage.location import Location
from tokenmill.storage.owner import owner_name

#: Mapped pages count as the process's memory, so the least recently used parts are unmapped beyond this.
MAPPED_BYTES = 384 << 20
MAPPED_PARTS = 256
#: A small split, such as val, touches little of each part, and is packed beside train.
SMALL_MAPPED_BYTES = 64 << 20
#: Arrow keeps a string of up to this size inside its view.
INLINE_BYTES = 12


@lru_cache(maxsize=4)
def _checked_for(staging: Location) -> dict[int, tuple[int, ...]]:
    """The parts on disk that this process has checked for one build, whose splits and Dask tasks share most."""
    return {}


class PartPool:
    """`wanted` is how many tokens will be copied from each part. A part is let go once they all have been."""

    def __init__(
        self,
        cache: PartCache,
        receipts: Mapping[int, Receipt],
        wanted: Mapping[int, int],
        staging: Location,
    ) -> None:
        self._cache, self._receipts = cache, receipts
        self._scratch = scratch_folder() / owner_name()
        self._wanted = Counter(wanted)
        self._lock = Lock()
        self._loaders = Threads(2 if cache.root.is_local else 8, "tokenmill-load")
        self._mapped: dict[int, Future[np.ndarray]] = {}  # least recently used first
        self._mapped_bytes, self._room = 0, min(MAPPED_BYTES, SMALL_MAPPED_BYTES + 8 * self._wanted.total())
        self._checked = _checked_for(staging) if cache.root.is_local else {}

    def _copy_of(self, part: int) -> Location:
        return self._scratch / str(part)

    def _download(self, part: int) -> None:
        receipt = self._receipts[part]
        fetch, starts = partial(self._cache.token_bytes, receipt), range(0, receipt.token_bytes, READ_BYTES)
        with Threads(4) as threads:
            self._copy_of(part).write(*ordered_map(threads, fetch, starts, 4))

    def _map(self, part: int) -> np.ndarray:
        receipt = self._receipts[part]
        location = self._cache.data(receipt.key)
        if not location.is_local:
            location = self._copy_of(part)
            if part not in self._checked:
                self._download(part)
        with reading_part(receipt):
            with pa.memory_map(location.url) as file:  # unlike Python's own map, this one holds no descriptor
                mapping = file.read_buffer(receipt.token_bytes)
            status = os.stat(location.url)
        if self._checked.get(part) != (stamp := (status.st_ino, status.st_size, status.st_ctime_ns)):
            if checksum([mapping]) != receipt.tokens_checksum:
                raise DamagedPart(receipt.key)
            self._checked[part] = stamp
        return np.frombuffer(mapping, f"<u{receipt.token_bytes // receipt.tokens}")

    def _unmap(self, part: int) -> None:
        if self._mapped.pop(part, None):
            self._mapped_bytes -= self._receipts[part].token_bytes

    def request(self, part: int) -> Future[np.ndarray]:
        with self._lock:
            future = self._mapped.get(part) or self._loaders.submit(self._map, part)
            self._unmap(part)
            self._mapped[part] = future
            self._mapped_bytes += self._receipts[part].token_bytes
            for oldest, loading in list(self._mapped.items())[:-1]:
                if self._mapped_bytes <= self._room and len(self._mapped) <= MAPPED_PARTS:
                    break
                if loading.done():
                    self._unmap(oldest)
        return future

    def groups(self, parts: list[int]) -> Iterator[list[int]]:
        """Runs of them that may be mapped at once. There is always one."""
        group: list[int] = []
        size = 0
        for part in parts:
            if group and (size + self._receipts[part].token_bytes > self._room or len(group) == MAPPED_PARTS):
                yield group
                group, size = [], 0
            group.append(part)
            size += self._receipts[part].token_bytes
        yield group

    def used(self, part: int, tokens: int) -> None:
        with self._lock:
            self._wanted[part] -= tokens
            if self._wanted[part] == 0:
                self._unmap(part)
                if not self._cache.root.is_local:
                    self._checked.pop(part, None)
                    self._copy_of(part).remove()

    def close(self) -> None:
        self._loaders.shutdown(cancel_futures=True)  # or a download would make the folder again
        self._mapped.clear()
        self._scratch.remove_folder()


def _gathered(tokens: Mapping[int, np.ndarray], copies: np.ndarray, dtype: np.dtype[Any]) -> pa.Array:
    """The copies as byte strings, end to end. Arrow's views let one native pass copy from all the parts."""
    numbers = np.array(list(tokens), np.uint32)
    views = np.empty((len(copies), 4), np.uint32)  # bytes, a prefix that a copy does not read, buffer, offset
    views[:, 0], views[:, 3] = copies["length"] * dtype.itemsize, copies["start"] * dtype.itemsize
    views[:, 2] = np.searchsorted(numbers, copies["part"])
    short = np.flatnonzero(views[:, 0] <= INLINE_BYTES)
    buffer_of, inline = views[short, 2], views[:, 1:].view(dtype)
    for buffer in np.flatnonzero(np.bincount(buffer_of)).tolist():
        own = short[buffer_of == buffer]
        inline[own] = tokens[numbers[buffer]].take(copies["start"][own, None] + np.arange(inline.shape[1]), mode="clip")
    buffers = [None, *map(pa.py_buffer, (views, *tokens.values()))]
    return pa.Array.from_buffers(pa.binary_view(), len(copies), buffers).cast(pa.large_binary())


def gather(pool: PartPool, copies: np.ndarray, eos: np.ndarray) -> np.ndarray:
    """The tokens that `copies` name, in order. `eos` is one padding token, in the parts' dtype."""
    padding = copies["part"] == PADDING
    real = copies[~padding] if padding.any() else copies
    lowest = int(real["part"].min(initial=PADDING))
    totals = np.bincount(real["part"] - np.uint32(lowest), real["length"])
    groups = list(pool.groups((lowest + np.flatnonzero(totals)).tolist()))
    runs, chosen = [], []
    for number, group in enumerate(groups):
        loading = {part: pool.request(part) for part in group}
        tokens = {part: result_of(future) for part, future in loading.items()}
        if number == len(groups) - 1 and real is not copies:
            tokens[PADDING] = eos.repeat(copies["length"][padding].max())
        if len(groups) > 1:
            chosen.append(np.flatnonzero((copies["part"] >= min(tokens)) & (copies["part"] <= max(tokens))))
        runs.append(_gathered(tokens, copies.take(chosen[-1]) if chosen else copies, eos.dtype))
        for part in group:
            pool.used(part, int(totals[part - lowest]))
    if chosen:
        places = np.empty(len(copies), np.int64)
        places[np.concatenate(chosen)] = np.arange(len(copies))
        runs = [pa.concat_arrays(runs).take(index_array(places))]
    return np.frombuffer(runs[0].buffers()[2], eos.dtype, token_count(copies))
