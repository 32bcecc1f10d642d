"""`tokenmill diff`: what changed between two builds, and the first token at which they part."""

import json
from collections.abc import Callable, Iterator
from functools import partial
from itertools import zip_longest
from typing import Any

import numpy as np
from rich.console import Group, RenderableType

from tokenmill.audit.opening import open_named
from tokenmill.audit.terminal import advance, indented, line, working
from tokenmill.audit.tracing.traced import documents_at
from tokenmill.errors import redact
from tokenmill.format.arrays import ranges, runs
from tokenmill.format.files import BuildFiles
from tokenmill.format.manifest import Manifest, SourceRecord, Span, Split
from tokenmill.format.splits import SplitReader
from tokenmill.format.text import clipped, count, percent, place, plural, size
from tokenmill.storage.pinned import Array

COMPARE_TOKENS = 1 << 22
LISTED_CHANGES = 40
_ABSENT = "not set"

Read = Callable[[int, int], Array]


def diff(path_a: str, path_b: str) -> RenderableType:
    with open_named(path_a) as a, open_named(path_b) as b:
        parts: list[RenderableType] = [
            line(f"{label}  {redact(build.url)}  {build.manifest['id']}") for label, build in (("A", a), ("B", b))
        ]
        sections = {
            "recipe": list(_recipe(a.manifest["recipe"], b.manifest["recipe"], "")),
            "inputs": list(_inputs(a.manifest, b.manifest)),
            "mix": list(_mix(a.manifest, b.manifest)),
            "tokens": list(_tokens(a, b)),
        }
    for title, changes in sections.items():
        more = [f"and {len(changes) - LISTED_CHANGES:,} more"] if len(changes) > LISTED_CHANGES else []
        lines = Group(*map(line, [*changes[:LISTED_CHANGES], *more] or ["no change"]))
        parts += ["", line(title, "bold"), indented(lines)]
    return Group(*parts)


def _recipe(a: Any, b: Any, key: str) -> Iterator[str]:
    if isinstance(a, dict) and isinstance(b, dict):
        for name in a | b:
            yield from _recipe(a.get(name), b.get(name), f"{key}.{name}" if key else name)
        # The order of sources and of a mix decides the layout.
        order_a, order_b = [name for name in a if name in b], [name for name in b if name in a]
        if order_a != order_b and (key == "sources" or key.endswith(".mix")):
            yield f"{key}, in order: {_value(order_a)} -> {_value(order_b)}"
    elif isinstance(a, list) and isinstance(b, list) and max(len(a), len(b)) > (key != "stages"):
        for index, (left, right) in enumerate(zip_longest(a, b)):
            yield from _recipe(left, right, f"{key}[{index}]")
    elif a != b:
        yield f"{key}: {_value(a)} -> {_value(b)}"


def _value(value: Any) -> str:
    if value in (None, []):
        return _ABSENT
    if isinstance(value, dict):
        value = {name: item for name, item in value.items() if item not in (None, [])}
    return clipped(json.dumps(value, ensure_ascii=False), 200)


def _inputs(a: Manifest, b: Manifest) -> Iterator[str]:
    old, new = a["tokenizer"], b["tokenizer"]
    if old["sha256"] != new["sha256"]:
        yield f"tokenizer: {old['name']} ({old['sha256'][:12]}) -> {new['name']} ({new['sha256'][:12]})"
    yield from _pinned(a, b)
    digests = {evaluation["name"]: evaluation["digest"] for evaluation in a["evaluations"]}
    for evaluation in b["evaluations"]:
        if digests.get(evaluation["name"]) not in (None, evaluation["digest"]):
            yield f"evaluation set {evaluation['name']}: its items changed"
    for name in a["sources"] | b["sources"]:
        if name not in a["sources"] or name not in b["sources"]:
            label, source = ("A", a["sources"][name]) if name in a["sources"] else ("B", b["sources"][name])
            yield f"{name}: only in {label}, with {plural(len(source['inputs']), 'file')}"
            continue
        yield from (f"{name}: {change}" for change in _source(a["sources"][name], b["sources"][name]))


def _pinned(a: Manifest, b: Manifest) -> Iterator[str]:
    """Yield the changes in what a recipe only points to: its chat template and its earlier builds."""
    facts: dict[str, list[Any]] = {
        "chat template": [(t := m.get("chat_template")) and f"{t['name']} ({t['sha256'][:12]})" for m in (a, b)],
        "splits from": [(carried := m.get("splits_from")) and f"build {carried['id']}" for m in (a, b)],
        "after": [(run := m.get("after")) and f"build {run['id']}, {_served(run['served'])}" for m in (a, b)],
    }
    for label, (old, new) in facts.items():
        if old != new:
            yield f"{label}: {old or 'none'} -> {new or 'none'}"


def _served(by_source: dict[str, dict[str, int]]) -> str:
    return f"{plural(sum(each['tokens'] for each in by_source.values()), 'token')} served"


def _source(a: SourceRecord, b: SourceRecord) -> Iterator[str]:
    if a["revision"] != b["revision"]:
        yield f"revision {a['revision']} -> {b['revision']}"
    if "code" in a and "code" in b and a["code"] != b["code"]:
        yield "the file of its map function changed"
    before, after = ({record["name"]: record for record in each["inputs"]} for each in (a, b))
    for file in before | after:
        if file not in before or file not in after:
            yield f"{file} is read only by {'A' if file in before else 'B'}"
        elif (sizes := (before[file]["size"], after[file]["size"]))[0] != sizes[1]:
            yield f"{file} changed, from {sizes[0]:,} to {sizes[1]:,} bytes"
        elif before[file]["identity"] != after[file]["identity"]:
            yield f"{file} was changed or written again, and is still {size(sizes[0])}"
    yield from _unread(a, b)


def _unread(a: SourceRecord, b: SourceRecord) -> Iterator[str]:
    """Report the files that no budget reached. They change no token, but their user still expects to hear of them."""
    if "files" not in b or ("files" not in a and not b.get("unread")):
        return
    old, new = ({*(record["name"] for record in each["inputs"]), *each.get("unread", [])} for each in (a, b))
    if "files" not in a:
        changes = ["A is too old to say which it left unread"]
    elif len(old) < a["files"] or len(new) < b["files"]:  # a manifest names only so many
        changes = [f"A has {a['files']:,} files"] * (a["files"] != b["files"])
    else:
        added = [name for name in b.get("unread", []) if name not in old]
        gone = [name for name in a.get("unread", []) if name not in new]
        changes = [
            f"{len(names):,} {word}, unread ({clipped(', '.join(names), 200)})"
            for word, names in (("new", added), ("gone", gone))
            if names
        ]
    if changes:
        yield "; ".join([f"{len(b['inputs']):,} of {plural(b['files'], 'file')} read", *changes])


def _mix(a: Manifest, b: Manifest) -> Iterator[str]:
    for split in a["splits"] | b["splits"]:
        before, after = (
            {span["name"]: span for span in each["splits"][split]["spans"]} if split in each["splits"] else {}
            for each in (a, b)
        )
        for name in before | after:
            old, new = before.get(name), after.get(name)
            where = f"stage {name}" if split == "train" else split
            shares = [_shares(span, split == "train") for span in (old, new)]
            for source in shares[0] | shares[1]:
                if (change := [each.get(source, "none") for each in shares])[0] != change[1]:
                    yield f"{where}, {source}: {change[0]} -> {change[1]}"
            if old and new and split == "train" and a["dtype"] == b["dtype"]:
                if old["hash"] == new["hash"] and old["start"] != new["start"]:
                    yield f"{where}: the same tokens, moved from position {old['start']} to {new['start']}"
                elif old["hash"] != new["hash"] and shares[0] == shares[1]:
                    other = "other tokens, other masks" if "trained" in old or "trained" in new else "other tokens"
                    yield f"{where}: the same shares, with {other} or in another order"


def _shares(span: Span | None, of_stage: bool) -> dict[str, str]:
    delivered = span["delivered"] if span else {}
    total, trained = sum(delivered.values()), span.get("trained", {}) if span else {}
    return {
        name: f"{tokens:,} tokens"
        + (f" ({percent(tokens, total)})" if of_stage else "")
        + (f", {trained[name]:,} trained" if trained.get(name, tokens) != tokens else "")
        for name, tokens in delivered.items()
    }


def _known_equal(a: Split, b: Split) -> int:
    """Count the leading tokens that the manifests show to be equal, which need not be read."""
    by_shard = by_span = 0
    for left, right in zip(a["shards"], b["shards"], strict=False):
        if (left["sha256"], left["tokens"]) != (right["sha256"], right["tokens"]):
            break
        by_shard += left["tokens"]
    for old, new in zip(a["spans"], b["spans"], strict=False):
        if (old["hash"], old["end"]) != (new["hash"], new["end"]):
            break
        by_span = old["end"]
    return max(by_shard, by_span)


def _first_mismatch(left: Read, right: Read, start: int, end: int) -> int | None:
    with working("comparing", end - start):
        for low, high in ranges(start, end, COMPARE_TOKENS):
            if (different := left(low, high) != right(low, high)).any():
                return low + int(np.argmax(different))
            advance(high - low)
    return None


def first_difference(a: BuildFiles, b: BuildFiles, split: str) -> int | None:
    """Return the first position with different ids, or the end of the shorter split. None if there is neither."""
    left, right = a.tokens(split), b.tokens(split)
    shorter = min(len(left), len(right))
    position = _first_mismatch(left.read, right.read, _known_equal(a.split(split), b.split(split)), shorter)
    return shorter if position is None and len(left) != len(right) else position


def _trained(split: SplitReader, start: int, end: int) -> Array:
    """Return which tokens of a range are trained. Without masks, all but the padding are."""
    if split.masks:
        return split.masks.read(start, end)
    pieces, trained = split.pieces_at(start, end), np.zeros(end - start, bool)
    trained[runs(pieces.position - start, pieces.length)] = True
    return trained


def _masks(a: SplitReader, b: SplitReader, equal_tokens: int) -> Iterator[str]:
    """Yield the first difference between the masks, among the tokens that are equal."""
    files = [split.build.manifest["files"].get(f"{split.name}.mask.bin") for split in (a, b)]
    if files[0] == files[1]:
        return
    if (position := _first_mismatch(partial(_trained, a), partial(_trained, b), 0, equal_tokens)) is not None:
        only = "A" if _trained(a, position, position + 1)[0] else "B"
        yield f"{a.name}: the masks part at token {position}, which only {only} trains"
        yield f"  {only} {_what_is_at(a if only == 'A' else b, position)}"


def _tokens(a: BuildFiles, b: BuildFiles) -> Iterator[str]:
    for key in ("dtype", "special_ids"):
        if a.manifest[key] != b.manifest[key]:
            yield f"{key}: {_value(a.manifest[key])} -> {_value(b.manifest[key])}"
    for split in a.manifest["splits"] | b.manifest["splits"]:
        if split not in a.manifest["splits"] or split not in b.manifest["splits"]:
            yield f"{split}: only in {'A' if split in a.manifest['splits'] else 'B'}"
            continue
        left, right = SplitReader(a, split), SplitReader(b, split)
        position, tokens = first_difference(a, b, split), left.record["tokens"]
        masks = list(_masks(left, right, tokens if position is None else position))
        if position is None:
            yield f"{split}: {'the same ids' if masks else 'identical'}, {count(tokens)} tokens"
        else:
            yield f"{split}: the builds part at token {position}"
            yield from (f"  {label} {_what_is_at(each, position)}" for label, each in (("A", left), ("B", right)))
        yield from masks


def _what_is_at(split: SplitReader, position: int) -> str:
    if position == split.record["tokens"]:
        return "ends there"
    if not (found := documents_at(split, [(position, position + 1)], count_rows=False)):
        return "has padding"
    (document,) = found
    stage = f"stage {document.stage}, " if document.stage is not None else ""
    return (
        f"has id {split.tokens.read(position, position + 1)[0]}, from {stage}source {document.source}: "
        f"{place(document.file, document.row, document.byte)}"
    )
