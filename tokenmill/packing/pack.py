"""Write one split: its layout becomes tables here, and shards on the workers."""

from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import xxhash

from tokenmill.concurrency import Submissions, Workers, check_stop
from tokenmill.format.arrays import ranges
from tokenmill.format.files import READ_BYTES, BuildFiles, DamagedFile
from tokenmill.format.manifest import GROUPS_SUFFIX, SERVED, SERVED_SIGNATURES, Packing, Shard, Span, Split
from tokenmill.mixing.best_fit import pack_rows, windows
from tokenmill.mixing.layout import Layout, SpanDocuments, tokens_of
from tokenmill.mixing.order import in_order
from tokenmill.packing.shards import BLOCK_TOKENS, Block, ShardJob, WrittenShards, write_shards
from tokenmill.packing.tables import CrawlUrls, MaskWriter, SplitTables
from tokenmill.parts.cache import PartCache
from tokenmill.parts.job import Part
from tokenmill.plan.earlier import EarlierBuild
from tokenmill.plan.plan import Plan
from tokenmill.storage.location import Location
from tokenmill.storage.pinned import Array
from tokenmill.storage.writer import StoredFile, staged
from tokenmill.tables.records import PADDING, Spill, SpilledArray, blocks, copies_of, ends, token_count, tokens_by_part

#: A job writes whole shards, and at least this many tokens.
JOB_TOKENS = 32 << 20
#: A job fetches whole parts from a remote cache, and any stretch draws on hundreds. So it grows until it
#: fetches no more than this for each token that it writes, or holds this many copies.
DOWNLOADS_PER_TOKEN = 4
JOB_COPIES = 16 << 20

_Work = tuple[ShardJob, Iterable[Block], Counter[int]]  # with the tokens that it copies from each part


@dataclass(frozen=True)
class PackedSplit:
    record: Split
    files: dict[str, tuple[Location, StoredFile]]
    packing: Packing | None


@dataclass
class _Spans:
    """Lays the spans out as blocks, and notes what the manifest says of them."""

    plan: Plan
    layout: Layout
    split: str
    tables: SplitTables
    masks: MaskWriter | None
    spans: list[Span] = field(default_factory=list)
    position: int = 0
    cut: int = 0
    cut_by_concatenation: int = 0

    def _copies(self, span: SpanDocuments, boundaries: "xxhash.xxh3_128") -> Iterator[np.ndarray]:
        recipe = self.plan.recipe
        tables = in_order(span, self.split, len(self.spans), recipe, self.layout.spill)
        row, position, unpadded = recipe.row_tokens, self.position, 0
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
        for span in self.layout.splits[self.split]:
            start, first_document, boundaries = self.position, self.tables.documents, xxhash.xxh3_128()
            trained, of_masks = Counter[str](), xxhash.xxh3_128()
            for copies in blocks(self._copies(span, boundaries), BLOCK_TOKENS):
                if self.masks:
                    of_masks.update(self.masks.add(copies, trained).view(np.uint8).data)
                yield Block(len(self.spans), self.position, copies)
                self.position += token_count(copies)
            if self.masks and self.masks.has_masked(span):  # a stage of plain text has one hash in any build
                boundaries.update(of_masks.digest())
            delivered = {name: tokens_of(chosen) for name, chosen in span.chosen.items()}
            self.spans.append(
                Span(
                    name=span.name,
                    start=start,
                    end=self.position,
                    first_document=first_document,
                    documents=self.tables.documents - first_document,
                    padding=self.position - start - sum(delivered.values()),
                    hash=boundaries.hexdigest(),  # the tokens join it once they are written
                    asked=span.asked,
                    delivered=delivered,
                )
            )
            if self.masks:
                self.spans[-1]["trained"] = {name: trained[name] for name in delivered}
            if text_bytes := sum(each.text_bytes for chosen in span.chosen.values() for each in chosen):
                self.spans[-1]["text_bytes"] = text_bytes
            if span.ramp:
                self.spans[-1]["ramp"] = {name: list(shares) for name, shares in span.ramp.items()}


@dataclass(frozen=True)
class _SpilledBlocks:
    """A job's blocks, which wait on disk. Sent to another process, they become a list."""

    spill: Spill
    stored: list[tuple[int, int, SpilledArray]] = field(default_factory=list)
    wanted: Counter[int] = field(default_factory=Counter)  # tokens by part

    @property
    def copies(self) -> int:
        return sum(stored.count for _, _, stored in self.stored)

    def add(self, block: Block) -> None:
        self.stored.append((block.span, block.position, self.spill.put(block.copies)))
        self.wanted.update(tokens_by_part(block.copies))
        del self.wanted[PADDING]

    def __iter__(self) -> Iterator[Block]:
        return (Block(span, position, self.spill.get(copies)) for span, position, copies in self.stored)

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (list(self),)


def _cut_at_shards(job: ShardJob, all_blocks: Iterator[Block], parts: list[Part]) -> Iterator[_Work]:
    """Cut the blocks into jobs at the edges of shards. A block that lies across two jobs goes to both."""
    assert job.shard_tokens
    step = -(-JOB_TOKENS // job.shard_tokens) * job.shard_tokens
    start, size, held = 0, step, _SpilledBlocks(Spill())
    for block in all_blocks:
        held.add(block)
        while held.stored and (end := block.position + token_count(block.copies)) >= start + size:
            downloaded = 0 if job.cache.root.is_local else sum(parts[part].receipt.tokens for part in held.wanted)
            if downloaded > DOWNLOADS_PER_TOKEN * size and held.copies < JOB_COPIES:
                size += step
                continue
            yield replace(job, start=start, end=start + size), held, held.wanted
            start, size, held = start + size, step, _SpilledBlocks(held.spill)
            if end > start:
                held.add(block)
    if held.stored or not start:
        yield replace(job, start=start), held, held.wanted


def _write(jobs: Iterable[_Work], layout: Layout, workers: Workers) -> WrittenShards:
    written = WrittenShards()
    with Submissions[WrittenShards](workers) as running:

        def finish() -> None:
            result = running.next_result()
            written.files |= result.files
            written.block_hashes += result.block_hashes

        for job, own, wanted in jobs:
            running.submit(write_shards, job, own, {part: layout.parts[part].receipt for part in wanted}, wanted)
            if len(running) > 2 * workers.slots:
                finish()
        while running:
            finish()
    return written


def pack_split(plan: Plan, layout: Layout, split: str, staging: Location, workers: Workers, cut: bool) -> PackedSplit:
    """Write one split's files. With `cut`, runs of whole shards are jobs of their own. Raises DamagedPart."""
    recipe, tokenizer = plan.recipe, plan.tokenizer
    row, shard_tokens = recipe.row_tokens, recipe.shard_tokens
    if row and shard_tokens:
        shard_tokens = max(shard_tokens // row, 1) * row
    wanted: Counter[int] = Counter()
    for each in (each for span in layout.splits[split] for chosen in span.chosen.values() for each in chosen):
        wanted.update(dict(zip(each.parts.tolist(), each.part_tokens.tolist(), strict=True)))
    cache = PartCache(plan.cache)
    job = ShardJob(split, staging, cache, tokenizer.dtype, plan.dtype, tokenizer.eos, shard_tokens, wanted.total())

    with ExitStack() as stack:
        masks = MaskWriter(plan, layout, split, staging, stack) if plan.masked else None
        urls = (
            CrawlUrls(cache, layout, stack) if any("warc" in each.formats for each in plan.sources.values()) else None
        )
        spans = _Spans(plan, layout, split, SplitTables(staging, split, layout.files, urls, bool(row), stack), masks)
        jobs = _cut_at_shards(job, spans.blocks(), layout.parts) if cut else [(job, spans.blocks(), wanted)]
        written = _write(jobs, layout, workers)
        tables = spans.tables.close() | (masks.close() if masks else {})
    if split == "train" and (history := layout.history) and history.served:
        served = {SERVED: history.served.records()}
        served |= {SERVED_SIGNATURES: map(history.spill.get, history.served_signatures)} if recipe.similarity else {}
        tables |= {name: staged(staging / name, (each.view(np.uint8) for each in own)) for name, own in served.items()}

    if split in layout.groups:
        tables[split + GROUPS_SUFFIX] = staged(staging / (split + GROUPS_SUFFIX), [layout.groups[split]])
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
        sources=list(spans.tables.sources),
    )
    if masks:
        record["trained"] = sum(sum(span["trained"].values()) for span in spans.spans)
    packing = (
        Packing(row_tokens=row, cut_documents=spans.cut, cut_by_concatenation=spans.cut_by_concatenation)
        if row
        else None
    )
    return PackedSplit(record, written.files | tables, packing)


def _chunks(build: BuildFiles, name: str) -> Iterator[Array]:
    file = build.file(name)
    for start, end in ranges(0, file.size, READ_BYTES):
        check_stop()
        yield file.read(start, end)


def carry_split(earlier: EarlierBuild, split: str, staging: Location) -> PackedSplit:
    files = {}
    with earlier.open() as build:
        for name in earlier.files_of(split):
            expected = earlier.manifest["files"][name]
            files[name] = staged(staging / name, _chunks(build, name), expected["bytes"])
            if files[name][1]["sha256"] != expected["sha256"]:
                raise DamagedFile(build, name)
    return PackedSplit(earlier.manifest["splits"][split], files, None)
