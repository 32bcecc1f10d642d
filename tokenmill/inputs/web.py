"""Request files over HTTP, and tell when any file has changed.

Requests go through fsspec's session. Its own files do not check that a reply is the range or the version asked for.
"""

import os
import re
import stat
import time
import uuid
from collections.abc import Coroutine, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, TypeVar
from urllib.parse import quote, urlsplit

from tokenmill.concurrency import pause, result_of
from tokenmill.errors import TokenmillError, redact
from tokenmill.inputs.units import kind_of
from tokenmill.storage.location import VERSION_MARKS, Location, version_mark
from tokenmill.storage.retry import retrying

# Only names that are known to choose no content: two files must never share a key.
_SIGNATURE = re.compile(r"x-(amz|goog|oss)-signature|signature|sig", re.IGNORECASE)
_SIGNING = re.compile(
    r"x-(amz|goog|oss)-(algorithm|credential|date|expires|signedheaders|signature|security-token)|signature|expires"
    r"|(aws|oss)accesskeyid|googleaccessid|key-pair-id|policy|sig|s[teivpr]|spr|sip|sk(oid|tid|[tesv])",
    re.IGNORECASE,
)
_BEARER = re.compile(r"(access_)?token|expires", re.IGNORECASE)


def stable_url(url: str) -> str:
    """Strip a URL of its signature, which is new each time that the same file is asked for."""
    address, _, query = url.partition("?")
    if not query or not url.lower().startswith(("http://", "https://")):
        return url
    fields = [(field.partition("=")[0], field) for field in query.split("&")]
    if any(_SIGNATURE.fullmatch(name) for name, _ in fields):
        passing = _SIGNING
    elif kind_of(address)[0]:  # where the path names no file, a token may be what does
        passing = _BEARER
    else:
        return url
    kept = "&".join(field for name, field in fields if not passing.fullmatch(name))
    return f"{address}?{kept}" if kept else address


T = TypeVar("T")

#: A reply may take any time, as long as it is never silent for this long.
IDLE_SECONDS = 60.0
#: A date counts in whole seconds, so after this long one that follows the clock has moved.
TICK_SECONDS = 1.05
_RECENT_SECONDS = 5
_CONTENT_RANGE = re.compile(r"bytes[ =]?(?:(\d+)-\d+|\*)/(\d+|\*)", re.IGNORECASE)

_hosts_that_say_now: set[str] = set()
_steady_dates: set[tuple[str, str | None]] = set()
_serves_ranges: dict[str, bool] = {}


@dataclass(frozen=True)
class WebFile:
    """What a reply's headers say of the whole file."""

    length: int | None  # as it is sent
    mark: str | None
    start: int | None  # of the range that the reply holds; None where it holds the whole file
    encoding: str | None  # what the server has packed it with
    dated_now: bool  # its only mark is a date, and that is the time of the reply

    def is_stored_as_sent(self, compression: str | None) -> bool:
        """Tell whether the bytes sent are the file's own. Many servers call the gzip of a `.gz` file its encoding."""
        return self.encoding in (None, compression)


def _as_typed(url: str) -> Any:
    """Keep a URL as it was typed.

    The client would rewrite `%2F`, and a signature covers the spelling. Only what cannot be sent is escaped.
    """
    from yarl import URL

    parts = urlsplit(url)
    target = re.sub("%(?![0-9a-fA-F]{2})", "%25", parts.path + (f"?{parts.query}" if parts.query else ""))
    return URL(str(URL(f"{parts.scheme}://{parts.netloc}")) + quote(target, "%/:?=&+,;@!$'()*[]"), encoded=True)


def _client() -> Any:
    import fsspec

    return fsspec.filesystem("http", client_kwargs={"trust_env": True, "requote_redirect_url": False})


def _wait(work: Coroutine[Any, Any, T]) -> T:
    from asyncio import run_coroutine_threadsafe

    future = run_coroutine_threadsafe(work, _client().loop)
    try:
        return result_of(future)
    finally:
        future.cancel()


def _refuse_web_page(url: str, reply: Any, head: bytes) -> None:
    """Refuse a web page that stands in for a data file.

    Some servers call every file HTML, so the type alone does not tell.
    """
    if reply.content_type not in ("text/html", "application/xhtml+xml"):
        return
    name = Location(url).name
    moved = bool(reply.history) and reply.url.path.rstrip("/") != reply.history[0].url.path.rstrip("/")
    is_data = kind_of(name)[0] is not None and not name.lower().endswith((".html", ".htm"))
    if (moved and reply.url.name != reply.history[0].url.name) or (is_data and head.lstrip().startswith(b"<")):
        where = f"leads to {redact(str(reply.url))}, which is" if moved else "is served as"
        raise TokenmillError(
            f"{Location(url)} {where} a web page (text/html), such as one to sign in on. "
            "Give a direct or signed link to the file, or download it first."
        )


def _facts(reply: Any) -> WebFile:
    from email.utils import mktime_tz, parsedate_tz

    headers = reply.headers
    length, start = reply.content_length, None
    if reply.status in (206, 416):  # the length is then only that of this reply
        told = _CONTENT_RANGE.fullmatch(headers.get("Content-Range", "").strip())
        length = int(told[2]) if told and told[2] != "*" else None
        start = int(told[1]) if told and told[1] else None
    encoding = headers.get("Content-Encoding", "").strip().lower().removeprefix("x-")
    modified, now = (parsedate_tz(headers.get(name, "")) for name in ("Last-Modified", "Date"))
    age = abs((mktime_tz(now) if now else time.time()) - mktime_tz(modified)) if modified else None
    return WebFile(
        length,
        version_mark({key: headers.get(key) for key in VERSION_MARKS}),
        start,
        encoding if encoding in ("gzip", "deflate", "br", "zstd") else None,  # uploaders put `utf-8` there too
        not headers.get("ETag") and age is not None and age <= _RECENT_SECONDS,
    )


@contextmanager
def request(url: str, headers: dict[str, str]) -> Iterator[tuple[WebFile, Iterator[bytes]]]:
    """Send one GET, and give what it says of the file and its body as sent. Raises FileNotFoundError."""
    from aiohttp import ClientTimeout

    client = _client()

    async def get() -> Any:
        return await (await client.set_session()).get(
            _as_typed(url),
            headers={"Accept-Encoding": "identity"} | headers,
            timeout=ClientTimeout(sock_connect=IDLE_SECONDS, sock_read=IDLE_SECONDS),
            auto_decompress=False,
            read_bufsize=1 << 20,
        )

    def body(block: bytes) -> Iterator[bytes]:
        while block:
            yield block
            block = _wait(reply.content.readany())

    async def check() -> None:  # it gives the connection back, which only the loop's thread may do
        reply.raise_for_status()

    reply = _wait(get())
    try:
        if reply.status == 404:
            raise FileNotFoundError(str(Location(url)))
        if reply.status == 416:  # an empty file has no first byte
            yield _facts(reply), iter(())
            return
        if not reply.ok:
            _wait(check())
        facts, head = _facts(reply), _wait(reply.content.readany())
        _refuse_web_page(url, reply, b"" if facts.start else head)
        yield facts, body(head)
    finally:
        client.loop.call_soon_threadsafe(reply.close)


def _first_byte(url: str) -> WebFile:
    def ask() -> WebFile:
        with request(url, {"Range": "bytes=0-0"}) as (facts, _):  # signed URLs refuse HEAD
            return facts

    facts = retrying(ask, f"looking up {Location(url)}")
    _serves_ranges[url] = facts.start == 0
    return facts


def serves_ranges(url: str) -> bool:
    """Tell whether a server honoured ranges when last asked. One that does not sends the whole file each time."""
    return _serves_ranges[url] if url in _serves_ranges else _first_byte(url).start == 0


def probe(url: str) -> WebFile:
    """Ask a server for a file's size and version.

    A date that follows the clock marks no version. A file that was written just now looks the same, so it is asked
    again.
    """
    facts, host = _first_byte(url), urlsplit(url).netloc
    if not facts.dated_now or (url, facts.mark) in _steady_dates:
        return facts
    if host not in _hosts_that_say_now:
        pause(TICK_SECONDS)
        earlier, facts = facts, _first_byte(url)
        if facts.mark == earlier.mark:
            _steady_dates.add((url, facts.mark))
        if facts.mark == earlier.mark or facts.length != earlier.length:
            return facts
        _hosts_that_say_now.add(host)
    return replace(facts, mark=None)


#: Starts the identity of a file that offers nothing to tell its versions apart. Its parts are never reused.
UNKNOWN = "unknown:"


def local_identity(status: os.stat_result) -> str:
    return f"{status.st_size}:{status.st_mtime_ns}:{status.st_ctime_ns}"


def remote_identity(info: dict[str, Any]) -> str:
    mark = version_mark(info)
    return f"{info['size']}:{mark}" if mark else UNKNOWN + uuid.uuid4().hex


def web_identity(location: Location, facts: WebFile) -> tuple[int, str]:
    """Return a web file's size and identity.

    A size that is not known is 0, so the file is one unit. A packed length is not the file's size.
    """
    size = facts.length if facts.is_stored_as_sent(kind_of(location.name)[1]) else None
    return size or 0, remote_identity({"size": facts.length or 0, "ETag": facts.mark})


def look_up(location: Location) -> tuple[int, str] | None:
    """Return a file's size and identity, or None for a folder. Raises FileNotFoundError."""
    if location.is_local:
        status = os.stat(location.url)
        return None if stat.S_ISDIR(status.st_mode) else (status.st_size, local_identity(status))
    if location.is_http:
        return web_identity(location, probe(location.url))
    info = location.info()
    return None if info["type"] == "directory" else (info["size"], remote_identity(info))
