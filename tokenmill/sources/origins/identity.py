"""What a file is right now: its size, and a mark that changes when its content does."""

import os
import stat
import uuid
from typing import Any

from tokenmill.storage.location import VERSION_MARKS, Location, version_mark
from tokenmill.storage.retry import retrying

#: Starts the identity of a file that offers nothing to tell its versions apart. Its parts are never reused.
UNKNOWN = "unknown:"


def local_identity(status: os.stat_result) -> str:
    return f"{status.st_size}:{status.st_mtime_ns}:{status.st_ctime_ns}"


def remote_identity(info: dict[str, Any]) -> str:
    mark = version_mark(info)
    return f"{info['size']}:{mark}" if mark else UNKNOWN + uuid.uuid4().hex


def _http_info(location: Location) -> dict[str, Any]:
    """fsspec's own `info` reports every HTTP error as a missing file, and keeps its cause only sometimes."""
    from fsspec.asyn import sync

    async def ask() -> dict[str, Any]:
        session = await location.fs.set_session()
        headers = {"Range": "bytes=0-0", "Accept-Encoding": "identity"}  # signed URLs refuse HEAD
        async with session.get(location.url, headers=headers) as reply:
            if reply.status == 404:
                raise FileNotFoundError(str(location))
            if reply.status != 416:
                reply.raise_for_status()
            total = reply.headers.get("Content-Range", "").rpartition("/")[2]
            size = int(total) if total.isdigit() else reply.content_length
            marks = {key: reply.headers.get(key) for key in VERSION_MARKS}
            return {"type": "file", "size": size or 0, "ranges": reply.status == 206, **marks}

    return retrying(lambda: sync(location.fs.loop, ask), f"looking up {location}")


def details(location: Location) -> dict[str, Any]:
    return _http_info(location) if location.is_http else location.info()


def look_up(location: Location) -> tuple[int, str] | None:
    """A file's size and identity, or None for a folder. Raises FileNotFoundError."""
    if location.is_local:
        status = os.stat(location.url)
        return None if stat.S_ISDIR(status.st_mode) else (status.st_size, local_identity(status))
    info = details(location)
    return None if info["type"] == "directory" else (info["size"], remote_identity(info))
