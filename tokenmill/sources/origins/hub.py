"""Pin a Hub dataset to a commit and a list of files, and fetch ranges of those files."""

import dataclasses
import json
from collections.abc import Iterator
from contextlib import suppress
from threading import Lock
from typing import Any
from urllib.parse import quote, unquote

from tokenmill.digest import digest
from tokenmill.errors import TokenmillError, suggest
from tokenmill.recipe.model import Input
from tokenmill.sources.kinds import kind_of
from tokenmill.sources.listing import Listing
from tokenmill.sources.origins.corrections import STREAMED as STREAMED
from tokenmill.sources.units import InputFile
from tokenmill.storage.location import Location
from tokenmill.storage.retry import http_status, retrying

PINNED = "hub://"  # then the quoted name, the commit and the path. The commit makes the content immutable

_OUR_BUILDERS = {"parquet", "arrow", "json", "csv"}
_PLAIN_SETTINGS = {"name", "version", "data_dir", "data_files", "description", "features"}
_first_import = Lock()


def parse_pinned(url: str) -> tuple[str, str, str]:
    repo, commit, path = map(unquote, url.removeprefix(PINNED).split("/", 2))
    return repo, commit, path


def fetch(url: str, start: int, end: int) -> bytes:
    """One request, where the Hub's own file system would first ask about the repository and the file."""
    from huggingface_hub import get_session, hf_hub_url
    from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

    repo, commit, path = parse_pinned(url)
    reply = get_session().get(
        hf_hub_url(repo, path, repo_type="dataset", revision=commit),
        headers={**build_hf_headers(), "Range": f"bytes={start}-{end - 1}", "Accept-Encoding": "identity"},
        timeout=60,
    )
    reply.raise_for_status()
    return reply.content if reply.status_code == 206 else reply.content[start:end]


def _commit(repo: str, revision: str | None) -> str:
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


def _builder(repo: str, commit: str, config: str | None) -> Any:
    with _first_import:  # sources are listed on threads, and `datasets` has circular imports
        import datasets

        datasets.disable_progress_bars()
    try:
        return retrying(lambda: datasets.load_dataset_builder(repo, config, revision=commit), f"opening {repo}")
    except ValueError:
        names = datasets.get_dataset_config_names(repo, revision=commit)
        if config is None and len(names) > 1:
            raise TokenmillError(f"{repo} has several configs. Set config to one of: {', '.join(names)}.") from None
        if config is not None and config not in names:
            raise TokenmillError(f'{repo} has no config "{config}". {suggest(config, names)}') from None
        raise


def _has_own_settings(config: Any) -> bool:
    """Whether the dataset's card sets reading options, such as a delimiter, that only `datasets` knows."""
    plain = type(config)()
    names = {field.name for field in dataclasses.fields(config)} - _PLAIN_SETTINGS
    return any(getattr(config, name) != getattr(plain, name) for name in names)


def _blobs(repo: str, commit: str, paths: list[str]) -> dict[str, Any]:
    from posixpath import commonpath, dirname

    from huggingface_hub import HfApi

    folder = commonpath([dirname(path) for path in paths]) or None
    tree = retrying(
        lambda: list(HfApi().list_repo_tree(repo, folder, recursive=True, revision=commit, repo_type="dataset")),
        f"listing {repo}",
    )
    return {entry.path: entry for entry in tree}


def _files(repo: str, commit: str, config: str | None, split: str) -> Iterator[InputFile]:
    builder = _builder(repo, commit, config)
    splits = {str(name): urls for name, urls in builder.config.data_files.items()}
    if split not in splits:
        raise TokenmillError(f'{repo} has no split "{split}". {suggest(split, splits)}')
    pinned, prefix = f"{PINNED}{quote(repo, safe='')}/{commit}/", f"@{commit}/"
    paths = [url.partition(prefix)[2] for url in splits[split]]
    kinds = [kind_of(path) for path in paths]
    if builder.name not in _OUR_BUILDERS or _has_own_settings(builder.config) or not all(k for k, _ in kinds):
        path = f"{builder.config.name}/{split}"
        yield InputFile(f"{repo}/{path}", pinned + quote(path), 0, f"{commit}/{path}", path, STREAMED, None)
        return
    blobs = _blobs(repo, commit, paths)
    for path, (kind, compression) in zip(paths, kinds, strict=True):
        blob = blobs[path]
        yield InputFile(f"{repo}/{path}", pinned + quote(path), blob.size, blob.blob_id, path, str(kind), compression)


def list_hub(given: Input, splits: list[str], cache: Location) -> Listing:
    """A commit's listing never changes, so it is cached: later builds make one request and skip `datasets`."""
    repo = str(given.hub)
    commit = _commit(repo, given.revision)
    configs: list[str | None] = [*given.config] or [None]
    saved = cache / f"listings/{digest(repo, commit, configs, splits)}.json"
    with suppress(OSError, ValueError, TypeError):
        checksum, rows = json.loads(saved.read())
        if checksum == digest(rows):
            return Listing([InputFile(*row) for row in rows], [], commit)
    found = {f.url: f for config in configs for split in splits for f in _files(repo, commit, config, split)}
    rows = [dataclasses.astuple(file) for file in found.values()]
    with suppress(OSError):  # an unwritable cache has its own message
        saved.write(json.dumps([digest(rows), rows]).encode())
    return Listing(list(found.values()), [], commit)
