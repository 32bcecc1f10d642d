"""Choose which of a folder's files, or of an archive's members, are read, and as what."""

import json
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from urllib.parse import unquote

from tokenmill.concurrency import in_parallel
from tokenmill.errors import TokenmillError
from tokenmill.inputs.units import ARCHIVES, COMPRESSIONS, InputFile, kind_of
from tokenmill.storage.location import Location
from tokenmill.tokenizer.config import ADDED, CONFIG, FILE, SPECIAL_MAP

STATE, INFO, SPLITS = DATASET_NOTES = ("state.json", "dataset_info.json", "dataset_dict.json")
_LEFT_BY_MAP = re.compile(r"cache-[^/]*\.arrow")


def listed_rows(state: bytes) -> set[str]:
    return {each["filename"] for each in json.loads(state)["_data_files"]}


def left_by_map(names: Collection[str]) -> set[str]:
    """Return what `datasets.map` left in one folder of that library's cache, which has no list of its rows."""
    left = set(filter(_LEFT_BY_MAP.fullmatch, names))
    return left if any(name.endswith(".arrow") and name not in left for name in names) else set()


def saved_extras(root: str, paths: Collection[str], read: Callable[[str], bytes], split: str) -> set[str]:
    """List what to skip in a saved dataset: other splits, the library's notes, and files that `map` left."""
    extras: set[str] = set()
    for path in paths:
        folder, _, name = path.rpartition("/")
        if name not in DATASET_NOTES:
            continue
        prefix = folder + "/" if folder else ""
        below = {each.removeprefix(prefix) for each in paths if each.startswith(prefix)}
        unwanted: set[str] = set()
        if name == SPLITS:
            splits = json.loads(read(path))["splits"]
            if split not in splits:
                raise TokenmillError(f'{root} has no split "{split}". Set split to one of: {", ".join(splits)}.')
            unwanted = {each for each in below if not each.startswith(f"{split}/")}
        elif name == STATE and INFO in below:
            rows = listed_rows(read(path))
            if missing := sorted(rows - below):
                raise TokenmillError(f"{root}/{prefix}{missing[0]} is missing, though {root}/{path} lists it.")
            unwanted = below - rows
        elif name == INFO and STATE not in below and any(each.endswith(".arrow") for each in below):
            unwanted = {INFO, *left_by_map(below)}
        extras |= {prefix + each for each in unwanted}
    return extras


#: The files that a tokenizer's ids may come from.
TOKENIZER_FILES = (FILE, CONFIG, SPECIAL_MAP, ADDED, "vocab.json", "merges.txt", "tokenizer.model")
_MARKERS = re.compile(r"_(success|metadata|common_metadata|started_[^.]*|committed_[^.]*)|thumbs\.db|desktop\.ini")
_NOTES = re.compile(r"(readme|licen[cs]e|notice|copying|changelog)([._-][a-z]+){0,4}")


def leaf_of(path: str) -> str:
    return path.rpartition("/")[2].lower()


def is_hidden(path: str) -> bool:
    *_, name = steps = path.split("/")
    in_hiding = any(step.startswith(".") or step in ("__pycache__", "__MACOSX", "_temporary") for step in steps)
    return in_hiding or not name or bool(_MARKERS.fullmatch(name.lower()))


def is_note(path: str) -> bool:
    """Recognise a README and the like. `changelog.jsonl` is data, whatever it is about."""
    return bool(_NOTES.fullmatch(leaf_of(path))) and kind_of(path)[0] in ("text", None)


def tokenizer_files_among(paths: Collection[str]) -> set[str]:
    folders = (path.removesuffix(CONFIG) for path in paths if leaf_of(path) == CONFIG)
    return {folder + name for folder in folders if folder + FILE in paths for name in TOKENIZER_FILES}


def format_of(path: str, forced: str | None) -> str | None:
    """Return a file's format.

    The recipe's `format` is that of an archive's members, unless it is an archive's format itself.
    """
    kind = kind_of(path)[0]
    return kind if kind in ARCHIVES and forced not in ARCHIVES else forced or kind


def is_table(kind: str | None) -> bool:
    return kind not in ("text", None)


_NOT_CODE = re.compile(r"\.(txt|text|md|markdown|rst|x?html?|xml|log|srt|vtt)$")
_PROJECT_FILE = re.compile(r"(package(-lock)?|npm-shrinkwrap|composer|deno|bower|[tj]sconfig.*|.*\.config)\.json")
_TOKEN_FILE = re.compile(r".*(?<!\.offsets)(?<!\.origins)(?<!\.sources)(?<!\.mask)\.(bin|idx|npy|ds)(\.(gz|zst))?")


def _tables_among_code(sizes: Mapping[str, int], kinds: Mapping[str, str | None]) -> set[str]:
    """Find a project's settings and fixtures. Where most is code, in files and in bytes, every table is one."""
    code = [path for path, kind in kinds.items() if kind == "text" and not _NOT_CODE.search(path.lower())]
    tables = {path for path, kind in kinds.items() if is_table(kind) and kind not in ARCHIVES}
    settings = {path for path in tables if code and _PROJECT_FILE.fullmatch(leaf_of(path))}
    data = tables - settings
    is_code = len(code) > len(data) and sum(map(sizes.__getitem__, code)) > sum(map(sizes.__getitem__, data))
    return tables if is_code else settings


def formats_of(sizes: Mapping[str, int], extras: Collection[str], forced: str | None) -> dict[str, str | None]:
    """Return each file's format, or None if it is left out and reported. One that is passed over has no entry."""
    kinds = {path: format_of(path, forced) for path in sizes if not is_hidden(path)}
    if forced == "tokens" and any(map(_TOKEN_FILE.fullmatch, kinds)):
        kinds |= {path: None for path in kinds if not _TOKEN_FILE.fullmatch(path)}
    elif not forced:
        kinds |= dict.fromkeys(_tables_among_code(sizes, kinds))
    # An archive alone does not make a folder of code one of data.
    beside = {kind for path, kind in kinds.items() if not is_note(path)}
    tables = is_table(forced) or any(is_table(kind) and kind not in ARCHIVES for kind in beside)
    tables = tables or (bool(beside & set(ARCHIVES)) and "text" not in beside)
    return {
        path: None if path in extras or (tables and is_note(path)) else kind
        for path, kind in kinds.items()
        if not (path in extras and leaf_of(path) in DATASET_NOTES)
    }


HELD_OUT = re.compile(r"(?<![a-z])(test(ing|set)?|val|valid(ation)?|dev|eval(uation)?|h[eo]ld[-_]?out)(?![a-z])")
TRAINING = re.compile(r"(?<![a-z])train(ing|set)?(?![a-z])")
_SCRIPT = re.compile(r"\.(py|sh|bash|zsh|bat|ps1|r|jl|js|pl|rb|sql|ya?ml|toml|cfg|ini|log)$")
_PROSE = re.compile(rf"\.(txt|text)(\.({'|'.join(COMPRESSIONS)}))?$")


def is_held_out(name: str) -> bool:
    return bool(HELD_OUT.search(name.lower())) and not TRAINING.search(name.lower())


def is_data(file: InputFile) -> bool:
    """Tell data from code. `wiki.test.raw` is data by its name."""
    leaf = leaf_of(file.order_name)
    names_a_split = not kind_of(leaf)[0] and (TRAINING.search(leaf) or HELD_OUT.search(leaf))
    return file.format != "text" or bool(_PROSE.search(leaf) or names_a_split)


def may_be_stray(name: str) -> bool:
    return is_held_out(name) or bool(_SCRIPT.search(name.lower()))


def stray_files(files: Sequence[InputFile]) -> dict[str, list[InputFile]]:
    """Find scripts and held-out files beside data, by kind. In a folder of code, scripts and tests are the data."""
    data = list(filter(is_data, files))
    held = [file for file in data if is_held_out(file.order_name)]
    tables = [file for file in data if file.format != "text"]
    has_training = any(TRAINING.search(file.order_name.lower()) for file in data)
    scripts = [file for file in files if file.format == "text" and _SCRIPT.search(file.order_name.lower())]
    if sum(file.size for file in scripts) > sum(file.size for file in data) and len(scripts) > len(data):
        return {}
    found = {"held-out file": held if (has_training or tables) and len(held) < len(data) else []}
    found["script"] = scripts if tables or has_training else []
    return {noun: own for noun, own in found.items() if own}


_NO_VALUE = ("__HIVE_DEFAULT_PARTITION__", "")


#: Columns that every row has, unless its file has one of that name.
PATH_COLUMNS = ("file", "folder")


def path_values(file: InputFile, columns: Iterable[str]) -> dict[str, str | None]:
    """Return the values that a file's path gives to `columns`: its name, its first folder, and those like `lang=en`."""
    steps = (step.partition("=") for step in file.name.split("/")[:-1])
    values = {unquote(key).casefold(): None if value in _NO_VALUE else unquote(value) for key, at, value in steps if at}
    values = dict(zip(PATH_COLUMNS, (file.name, file.order_name.partition("/")[0]), strict=True)) | values
    return {column: values[column.casefold()] for column in columns if column.casefold() in values}


DELTA_LOG = "_delta_log"
#: Each folder costs a remote store three requests, so only the shallowest are asked about.
REMOTE_FOLDERS = 16
MAX_COMMITS = 100

#: A folder in the table's own, what it holds, the table's kind, and the way to its live files.
_TABLES = (
    (DELTA_LOG, r".*\.(?:json|parquet)", "a Delta", "deltalake.DeltaTable(folder).file_uris()"),
    (".hoodie", r"hoodie\.properties", "a Hudi", "hudi.HudiTable(folder).get_file_slices()"),
    ("metadata", r".*\.metadata\.json(?:\.gz)?", "an Iceberg", "pyiceberg's table.scan().plan_files()"),
)
_MARKER = re.compile("|".join(f"(?:^|/)({re.escape(folder)})/(?:{names})$" for folder, names, _, _ in _TABLES))


def _refusal(folder: str, kind: str, way: str) -> TokenmillError:
    return TokenmillError(
        f"{folder} is {kind} table, whose files may hold rows that were removed. Export it to plain Parquet; or, "
        f"if it deletes only whole files, list its live files under path, as {way} gives them."
    )


def check_member(archive: str, path: str) -> None:
    if (match := _MARKER.search(path)) and match.lastindex:
        raise _refusal(f"{archive}/{path[: match.start()]}".rstrip("/"), *_TABLES[match.lastindex - 1][2:])


def _all_live(table: Location, log: Collection[str], urls: Collection[str]) -> bool:
    """Tell whether a short Delta log shows that these files are live in full, as when it was only appended to."""
    commits = sorted(name for name in log if re.fullmatch(r"\d{20}\.json", name))
    if len(commits) > MAX_COMMITS or commits != [f"{number:020}.json" for number in range(len(commits))]:
        return False
    added, removed = set(), set()
    with suppress(ValueError, TypeError, KeyError, AttributeError):
        for commit in in_parallel(lambda name: (table / DELTA_LOG / name).read(), commits):
            for action in map(json.loads, commit.splitlines()):
                if "add" in action and not action["add"].get("deletionVector"):
                    added.add((table / unquote(action["add"]["path"])).url)
                if "remove" in action:  # a file that loses some rows is removed, and added again
                    removed.add((table / unquote(action["remove"]["path"])).url)
        return {url for url in urls if url.startswith(table.url + "/")} <= added - removed
    return False


def _possible_tables(root: Location, paths: Collection[str]) -> Iterator[Location]:
    """Yield the folders that hold the files, and those above `root` of which it may be a partition or the data."""
    above = root
    while "=" in above.name or above.name == "data":
        above = above.parent
        if "=" not in above.name and not above.url.endswith(":/"):
            yield above
    yield root
    folders = {tuple(path.split("/")[:-1]) for path in paths}
    within = {folder[: depth + 1] for folder in folders for depth in range(len(folder))}
    yield from (root / "/".join(steps) for steps in sorted(within, key=lambda s: (len(s), s)) if "=" not in steps[-1])


def check_not_a_table(root: Location, paths: Collection[str]) -> None:
    """Refuse to read `paths` if they belong to a table format."""

    def check(table: Location) -> None:
        for folder, names, kind, way in _TABLES:
            with suppress(PermissionError, NotADirectoryError):  # a key may open one prefix, and nothing above it
                log = [name for name in (table / folder).children() if re.fullmatch(names, name)]
                if log and not (folder == DELTA_LOG and _all_live(table, log, [(root / p).url for p in paths])):
                    raise _refusal(str(table), kind, way)

    tables = list(_possible_tables(root, paths))
    if root.is_local:
        for table in tables:
            check(table)
    else:
        in_parallel(check, tables[:REMOTE_FOLDERS])
