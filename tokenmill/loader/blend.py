"""Open the builds that a loader reads, and check that they can share its batches."""

import json
import math
import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any

from tokenmill.errors import TokenmillError, suggest
from tokenmill.format.files import BuildFiles, find_manifest, no_build
from tokenmill.loader.opening import open_stream, unless_recipe
from tokenmill.loader.stream import ServedTokens, StreamRequest, build_stream
from tokenmill.loader.windows.ranges import listed, merged
from tokenmill.loader.windows.weave import LONGEST_ROUND, turns_of
from tokenmill.storage.pinned.folder import Array
from tokenmill.storage.pinned.open import resolve

#: The parts of a tokenizer.json that decide a text's ids.
_DECIDING = ("model", "added_tokens", "normalizer", "pre_tokenizer")


@dataclass(frozen=True)
class BlendMember:
    name: str  # as the program gave it
    stream: ServedTokens
    turns: int  # its weight


def open_members(data: Any, request: StreamRequest, mask_documents: Any) -> tuple[list[BlendMember], list[str]]:
    """The builds of a blend, in the order of their ids, and the names of their sources. Other data is one member."""
    if not isinstance(data, Mapping):
        path = os.fspath(data) if isinstance(data, str | os.PathLike) else None
        [masked] = _masked([path or "the array of tokens"], mask_documents)
        stream = open_stream(data, replace(request, mask_documents=masked))
        return [BlendMember(path or stream.name, stream, 1)], stream.sources
    weights = _weights(data)
    names, builds = list(map(os.fspath, data)), [_open(path, len(data)) for path in data]
    for index, build in enumerate(builds):
        _require_alike(builds[0], build)
        if twin := next((other for other in builds[:index] if other.manifest["id"] == build.manifest["id"]), None):
            raise TokenmillError(
                f"{twin.url} and {build.url} are the same build, so its windows would come twice. Name it once."
            )
    masks = _masked(names, mask_documents)
    streams = [build_stream(b, replace(request, mask_documents=m)) for b, m in zip(builds, masks, strict=True)]
    # By id, so that neither the paths nor their order in the dict changes the stream.
    order = sorted(range(len(streams)), key=lambda index: streams[index].id)
    turns = turns_of([weights[index] for index in order])
    for index, count in zip(order, turns, strict=True):
        if weights[index] and not count:
            raise TokenmillError(
                f"the weight of {names[index]} is less than one part in {LONGEST_ROUND:,} of the blend. "
                "Raise it, or make it 0."
            )
    members = [BlendMember(names[index], streams[index], count) for index, count in zip(order, turns, strict=True)]
    return members, list(dict.fromkeys(source for stream in streams for source in stream.sources))


def index_of(build: Any, names: list[str]) -> int:
    """Which of a loader's builds a path means, however it is spelled."""
    urls = list(map(resolve, names))
    if (url := resolve(build)) not in urls:
        raise TokenmillError(f"this loader does not read {build}. {suggest(os.fspath(build), names)}")
    return urls.index(url)


def _weights(blend: Mapping[Any, Any]) -> list[float]:
    for path, weight in blend.items():
        if not isinstance(path, str | os.PathLike):
            raise TokenmillError(f'a blend maps paths or URLs to weights, as in {{"out/web": 0.7}}. It has {path!r}.')
        if isinstance(weight, bool) or not isinstance(weight, Real) or not 0 <= float(weight) < math.inf:
            raise TokenmillError(f"the weight of {path} must be a number of at least 0, not {weight!r}.")
    if not any(blend.values()):
        raise TokenmillError('a blend needs a build with a weight above 0, as in {"out/web": 0.7, "out/code": 0.3}.')
    return list(map(float, blend.values()))


def _open(path: str | os.PathLike[str], members: int) -> BuildFiles:
    folder, manifest = find_manifest(unless_recipe(path), members)
    if manifest is None:
        raise TokenmillError(
            f"{no_build(folder.url)} A blend takes no raw tokens, since nothing tells their tokenizer."
        )
    return BuildFiles(folder, manifest, tokens_only=True)


def _require_alike(first: BuildFiles, other: BuildFiles) -> None:
    def definition(build: BuildFiles) -> list[Any]:
        whole = json.loads(build.read("tokenizer.json"))
        return [whole.get(part) for part in _DECIDING]

    both = f"{first.url} and {other.url}"
    files = [build.manifest["files"].get("tokenizer.json") for build in (first, other)]
    if files[0] != files[1] and definition(first) != definition(other):
        raise TokenmillError(
            f"{both} have different tokenizers, so an id would mean two things. Build them with the same `tokenizer`."
        )
    if (ours := first.manifest["special_ids"]) != (theirs := other.manifest["special_ids"]):
        raise TokenmillError(
            f"{both} mark their documents with different tokens: {ours} and {theirs}. "
            "Build them with the same `eos` and `bos` under `tokenizer`."
        )


def _masked(names: list[str], given: Any) -> list[Array]:
    """The documents to mask in each build."""
    if isinstance(given, Mapping):
        chosen: list[list[Any]] = [[] for _ in names]
        for build, documents in given.items():
            chosen[index_of(build, names)].extend(listed("mask_documents", documents))
        return list(map(merged, chosen))
    documents = listed("mask_documents", given)
    if len(documents) and len(names) > 1:
        raise TokenmillError(
            f"each build of a blend numbers its own documents. Name the build: mask_documents={{{names[0]!r}: [47]}}."
        )
    return [documents] * len(names)
