"""Copy runs of tokens out of cached parts. Every part is checked against its receipt before it is used."""

import os
from collections import Counter
from collections.abc import Mapping
from concurrent.futures import Future
from functools import lru_cache, partial
from threading import Lock
from typing import Any

import numpy as np
import pyarrow as pa

from tokenmill.concurrency import Threads, ordered_map, result_of
from tokenmill.digest import checksum
from tokenmill.mixing.records import PADDING
from tokenmill.parts.cache import READ_BYTES, DamagedPart, PartCache, Receipt, reading_part
from tokenmill.storage.home import scratch_folder
from tokenmill.storage.location import Location
from tokenmill.storage.owner import owner_name

#: Mapped pages count as the process's memory, so the least recently used parts are unmapped beyond this.
MAPPED_BYTES = 384 << 20
MAPPED_PARTS = 256
#: From this many tokens a copy, slicing in Python beats Arrow's three passes.
LONG_COPY = 200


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
        self._loaders = Threads(8, "tokenmill-load")
        self._mapped: dict[int, Future[np.ndarray]] = {}  # least recently used first
        self._mapped_bytes = 0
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
                if self._mapped_bytes <= MAPPED_BYTES and len(self._mapped) <= MAPPED_PARTS:
                    break
                if loading.done():
                    self._unmap(oldest)
        return future

    def used(self, part: int, tokens: int) -> None:
        with self._lock:
            self._wanted[part] -= tokens
            if self._wanted[part] == 0:
                self._unmap(part)
                if not self._cache.root.is_local:
                    self._checked.pop(part, None)
                    self._copy_of(part).remove()

    def close(self) -> None:
        self._loaders.shutdown(wait=False, cancel_futures=True)
        self._mapped.clear()
        self._scratch.remove_folder()


def _runs(tokens: np.ndarray, copies: np.ndarray) -> pa.Array:
    """The copies as an array of byte strings. Each lies between two offsets; the gaps are not taken."""
    edges = np.empty(2 * len(copies), np.int64)
    edges[0::2] = copies["start"]
    edges[1::2] = edges[0::2] + copies["length"]
    buffers = [None, pa.py_buffer(edges * tokens.itemsize), pa.py_buffer(tokens)]
    everything = pa.Array.from_buffers(pa.large_binary(), len(edges) - 1, buffers)
    return everything.take(_indices(np.arange(0, len(edges), 2)))


def _indices(values: np.ndarray) -> pa.Array:
    return pa.Array.from_buffers(pa.int64(), len(values), [None, pa.py_buffer(values)])


def gather(pool: PartPool, copies: np.ndarray, eos: np.ndarray) -> np.ndarray:
    """The tokens that `copies` name, in order. `eos` is one padding token, in the parts' dtype."""
    order = np.argsort(copies["part"].astype(np.uint64) << np.uint64(32) | copies["start"])
    by_part = copies.take(order)
    parts, firsts = np.unique(by_part["part"], return_index=True)
    stops = np.cumsum(copies["length"], dtype=np.int64)
    result = np.empty(stops[-1], eos.dtype) if stops[-1] >= LONG_COPY * len(copies) else None
    target: Any = None if result is None else result.data
    runs = []
    for number, (part, group) in enumerate(
        zip(parts.tolist(), np.split(np.arange(len(order)), firsts[1:]), strict=True)
    ):
        own = by_part[group[0] : group[-1] + 1]
        for coming in parts[number : number + 4].tolist():
            if coming != PADDING:
                pool.request(coming)
        tokens = eos.repeat(own["length"].max()) if part == PADDING else result_of(pool.request(part))
        if result is None:
            runs.append(_runs(tokens, own))
        else:
            source = tokens.data
            for start, length, stop in zip(
                own["start"].tolist(), own["length"].tolist(), stops[order[group]].tolist(), strict=True
            ):
                target[stop - length : stop] = source[start : start + length]
        if part != PADDING:
            pool.used(part, int(own["length"].sum(dtype=np.int64)))
    if result is not None:
        return result
    places = np.empty(len(order), np.int64)
    places[order] = np.arange(len(order))
    return np.frombuffer(pa.concat_arrays(runs).take(_indices(places)).buffers()[2], eos.dtype, stops[-1])
