"""What a file is right now: its size, and a mark that changes when its content does."""

import os
import stat
import uuid
from typing import Any

from tokenmill.sources.kinds import kind_of
from tokenmill.sources.origins import web
from tokenmill.storage.location import Location, version_mark

#: Starts the identity of a file that offers nothing to tell its versions apart. Its parts are never reused.
UNKNOWN = "unknown:"


def local_identity(status: os.stat_result) -> str:
    return f"{status.st_size}:{status.st_mtime_ns}:{status.st_ctime_ns}"


def remote_identity(info: dict[str, Any]) -> str:
    mark = version_mark(info)
    return f"{info['size']}:{mark}" if mark else UNKNOWN + uuid.uuid4().hex


def web_identity(location: Location, facts: web.WebFile) -> tuple[int, str]:
    """A size that is not known is 0, so the file is one unit. A packed length is not the file's size."""
    size = facts.length if facts.is_stored_as_sent(kind_of(location.name)[1]) else None
    return size or 0, remote_identity({"size": facts.length or 0, "ETag": facts.mark})


def look_up(location: Location) -> tuple[int, str] | None:
    """A file's size and identity, or None for a folder. Raises FileNotFoundError."""
    if location.is_local:
        status = os.stat(location.url)
        return None if stat.S_ISDIR(status.st_mode) else (status.st_size, local_identity(status))
    if location.is_http:
        return web_identity(location, web.probe(location.url))
    info = location.info()
    return None if info["type"] == "directory" else (info["size"], remote_identity(info))
