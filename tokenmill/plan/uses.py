"""Record the files, folders and libraries that a result was made with, and tell when one has changed.

A plan cannot know them all, since a `map` may open a file at any row. So a part's receipt and a
build's manifest each list their own, and are trusted only while none has changed.
"""

import os
from collections.abc import Mapping
from functools import lru_cache

import xxhash

from tokenmill.digest import digest, library_version

#: The state of each use, by its kind and name: {"file /work/words.txt": HASH, "library ftfy": "6.3.1"}.
Uses = dict[str, str]

ABSENT = "absent"
#: A smaller file is hashed each time, since two quick edits can leave it the same times.
_LARGE_FILE_BYTES = 1 << 20


def _hash_file(path: str) -> str:
    state = xxhash.xxh3_128()
    with open(path, "rb") as file:
        while block := file.read(1 << 20):
            state.update(block)
    return state.hexdigest()


@lru_cache(256)
def _hash_large_file(path: str, *status: int) -> str:
    return _hash_file(path)


def _file_state(path: str) -> str:
    status = os.stat(path)
    if status.st_size < _LARGE_FILE_BYTES:
        return _hash_file(path)
    return _hash_large_file(path, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)


def state_of(use: str) -> str:
    """Return a file's hash, a hash of a folder's names, a library's version, or the working folder."""
    kind, _, name = use.partition(" ")
    try:
        if kind == "file":
            return _file_state(name) if os.path.isfile(name) else ABSENT
        if kind == "folder":
            return digest(sorted(set(os.listdir(name)) - {"__pycache__"}))
    except OSError:
        return ABSENT
    return library_version(name) if kind == "library" else os.getcwd()


def changed(uses: Mapping[str, str]) -> list[str]:
    """List the uses that are not as they were recorded."""
    return [use for use, state in uses.items() if state_of(use) != state]
