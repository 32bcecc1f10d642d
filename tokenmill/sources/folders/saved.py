"""Folders that `datasets` wrote: what they hold besides their rows."""

import json
import re
from collections.abc import Callable, Collection

from tokenmill.errors import TokenmillError

STATE, INFO, SPLITS = DATASET_NOTES = ("state.json", "dataset_info.json", "dataset_dict.json")
_LEFT_BY_MAP = re.compile(r"cache-[^/]*\.arrow")


def listed_rows(state: bytes) -> set[str]:
    return {each["filename"] for each in json.loads(state)["_data_files"]}


def left_by_map(names: Collection[str]) -> set[str]:
    """Of one folder of the library's own cache, which has no list of its rows."""
    left = set(filter(_LEFT_BY_MAP.fullmatch, names))
    return left if any(name.endswith(".arrow") and name not in left for name in names) else set()


def saved_extras(root: str, paths: Collection[str], read: Callable[[str], bytes], split: str) -> set[str]:
    """Other splits, the library's notes, and files that `map` left."""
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
