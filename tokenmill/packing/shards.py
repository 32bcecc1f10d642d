"""Write a split's tokens, or some of its shards. This is what runs on a worker."""

import uuid
from collections.abc import Iterable, Mapping
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import xxhash

from tokenmill.concurrency import Threads, ordered_map, tell
from tokenmill.packing.gather import PartPool, gather
from tokenmill.parts.cache import PartCache, Receipt
from tokenmill.storage.location import Location
from tokenmill.storage.writer import FileWriter, StoredFile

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
