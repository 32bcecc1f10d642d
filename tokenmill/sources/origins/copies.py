"""Local copies of files that can only be downloaded whole, so that their units share one download."""

import atexit
import os
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import count
from threading import Lock
from typing import IO

from tokenmill.concurrency import check_stop
from tokenmill.sources.units import LANES, WHOLE_SOURCE_BYTES, InputFile, cut_units
from tokenmill.storage.home import scratch_folder
from tokenmill.storage.location import Location
from tokenmill.storage.owner import owner_name

#: Of files that are one unit, only the latest are kept. The units of any other are read at any time of the build.
SPARE_BYTES = 2 << 30
SPARE_FILES = 256


@dataclass
class _Download:
    path: Location
    is_spare: bool
    size: int | None = None  # until it is whole
    turn: Lock = field(default_factory=Lock)


_copies: dict[tuple[str, str], _Download] = {}  # oldest first
_lock, _numbers = Lock(), count()
_folders: dict[Location, Location] = {}  # ours, by the scratch folder that it is in


def _new_path() -> Location:
    return _folders.setdefault(scratch_folder(), scratch_folder() / owner_name()) / str(next(_numbers))


def _drop_spares() -> None:
    spares = [(key, copy) for key, copy in _copies.items() if copy.is_spare and copy.size is not None]
    size = sum(copy.size or 0 for _, copy in spares)
    for number, (key, copy) in enumerate(spares[:-1]):
        if (size > SPARE_BYTES or len(spares) - number > SPARE_FILES) and not copy.turn.locked():
            size, copy.size = size - (copy.size or 0), None
            _copies.pop(key).path.remove()


def has_copy(file: InputFile) -> bool:
    return (copy := _copies.get((file.url, file.identity))) is not None and copy.size is not None


def open_copy(file: InputFile, download: Callable[[IO[bytes]], None]) -> IO[bytes]:
    """`download` fills the copy, for the first who asks. The others wait."""
    while True:
        with _lock:
            if (copy := _copies.get(key := (file.url, file.identity))) is None:
                copy = _copies[key] = _Download(
                    _new_path(), len(cut_units([file], "utf-8", WHOLE_SOURCE_BYTES // LANES)) == 1
                )
            if copy.turn.acquire(blocking=False):
                break
        if copy.turn.acquire(timeout=0.1):
            copy.turn.release()
        check_stop()
    try:
        if copy.size is None or not os.path.exists(copy.path.url):
            copy.path.parent.make_folder()
            with open(copy.path.url, "w+b") as target:
                download(target)
            copy.size = copy.path.size()
        with _lock:
            _drop_spares()
        return open(copy.path.url, "rb")
    except BaseException:
        copy.size = None
        copy.path.remove()
        raise
    finally:
        copy.turn.release()


@atexit.register
def forget_copies() -> None:
    """Give the disk back. A copy that is open stays readable, and one that another build is fetching stays."""
    with _lock:
        for key in [key for key, copy in _copies.items() if not copy.turn.locked()]:
            _copies.pop(key).path.remove()
        for folder in _folders.values() if not _copies else ():
            folder.remove_folder()
