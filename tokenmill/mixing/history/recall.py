"""Read the earlier builds that a recipe names, checking every file that is used against its SHA-256."""

from collections import Counter
from collections.abc import Iterator
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tokenmill.concurrency import Threads, check_stop, result_of
from tokenmill.format.checksums import check_file
from tokenmill.format.codec import TextCodec
from tokenmill.format.files import BuildFiles
from tokenmill.format.manifest import SERVED
from tokenmill.format.provenance import Provenance
from tokenmill.format.splits import INDEX_BLOCK, SplitReader, ranges
from tokenmill.loader.served import passes
from tokenmill.mixing.history.passes import PASSES, PassCounts, pass_records
from tokenmill.mixing.tables.records import reaching
from tokenmill.parts.columns.identity import identities
from tokenmill.plan.earlier import EarlierBuild
from tokenmill.plan.plan import Plan
from tokenmill.sources.arrays import stored_numbers
from tokenmill.storage.spill import Spill, Stored
from tokenmill.tokenizer.utf8 import binary_array

READ_TOKENS = 2 << 20


@dataclass(frozen=True)
class History:
    held_out: PassCounts  # the documents of val and test
    signatures: list[Stored]  # of those, with `dedup: near`
    spill: Spill
    served: PassCounts | None
    by_source: dict[str, dict[str, int]]  # as in the manifest


def _documents(split: SplitReader, first: int, wanted: np.ndarray) -> Iterator[tuple[slice, np.ndarray, np.ndarray]]:
    """Runs of the documents from `first` on that hold the wanted ones, with their tokens and lengths."""
    offsets = split.offsets.read(first, first + len(wanted) + 1).astype(np.int64)
    lengths, numbers, at = np.diff(offsets), np.flatnonzero(wanted), 0
    while (next_wanted := np.searchsorted(numbers, at)) < len(numbers):
        check_stop()
        start = int(numbers[next_wanted])
        at = start + reaching(lengths[start:], READ_TOKENS)
        if split.packed:
            tokens = np.concatenate(split.documents(range(first + start, first + at)))
        else:
            tokens = split.tokens.read(offsets[start], offsets[at])
        yield slice(start, at), tokens, lengths[start:at]


def _check(build: BuildFiles, names: list[str]) -> None:
    for name in names:
        check_stop()
        check_file(build, name)


def _tables(earlier: EarlierBuild, split: str) -> list[str]:
    shards = {shard["file"] for shard in earlier.manifest["splits"][split]["shards"]}
    return [name for name in earlier.files_of(split) if name not in shards]


def _served(earlier: EarlierBuild, dtype: str) -> Iterator[np.ndarray]:
    """What its run served, and what was served before that. A shard of a plain build that none reached is not read."""
    with earlier.open() as build, Threads(2) as beside:
        _check(build, _tables(earlier, "train"))
        split, first = SplitReader(build, "train"), 0
        shards, edges = [shard["file"] for shard in split.record["shards"]], split.tokens.edges
        checks: dict[str, Future[None]] = {}
        for counts in passes(build, earlier.state):
            for own, tokens, lengths in _documents(split, first, counts > 0):
                start = split.offset(first + own.start)
                low, high = np.searchsorted(edges, [start, start + len(tokens) - 1], "right")
                for name in (
                    name for name in (shards if split.packed else shards[low - 1 : high]) if name not in checks
                ):
                    checks[name] = beside.submit(_check, build, [name])
                records = pass_records(identities(tokens.astype(dtype, copy=False), lengths), counts[own])
                yield records[counts[own] > 0]
            first += len(counts)
        for check in checks.values():
            result_of(check)
        if SERVED in build.manifest["files"]:
            check_file(build, SERVED)
            before = build.array(SERVED, PASSES)
            yield from (before.read(*span) for span in ranges(0, len(before), INDEX_BLOCK))


def served_by_source(earlier: EarlierBuild) -> dict[str, dict[str, int]]:
    """Of the earlier build's own train split. It reads no token."""
    tallies: dict[str, Counter[str]] = {name: Counter() for name in earlier.manifest["sources"]}
    with earlier.open() as build:
        split, origins, first = SplitReader(build, "train"), Provenance(build, "train", ["source"]), 0
        for counts in passes(build, earlier.state):
            end = first + len(counts)
            lengths, served = np.diff(split.offsets.read(first, end + 1)).astype(np.int64), counts > 0
            column: Any = pa.concat_arrays([batch["source"] for batch in origins.batches(first, end)])
            numbers = stored_numbers((column := pc.dictionary_encode(column)).indices)
            for key, values in (("documents", served), ("tokens", lengths * served), ("left", lengths * ~served)):
                for name, total in zip(column.dictionary.to_pylist(), np.bincount(numbers, values), strict=True):
                    tallies.setdefault(name, Counter())[key] += int(total)
            first = end
    return {name: {key: each[key] for key in ("documents", "tokens", "left")} for name, each in tallies.items()}


def likely_served(earlier: EarlierBuild, by_source: dict[str, dict[str, int]], source: str) -> int:
    """The tokens that a source of this name is likely to lose: those served by any run, and those held out."""
    theirs = earlier.manifest["sources"].get(source)
    before = theirs["served"]["tokens"] if theirs and "served" in theirs else 0
    held = (span for split in earlier.held_out for span in earlier.manifest["splits"][split]["spans"])
    return by_source.get(source, {}).get("tokens", 0) + before + sum(each["delivered"].get(source, 0) for each in held)


def _held_out(earlier: EarlierBuild) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    with earlier.open() as build:
        for name in earlier.held_out:
            _check(build, earlier.files_of(name))
            split = SplitReader(build, name)
            for first, end in ranges(0, split.record["documents"], INDEX_BLOCK):
                yield from ((tokens, lengths) for _, tokens, lengths in _documents(split, first, np.ones(end - first)))


def read_history(plan: Plan) -> History:
    tokenizer, spill, signatures = plan.tokenizer, Spill(), []
    codec = TextCodec(tokenizer.data, (tokenizer.eos, tokenizer.bos))
    builds = {each.url: each for each in (plan.splits_from, plan.after) if each}

    def held_out() -> Iterator[np.ndarray]:
        for tokens, lengths in (each for earlier in builds.values() for each in _held_out(earlier)):
            yield pass_records(identities(tokens.astype(tokenizer.dtype, copy=False), lengths), 1)
            if plan.recipe.similarity:
                from tokenmill.cleaning.minhash import signatures_of

                documents = np.split(tokens, np.cumsum(lengths)[:-1])
                texts = [codec.decode(each[tokenizer.specials - 1 : -1]).encode() for each in documents]
                signatures.append(spill.put(signatures_of(binary_array(texts))))

    with Threads(2) as beside:
        held = beside.submit(PassCounts, held_out())
        tallies = beside.submit(served_by_source, plan.after) if plan.after else None
        served = PassCounts(_served(plan.after, tokenizer.dtype)) if plan.after else None
        return History(result_of(held), signatures, spill, served, result_of(tallies) if tallies else {})
