"""Write one split: its layout becomes tables here, and blocks of tokens here or on a cluster."""

from collections import Counter, deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

import numpy as np
import xxhash

from tokenmill.concurrency import result_of
from tokenmill.errors import TransientError
from tokenmill.format.manifest import Packing, Shard, Span, Split
from tokenmill.mixing.best_fit import pack_rows, windows
from tokenmill.mixing.order import lay_out
from tokenmill.mixing.records import PADDING, blocks, copies_of, ends, token_count
from tokenmill.mixing.select import Choice, Selection
from tokenmill.packing.shards import BLOCK_TOKENS, Block, ShardJob, Written, write_shards
from tokenmill.packing.tables import SplitTables
from tokenmill.parts.cache import DamagedPart, PartCache
from tokenmill.plan.plan import Plan
from tokenmill.storage.location import Location
from tokenmill.storage.writer import StoredFile

if TYPE_CHECKING:
    from tokenmill.run.cluster import Cluster

#: A Dask task writes whole shards, and at least this many tokens.
TASK_TOKENS = 32 << 20


@dataclass
class PackedSplit:
    record: Split
    files: dict[str, tuple[Location, StoredFile]]
    packing: Packing | None


@dataclass
class _Spans:
    """Lays the spans out as blocks, and notes what the manifest says of them."""

    plan: Plan
    selection: Selection
    split: str
    tables: SplitTables
    spans: list[Span] = field(default_factory=list)
    position: int = 0
    cut: int = 0
    cut_by_concatenation: int = 0

    def _copies(self, choice: Choice, boundaries: "xxhash.xxh3_128") -> Iterator[np.ndarray]:
        recipe = self.plan.recipe
        tables = lay_out(choice, self.split, len(self.spans), recipe, self.selection.shared.spill)
        row, position, unpadded = recipe.packing and recipe.packing.best_fit, self.position, 0
        for documents in windows(tables, row) if row else tables:
            copies = copies_of(documents)
            if row:
                packed = pack_rows(documents, row)
                self.tables.add_pieces(packed, position)
                boundaries.update(packed.pieces.view(np.uint8).data)
                stops = unpadded + ends(documents)
                self.cut += int((documents["length"] > row).sum())
                self.cut_by_concatenation += int(((stops - documents["length"]) // row != (stops - 1) // row).sum())
                copies, position, unpadded = (
                    packed.copies,
                    position + token_count(packed.copies),
                    int(stops[-1]),
                )
            else:
                boundaries.update(documents["length"].tobytes())
            self.tables.add_documents(documents)
            yield copies

    def blocks(self) -> Iterator[Block]:
        for choice in self.selection.splits[self.split]:
            start, first_document, boundaries = self.position, self.tables.documents, xxhash.xxh3_128()
            for copies in blocks(self._copies(choice, boundaries), BLOCK_TOKENS):
                yield Block(len(self.spans), self.position, copies)
                self.position += token_count(copies)
            delivered = {name: sum(pick.tokens for pick in picks) for name, picks in choice.picks.items()}
            self.spans.append(
                Span(
                    name=choice.name,
                    start=start,
                    end=self.position,
                    first_document=first_document,
                    documents=self.tables.documents - first_document,
                    padding=self.position - start - sum(delivered.values()),
                    hash=boundaries.hexdigest(),  # the tokens join it once they are written
                    asked=choice.asked,
                    delivered=delivered,
                )
            )


def _tasks(job: ShardJob, all_blocks: Iterator[Block]) -> Iterator[tuple[ShardJob, list[Block]]]:
    """A block that lies across two tasks goes to both."""
    assert job.shard_tokens
    size = -(-TASK_TOKENS // job.shard_tokens) * job.shard_tokens
    start, held = 0, []
    for block in all_blocks:
        held.append(block)
        while held and (end := block.position + token_count(block.copies)) >= start + size:
            yield replace(job, start=start, end=start + size), held
            start += size
            held = [block] if end > start else []
    if held:
        yield replace(job, start=start), held


def _write_on_cluster(
    cluster: "Cluster",
    job: ShardJob,
    all_blocks: Iterator[Block],
    selection: Selection,
    advance: Callable[[int], None],
) -> Written:
    parts, written = selection.shared.parts, Written()
    pending: deque[tuple[ShardJob, list[Block], Future[Written]]] = deque()

    def submit(task: ShardJob, own: list[Block]) -> Future[Written]:
        wanted: Counter[int] = Counter()
        for block in own:
            numbers, inverse = np.unique(block.copies["part"], return_inverse=True)
            wanted.update(
                dict(zip(numbers.tolist(), map(int, np.bincount(inverse, block.copies["length"])), strict=True))
            )
        del wanted[PADDING]
        return cluster.submit(write_shards, task, own, {n: parts[n][1].part.receipt for n in wanted}, wanted)

    def finish(task: ShardJob, own: list[Block], future: Future[Written]) -> None:
        repairs: Counter[str] = Counter()
        while True:
            try:
                result = result_of(future)
                break
            except DamagedPart as damage:
                repairs[key := damage.args[0]] += 1
                if repairs[key] > 2:
                    raise TransientError(f"a Dask worker cannot read {job.cache.data(key)}.") from None
                stream, entry = next(part for part in parts if part[1].part.receipt.key == key)
                stream.repair(entry)
                future = submit(task, own)
        written.files |= result.files
        written.block_hashes += result.block_hashes
        advance(sum(file["bytes"] for _, file in result.files.values()) // np.dtype(job.dtype).itemsize)

    for task, own in _tasks(job, all_blocks):
        pending.append((task, own, submit(task, own)))
        if len(pending) > 2 * cluster.slots:
            finish(*pending.popleft())
    while pending:
        finish(*pending.popleft())
    return written


def pack_split(
    plan: Plan,
    selection: Selection,
    split: str,
    staging: Location,
    cluster: "Cluster | None",
    advance: Callable[[int], None],
) -> PackedSplit:
    recipe, parts = plan.recipe, selection.shared.parts
    row, shard_tokens = recipe.packing and recipe.packing.best_fit, recipe.shard_tokens
    if row and shard_tokens:
        shard_tokens = max(shard_tokens // row, 1) * row
    wanted: Counter[int] = Counter()
    for pick in (pick for choice in selection.splits[split] for picks in choice.picks.values() for pick in picks):
        wanted[pick.part] += pick.tokens
    tokenizer = plan.tokenizer
    job = ShardJob(
        split,
        staging,
        PartCache(plan.cache),
        tokenizer.dtype,
        plan.dtype,
        tokenizer.eos,
        shard_tokens,
        wanted.total(),
    )

    with ExitStack() as stack:
        names = [(source, file.name) for source, file in selection.shared.files]
        spans = _Spans(plan, selection, split, SplitTables(staging, split, names, bool(row), stack))
        if cluster and shard_tokens and wanted:
            written = _write_on_cluster(cluster, job, spans.blocks(), selection, advance)
        else:
            receipts = {number: parts[number][1].part.receipt for number in wanted}
            written = write_shards(
                job, spans.blocks(), receipts, wanted, lambda n: parts[n][0].repair(parts[n][1]), advance
            )
        tables = spans.tables.close()

    hashes = [xxhash.xxh3_128(span["hash"].encode()) for span in spans.spans]
    for number, block_hash in written.block_hashes:
        hashes[number].update(block_hash)
    for span, state in zip(spans.spans, hashes, strict=True):
        span["hash"] = state.hexdigest()
    width = np.dtype(plan.dtype).itemsize
    record = Split(
        tokens=spans.position,
        padding=sum(span["padding"] for span in spans.spans),
        documents=spans.tables.documents,
        shards=[
            Shard(file=name, tokens=file["bytes"] // width, sha256=file["sha256"])
            for name, (_, file) in written.files.items()
        ],
        spans=spans.spans,
    )
    packing = (
        Packing(row_tokens=row, cut_documents=spans.cut, cut_by_concatenation=spans.cut_by_concatenation)
        if row
        else None
    )
    return PackedSplit(record, written.files | tables, packing)
