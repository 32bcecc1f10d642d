"""Pin a Hub dataset to a commit and to the files that `datasets` would read, and fetch ranges of those files."""

import dataclasses
import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from posixpath import commonpath, dirname
from threading import Lock
from typing import Any
from urllib.parse import quote, unquote

from tokenmill.digest import cache_key, digest
from tokenmill.errors import TokenmillError, suggest
from tokenmill.inputs.units import ARCHIVES, FEWEST_STREAMS, InputFile, Listing, kind_of
from tokenmill.recipe.model import Input
from tokenmill.recipe.where import number_in, parse_comparison
from tokenmill.storage.location import Location
from tokenmill.storage.retry import describe, http_status, retrying

_PLAIN_SETTINGS = {"name", "version", "data_dir", "data_files", "description", "features"}
_PROSE = re.compile(r"(?!(readme|licen[cs]e|notice|requirements)\.).*\.txt(\.\w+)?", re.IGNORECASE)
_first_import = Lock()
#: The settings of each builder that our readers follow, or that change no row.
_FOLLOWED = {
    "parquet": {"batch_size"},
    "arrow": set(),
    "json": {"encoding", "field", "chunksize"},
    "csv": {"encoding", "sep", "delimiter", "names", "column_names", "header", "quoting", "chunksize"}
    | {"keep_default_na", "na_filter"},
    "text": {"encoding", "sample_by", "chunksize"},
}


@dataclass(frozen=True)
class HubSplit:
    """A split of a Hub dataset, in plain JSON values, since it is cached."""

    config: str
    name: str
    builder: str  # the reader that `datasets` would use
    files: list[tuple[str, int, str]]  # path, size and content hash
    settings: dict[str, Any]  # the builder's, where they are not its defaults
    columns: list[str]  # those that the card declares
    classes: dict[str, list[str]]  # by column
    left_out: list[str]  # the split's files of other formats, which `datasets` passes over

    def is_read_by_us(self, separator: str | None) -> bool:
        """Tell whether our readers can follow its card. If not, `datasets` reads it."""
        settings = self.settings
        return (
            bool(self.files)
            and self.builder in _FOLLOWED
            and settings.keys() <= _FOLLOWED[self.builder]
            and len(settings.get("sep") or ",") == 1
            and settings.get("header", "infer") in (("infer", None) if "names" in settings else ("infer", 0))
            and (settings.get("sample_by") != "paragraph" or separator is not None)
        )


class SeveralConfigs(TokenmillError):
    def __init__(self, message: str, names: Sequence[str] = ()) -> None:
        super().__init__(message)
        self.names = names


def check_online(what: str, fix: str = "") -> None:
    from huggingface_hub.constants import HF_HUB_OFFLINE

    if HF_HUB_OFFLINE:
        raise TokenmillError(f"{what} needs the Hub, and HF_HUB_OFFLINE is set. Unset it{fix}.")


def remote_name(repo: str) -> str:
    """Name a dataset by its URL. Given the bare name, `datasets` reads any folder of that name instead."""
    return f"hf://datasets/{repo}"


def _open(repo: str, commit: str, config: str | None) -> Any:
    with _first_import:  # sources are listed on threads, and `datasets` has circular imports
        import datasets

        datasets.disable_progress_bars()
    name = remote_name(repo)
    by_path = f"Name its files yourself, as in path: {name}@{commit}/FILE"
    try:
        return retrying(lambda: datasets.load_dataset_builder(name, config, revision=commit), f"opening {repo}")
    except RuntimeError as error:
        if "scripts are no longer supported" not in str(error):
            raise
        raise TokenmillError(
            f"{repo} is made by a loading script, and scripts are not run. If the Hub has converted it, "
            f"set revision: refs/convert/parquet. {by_path}, if it holds any."
        ) from None
    except (datasets.exceptions.DataFilesNotFoundError, datasets.data_files.EmptyDatasetError):
        raise TokenmillError(
            f"{repo} has no data files whose names tell their format, and scripts are not run. {by_path}, with format."
        ) from None
    except ValueError as error:
        if "same data file format" in str(error):
            raise TokenmillError(f"the splits of {repo} are in different formats. {by_path}.") from None
        names = datasets.get_dataset_config_names(name, revision=commit)
        if config is None and len(names) > 1:
            message = f"{repo} has several configs. Set config to one of: {', '.join(names)}."
            raise SeveralConfigs(message, names) from None
        if config is not None and config not in names:
            raise TokenmillError(f'{repo} has no config "{config}". {suggest(config, names)}') from None
        raise TokenmillError(f"the card of {repo} cannot be used: {describe(error)}. {by_path}.") from None


def offered(repo: str, commit: str) -> tuple[list[str], list[str]]:
    """Return the configs, of which the default or the likeliest comes first; and that one's splits."""
    try:
        builder = _open(repo, commit, None)
    except SeveralConfigs as several:
        builder = _open(repo, commit, "en" if "en" in several.names else several.names[0])
    configs = dict.fromkeys([builder.config.name, *builder.builder_configs])
    return list(configs), list(map(str, builder.config.data_files))


def _settings(config: Any) -> dict[str, Any]:
    plain = type(config)()
    names = sorted({field.name for field in dataclasses.fields(config)} - _PLAIN_SETTINGS)
    own = {name: value for name in names if (value := getattr(config, name)) != getattr(plain, name)}
    return {name: value if isinstance(value, str | int | list | None) else repr(value) for name, value in own.items()}


def _classes(features: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, list[str]]]:
    for name, feature in features.items():
        if isinstance(feature, dict):
            yield from _classes(feature, f"{prefix}{name}.")
        elif names := getattr(feature, "names", None):
            yield prefix + name, list(map(str, names))


def _named_for_split(repo: str, commit: str, builder: Any, split: str) -> list[str]:
    """Find a split's files by their names.

    Where no card lists the files, `datasets` goes by their names, and then keeps only the commonest format.
    """
    from datasets.data_files import DataFilesList, get_data_patterns
    from datasets.load import dataset_module_factory

    def listed() -> list[str]:
        if dataset_module_factory(remote_name(repo), commit).builder_configs_parameters.metadata_configs:
            return []
        base = f"{remote_name(repo)}@{commit}"
        return DataFilesList.from_patterns(get_data_patterns(base)[split], base)

    return retrying(listed, f"listing {repo}") if builder.config.name == "default" else []


def _is_data(path: str) -> bool:
    return kind_of(path)[0] not in (None, "text") or bool(_PROSE.fullmatch(path.rpartition("/")[2]))


def _stored(repo: str, commit: str, paths: list[str]) -> list[tuple[str, int, str]]:
    from huggingface_hub import HfApi

    folder = commonpath([dirname(path) for path in paths]) or None
    tree: list[Any] = retrying(
        lambda: list(HfApi().list_repo_tree(repo, folder, recursive=True, revision=commit, repo_type="dataset")),
        f"listing {repo}",
    )
    blobs = {entry.path: entry for entry in tree}
    return [(path, blobs[path].size, blobs[path].blob_id) for path in paths if path in blobs]


def describe_split(repo: str, commit: str, config: str | None, split: str) -> HubSplit:
    check_online(f"opening {repo}")
    builder = _open(repo, commit, config)
    splits = {str(name): urls for name, urls in builder.config.data_files.items()}
    if split not in splits:
        raise TokenmillError(f'{repo} has no split "{split}". {suggest(split, splits)}')
    prefix, features = f"@{commit}/", dict(builder.info.features or {})
    paths = [url.partition(prefix)[2] for url in splits[split]]
    # A card may point outside its repository, or into an archive. Only `datasets` follows it there.
    files = _stored(repo, commit, paths) if paths and all(kind_of(path)[0] for path in paths) else []
    others = {url.partition(prefix)[2] for url in _named_for_split(repo, commit, builder, split)} - set(paths)
    return HubSplit(
        config=builder.config.name,
        name=split,
        builder=builder.name,
        files=files if len(files) == len(paths) else [],
        settings=_settings(builder.config),
        columns=list(features),
        classes=dict(_classes(features)),
        left_out=sorted(filter(_is_data, others)),
    )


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
    """List a Hub split's inputs.

    A split that is not plain tables is one stream. With files enough to sample, each is a stream.
    """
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
