"""Open an input file as bytes, wherever it lies, and notice when it changes."""

import atexit
import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from threading import Lock
from typing import IO, cast

from tokenmill.concurrency import check_stop
from tokenmill.errors import TokenmillError, TransientError
from tokenmill.inputs import hub, web
from tokenmill.inputs.ranges import RangeReader
from tokenmill.inputs.units import LANES, WHOLE_SOURCE_BYTES, InputFile, cut_units
from tokenmill.inputs.web import UNKNOWN, look_up, web_identity
from tokenmill.storage.location import Location, scratch_folder
from tokenmill.storage.retry import retrying
from tokenmill.storage.sync import owner_name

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
    """Open a local copy of a remote file. `download` fills the copy, for the first who asks. The others wait."""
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


Ranges = Iterable[tuple[int, int]]
_MAGIC = {"gzip": b"\x1f\x8b", "zstd": b"\x28\xb5\x2f\xfd"}


class InputChanged(TokenmillError):
    """The file is no longer the one that was listed."""


def _changed(file: InputFile) -> InputChanged:
    return InputChanged(f"{file.name} has changed or gone since the build listed it. Run the build again.")


def check_unchanged(file: InputFile) -> None:
    """Raise if a file has changed since it was listed.

    A copy was checked as it was downloaded, and is what gets read.
    """
    if file.url.startswith(hub.PINNED) or file.identity.startswith(UNKNOWN) or has_copy(file):
        return
    try:
        now = look_up(Location(file.url))
    except FileNotFoundError:
        now = None
    if now != (file.size, file.identity):
        raise _changed(file)


def _fetch_from_web(file: InputFile, start: int, end: int) -> bytes:
    with web.request(file.url, {"Range": f"bytes={start}-{end - 1}"}) as (facts, body):
        if facts.length not in (None, file.size) and facts.is_stored_as_sent(file.compression):
            raise _changed(file)
        # A server may answer any request with the whole file, as a cache does that has lost it.
        position, pieces = facts.start or 0, []
        if position > start or not facts.is_stored_as_sent(file.compression):
            raise ConnectionError("the server sent other bytes than those asked for")
        for block in body:
            pieces.append(block[max(start - position, 0) : end - position])
            if (position := position + len(block)) >= end:
                break
        return b"".join(pieces)


def _fetch(file: InputFile, start: int, end: int) -> bytes:
    if file.url.startswith(hub.PINNED):
        data = retrying(lambda: hub.fetch(file.url, start, end), f"reading {file.name}")
    elif Location(file.url).is_http:
        data = retrying(lambda: _fetch_from_web(file, start, end), f"reading {file.name}")
    else:
        data = Location(file.url).read(start, end)
    if len(data) != end - start:
        check_unchanged(file)
        raise TransientError(f"reading {file.name}: asked for {end - start} bytes and got {len(data)}.")
    return data


def _unpack(file: InputFile, encoding: str, copy: IO[bytes]) -> None:
    """Take off the server's packing, unless it is the file's own: then there is no second gzip inside."""
    import pyarrow as pa

    codec = {"deflate": "gzip", "br": "brotli"}.get(encoding, encoding)  # Arrow's gzip reads both headers
    copy.flush()
    with pa.CompressedInputStream(pa.OSFile(copy.name), codec) as unpacked:
        block = unpacked.read(1 << 20)
        if encoding == file.compression and not block.startswith(_MAGIC[encoding]):
            return
        os.remove(copy.name)
        with open(copy.name, "wb") as target:
            while block:
                check_stop()
                target.write(block)
                block = unpacked.read(1 << 20)


def _download(file: InputFile, copy: IO[bytes]) -> None:
    # Google's storage unpacks a `.gz` for a client that does not ask for it packed.
    headers = {"Accept-Encoding": "gzip"} if file.compression == "gzip" else {}

    def attempt() -> web.WebFile:
        copy.seek(0)
        copy.truncate()
        with web.request(file.url, headers) as (facts, body):
            copy.writelines(body)
        if copy.tell() < (facts.length or 0) or (
            facts.length is None and not facts.encoding and copy.tell() < file.size
        ):
            raise ConnectionError(f"the download ended after {copy.tell():,} bytes")
        return facts

    facts = retrying(attempt, f"reading {file.name}")
    if web_identity(Location(file.url), facts) != (file.size, file.identity):
        check_unchanged(file)
    if facts.encoding:
        _unpack(file, facts.encoding, copy)


def open_bytes(file: InputFile, wanted: Ranges = ()) -> IO[bytes]:
    """Open the file as stored, seekable. `wanted` lets a remote file merge its requests and read ahead.

    Its end tells its size, which the listing may not have known.
    """
    location = Location(file.url)
    if location.is_local:
        return open(file.url, "rb")
    if location.is_http and not (file.size and web.serves_ranges(file.url)):
        return open_copy(file, partial(_download, file))
    return cast(IO[bytes], RangeReader(partial(_fetch, file), file.size, wanted))
