"""Open an input file as bytes, wherever it lies, and notice when it changes."""

from collections.abc import Iterable
from functools import lru_cache, partial
from tempfile import TemporaryFile
from typing import IO, cast

from tokenmill.errors import TokenmillError, TransientError
from tokenmill.sources.origins import hub
from tokenmill.sources.origins.identity import UNKNOWN, details, look_up
from tokenmill.sources.origins.remote import RangeReader
from tokenmill.sources.units import InputFile
from tokenmill.storage.location import Location
from tokenmill.storage.retry import retrying

Ranges = Iterable[tuple[int, int]]


class InputChanged(TokenmillError):
    """The file is no longer the one that was listed."""


def check_unchanged(file: InputFile) -> None:
    if file.url.startswith(hub.PINNED) or file.identity.startswith(UNKNOWN):
        return
    try:
        now = look_up(Location(file.url))
    except FileNotFoundError:
        now = None
    if now != (file.size, file.identity):
        raise InputChanged(f"{file.name} has changed or gone since the build listed it. Run the build again.")


def _fetch(file: InputFile, start: int, end: int) -> bytes:
    if file.url.startswith(hub.PINNED):
        data = retrying(lambda: hub.fetch(file.url, start, end), f"reading {file.name}")
    else:
        data = Location(file.url).read(start, end)
    if len(data) != end - start:
        check_unchanged(file)
        raise TransientError(f"reading {file.name}: asked for {end - start} bytes and got {len(data)}.")
    return data


@lru_cache(maxsize=1024)
def _serves_ranges(file: InputFile) -> bool:
    return not Location(file.url).is_http or bool(details(Location(file.url))["ranges"])


def _download(file: InputFile) -> IO[bytes]:
    location, copy = Location(file.url), TemporaryFile()  # noqa: SIM115

    def attempt() -> None:
        copy.seek(0)
        location.fs.get_file(location.url, copy)

    retrying(attempt, f"reading {file.name}")
    copy.seek(0)
    return copy


def open_bytes(file: InputFile, wanted: Ranges = ()) -> IO[bytes]:
    """The file as stored, seekable. `wanted` lets a remote file merge its requests and read ahead."""
    if Location(file.url).is_local:
        return open(file.url, "rb")
    if not _serves_ranges(file):
        return _download(file)
    return cast(IO[bytes], RangeReader(partial(_fetch, file), file.size, wanted))
