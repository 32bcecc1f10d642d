"""`tokenmill trace`: from a token, a window or a training step to the documents behind it, and back."""

import os
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from itertools import chain
from typing import Any

from tokenmill.audit.opening import open_named
from tokenmill.audit.tracing.numbers import Numbers, parse_numbers
from tokenmill.audit.tracing.run import Run, window_width
from tokenmill.audit.tracing.traced import TracedDocument, documents_at, whole_documents
from tokenmill.errors import TokenmillError
from tokenmill.format.splits import SplitReader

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
    """The documents at a `token` position, in a `window` or in the batch of a `step`, in order; or a `document`.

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
