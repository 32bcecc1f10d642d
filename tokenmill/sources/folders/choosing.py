"""Which of a folder's files, or of an archive's members, are read, and as what."""

import re
from collections.abc import Collection

from tokenmill.sources.folders.saved import DATASET_NOTES
from tokenmill.sources.kinds import ARCHIVES, kind_of
from tokenmill.tokenizer.locate import ADDED, CONFIG, FILE, SPECIAL_MAP

#: The files that a tokenizer's ids may come from.
TOKENIZER_FILES = (FILE, CONFIG, SPECIAL_MAP, ADDED, "vocab.json", "merges.txt", "tokenizer.model")
_MARKERS = re.compile(r"_(success|metadata|common_metadata|started_[^.]*|committed_[^.]*)|thumbs\.db|desktop\.ini")
_NOTES = re.compile(r"(readme|licen[cs]e|notice|copying|changelog)(\.\w+)?")


def leaf_of(path: str) -> str:
    return path.rpartition("/")[2].lower()


def is_hidden(path: str) -> bool:
    *_, name = steps = path.split("/")
    in_hiding = any(step.startswith(".") or step in ("__pycache__", "__MACOSX", "_temporary") for step in steps)
    return in_hiding or not name or bool(_MARKERS.fullmatch(name.lower()))


def is_note(path: str) -> bool:
    """A README and the like. `changelog.jsonl` is data, whatever it is about."""
    return bool(_NOTES.fullmatch(leaf_of(path))) and kind_of(path)[0] in ("text", None)


def tokenizer_files_among(paths: Collection[str]) -> set[str]:
    folders = (path.removesuffix(CONFIG) for path in paths if leaf_of(path) == CONFIG)
    return {folder + name for folder in folders if folder + FILE in paths for name in TOKENIZER_FILES}


def format_of(path: str, forced: str | None) -> str | None:
    """The recipe's `format` is that of an archive's members, unless it is an archive's format itself."""
    kind = kind_of(path)[0]
    return kind if kind in ARCHIVES and forced not in ARCHIVES else forced or kind


def is_table(kind: str | None) -> bool:
    return kind not in ("text", None)


def formats_of(paths: Collection[str], extras: Collection[str], forced: str | None) -> dict[str, str | None]:
    """None for a file that is left out and reported. One that is passed over has no entry."""
    kinds = {path: format_of(path, forced) for path in paths if not is_hidden(path)}
    # An archive alone does not make a folder of code one of data.
    beside = {kind for path, kind in kinds.items() if not is_note(path)}
    tables = is_table(forced) or any(is_table(kind) and kind not in ARCHIVES for kind in beside)
    tables = tables or (bool(beside & set(ARCHIVES)) and "text" not in beside)
    return {
        path: None if path in extras or (tables and is_note(path)) else kind
        for path, kind in kinds.items()
        if not (path in extras and leaf_of(path) in DATASET_NOTES)
    }
