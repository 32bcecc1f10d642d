"""The choice between disk and object storage."""

import os

from tokenmill.errors import TokenmillError
from tokenmill.storage.location import Location, is_url
from tokenmill.storage.pinned.disk import DiskFolder
from tokenmill.storage.pinned.folder import PinnedFolder
from tokenmill.storage.pinned.remote import RemoteFolder


def resolve(path: str | os.PathLike[str]) -> str:
    """A URL as given, or an absolute path, so that a later change of directory does no harm."""
    if not isinstance(path, str | os.PathLike):
        raise TokenmillError(f"expected the path or URL of a build, and got {type(path).__name__}.")
    return Location.of(path).url


def open_folder(url: str, sharers: int = 1) -> PinnedFolder:
    return RemoteFolder(url) if is_url(url) else DiskFolder(url, sharers)
