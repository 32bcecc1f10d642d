"""`tokenmill find`: the documents that hold a text, and the steps at which a run reads it."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np
from rich.console import Group, RenderableType

from tokenmill.audit.opening import open_named
from tokenmill.audit.terminal import line, quotation, working
from tokenmill.audit.tracing.search import Occurrences, Search
from tokenmill.audit.tracing.trace import Place, Run
from tokenmill.audit.tracing.traced import addresses_of, as_ranges
from tokenmill.errors import TokenmillError
from tokenmill.format.splits import SplitReader
from tokenmill.format.text import place, plural
from tokenmill.run.resources import usable_cores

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
