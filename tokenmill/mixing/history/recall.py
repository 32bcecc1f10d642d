"""Read the earlier builds that a recipe names, checking every file that is used against its SHA-256."""

from collections import Counter
from collections.abc import Iterable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass
from threading import Lock
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tokenmill.cleaning.minhash import SIGNATURE
from tokenmill.concurrency import Threads, check_stop, result_of
from tokenmill.errors import TokenmillError
from tokenmill.format.checksums import check_file
from tokenmill.format.files import BuildFiles
from tokenmill.format.manifest import SERVED, SERVED_SIGNATURES
from tokenmill.format.provenance import Provenance
from tokenmill.format.splits import INDEX_BLOCK, SplitReader, ranges
from tokenmill.format.text import percent
from tokenmill.loader.served import passes
from tokenmill.mixing.history.passes import PASSES, PassCounts, pass_records
from tokenmill.mixing.history.stored import StoredDocuments, StoredSplit
from tokenmill.parts.columns.identity import identities
from tokenmill.plan.earlier import EarlierBuild
from tokenmill.plan.plan import Plan
from tokenmill.sources.arrays import stored_numbers
from tokenmill.storage.location import Location
from tokenmill.storage.spill import Spill, Stored

#: `after` stops where it would lose more than this share of the unread tokens, and of the whole build.
MOST_UNREAD_LOST = 0.05
LEAST_LOSS = 0.01


@dataclass(frozen=True)
class History:
    held_out: PassCounts  # the documents of val and test
    served: PassCounts | None
    signatures: list[Stored]  # of the held-out documents, with `dedup: near`
    served_signatures: list[Stored]
    spill: Spill
    by_source: dict[str, dict[str, int]]  # as in the manifest
    has_addresses: bool  # some documents are known by file and row


def _check(build: BuildFiles, names: list[str]) -> None:
    for name in names:
        check_stop()
        check_file(build, name)


def _tables(earlier: EarlierBuild, split: str) -> list[str]:
    shards = {shard["file"] for shard in earlier.manifest["splits"][split]["shards"]}
    return [name for name in earlier.files_of(split) if name not in shards]


class _Reader:
    """Turns an earlier build's documents into records of passes, and keeps their signatures."""

    def __init__(self, plan: Plan, spill: Spill, lock: Lock) -> None:
        self._plan, self._spill, self._lock = plan, spill, lock
        self.signatures: list[Stored] = []

    def _keep(self, signatures: np.ndarray) -> None:
        with self._lock:
            self.signatures.append(self._spill.put(signatures))

    def _records(
        self, split: StoredSplit, run: StoredDocuments, counts: np.ndarray, needs: set[str]
    ) -> Iterator[np.ndarray]:
        if "tokens" in needs:
            yield pass_records(identities(run.tokens, run.lengths), counts)[counts > 0]
        if "origins" in needs:
            yield pass_records(split.origins(run.first, run.first + len(counts)), counts)[counts > 0]
        if "signatures" in needs:
            self._keep(split.signatures(run, counts > 0))

    def held_out(self, builds: Iterable[EarlierBuild], needs: set[str]) -> Iterator[np.ndarray]:
        for earlier in builds:
            with earlier.open() as build:
                for name in earlier.held_out:
                    _check(build, earlier.files_of(name))
                    split = StoredSplit(build, name, self._plan)
                    for first, end in ranges(0, split.reader.record["documents"], INDEX_BLOCK):
                        for run in split.runs(first, np.ones(end - first)):
                            yield from self._records(split, run, np.ones(len(run.lengths), np.uint32), needs)

    def _of_run(self, earlier: EarlierBuild, build: BuildFiles, needs: set[str]) -> Iterator[np.ndarray]:
        """A shard of a plain build that the run did not reach is not read."""
        _check(build, _tables(earlier, "train"))
        split, first = StoredSplit(build, "train", self._plan), 0
        shards, edges = [shard["file"] for shard in split.reader.record["shards"]], split.reader.tokens.edges
        checks: dict[str, Future[None]] = {}
        with Threads(2) as beside:
            for counts in passes(build, earlier.state):
                for run in split.runs(first, counts > 0):
                    start = split.reader.offset(run.first)
                    low, high = np.searchsorted(edges, [start, start + len(run.tokens) - 1], "right")
                    for name in set(shards if split.reader.packed else shards[low - 1 : high]) - checks.keys():
                        checks[name] = beside.submit(_check, build, [name])
                    yield from self._records(split, run, counts[run.first - first :][: len(run.lengths)], needs)
                first += len(counts)
            for check in checks.values():
                result_of(check)

    def served(self, earlier: EarlierBuild, needs: set[str]) -> Iterator[np.ndarray]:
        """Yield what its run served, and what was served before that."""
        files = earlier.manifest["files"]
        with earlier.open() as build:
            yield from self._of_run(earlier, build, needs)
            if SERVED in files and "tokens" in needs:
                yield from _stored_table(build, SERVED, PASSES)
            if SERVED_SIGNATURES in files and "signatures" in needs:
                for signatures in _stored_table(build, SERVED_SIGNATURES, SIGNATURE):
                    self._keep(signatures)
        handed_on = {"tokens", "origins" * ("train.origins.bin" in files), "signatures" * (SERVED_SIGNATURES in files)}
        if (lacking := needs - handed_on) and (before := earlier.predecessor(self._plan.recipe, lacking)):
            yield from self.served(before, lacking)


def _stored_table(build: BuildFiles, name: str, dtype: np.dtype[Any]) -> Iterator[np.ndarray]:
    check_file(build, name)
    table = build.array(name, dtype)
    return (table.read(*span) for span in ranges(0, len(table), INDEX_BLOCK))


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


def _refuse_losing_unread(earlier: EarlierBuild, by_source: dict[str, dict[str, int]]) -> None:
    """A document counts as served once any window has touched it, and a shuffled run touches most long ones."""
    if (state := earlier.state) is None:
        return
    train = earlier.manifest["splits"]["train"]
    windows = state["windows"] - sum(end - start for start, end in state.get("skipped", []))
    whole = train["tokens"] - train["padding"]
    unread = whole * (1 - windows * state["seq_len"] / train["tokens"])
    lost = unread - sum(each["left"] for each in by_source.values())
    if lost > max(MOST_UNREAD_LOST * unread, LEAST_LOSS * whole):
        raise TokenmillError(
            f"after: the run read pieces of documents all over {Location(earlier.url)}, and a document that it touched "
            f"cannot come again. So {percent(round(lost), round(unread))} of its unread tokens would be lost. To keep "
            "them, build only the new data, with splits_from, and give the loader a blend of both builds. "
            "To go on without them, set accept: [unread-tokens]."
        )


def read_history(plan: Plan) -> History:
    spill, lock, builds = Spill(), Lock(), {each.url: each for each in (plan.splits_from, plan.after) if each}
    needs = {"tokens", "origins", *(["signatures"] if plan.recipe.similarity else [])}
    held, served = _Reader(plan, spill, lock), _Reader(plan, spill, lock)
    with Threads(2) as beside:
        held_out = beside.submit(PassCounts, held.held_out(builds.values(), needs))
        tallies = beside.submit(served_by_source, plan.after) if plan.after else None
        counts = PassCounts(served.served(plan.after, needs)) if plan.after else None
        by_source = result_of(tallies) if tallies else {}
        if plan.after and "unread-tokens" not in plan.recipe.accept:
            _refuse_losing_unread(plan.after, by_source)
        has_addresses = any(each.has_addresses for each in builds.values())
        return History(result_of(held_out), counts, held.signatures, served.signatures, spill, by_source, has_addresses)
