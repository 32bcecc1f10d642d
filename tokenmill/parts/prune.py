"""List a cache, and choose what to remove from it.

Removing anything is safe at any time: a running build checks each part as it reads it, and makes a missing one again.
"""

import os
import re
import time
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from tokenmill.concurrency import in_parallel
from tokenmill.errors import TokenmillError
from tokenmill.storage import staging
from tokenmill.storage.location import Location, home, modified_at, scratch_folder
from tokenmill.storage.sync import TEMPORARY_SUFFIX, is_abandoned, owner_is_dead

#: Only these names are ever removed, whatever else the folder holds.
_KINDS = "part|receipt|notes|sidecar|json"
_OURS = re.compile(rf"(?P<key>(\w\w/)?[0-9a-f]{{32}})\.(?P<kind>{_KINDS})(?P<unfinished>\..*\.tmp)?")
UNFINISHED_SECONDS = 24 * 3600
#: Holds the time of the newest change that `clear_leftovers` has looked into, by the file system's own clock.
_SWEPT = "swept"
_CLOCK_STEP_SECONDS = 2

_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 7 * 86400}


@dataclass(frozen=True)
class CacheEntry:
    kind: str  # part, sidecar, listing or leftover
    files: list[Location]
    bytes: int
    used: float  # on object storage, when it was written


def cache_at(typed: str | None) -> Location:
    return Location.of(typed) if typed else home()


def parse_age(text: str) -> float:
    if not (
        match := re.fullmatch(r"(\d+(?:\.\d+)?) ?(s|m|h|d|w)(?:ec|econd|in|inute|our|ay|eek)?s?", text.strip().lower())
    ):
        raise TokenmillError(f'"{text}" is not an age. Write it like 30d, 12h or 2w.')
    return float(match[1]) * _SECONDS[match[2]]


def _is_leftover(name: str, info: dict[str, Any]) -> bool:
    """Tell whether a temporary file was abandoned. Another machine's goes by age."""
    return is_abandoned(name) or time.time() - modified_at(info) > UNFINISHED_SECONDS


def clear_leftovers(cache: Location, *, write_nothing: bool = False) -> None:
    """Remove the temporary files of killed runs. Only the folders that changed since the last time are listed."""
    with suppress(OSError, TokenmillError):  # the cache may be read-only, and the build reports what matters
        for name in filter(owner_is_dead, scratch_folder().children()):
            if not name.startswith(staging.PREFIX):  # those go with the output that they lead to
                (scratch_folder() / name).remove_folder()
        for name in filter(is_abandoned, cache.children()):
            (cache / name).remove()
        if cache.is_local:  # elsewhere a file is written in one request
            _clear_changed_folders(cache, write_nothing)


def _clear_changed_folders(cache: Location, write_nothing: bool) -> None:
    changed = {cache / f"parts/{name}": info["mtime"] for name, info in (cache / "parts").entries().items()}
    changed |= {cache / name: info["mtime"] for name, info in cache.entries().items() if name == "listings"}
    mark = (cache / _SWEPT).read_if_present() or b""
    swept = int(mark) if mark.isdigit() else 0
    newest = int(min(max(changed.values(), default=0), time.time()))
    for folder, when in changed.items():
        if when >= swept - _CLOCK_STEP_SECONDS and os.path.isdir(folder.url) and not _clear_folder(folder):
            newest = min(newest, int(when))  # its writer may yet be killed, so look again
    if newest > swept and not write_nothing:
        (cache / _SWEPT).write(b"%d" % newest)


def _clear_folder(folder: Location) -> bool:
    """Remove a folder's leftovers, and return False if a temporary file remains."""
    cleared = True
    for name in os.listdir(folder.url):
        if name.endswith(TEMPORARY_SUFFIX) and _OURS.fullmatch(name):
            with suppress(FileNotFoundError):
                if _is_leftover(name, {"mtime": os.path.getmtime((folder / name).url)}):
                    (folder / name).remove()
                else:
                    cleared = False
    return cleared


def _scratch_leftovers() -> list[CacheEntry]:
    items = []
    for name, size in scratch_folder().children().items():
        entry = scratch_folder() / name
        if is_abandoned(name):
            items.append(CacheEntry("leftover", [entry], size, 0))
        if not owner_is_dead(name):
            continue
        folder = Location(entry.read().decode()) if name.startswith(staging.PREFIX) else entry
        if folder.name == name:
            size = sum(info["size"] for info in folder.files_below().values())
            items.append(CacheEntry("leftover", [folder, entry], size, 0))
    return items


def list_cache(cache: Location) -> list[CacheEntry]:
    """List the cache's entries, the least recently used first."""
    items = _scratch_leftovers()
    groups: dict[Location, dict[str, tuple[Location, dict[str, Any]]]] = defaultdict(dict)
    for folder in (cache / "parts", cache / "listings"):
        for path, info in folder.files_below().items():
            if not (match := _OURS.fullmatch(path)):
                continue
            if not match["unfinished"]:
                groups[folder / match["key"]][match["kind"]] = folder / path, info
            elif _is_leftover(path, info):
                items.append(CacheEntry("leftover", [folder / path], info["size"], 0))
    kinds = {
        ("part", "receipt"): "part",
        ("notes", "part", "receipt"): "part",
        ("sidecar",): "sidecar",
        ("json",): "listing",
    }
    for group in groups.values():
        files, infos = zip(*(group[kind] for kind in sorted(group, reverse=True)), strict=True)  # the receipt first
        kind = kinds.get(tuple(sorted(group)), "leftover")
        items.append(CacheEntry(kind, list(files), sum(info["size"] for info in infos), max(map(modified_at, infos))))
    return sorted(items, key=lambda item: item.used)


def to_prune(items: list[CacheEntry], older_than: float | None, max_bytes: int | None) -> list[CacheEntry]:
    """Choose what to remove: all leftovers, and then the least recently used until both limits hold."""
    chosen = [item for item in items if item.kind == "leftover"]
    rest = [item for item in items if item.kind != "leftover"]
    size = sum(item.bytes for item in rest)
    for item in rest:
        if (older_than is not None and time.time() - item.used >= older_than) or (
            max_bytes is not None and size > max_bytes
        ):
            chosen.append(item)
            size -= item.bytes
    return chosen


def remove(items: list[CacheEntry]) -> None:
    def remove_one(item: CacheEntry) -> None:
        for file in item.files:
            if owner_is_dead(file.name) and file.parent == scratch_folder():
                file.remove_folder()
            elif owner_is_dead(file.name):
                staging.clear_staging(file)
            file.remove()

    in_parallel(remove_one, items)
