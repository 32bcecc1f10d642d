"""Table formats, whose folders keep removed rows beside live ones. Only their logs tell which is which."""

import json
import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from urllib.parse import unquote

from tokenmill.concurrency import in_parallel
from tokenmill.errors import TokenmillError
from tokenmill.storage.location import Location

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
    """Whether a short Delta log shows that these files are live in full, as when it was only appended to."""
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
    """The folders that hold the files, and those above `root` of which it may be a partition or the data."""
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
    """`paths` are the files that would be read."""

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
