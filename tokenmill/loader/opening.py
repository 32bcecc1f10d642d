"""Turn whatever was given to the Loader into a stream of tokens."""

import json
import os
import re
import shlex
from dataclasses import replace
from typing import Any

from tokenmill.errors import TokenmillError
from tokenmill.format.files import BuildFiles, find_manifest, no_build
from tokenmill.format.manifest import FORMAT, LATEST, MANIFEST
from tokenmill.format.output import Output
from tokenmill.loader import raw
from tokenmill.loader.stream import ServedTokens, StreamRequest, build_stream
from tokenmill.storage.location import Location
from tokenmill.storage.pinned.open import open_folder, resolve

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
    """Whether a manifest.json is tokenmill's, and not another tool's. A damaged one may be."""
    try:
        return manifest is not None and json.loads(manifest).get("format") == FORMAT
    except (ValueError, AttributeError) as error:
        return isinstance(error, ValueError)


def unless_recipe(path: str | os.PathLike[str]) -> str:
    """The URL of what is to be opened. A recipe is refused, with the place of its build."""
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
