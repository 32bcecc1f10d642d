"""`tokenmill find`: search a build's tokens for a text, and say which steps read it.

Some byte of the text is its anchor, and only a few ids can lie over that byte. The tokens round each of those are
spelled out and searched.
"""

from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np
from rich.console import Group, RenderableType

from tokenmill.audit.opening import open_named
from tokenmill.audit.terminal import advance, line, quotation, working
from tokenmill.audit.tracing.trace import Place, Run
from tokenmill.audit.tracing.traced import addresses_of, as_ranges
from tokenmill.concurrency import Threads, ordered_map
from tokenmill.errors import TokenmillError
from tokenmill.format.codec import TextCodec
from tokenmill.format.documents import copy_runs, documents_between
from tokenmill.format.files import BuildFiles
from tokenmill.format.manifest import sources_of
from tokenmill.format.splits import INDEX_BLOCK, SplitReader
from tokenmill.format.text import place, plural
from tokenmill.machine import usable_cores
from tokenmill.recipe.model import TokenizerChoice
from tokenmill.storage.pinned import Array
from tokenmill.tokenizer.config import FILE
from tokenmill.tokenizer.resolve import resolve_tokenizer
from tokenmill.tokenizer.specials import TokenBytes

#: The scan looks for a stretch of the text of this many bytes. A document that has it is then searched for all of it.
PROBE_BYTES = 24
SCANNED_TOKENS = 4 << 20
#: A packed split's documents are spread over thousands of rows, which are read together.
SCANNED_ROWS, MOST_SCANNED_TOKENS = 8192, 32 << 20
LOOKUP_TOKENS = 1 << 16


def _places(spelled: bytes, wanted: bytes) -> Array:
    found, at = [], -1
    while (at := spelled.find(wanted, at + 1)) >= 0:
        found.append(at)
    return np.array(found, np.int64)


def _in_text_order(tokens: Array, offsets: Array, markers: Sequence[int]) -> tuple[Array, Array] | None:
    """Return the runs that put fill-in-the-middle documents back in order, with their last two markers behind them."""
    suffixes, middles = (np.flatnonzero(tokens == marker) for marker in markers[1:])
    owners, own_suffixes, own_middles = np.intersect1d(
        np.searchsorted(offsets, suffixes, "right"), np.searchsorted(offsets, middles, "right"), return_indices=True
    )
    is_sound = suffixes[own_suffixes] < middles[own_middles]
    suffix, middle, eos = (
        suffixes[own_suffixes][is_sound],
        middles[own_middles][is_sound],
        offsets[owners][is_sound] - 1,
    )
    if not len(suffix):
        return None
    starts = np.append(0, np.column_stack([middle + 1, suffix + 1, suffix, middle, eos]))
    ends = np.append(np.column_stack([suffix, eos, middle, suffix + 1, middle + 1]), len(tokens))
    return starts, ends - starts


@dataclass(frozen=True)
class Occurrences:
    """Where one document holds the text."""

    document: int
    tokens: Array  # the numbers of its tokens that spell any of them
    count: int
    excerpt: str  # the first, with the text round it


class Search:
    def __init__(self, build: BuildFiles, text: str) -> None:
        data, (eos, bos) = build.read(FILE), (build.manifest["special_ids"][key] for key in ("eos", "bos"))
        choice = TokenizerChoice(path=build.manifest["tokenizer"]["name"], eos=eos, bos=False if bos is None else bos)
        tokenizer = resolve_tokenizer(choice, "", data)
        self._bytes, self._codec, self._first = (
            TokenBytes(tokenizer),
            TextCodec(data, (eos, bos)),
            tokenizer.specials - 1,
        )
        self._wanted = text.encode(errors="replace")
        if not self._bytes.spells_exactly:  # then the tokens spell the text as the tokenizer has normalised it
            ids = np.array(self._codec.encode(text), np.int64)
            self._wanted = b"" if tokenizer.unknown in ids.tolist() else self._bytes.spelled(ids)
            self._wanted = self._wanted if text[:1].isspace() else self._wanted.removeprefix(b" ")
        if not self._wanted:
            raise TokenmillError("the text is empty, or the build's tokenizer has no tokens for it. Give another.")

    def _anchored(self, sample: Array) -> tuple[bytes, Array]:
        """Choose the stretch to scan for, and mark the ids that can lie over its least ambiguous byte."""
        probe = self._wanted[max(len(self._wanted) - PROBE_BYTES, 0) // 2 :][:PROBE_BYTES]
        spellings, edges = self._bytes.of_each_id(), range(1, len(probe))
        heads, tails = tuple(probe[:edge] for edge in edges), tuple(probe[edge:] for edge in edges)
        covers = np.zeros((len(probe), len(spellings)), bool)
        for id_, own in enumerate(spellings):
            if own in probe or probe in own or own.endswith(heads) or own.startswith(tails):
                for shift in range(1 - len(own), len(probe)):
                    inside = slice(max(shift, 0), shift + len(own))
                    if own[max(-shift, 0) : len(probe) - shift] == probe[inside]:
                        covers[inside, id_] = True
        return probe, covers[(covers @ np.bincount(sample, minlength=len(spellings))).argmin()]

    def _suspects(self, tokens: Array, offsets: Array, probe: bytes, covers: Array) -> Array:
        """Return the documents that may hold the probe."""
        steps = range(0, len(tokens), LOOKUP_TOKENS)
        anchors = np.concatenate([at + np.flatnonzero(covers.take(tokens[at : at + LOOKUP_TOKENS])) for at in steps])
        lows, highs = (anchors - len(probe)).clip(0), (anchors + len(probe)).clip(0, len(tokens))
        lows[1:] = np.maximum(lows[1:], highs[:-1])  # so that windows which overlap are spelled once
        near = copy_runs(tokens, lows, highs - lows)
        if not len(found := _places(self._bytes.spelled(near), probe)):
            return found
        numbers, ends = np.searchsorted(self._bytes.starts(near), found, "right") - 1, np.cumsum(highs - lows)
        windows = np.searchsorted(ends, numbers, "right")
        return np.unique(np.searchsorted(offsets, highs[windows] - (ends[windows] - numbers), "right") - 1)

    def _within(self, document: int, tokens: Array, numbers: Array) -> Occurrences | None:
        """Search one document. `numbers` are those that its tokens have where they are stored."""
        tokens, numbers = tokens[self._first : -1], numbers[self._first : -1]
        if not len(found := _places(self._bytes.spelled(tokens), self._wanted)):
            return None
        edges = self._bytes.starts(tokens)
        firsts, ends = np.searchsorted(edges, found, "right") - 1, np.searchsorted(edges, found + len(self._wanted))
        excerpt = self._codec.decode(tokens[max(firsts[0] - 16, 0) : min(ends[0], firsts[0] + 100) + 16])
        return Occurrences(document, np.unique(copy_runs(numbers, firsts, ends - firsts)), len(found), excerpt)

    def in_split(self, split: SplitReader, threads: int) -> Generator[Occurrences, None, None]:
        """Yield the documents that hold the text, in their order."""
        if not split.record["tokens"]:
            return
        probe, covers = self._anchored(split.tokens.read(0, min(split.record["tokens"], 1 << 20)))
        fims = {tuple(each["fim"]) for each in sources_of(split.build.manifest, split.name).values() if "fim" in each}

        def restored(tokens: Array, offsets: Array, values: Array) -> Array:
            for runs in filter(None, (_in_text_order(tokens, offsets, markers) for markers in fims)):
                values = copy_runs(values, *runs)
            return values

        def scan(run: tuple[int, Array]) -> list[tuple[int, Array]]:
            first, offsets = run
            stored = documents_between(split, first, first + len(offsets) - 1)
            suspects = self._suspects(restored(stored, offsets, stored), offsets, probe, covers).tolist()
            advance(len(stored))
            return [(first + each, stored[offsets[each] : offsets[each + 1]]) for each in suspects]

        with Threads(threads) as pool:
            for suspects in ordered_map(pool, scan, _runs(split), threads):
                for document, stored in suspects:
                    numbers = restored(stored, np.array([0, len(stored)]), np.arange(len(stored)))
                    if found := self._within(document, stored[numbers], numbers):
                        yield found


def _runs(split: SplitReader) -> Iterator[tuple[int, Array]]:
    """Yield runs of documents: the first one's number, and their offsets from 0."""
    packing, first = split.build.manifest["packing"], 0
    size = min(SCANNED_ROWS * packing["row_tokens"], MOST_SCANNED_TOKENS) if packing else SCANNED_TOKENS
    while first < (documents := split.record["documents"]):
        offsets = split.offsets.read(first, min(first + 8 * INDEX_BLOCK, documents) + 1).astype(np.int64)
        while len(offsets) > 1:
            count = int(np.searchsorted(offsets, offsets[0] + size).clip(1, len(offsets) - 1))
            yield first, offsets[: count + 1] - offsets[0]
            first, offsets = first + count, offsets[count:]


DEFAULT_LIMIT = 20
MOST_THREADS = 8


@dataclass(frozen=True)
class Match:
    """A document that holds the text."""

    split: str
    document: int  # its number in the split
    source: str
    file: str
    row: int | None
    byte: int | None  # as in `trace`
    url: str | None
    count: int  # how often it holds the text
    excerpt: str
    steps: list[int] | None  # given the run's options: those whose windows hold any of the text
    read: bool | None  # given a state: whether the run has come to one of them
    build: str | None  # in a blend


def _ranges(split: SplitReader, found: Occurrences) -> list[tuple[int, int]]:
    """Return where the text's tokens lie in the split."""
    pieces = split.pieces_of([found.document])
    own = np.searchsorted(pieces.start, found.tokens, "right") - 1
    positions = np.sort(pieces.position[own] + found.tokens - pieces.start[own])
    runs = np.split(positions, np.flatnonzero(np.diff(positions) > 1) + 1)
    return [(int(run[0]), int(run[-1]) + 1) for run in runs]


class _Runs:
    """Says of stretches of the training split at which steps they are read, and whether they have been."""

    def __init__(
        self, splits: list[SplitReader], weights: list[float] | None, options: dict[str, Any], stack: ExitStack
    ) -> None:
        def opened(given: dict[str, Any]) -> Run:
            run = Run.open(splits, weights, "text", given)
            stack.enter_context(run.loader)
            return run

        self._rank, has_state = options.get("rank"), "state" in options
        if packing := splits[0].build.manifest["packing"]:
            options = {"seq_len": packing["row_tokens"]} | options
        self._as_given = opened(options) if "batch_size" in options or not has_state else None
        # With one window a step, a step is a place in the run, whatever its batch sizes have been.
        single = {key: value for key, value in options.items() if key not in ("rank", "world_size", "skip_steps")}
        self._by_window = opened(single | {"batch_size": 1}) if has_state else None

    def steps(self, split: SplitReader, ranges: list[tuple[int, int]]) -> list[int] | None:
        if not self._as_given:
            return None
        windows = self._as_given.loader.steps_serving(ranges, split.build.url)
        return sorted(
            {
                each.step
                for each in windows
                if self._rank in (None, each.rank) and not self._as_given.skipped_before(each)
            }
        )

    def has_read(self, split: SplitReader, ranges: list[tuple[int, int]]) -> bool | None:
        if not (run := self._by_window):
            return None
        windows = run.loader.steps_serving(ranges, split.build.url)
        return any(each.step < run.loader.step and not run.skipped_before(each) for each in windows)


def _matches(split: SplitReader, found: list[Occurrences], runs: _Runs | None, in_blend: bool) -> Iterator[Match]:
    addresses = addresses_of(split, [each.document for each in found]) if found else {}
    for each in found:
        address, ranges = addresses[each.document], _ranges(split, each) if runs and split.name == "train" else []
        yield Match(
            split.name,
            each.document,
            **{key: address[key] for key in ("source", "file", "row", "byte")},
            url=address.get("url") or None,
            count=each.count,
            excerpt=each.excerpt,
            steps=runs.steps(split, ranges) if runs else None,
            read=runs.has_read(split, ranges) if runs else None,
            build=split.build.url if in_blend else None,
        )


def find(
    build: Place | Mapping[Any, float], text: str, *, limit: int = DEFAULT_LIMIT, **loader_options: Any
) -> list[Match]:
    """Return the documents that hold a text, in train, val and test. A `limit` of 0 gives them all.

    `build` is a build, its recipe, or a blend's weights. With the options that `trace` takes for a step, each match has
    its `steps`. With a `state`, it says whether the run has `read` the text yet.
    """
    if limit < 0:
        raise TokenmillError(f"the limit is {limit}. Give a number of documents, or 0 for all.")
    options = {key: value for key, value in loader_options.items() if value is not None}
    weights, matches = list(build.values()) if isinstance(build, Mapping) else None, list[Match]()
    with ExitStack() as stack:
        builds = [stack.enter_context(open_named(each)) for each in (build if isinstance(build, Mapping) else [build])]
        runs = _Runs([SplitReader(each, "train") for each in builds], weights, options, stack) if options else None
        tokens = sum(
            split["tokens"] - split["padding"] for each in builds for split in each.manifest["splits"].values()
        )
        stack.enter_context(working("searching", tokens))
        for files in builds:
            search = Search(files, text)
            for split in (SplitReader(files, name) for name in sorted(files.manifest["splits"], key="train".__ne__)):
                with closing(search.in_split(split, min(usable_cores(), MOST_THREADS))) as found:
                    own = list(islice(found, limit - len(matches) if limit else None))
                matches += _matches(split, own, runs, weights is not None)
    return matches


def _when(match: Match) -> str:
    if match.split != "train":
        return "held out, so never trained on"
    said = {True: ["the run has read it"], False: ["the run has not read it"], None: []}[match.read]
    if match.steps is not None:
        said.append(
            f"{'step' if len(match.steps) == 1 else 'steps'} {as_ranges(match.steps)}"
            if match.steps
            else "no step serves it"
        )
    return "; ".join(said)


def as_text(matches: list[Match], limit: int) -> RenderableType:
    parts: list[RenderableType] = []
    for match in matches:
        where = f"{match.split}, document {match.document}" + f" of {match.build}" * bool(match.build)
        parts.append(line(f"{match.source}: {place(match.file, match.row, match.byte)}", "bold"))
        parts += [line(match.url, "cyan")] if match.url else []
        parts.append(line(", ".join(filter(None, [where, plural(match.count, "time"), _when(match)])), "dim"))
        parts.append(quotation(match.excerpt))
    more = " There may be more: --limit 0 lists them all." * (0 < limit == len(matches))
    parts.append(
        line(f"Found in {plural(len(matches), 'document')}.{more}" if matches else "No document holds that text.")
    )
    if matches and matches[0].steps is None:
        parts.append(
            line("For the steps, add the run's --batch-size and --seq-len, or --batch-size and --state.", "dim")
        )
    return Group(*parts)
