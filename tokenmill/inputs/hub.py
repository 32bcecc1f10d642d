"""Pin a Hub dataset to a commit and a list of files, and fetch ranges of those files."""

import dataclasses
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any
from urllib.parse import quote, unquote

from tokenmill.digest import cache_key, digest
from tokenmill.errors import TokenmillError
from tokenmill.inputs.card import HubSplit, check_online, describe_split
from tokenmill.inputs.listing import Listing
from tokenmill.inputs.units import ARCHIVES, FEWEST_STREAMS, InputFile, kind_of
from tokenmill.recipe.model import Input
from tokenmill.recipe.where import number_in, parse_comparison
from tokenmill.storage.location import Location
from tokenmill.storage.retry import http_status, retrying

PINNED = "hub://"  # then the quoted name, the commit and the path. The commit makes the content immutable
STREAMED = "datasets"  # the format of a Hub split that is read as one stream; its path is config/split

_TABLE_BUILDERS = {"parquet", "arrow", "json", "csv"}
_COMMIT = re.compile("[0-9a-f]{40}")


def parse_pinned(url: str) -> tuple[str, str, str]:
    repo, commit, path = map(unquote, url.removeprefix(PINNED).split("/", 2))
    return repo, commit, path


def fetch(url: str, start: int, end: int) -> bytes:
    """Read a range in one request. The Hub's own file system would first ask about the repository and the file."""
    from huggingface_hub import get_session, hf_hub_url
    from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

    repo, commit, path = parse_pinned(url)
    check_online(f"reading {repo}/{path}")
    reply = get_session().get(
        hf_hub_url(repo, path, repo_type="dataset", revision=commit),
        headers={**build_hf_headers(), "Range": f"bytes={start}-{end - 1}", "Accept-Encoding": "identity"},
        timeout=60,
    )
    reply.raise_for_status()
    return reply.content if reply.status_code == 206 else reply.content[start:end]


def commit_of(repo: str, revision: str | None) -> str:
    check_online(f"looking up {repo}", ", or set revision to the commit of a build that has used this cache")
    from huggingface_hub import HfApi

    try:
        info = retrying(
            lambda: HfApi().dataset_info(repo, revision=revision or "main", timeout=60), f"looking up {repo}"
        )
    except Exception as error:
        if (status := http_status(error)) in (401, 403, 404):
            raise TokenmillError(
                f'the Hub does not offer the dataset "{repo}" at revision "{revision or "main"}" (HTTP {status}). '
                "Check both names. For a gated or private dataset, set HF_TOKEN in the environment."
            ) from None
        raise
    return str(info.sha)


def _pinned(repo: str, commit: str, path: str) -> str:
    return f"{PINNED}{quote(repo, safe='')}/{commit}/{quote(path)}"


def files_of(repo: str, commit: str, split: HubSplit) -> Iterator[InputFile]:
    for path, size, blob in split.files:
        kind, compression = kind_of(path)
        yield InputFile(f"{repo}/{path}", _pinned(repo, commit, path), size, blob, path, str(kind), compression)


def _classes_named(given: Input, split: HubSplit) -> dict[str, list[str]]:
    """Return the class names of the columns that `where` compares with a name."""
    classes = {column.casefold(): names for column, names in split.classes.items()} | split.classes
    return {
        each.column: names
        for each in map(parse_comparison, given.where)
        if (names := classes.get(each.column) or classes.get(each.column.casefold()))
        and (each.searches or any(isinstance(value, str) and number_in(value) is None for value in each.values))
    }


def _inputs(given: Input, commit: str, split: HubSplit) -> list[InputFile]:
    """A split that is not plain tables is one stream. With files enough to sample, each is a stream."""
    repo = str(given.hub)
    files = list(files_of(repo, commit, split))
    if given.separator and split.builder != "text" and not any(file.format == "text" for file in files):
        raise TokenmillError(f"separator cuts text files, and {repo} holds {split.builder}. Remove it.")
    is_cut_anew = split.builder == "text" and given.separator not in (None, "\n")
    is_plain = not split.settings and not any(file.format in ARCHIVES for file in files)
    if not (files and is_plain and (split.builder in _TABLE_BUILDERS or is_cut_anew)):
        path = f"{split.config}/{split.name}"
        stream = InputFile(f"{repo}/{path}", _pinned(repo, commit, path), 0, f"{commit}/{path}", path, STREAMED, None)
        by_line = split.builder == "text" and "sample_by" not in split.settings
        stream = stream.with_options(by_line=True) if by_line else stream
        if len(files) >= FEWEST_STREAMS and split.is_read_by_us(given.separator):
            files = [
                replace(stream, name=each.name, size=each.size, order_name=each.order_name).with_options(
                    only=each.order_name
                )
                for each in files
            ]
        else:
            files = [stream]
    classes = _classes_named(given, split)
    return [file.with_options(classes=classes) for file in files] if classes else files


def _saved(cache: Location, *key: Any) -> Location:
    return cache / f"listings/{cache_key(*key)}.json"


def _recall(saved: Location) -> Any:
    with suppress(OSError, ValueError, TypeError):
        checksum, content = json.loads(saved.read())
        if checksum == digest(content):
            return content
    return None


def _split(repo: str, commit: str, config: str | None, split: str, cache: Location) -> HubSplit:
    saved = _saved(cache, repo, commit, config, split)
    if (content := _recall(saved)) is None:
        content = json.loads(json.dumps(dataclasses.asdict(describe_split(repo, commit, config, split))))
        with suppress(OSError):  # an unwritable cache has its own message
            saved.write(json.dumps([digest(content), content]).encode())
    return HubSplit(**content)


def list_hub(given: Input, splits: list[str], cache: Location) -> Listing:
    """List a Hub dataset's files.

    A commit's listing never changes, so it is cached: later builds skip `datasets`, and pinned ones the Hub.
    """
    repo, commit = str(given.hub), given.revision or ""
    configs: list[str | None] = [*given.config] or [None]
    wanted = [(config, split) for config in configs for split in splits]
    if not _COMMIT.fullmatch(commit) or not all(_recall(_saved(cache, repo, commit, *w)) for w in wanted):
        commit = commit_of(repo, given.revision)
    described = [_split(repo, commit, config, split, cache) for config, split in wanted]
    files = {(file.url, file.name): file for split in described for file in _inputs(given, commit, split)}
    left_out = dict.fromkeys(f"{repo}/{path}" for split in described for path in split.left_out)
    return Listing(list(files.values()), list(left_out), commit)
