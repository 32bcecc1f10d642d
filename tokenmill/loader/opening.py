"""Turn whatever was given to the Loader into a stream of tokens."""

import json
import os
from typing import Any

from tokenmill.errors import TokenmillError
from tokenmill.format.files import BuildFiles, find_manifest, no_build
from tokenmill.format.manifest import FORMAT, MANIFEST
from tokenmill.loader import raw
from tokenmill.loader.stream import ServedTokens, build_stream
from tokenmill.storage.pinned.open import open_folder, resolve


def open_stream(data: Any, split: str, *, source: str | None, boundaries: bool, dtype: Any) -> ServedTokens:
    dtype = None if dtype is None else raw.token_dtype(dtype)
    if not isinstance(data, str | os.PathLike):
        if not isinstance(data, list | tuple | range) and not hasattr(data, "__array__"):
            raise TokenmillError(f"give the Loader a path, a URL or an array of ids, not {type(data).__name__}.")
        stream = raw.array_stream(data, dtype)
    elif _is_token_file(url := resolve(data)):
        parent, _, name = url.rpartition("/")
        folder = open_folder(parent or "/")
        if _is_ours(manifest := folder.read(MANIFEST)) and manifest:
            build = BuildFiles(folder, manifest, tokens_only=True)
            for held, record in build.manifest["splits"].items():
                if [shard["file"] for shard in record["shards"]] == [name]:
                    if split != "train" and build.split_name(split) != held:
                        raise TokenmillError(f'{url} is not "{split}". Give the folder, {folder.url}.')
                    return _from_build(build, held, source, boundaries, dtype)
            if name in build.manifest["files"]:
                raise TokenmillError(f"{url} is only a part of a build. Give the folder, {folder.url}.")
        stream = raw.file_stream(folder, [name], dtype)
    else:
        folder, manifest = find_manifest(url)
        if manifest is not None and (dtype is None or _is_ours(manifest)):
            return _from_build(BuildFiles(folder, manifest, tokens_only=True), split, source, boundaries, dtype)
        if not (names := raw.shard_names(folder, split)):
            raise no_build(folder.url)
        stream = raw.file_stream(folder, names, dtype)
    if source is not None or boundaries:
        option = "boundaries=True" if boundaries else "source="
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


def _from_build(build: BuildFiles, split: str, source: str | None, boundaries: bool, dtype: Any) -> ServedTokens:
    if dtype not in (None, build.manifest["dtype"]):
        raise TokenmillError(f"{build.url} holds {build.manifest['dtype']}, not {dtype}. Leave dtype out.")
    return build_stream(build, split, source, boundaries)
