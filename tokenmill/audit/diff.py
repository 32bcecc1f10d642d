"""`tokenmill diff`: what changed between two builds, and the first token at which they part."""

import json
from collections.abc import Iterator
from itertools import zip_longest
from typing import Any

import numpy as np
from rich.console import Group, RenderableType
from rich.padding import Padding

from tokenmill.audit.terminal import line
from tokenmill.audit.trace import documents_at
from tokenmill.errors import redact
from tokenmill.format.files import BuildFiles, open_build
from tokenmill.format.manifest import Manifest, Span, Split
from tokenmill.format.splits import SplitReader, ranges
from tokenmill.format.text import clipped, count, percent, place, plural, size

COMPARE_TOKENS = 1 << 22
LISTED_CHANGES = 40
_ABSENT = "not set"


def diff(path_a: str, path_b: str) -> RenderableType:
    with open_build(path_a) as a, open_build(path_b) as b:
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
        parts += ["", line(title, "bold"), Padding(lines, (0, 0, 0, 2), expand=False)]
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
    digests = {evaluation["name"]: evaluation["digest"] for evaluation in a["evaluations"]}
    for evaluation in b["evaluations"]:
        if digests.get(evaluation["name"]) not in (None, evaluation["digest"]):
            yield f"evaluation set {evaluation['name']}: its items changed"
    for name in a["sources"] | b["sources"]:
        if name not in a["sources"] or name not in b["sources"]:
            label, source = ("A", a["sources"][name]) if name in a["sources"] else ("B", b["sources"][name])
            yield f"{name}: only in {label}, with {plural(len(source['inputs']), 'file')}"
            continue
        left, right = a["sources"][name], b["sources"][name]
        if left["revision"] != right["revision"]:
            yield f"{name}: revision {left['revision']} -> {right['revision']}"
        before, after = ({record["name"]: record for record in each["inputs"]} for each in (left, right))
        for file in before | after:
            if file not in before or file not in after:
                yield f"{name}: {file} is read only by {'A' if file in before else 'B'}"
            elif (sizes := (before[file]["size"], after[file]["size"]))[0] != sizes[1]:
                yield f"{name}: {file} changed, from {sizes[0]:,} to {sizes[1]:,} bytes"
            elif before[file]["identity"] != after[file]["identity"]:
                yield f"{name}: {file} was changed or written again, and is still {size(sizes[0])}"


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
                    yield f"{where}: the same shares, with other tokens or in another order"


def _shares(span: Span | None, of_stage: bool) -> dict[str, str]:
    delivered = span["delivered"] if span else {}
    total = sum(delivered.values())
    return {
        name: f"{tokens:,} tokens" + (f" ({percent(tokens, total)})" if of_stage else "")
        for name, tokens in delivered.items()
    }


def _known_equal(a: Split, b: Split) -> int:
    """How many leading tokens the manifests show to be equal, so that they need not be read."""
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


def first_difference(a: BuildFiles, b: BuildFiles, split: str) -> int | None:
    """The first position with different ids, or the end of the shorter split. None if there is neither."""
    left, right = a.tokens(split), b.tokens(split)
    shorter = min(len(left), len(right))
    for start, end in ranges(_known_equal(a.split(split), b.split(split)), shorter, COMPARE_TOKENS):
        if (different := left.read(start, end) != right.read(start, end)).any():
            return start + int(np.argmax(different))
    return None if len(left) == len(right) else shorter


def _tokens(a: BuildFiles, b: BuildFiles) -> Iterator[str]:
    for key in ("dtype", "special_ids"):
        if a.manifest[key] != b.manifest[key]:
            yield f"{key}: {_value(a.manifest[key])} -> {_value(b.manifest[key])}"
    for split in a.manifest["splits"] | b.manifest["splits"]:
        if split not in a.manifest["splits"] or split not in b.manifest["splits"]:
            yield f"{split}: only in {'A' if split in a.manifest['splits'] else 'B'}"
        elif (position := first_difference(a, b, split)) is None:
            yield f"{split}: identical, {count(a.split(split)['tokens'])} tokens"
        else:
            yield f"{split}: the builds part at token {position}"
            for label, build in (("A", a), ("B", b)):
                yield f"  {label} {_what_is_at(SplitReader(build, split), position)}"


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
