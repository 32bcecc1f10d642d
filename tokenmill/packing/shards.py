"""Copy tokens out of cached parts, each checked against its receipt, into a split's shards. This runs on a worker."""

import os
import uuid
from collections import Counter
from collections.abc import Iterable, Mapping
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from functools import lru_cache, partial
from threading import Lock
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import xxhash

from tokenmill.concurrency import Threads, ordered_map, tell
from tokenmill.digest import checksum
from tokenmill.format.arrays import runs
from tokenmill.format.documents import arrow_array
from tokenmill.parts.cache import READ_BYTES, DamagedPart, PartCache, Receipt, reading_part
from tokenmill.storage.location import Location, scratch_folder
from tokenmill.storage.sync import owner_name
from tokenmill.storage.writer import FileWriter, StoredFile
from tokenmill.tables.records import PADDING, token_count, tokens_by_part

#: Mapped pages count as the process's memory. So all parts are unmapped before more than this is touched,
#: counted in pages of about the size that Linux maps at one touch.
MAPPED_BYTES = 288 << 20
PAGE_BYTES = 1 << 20
MAPPED_PARTS = 8192
#: Arrow keeps a string of up to this size inside its view.
INLINE_BYTES = 12
#: The splits are packed side by side. With these, only one of them checks a part.
_CHECKING = [Lock() for _ in range(64)]


@lru_cache(maxsize=4)
def _checked_for(staging: Location) -> dict[int, tuple[int, ...]]:
    """Return the parts on disk that this process has checked for one build, whose splits and Dask tasks share most."""
    return {}


class PartPool:
    """Keeps parts open while they are packed.

    `wanted` is how many tokens will be copied from each part. A downloaded part goes once they all have been.
    """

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
        self._loaders = Threads(2 if cache.root.is_local else 8, "tokenmill-load")
        self._checked = _checked_for(staging) if cache.root.is_local else {}
        self._buffers: dict[int, pa.Buffer] = {}
        self._touched = np.empty(0, np.int64)
        self._page_bytes = np.zeros(max(receipts, default=0) + 1, np.int64)  # by part
        self._page_bytes[list(receipts)] = [each.token_bytes for each in receipts.values()]
        self._page_bytes = self._page_bytes.clip(MAPPED_BYTES // MAPPED_PARTS, PAGE_BYTES)

    def _copy_of(self, part: int) -> Location:
        return self._scratch / str(part)

    def _download(self, part: int) -> None:
        receipt = self._receipts[part]
        fetch, starts = partial(self._cache.token_bytes, receipt), range(0, receipt.token_bytes, READ_BYTES)
        with Threads(4) as threads:
            self._copy_of(part).write(*ordered_map(threads, fetch, starts, 4))

    def _map(self, part: int) -> pa.Buffer:
        receipt = self._receipts[part]
        location = self._cache.data(receipt.key)
        if not location.is_local:
            location = self._copy_of(part)
            if part not in self._checked:
                self._download(part)

        def mapped() -> pa.Buffer:
            with pa.memory_map(location.url) as file:  # unlike Python's own map, this one holds no descriptor
                return file.read_buffer(receipt.token_bytes)

        with reading_part(receipt), _CHECKING[part % len(_CHECKING)]:
            mapping, status = mapped(), os.stat(location.url)
            if self._checked.get(part) != (stamp := (status.st_ino, status.st_size, status.st_ctime_ns)):
                # The check has a mapping of its own, whose pages are let go at once.
                if mapping.size != receipt.token_bytes or checksum([mapped()]) != receipt.tokens_checksum:
                    raise DamagedPart(receipt.key)
                self._checked[part] = stamp
        return mapping

    def page_groups(self, copies: np.ndarray, width: int) -> list[np.ndarray]:
        """List the pages that the copies touch, as part << 32 | page, in groups that may be mapped at once."""
        starts, page_tokens = copies["start"].astype(np.int64), PAGE_BYTES // width
        firsts, lasts = starts // page_tokens, (starts + copies["length"] - 1) // page_tokens
        pages = np.unique(runs(copies["part"].astype(np.int64) << 32 | firsts, lasts - firsts + 1))
        rooms = np.cumsum(self._page_bytes[pages >> 32]) // MAPPED_BYTES
        if not rooms.any():
            return [pages]
        first_parts = pages[1:][np.diff(rooms) > 0] >> 32
        return np.split(pages, np.setdiff1d(np.searchsorted(pages, first_parts << 32), [0]))

    def buffers(self, pages: np.ndarray) -> dict[int, pa.Buffer]:
        """Return the tokens of the parts that these pages lie in."""
        self._touched = np.union1d(self._touched, pages)
        if self._page_bytes[self._touched >> 32].sum() > MAPPED_BYTES:
            self._buffers, self._touched = {}, pages
        parts = np.unique(pages >> 32).tolist()
        lacking = [part for part in parts if part not in self._buffers]
        are_checked = all(part in self._checked for part in lacking)
        mapped = map(self._map, lacking) if are_checked else ordered_map(self._loaders, self._map, lacking, 16)
        self._buffers.update(zip(lacking, mapped, strict=True))
        return {part: self._buffers[part] for part in parts}

    def used(self, copies: np.ndarray) -> None:
        if not self._cache.root.is_local:
            self._wanted.subtract(tokens := tokens_by_part(copies))
            for part in (part for part in tokens if not self._wanted[part]):
                self._buffers.pop(part, None)
                self._checked.pop(part, None)
                self._copy_of(part).remove()

    def close(self) -> None:
        self._loaders.shutdown(cancel_futures=True)  # or a download would make the folder again
        self._buffers.clear()
        self._scratch.remove_folder()


def _gathered(buffers: Mapping[int, pa.Buffer], copies: np.ndarray, dtype: np.dtype[Any]) -> pa.Array:
    """Gather the copies as byte strings, end to end. Arrow's views let one native pass copy from all the parts."""
    numbers = np.array(list(buffers), np.uint32)
    views = np.empty((len(copies), 4), np.uint32)  # bytes, a prefix that a copy does not read, buffer, offset
    views[:, 0], views[:, 3] = copies["length"] * dtype.itemsize, copies["start"] * dtype.itemsize
    views[:, 2] = np.searchsorted(numbers, copies["part"])
    short = np.flatnonzero(views[:, 0] <= INLINE_BYTES)
    buffer_of, inline = views[short, 2], views[:, 1:].view(dtype)
    for buffer in np.flatnonzero(np.bincount(buffer_of)).tolist():
        own, tokens = short[buffer_of == buffer], np.frombuffer(buffers[numbers[buffer]], dtype)
        inline[own] = tokens.take(copies["start"][own, None] + np.arange(inline.shape[1]), mode="clip")
    all_buffers = [None, pa.py_buffer(views), *buffers.values()]
    return pa.Array.from_buffers(pa.binary_view(), len(copies), all_buffers).cast(pa.large_binary())


def gather(pool: PartPool, copies: np.ndarray, eos: np.ndarray) -> np.ndarray:
    """Gather the tokens that `copies` name, in order. `eos` is one padding token, in the parts' dtype."""
    padding = copies["part"] == PADDING
    real = copies[~padding] if padding.any() else copies
    groups = pool.page_groups(real, eos.itemsize)
    gathered, chosen = [], []
    for pages in groups:
        buffers = pool.buffers(pages)
        if pages is groups[-1] and real is not copies:
            buffers[PADDING] = pa.py_buffer(eos.repeat(copies["length"][padding].max()))
        if len(groups) > 1:
            chosen.append(np.flatnonzero((copies["part"] >= min(buffers)) & (copies["part"] <= max(buffers))))
        gathered.append(_gathered(buffers, copies.take(chosen[-1]) if chosen else copies, eos.dtype))
    pool.used(real)
    if chosen:
        places = np.empty(len(copies), np.int64)
        places[np.concatenate(chosen)] = np.arange(len(copies))
        gathered = [pa.concat_arrays(gathered).take(arrow_array(places))]
    return np.frombuffer(gathered[0].buffers()[2], eos.dtype, token_count(copies))


#: A span is hashed in blocks of this many tokens from its start, so its hash does not depend on the shards.
#: Changing it changes every build's id.
BLOCK_TOKENS = 1 << 20


class Block(NamedTuple):
    span: int
    position: int
    copies: np.ndarray


@dataclass(frozen=True)
class ShardJob:
    split: str
    staging: Location
    cache: PartCache
    part_dtype: str
    dtype: str
    eos: int
    shard_tokens: int | None
    expected_tokens: int  # of the whole split
    start: int = 0  # on a shard's edge
    end: int | None = None

    def name(self, shard: int) -> str:
        return f"{self.split}.bin" if self.shard_tokens is None else f"{self.split}-{shard:05}.bin"


@dataclass
class WrittenShards:
    files: dict[str, tuple[Location, StoredFile]] = field(default_factory=dict)
    block_hashes: list[tuple[int, bytes]] = field(default_factory=list)  # with the span, for blocks that start here


class _Shards:
    def __init__(self, job: ShardJob, written: WrittenShards, stack: ExitStack) -> None:
        self._job, self._written, self._stack = job, written, stack
        self._size = job.shard_tokens or 1 << 62
        self._position = job.start
        self._open()

    def _open(self) -> None:
        job = self._job
        self._name = job.name(self._position // self._size)
        # A Dask task may run twice at once, so no two attempts share a file.
        self._location = job.staging / f"{self._name}.{uuid.uuid4().hex[:8]}"
        expected_bytes = min(self._size, job.expected_tokens) * np.dtype(job.dtype).itemsize
        self._writer = self._stack.enter_context(FileWriter(self._location, expected_bytes))

    def write(self, tokens: np.ndarray) -> None:
        while len(tokens):
            if self._writer.closed:
                self._open()
            count = min(len(tokens), self._size - self._position % self._size)
            self._writer.write(tokens[:count])
            tokens, self._position = tokens[count:], self._position + count
            if self._position % self._size == 0:
                self.close()

    def close(self) -> None:
        self._written.files[self._name] = self._location, self._writer.close()
        self._stack.close()


def write_shards(
    job: ShardJob,
    blocks: Iterable[Block],
    receipts: Mapping[int, Receipt],
    wanted: Mapping[int, int],
) -> WrittenShards:
    """Write shards from blocks of documents.

    It tells its listener of each run of tokens written. Raises DamagedPart.
    """
    eos, written = np.array([job.eos], job.part_dtype), WrittenShards()

    def fill(block: Block) -> tuple[Block, np.ndarray, bytes]:
        tokens = gather(pool, block.copies, eos).astype(job.dtype, copy=False)
        state = xxhash.xxh3_128()
        state.update(tokens.data)
        return block, tokens, state.digest()

    with ExitStack() as cleanup:
        pool = cleanup.enter_context(closing(PartPool(job.cache, receipts, wanted, job.staging)))
        threads = cleanup.enter_context(Threads(1, "tokenmill-gather"))
        shards = _Shards(job, written, cleanup.enter_context(ExitStack()))
        for block, tokens, block_hash in ordered_map(threads, fill, blocks, 6):
            if block.position >= job.start:
                written.block_hashes.append((block.span, block_hash))
            own = tokens[max(job.start - block.position, 0) : None if job.end is None else job.end - block.position]
            shards.write(own)
            tell(len(own))
        shards.close()
    return written
