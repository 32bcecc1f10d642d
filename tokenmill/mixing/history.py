"""Read the earlier builds that a recipe names, and check each file that is used against its SHA-256."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass
from functools import cached_property
from threading import Lock
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tokenmill.chat.conversation import Conversation
from tokenmill.chat.template import stored_template
from tokenmill.concurrency import Threads, check_stop, result_of
from tokenmill.errors import TokenmillError
from tokenmill.filters.dedup.signatures import SIGNATURE, conversation_signatures, signatures_of
from tokenmill.format.arrays import ranges
from tokenmill.format.codec import TextCodec
from tokenmill.format.documents import documents_between
from tokenmill.format.files import BuildFiles, check_file
from tokenmill.format.manifest import CHAT_TEMPLATE, GROUPS_SUFFIX, SERVED, SERVED_SIGNATURES, sources_of
from tokenmill.format.provenance import Provenance
from tokenmill.format.splits import INDEX_BLOCK, SplitReader
from tokenmill.format.text import percent
from tokenmill.loader.served import passes
from tokenmill.mixing.passes import ADDRESS, ORIGIN, PASSES, PassCounts, addresses, file_address, pass_records
from tokenmill.parts.columns import identities
from tokenmill.plan.earlier import EarlierBuild
from tokenmill.plan.plan import Plan
from tokenmill.sources.arrays import stored_numbers
from tokenmill.storage.location import Location
from tokenmill.tables.hashing import widened
from tokenmill.tables.records import Spill, SpilledArray, reaching
from tokenmill.tokenizer.utf8 import binary_array

READ_TOKENS = 2 << 20
_SAID = "Vexholm"
_PROBES = [("user", "assistant") * 2, ("system", "user", "assistant"), ("user", "assistant", "tool", "assistant")]


@dataclass(frozen=True)
class StoredDocuments:
    """Consecutive documents of a split."""

    first: int
    tokens: np.ndarray
    lengths: np.ndarray


class StoredSplit:
    def __init__(self, build: BuildFiles, split: str, plan: Plan) -> None:
        self._build, self._plan, self.reader = build, plan, SplitReader(build, split)
        self._sources = sources_of(build.manifest, split)

    def runs(self, first: int, wanted: np.ndarray) -> Iterator[StoredDocuments]:
        """Yield runs of the documents from `first` on, which between them hold all the wanted ones."""
        split = self.reader
        offsets = split.offsets.read(first, first + len(wanted) + 1).astype(np.int64)
        lengths, numbers, at = np.diff(offsets), np.flatnonzero(wanted), 0
        while (next_wanted := np.searchsorted(numbers, at)) < len(numbers):
            check_stop()
            start = int(numbers[next_wanted])
            at = start + reaching(lengths[start:], READ_TOKENS)
            tokens = documents_between(split, first + start, first + at)
            yield StoredDocuments(
                first + start, tokens.astype(self._plan.tokenizer.dtype, copy=False), lengths[start:at]
            )

    @cached_property
    def _provenance(self) -> Provenance:
        return Provenance(self._build, self.reader.name)

    def _column(self, name: str, first: int, end: int) -> Any:
        return pa.concat_arrays([batch[name] for batch in self._provenance.batches(first, end)])

    @cached_property
    def _sizes(self) -> dict[str, int]:
        return {file["name"]: file["size"] for source in self._sources.values() for file in source["inputs"]}

    def _file_address(self, name: str) -> int:
        stored = name
        while stored and stored not in self._sizes:  # an archive's member
            stored = stored.rpartition("/")[0]
        return file_address(stored, self._sizes.get(stored, 0), name)

    def origins(self, first: int, end: int) -> np.ndarray:
        """Return the documents' origins as keys or, from a release that stored none, their files and rows."""
        if (name := f"{self.reader.name}.origins.bin") in self._build.manifest["files"]:
            return widened(self._build.array(name, "<u8").read(first, end), ORIGIN)
        names = pc.dictionary_encode(self._column("file", first, end))
        files = np.array([self._file_address(each) for each in names.dictionary.to_pylist()], np.uint64)
        places = pc.coalesce(self._column("row", first, end), pc.bit_wise_not(self._column("byte", first, end)))
        return widened(addresses(files[stored_numbers(names.indices)], stored_numbers(places)), ADDRESS)

    @cached_property
    def _markup(self) -> tuple[re.Pattern[str], list[str | None]]:
        """Match what the chat template writes round the messages, and give the role that follows each group."""
        from tokenmill.chat.render import render_all

        template, tokenizer = self._plan.template, self._plan.tokenizer
        if record := self._build.manifest.get("chat_template"):
            file = self._build.file(CHAT_TEMPLATE)
            template = stored_template(record["name"], file.read(0, file.size).tobytes().decode(), record["variables"])
        probes = [Conversation([{"role": role, "content": _SAID} for role in roles]) for roles in _PROBES]
        rendered = render_all(probes, template, tokenizer, "all")[0] if template else [None] * len(probes)
        roles: dict[str, str | None] = dict.fromkeys(tokenizer.special_spellings)
        for probe, each in zip(_PROBES, rendered, strict=True):
            for piece, role in zip(each.text.split(_SAID) if each else (), [*probe, None], strict=False):
                roles[piece.strip()] = roles.get(piece.strip()) or role
        pieces = sorted(roles.keys() - {""}, key=lambda piece: (-len(piece), piece))
        # A tokenizer may not give white space back as it was.
        groups = ("(" + r"\s*".join(map(re.escape, re.findall(r"\w+|\S", each))) + ")" for each in pieces)
        return re.compile("|".join(groups)), [roles[each] for each in pieces]

    def _conversation(self, number: int, tokens: np.ndarray, templated: bool) -> Conversation:
        """Read a conversation back from its tokens, as a source's rows are signed: without the template."""
        if not templated:
            assert self.reader.masks
            mask, text = (
                self.reader.documents([number], self.reader.masks)[0],
                slice(self._plan.tokenizer.specials - 1, -1),
            )
            sides = (self._codec.decode(tokens[text][mask[text] == trained]) for trained in (False, True))
            return Conversation([{"role": role, "content": next(sides)} for role in ("user", "assistant")])
        (markup, roles), decoded = self._markup, self._codec.decode(tokens)
        messages, role, at = [], "user", 0
        for found in markup.finditer(decoded):
            messages.append({"role": role, "content": decoded[at : found.start()].strip()})
            role, at = roles[(found.lastindex or 0) - 1] or role, found.end()
        return Conversation([*messages, {"role": role, "content": decoded[at:].strip()}])

    @cached_property
    def _codec(self) -> TextCodec:
        tokenizer = self._plan.tokenizer
        return TextCodec(tokenizer.data, (tokenizer.eos, tokenizer.bos))

    def signatures(self, run: StoredDocuments, wanted: np.ndarray) -> np.ndarray:
        sources = self._column("source", run.first, run.first + len(wanted)).to_pylist()
        documents, texts, conversations, masked = np.split(run.tokens, np.cumsum(run.lengths)[:-1]), [], [], []
        for index in np.flatnonzero(wanted).tolist():
            record = self._sources[sources[index]]
            masked.append(bool(record.get("masked")))
            if masked[-1]:
                given = self._build.manifest["recipe"]["sources"].get(sources[index], {})
                templated = not given.get("prompt") and bool(self._build.manifest.get("chat_template"))
                conversations.append(self._conversation(run.first + index, documents[index], templated))
            else:
                texts.append(self._codec.decode(documents[index][self._plan.tokenizer.specials - 1 : -1]).encode())
        signatures, is_chat = np.empty(len(masked), SIGNATURE), np.array(masked, bool)
        signatures[is_chat] = conversation_signatures(conversations)
        signatures[~is_chat] = signatures_of(binary_array(texts))
        return signatures


#: `after` stops where it would lose more than this share of the unread tokens, and of the whole build.
MOST_UNREAD_LOST = 0.05
LEAST_LOSS = 0.01


@dataclass(frozen=True)
class History:
    held_out: PassCounts  # the documents of val and test
    served: PassCounts | None
    signatures: list[SpilledArray]  # of the held-out documents, with `dedup: near`
    served_signatures: list[SpilledArray]
    spill: Spill
    by_source: dict[str, dict[str, int]]  # as in the manifest
    has_addresses: bool  # some documents are known by file and row
    groups: np.ndarray  # those of `split_by` that val and test hold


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
        self.signatures: list[SpilledArray] = []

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
        """Yield the records of what an earlier run was served.

        A shard of a plain build that the run did not reach is not read.
        """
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
    """Count what was served of each source in an earlier build's own train split. It reads no token."""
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
    """Estimate the tokens that a source of this name is likely to lose: those served by any run, and those held out."""
    theirs = earlier.manifest["sources"].get(source)
    before = theirs["served"]["tokens"] if theirs and "served" in theirs else 0
    held = (span for split in earlier.held_out for span in earlier.manifest["splits"][split]["spans"])
    return by_source.get(source, {}).get("tokens", 0) + before + sum(each["delivered"].get(source, 0) for each in held)


def _refuse_losing_unread(earlier: EarlierBuild, by_source: dict[str, dict[str, int]]) -> None:
    """Stop if `after` would lose much of what the run did not read.

    A document counts as served once any window has touched it, and a shuffled run touches most long ones.
    """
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


def _groups(builds: Iterable[EarlierBuild]) -> np.ndarray:
    found = [np.empty(0, np.uint64)]
    for earlier in builds:
        with earlier.open() as build:
            for name in (name for name in build.manifest["files"] if name.endswith(GROUPS_SUFFIX)):
                found += _stored_table(build, name, np.dtype("<u8"))
    return np.concatenate(found)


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
        signatures, groups = (held.signatures, served.signatures), _groups(builds.values())
        return History(result_of(held_out), counts, *signatures, spill, by_source, has_addresses, groups)
