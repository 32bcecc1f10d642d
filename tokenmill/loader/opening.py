"""Turn whatever was given to the Loader into a stream of tokens."""

import json
import math
import os
import re
import shlex
from collections.abc import Mapping
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any

from tokenmill.errors import TokenmillError, suggest
from tokenmill.format.files import BuildFiles, find_manifest, no_build, open_folder, resolve
from tokenmill.format.manifest import FORMAT, LATEST, MANIFEST
from tokenmill.format.output import Output
from tokenmill.loader import raw
from tokenmill.loader.ranges import listed, merged
from tokenmill.loader.schedule import LONGEST_ROUND, turns_of
from tokenmill.loader.stream import ServedTokens, StreamRequest, build_stream
from tokenmill.storage.location import Location
from tokenmill.storage.pinned import Array

# A training machine has no YAML parser. The key starts a line, or is quoted as in JSON.
_OUTPUT_KEY = re.compile(
    r"""(?:^output|["']output["'])[ \t]*:[ \t]*"""
    r"""(?P<value>"[^"\r\n]+"|'[^'\r\n]+'|(?!null\b|~\s)[^\s#](?:\S| +[^\s#])*)""",
    re.MULTILINE,
)


def open_stream(data: Any, request: StreamRequest) -> ServedTokens:
    split, dtype = request.split, request.dtype
    if not isinstance(data, str | os.PathLike):
        if not isinstance(data, list | tuple | range) and not hasattr(data, "__array__"):
            raise TokenmillError(f"give the Loader a path, a URL or an array of ids, not {type(data).__name__}.")
        stream = raw.array_stream(data, dtype)
    elif _is_token_file(url := unless_recipe(data)):
        parent, _, name = url.rpartition("/")
        folder = open_folder(parent or "/")
        if _is_ours(manifest := folder.read(MANIFEST)) and manifest:
            build = BuildFiles(folder, manifest, tokens_only=True)
            for held, record in build.manifest["splits"].items():
                if [shard["file"] for shard in record["shards"]] == [name]:
                    if split != "train" and build.split_name(split) != held:
                        raise TokenmillError(f'{url} is not "{split}". Give the folder, {folder.url}.')
                    return build_stream(build, replace(request, split=held))
            if name in build.manifest["files"]:
                raise TokenmillError(f"{url} is only a part of a build. Give the folder, {folder.url}.")
        stream = raw.file_stream(folder, [name], dtype)
    else:
        folder, manifest = find_manifest(url)
        if manifest is not None and (dtype is None or _is_ours(manifest)):
            return build_stream(BuildFiles(folder, manifest, tokens_only=True), request)
        if not (names := raw.shard_names(folder, split)):
            raise no_build(folder.url)
        stream = raw.file_stream(folder, names, dtype)
    options = {
        "boundaries=True": request.boundaries,
        "sources=True": request.sources,
        "source=": request.source is not None,
        "mask_documents": len(request.mask_documents),
    }
    if option := next((option for option, asked in options.items() if asked), None):
        raise TokenmillError(f"{option} needs a tokenmill build, and {stream.name} is only raw tokens.")
    return stream


def _is_token_file(url: str) -> bool:
    if os.path.exists(url):
        return os.path.isfile(url) and not url.endswith(".json")
    return url.endswith(raw.SUFFIXES)


def _is_ours(manifest: bytes | None) -> bool:
    """Tell whether a manifest.json is tokenmill's, and not another tool's. A damaged one may be."""
    try:
        return manifest is not None and json.loads(manifest).get("format") == FORMAT
    except (ValueError, AttributeError) as error:
        return isinstance(error, ValueError)


def unless_recipe(path: str | os.PathLike[str]) -> str:
    """Return the URL of the data to open. A recipe is refused, with the place of its build."""
    place = Location(resolve(path))
    name, _, extension = place.name.rpartition(".")
    if extension.lower() not in ("yaml", "yml", "json") or place.name in (MANIFEST, LATEST):
        return place.url
    recipe = None if os.path.isdir(place.url) else open_folder(place.parent.url).read(place.name)
    if recipe is None or (extension.lower() == "json" and (b'"sources"' not in recipe or _is_ours(recipe))):
        return place.url
    found = _OUTPUT_KEY.search(recipe.decode(json.detect_encoding(recipe), "replace"))
    typed = found["value"].strip("\"' \t") if found else f"out/{name}"
    output = Output.of(typed, place.parent.url, overwrite=False, smoke=False).root
    raise TokenmillError(
        f"{place} is a recipe, and not a build. Give its output, {output}, "
        f"which `tokenmill build {shlex.quote(os.fspath(path))}` makes."
    )


#: The parts of a tokenizer.json that decide a text's ids.
_DECIDING = ("model", "added_tokens", "normalizer", "pre_tokenizer")


@dataclass(frozen=True)
class BlendMember:
    name: str  # as the program gave it
    stream: ServedTokens
    turns: int  # its weight


def open_members(data: Any, request: StreamRequest, mask_documents: Any) -> tuple[list[BlendMember], list[str]]:
    """Open a blend's builds in the order of their ids, and name their sources. Other data is one member."""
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
    """Find which of a loader's builds a path means, however it is spelled."""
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
    """Return the documents to mask in each build."""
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
