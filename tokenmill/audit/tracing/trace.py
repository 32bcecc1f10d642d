"""Go from a token, a window or a training step to the documents behind it, and back."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

import numpy as np

from tokenmill.audit.opening import open_named
from tokenmill.audit.tracing.traced import TracedDocument, documents_at, whole_documents
from tokenmill.errors import TokenmillError, redact
from tokenmill.format.splits import SplitReader
from tokenmill.loader import Loader
from tokenmill.loader.schedule import ServedWindow
from tokenmill.loader.served import saved_state
from tokenmill.loader.state import build_states, position_in
from tokenmill.recipe.amounts import parse_count

Numbers = int | str | Iterable[int | str]
_TO = re.compile(r"-|–|\.\.")


def _range(kind: str, given: object) -> range:
    if isinstance(given, int | np.integer) and given >= 0:
        return range(int(given), int(given) + 1)
    if isinstance(given, range) and given and given.step == 1 and given.start >= 0:
        return given
    try:
        ends = [parse_count(end) for end in _TO.split(given, maxsplit=1)] if isinstance(given, str) else []
    except ValueError:
        ends = []
    if not ends:
        raise TokenmillError(
            f"the {kind} must be a whole number from 0, such as 20 or 1.5M, or a range such as 20-24, "
            f"and it is {given!r}."
        )
    if ends[0] > ends[-1]:
        raise TokenmillError(f"the {kind}s {given} run backwards. Write {ends[-1]}-{ends[0]}.")
    return range(ends[0], ends[-1] + 1)


def are_single(typed: list[str]) -> bool:
    """Tell whether there are numbers, and no range among them."""
    return bool(typed) and not any(map(_TO.search, typed))


def ranges_of(kind: str, given: Numbers) -> Iterator[range]:
    """Parse numbers and ranges. A typed range includes both its ends."""
    if isinstance(given, range) and given.step == 1:
        yield from [_range(kind, given)] if given else ()
    elif isinstance(given, Iterable) and not isinstance(given, str):
        yield from (_range(kind, item) for item in given)
    else:
        yield _range(kind, given)


def parse_numbers(kind: str, given: Numbers, most: int) -> list[range]:
    found, total = [], 0
    for each in ranges_of(kind, given):
        found.append(each)
        if (total := total + each.stop - each.start) > most:
            raise TokenmillError(f"trace takes up to {most:,} {kind}s at a time. Ask for fewer.")
    if not found:
        raise TokenmillError(f"the list of {kind}s is empty.")
    return found


def window_width(split: SplitReader, seq_len: int) -> int:
    """Return a window's tokens: one more than `seq_len`, for the last target, unless the split is packed in rows."""
    return seq_len + (not split.packed)


def _settled(kind: str, given: Mapping[str, Any]) -> dict[str, Any]:
    """Return the run's settings: as given, or else as its state has them."""
    options = dict(given)
    if (state := options.get("state")) is not None:
        state = options["state"] = position_in(state if isinstance(state, Mapping) else saved_state(state))
        saved: Mapping[str, Any] = next(iter(build_states(state).values()))
        options |= {
            key: saved.get(key) for key in ("seq_len", "max_seq_len", "order", "seed") if options.get(key) is None
        }
    if options.get("batch_size") is None or options.get("seq_len") is None:
        purpose = " to list its steps" * (kind == "document")
        subject = "finding the steps" if kind == "text" else f"--{kind}"
        raise TokenmillError(f"{subject} needs the run's --batch-size (per rank) and --seq-len{purpose}.")
    if options.get("rank") and options.get("world_size") is None:
        raise TokenmillError("--rank needs the run's --world-size.")
    if (skipped := options.get("skip_steps")) is not None:
        options["skip_steps"] = list(ranges_of("skipped step", skipped))
    # Left to itself, the loader would take its rank from the environment of whoever traces.
    return options | {name: value for name, value in (("rank", 0), ("world_size", 1)) if options.get(name) is None}


@dataclass(frozen=True)
class Run:
    splits: list[SplitReader]  # one for each build
    is_blend: bool
    loader: Loader
    options: dict[str, Any]
    skipped: list[range]
    skipped_windows: list[range]  # by their places in the run, as its state has them

    @staticmethod
    def open(splits: list[SplitReader], weights: list[float] | None, kind: str, given: Mapping[str, Any]) -> "Run":
        """Open a loader that repeats a run.

        `kind` is what was asked for, for messages. The caller closes the loader.
        """
        options, urls = _settled(kind, given), [split.build.url for split in splits]
        state = options.pop("state", None)
        loader = Loader(dict(zip(urls, weights, strict=True)) if weights else urls[0], splits[0].name, **options)
        skipped = options.get("skip_steps") or []
        if state is not None:
            loader.load_state_dict(state)
            skipped += [range(first, end) for first, end, *_ in state.get("skip_steps", [])]
        pinned = state.get("skip_steps", []) if state else []
        windows = [range(place, place + (end - first) * size) for first, end, place, size in pinned]
        return Run(splits, bool(weights), loader, options, skipped, windows)

    def skipped_before(self, window: ServedWindow) -> bool:
        """Tell whether the run passed over a window before its state was saved."""
        batch, ranks = self.options["batch_size"], self.options["world_size"]
        place = (window.step * ranks + window.rank) * batch + window.row
        return any(place in each for each in self.skipped_windows)

    def _named(self, split: SplitReader) -> str | None:
        return redact(split.build.url) if self.is_blend else None

    def _windows(self, step: int) -> Iterator[tuple[str, int]]:
        """Yield each row's build, and its start there."""
        return zip(self.loader.window_builds(step), self.loader.window_starts(step).tolist(), strict=True)

    def documents_of(self, steps: list[int]) -> list[TracedDocument]:
        """Return the documents in this rank's batches, by step and then by row."""
        rows = [(step, row, *window) for step in steps for row, window in enumerate(self._windows(step))]
        skipped = {step for step in steps if any(step in each for each in self.skipped)}
        source = self.options.get("source")
        found: list[list[TracedDocument]] = [[] for _ in rows]
        for split in self.splits:
            width = window_width(split, self.options["seq_len"])
            end = next(
                (span["end"] for span in split.record["spans"] if span["name"] == source), split.record["tokens"]
            )
            starts = {index: start for index, (*_, url, start) in enumerate(rows) if url == split.build.url}
            indices = list(starts)
            for each in documents_at(split, [(start, min(start + width, end)) for start in starts.values()]):
                step, sequence, *_ = rows[index := indices[each.sequence]]
                found[index].append(
                    replace(each, sequence=sequence, step=step, skipped=step in skipped, build=self._named(split))
                )
        return list(chain.from_iterable(found))

    def with_steps(
        self, split: SplitReader, documents: list[TracedDocument], rank: int | None
    ) -> Iterator[TracedDocument]:
        """Yield each document with the windows that serve it, to one rank or to any."""
        for document in documents:
            pieces = split.pieces_of([document.document])
            ranges = list(zip(pieces.position.tolist(), (pieces.position + pieces.length).tolist(), strict=True))
            serving = self.loader.steps_serving(ranges, split.build.url)
            windows = [
                window._asdict()
                for window in serving
                if rank in (None, window.rank) and not self.skipped_before(window)
            ]
            steps = sorted({window["step"] for window in windows})
            yield replace(document, steps=steps, windows=windows, build=self._named(split))


#: How many one call may ask for. Each comes back with its documents, decoded.
MOST = {"token": 10_000_000, "window": 100_000, "step": 1_000, "document": 100_000}

Place = str | os.PathLike[str]


def trace(
    build: Place | Mapping[Any, float],
    split: str = "train",
    *,
    token: Numbers | None = None,
    window: Numbers | None = None,
    step: Numbers | None = None,
    document: Numbers | None = None,
    batch_size: int | None = None,
    seq_len: int | None = None,
    state: Place | Mapping[str, Any] | None = None,
    member: Place | None = None,
    **loader_options: Any,
) -> list[TracedDocument]:
    """Find the documents at a `token` position, in a `window` or in a `step`'s batch, in order; or a `document`.

    All four count from 0, and take a number, a range or a list. Padding belongs to no document, so it is not listed.
    `build` is a build, its recipe, or a blend's weights, and `member` the one of a blend whose `document` is meant.

    A step takes the run's `Loader` options: `order`, `seed`, `epochs`, `rank`, `world_size`, `source`, `drop_last` and
    `skip_steps`, and a `state` that it resumed from. Given those, a document comes with the `steps` that serve it.
    """
    given = {"token": token, "window": window, "step": step, "document": document}
    if len(asked := {name: each for name, each in given.items() if each is not None}) != 1:
        raise TokenmillError("trace needs exactly one of --token, --window, --step and --document.")
    ((kind, typed),) = asked.items()
    spans = parse_numbers(kind, typed, MOST[kind])
    named: dict[str, Any] = {"batch_size": batch_size, "state": state}
    options = loader_options | {name: each for name, each in named.items() if each is not None}
    weights = list(build.values()) if isinstance(build, Mapping) else None
    if kind in ("token", "window") and (options or weights):
        option = "--" + next(iter(options)).replace("_", "-") if options else "a blend"
        raise TokenmillError(f"{option} applies only to --step and --document: a {kind} has one place in its split.")
    if member is not None and kind != "document":
        raise TokenmillError("--member applies only to --document.")
    with ExitStack() as stack:
        places = list(build) if isinstance(build, Mapping) else [build]
        readers = [SplitReader(stack.enter_context(open_named(place)), split) for place in places]
        if not readers or len({reader.build.url for reader in readers}) < len(readers):
            raise TokenmillError("a blend must name at least one build, and none twice.")
        if seq_len is None and (packing := readers[0].build.manifest["packing"]):
            seq_len = packing["row_tokens"]
        if kind == "token":
            return [replace(each, sequence=0) for each in documents_at(readers[0], _tokens(readers[0], spans))]
        numbers = list(dict.fromkeys(chain.from_iterable(spans)))
        if kind == "window":
            found = documents_at(readers[0], [_window(readers[0], number, seq_len) for number in numbers])
            return [replace(each, sequence=0, window=numbers[each.sequence]) for each in found]
        split_of_document = _member(readers, member) if kind == "document" else None
        if split_of_document and not options:
            return _documents(split_of_document, numbers)
        run = Run.open(readers, weights, kind, {"seq_len": seq_len, **options})
        stack.enter_context(run.loader)
        if split_of_document:
            return list(run.with_steps(split_of_document, _documents(split_of_document, numbers), options.get("rank")))
        return run.documents_of(numbers)


def _tokens(split: SplitReader, spans: list[range]) -> list[tuple[int, int]]:
    if (last := max(span[-1] for span in spans)) >= (tokens := split.record["tokens"]):
        raise TokenmillError(f"there is no token {last}: {split.name} has {tokens:,}, counted from 0.")
    return [(span.start, span.stop) for span in spans]


def _window(split: SplitReader, window: int, seq_len: int | None) -> tuple[int, int]:
    packing, tokens = split.build.manifest["packing"], split.record["tokens"]
    if seq_len is None or seq_len < 1:
        raise TokenmillError("--window needs the run's --seq-len, of at least 1.")
    if packing and seq_len != packing["row_tokens"]:
        raise TokenmillError(f"{split.name} is packed in rows, so --seq-len must be {packing['row_tokens']}.")
    if window >= (windows := len(range(0, tokens - 1, seq_len))):
        raise TokenmillError(f"there is no window {window}: {split.name} has {windows:,}, counted from 0.")
    return window * seq_len, min(window * seq_len + window_width(split, seq_len), tokens)


def _member(readers: list[SplitReader], member: Place | None) -> SplitReader:
    if member is None and len(readers) == 1:
        return readers[0]
    urls = [reader.build.url for reader in readers]
    if member is not None:
        with open_named(member) as build:
            if build.url in urls:
                return readers[urls.index(build.url)]
    raise TokenmillError(f"each build numbers its own documents. Give --member, as one of: {', '.join(urls)}.")


def _documents(split: SplitReader, numbers: list[int]) -> list[TracedDocument]:
    if max(numbers) >= (documents := split.record["documents"]):
        raise TokenmillError(f"there is no document {max(numbers)}: {split.name} has {documents:,}, counted from 0.")
    return whole_documents(split, numbers)
