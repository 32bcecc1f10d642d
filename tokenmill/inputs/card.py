"""What `datasets` makes of a Hub dataset's card and file names: a split's files, and how they are to be read."""

import dataclasses
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from posixpath import commonpath, dirname
from threading import Lock
from typing import Any

from tokenmill.errors import TokenmillError, suggest
from tokenmill.inputs.units import kind_of
from tokenmill.storage.retry import describe, retrying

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
    """Plain JSON values, since it is cached."""

    config: str
    name: str
    builder: str  # the reader that `datasets` would use
    files: list[tuple[str, int, str]]  # path, size and content hash
    settings: dict[str, Any]  # the builder's, where they are not its defaults
    columns: list[str]  # those that the card declares
    classes: dict[str, list[str]]  # by column
    left_out: list[str]  # the split's files of other formats, which `datasets` passes over

    def is_read_by_us(self, separator: str | None) -> bool:
        """Whether our readers can follow its card. If not, `datasets` reads it."""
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
    """Given the bare name, `datasets` reads any folder of that name instead."""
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
    """The configs, of which the default or the likeliest comes first; and that one's splits."""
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
