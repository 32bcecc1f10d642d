"""Files behind an fsspec URL, read by ranges with retries and a bounded cache."""

import hashlib
import logging
import os
import time
import uuid
from collections import OrderedDict
from collections.abc import Callable, Sequence
from threading import RLock
from typing import Any, TypeVar

import numpy as np

from tokenmill.concurrency import together
from tokenmill.errors import BUGS, TokenmillError, TransientError
from tokenmill.storage.location import Location, sample_spans, version_mark
from tokenmill.storage.pinned import Array, VersionCheck, replaced
from tokenmill.storage.retry import causes, describe, http_date, http_status, is_transient, retrying
from tokenmill.storage.s3 import size_and_label

T = TypeVar("T")
log = logging.getLogger("tokenmill")

BLOCK_BYTES = 1 << 20
CACHE_BLOCKS = 64
REQUESTS = 16  # at a time
#: A wrong address should fail soon, while a running job should outlast a server's restart.
OPEN_BACKOFF = (0.25, 0.5, 1.0, 2.0)
READ_BACKOFF = (0.25, 0.5, 1.0, 2.0, 4.0, 8.0, 16.0, 32.0, 60.0)


def _may_pass(error: BaseException) -> bool:
    """Tell whether to retry.

    A training run costs more to start again than a build, so here an unknown fault is retried too.
    """
    if (http_status(error) or 0) >= 400:
        return is_transient(error)
    *_, root = causes(error)
    permanent = (FileNotFoundError, PermissionError, IsADirectoryError, ValueError, TypeError)
    return not isinstance(root, permanent) and "Credential" not in type(root).__name__


def _retrying(action: Callable[[], T], url: str, backoff: Sequence[float]) -> T | None:
    """Run a request with retries. Return None if there is no such file."""
    try:
        return retrying(action, f"reading {url}", backoff, _may_pass)
    except FileNotFoundError:
        return None
    except (TokenmillError, *BUGS):
        raise
    except Exception as error:
        raise TokenmillError(f"cannot read {url}: {describe(error)}. Check the URL and credentials.") from None


class RemoteFolder:
    def __init__(self, url: str) -> None:
        self.url = url
        self._process: int | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return RemoteFolder, (self.url,)

    def _connect(self) -> None:
        """Make this process's client and lock, since neither survives a fork."""
        if self._process == os.getpid():
            return
        self._fs = Location(self.url).fs
        self._lock = RLock()  # a dropped loader closes the folder on whichever thread collects it
        self._blocks: OrderedDict[tuple[int, int], Array] = OrderedDict()
        self._process = os.getpid()

    @property
    def fs(self) -> Any:
        self._connect()
        return self._fs

    def read(self, name: str, backoff: Sequence[float] | None = None) -> bytes | None:
        url = f"{self.url}/{name}"
        return _retrying(lambda: self.fs.cat_file(url), url, backoff or OPEN_BACKOFF)

    def _list(self) -> dict[str, dict[str, Any]]:
        listed = _retrying(lambda: self.fs.ls(self.url, detail=True), self.url, OPEN_BACKOFF) or []
        return {info["name"].rpartition("/")[2]: info for info in listed if info["type"] == "file"}

    def names(self) -> list[str]:
        return sorted(self._list())

    def info(self, url: str, backoff: Sequence[float]) -> dict[str, Any] | None:
        info = _retrying(lambda: Location(url).info_once(), url, backoff)
        return info if info and info["type"] == "file" else None

    def pin(
        self, names: Sequence[str], witness: VersionCheck | None = None, sampled: bool = True
    ) -> list["RemoteFile | None"]:
        self._connect()
        urls = [f"{self.url}/{name}" for name in names]
        infos: list[dict[str, Any] | None] = []
        if len(names) > REQUESTS and Location(self.url).is_s3:
            try:
                listed = self._list()
                infos = [listed.get(name) for name in names]
            except TokenmillError as error:  # a policy may allow reading and not listing
                log.debug("%s", error)
        infos = infos or together(lambda url: self.info(url, OPEN_BACKOFF), urls, REQUESTS)

        def pin_one(index: int) -> RemoteFile | None:
            return RemoteFile(self, urls[index], info, witness, sampled) if (info := infos[index]) else None

        return together(pin_one, range(len(urls)), REQUESTS if Location(self.url).is_http else 1)

    def cached(self, file: "RemoteFile", block: int) -> Array | None:
        self._connect()
        with self._lock:
            if (data := self._blocks.get((file.key, block))) is not None:
                self._blocks.move_to_end((file.key, block))
            return data

    def keep(self, file: "RemoteFile", block: int, data: Array) -> None:
        with self._lock:
            self._blocks[file.key, block] = data
            while len(self._blocks) > CACHE_BLOCKS:
                self._blocks.popitem(last=False)

    def close(self) -> None:
        if self._process == os.getpid():
            with self._lock:
                self._blocks.clear()


class RemoteFile:
    remote = True

    def __init__(
        self, folder: RemoteFolder, url: str, info: dict[str, Any], witness: VersionCheck | None, sampled: bool
    ) -> None:
        if info["size"] is None:
            raise TokenmillError(f"{url}: the server does not tell the file's size. Download the build.")
        self.url = url
        self.size: int = info["size"]
        self._folder = folder
        #: For the folder's cache, which must not hold the file itself: that cycle would outlive a dropped loader.
        self.key = uuid.uuid4().int
        by_http = Location(url).is_http
        self._witness = witness if by_http and not info.get("ETag") else None  # a date counts whole seconds
        # Some servers give the time of the request as the file's date, so a witness is better than a fresh date.
        self._marked = not (self._witness and abs((http_date(info.get("Last-Modified", "")) or 0) - time.time()) < 60)
        self._version = self._version_in(info)
        self._sample = self._take_sample() if by_http and sampled and self._version[1] is None else None

    def _version_in(self, info: dict[str, Any]) -> tuple[int, str | None]:
        return info["size"], version_mark(info) if self._marked else None

    def _take_sample(self) -> bytes:
        def fetch(span: tuple[int, int]) -> bytes:
            fs = self._folder.fs
            return _retrying(lambda: fs.cat_file(self.url, start=span[0], end=span[1]), self.url, READ_BACKOFF) or b""

        return hashlib.sha256(b"".join(map(fetch, sample_spans(self.size)))).digest()

    def _check(self) -> None:
        info = self._folder.info(self.url, READ_BACKOFF)
        if (
            info is None
            or self._version_in(info) != self._version
            or (self._sample and self._take_sample() != self._sample)
            or (self._witness and self._folder.read(self._witness.name, READ_BACKOFF) != self._witness.data)
        ):
            raise replaced(self.url)

    def label(self) -> str | None:
        if not (location := Location(self.url)).is_s3:
            return None
        found = _retrying(lambda: size_and_label(location), self.url, READ_BACKOFF)
        self._check()
        return found[1] if found else None

    def _request(self, span: tuple[int, int]) -> Array:
        start, end = span

        def once() -> bytes:
            data = self._folder.fs.cat_file(self.url, start=start, end=end)
            if len(data) < end - start:
                self._check()
                raise ConnectionError(f"got {len(data)} bytes of {end - start}")
            return data

        data = _retrying(once, self.url, READ_BACKOFF)
        if data is None:
            raise replaced(self.url)
        if len(data) > end - start:
            raise TokenmillError(f"{self.url}: the server does not serve byte ranges. Download the build.")
        return np.frombuffer(data, np.uint8)

    def _fetch(self, spans: Sequence[tuple[int, int]]) -> list[Array]:
        """Read ranges. No byte is used until the file is seen to be the same version after that byte arrived."""
        try:
            fetched = together(self._request, spans, REQUESTS)
        except TransientError:
            raise
        except TokenmillError:
            self._check()  # a shorter successor refuses the range
            raise
        if spans:
            self._check()
        return fetched

    def _read_blocks(self, blocks: Sequence[int]) -> dict[int, Array]:
        found = {block: data for block in blocks if (data := self._folder.cached(self, block)) is not None}
        missing = [block for block in blocks if block not in found]
        spans = [(block * BLOCK_BYTES, min((block + 1) * BLOCK_BYTES, self.size)) for block in missing]
        for block, data in zip(missing, self._fetch(spans), strict=True):
            self._folder.keep(self, block, data)
            found[block] = data
        return found

    def read(self, start: int, end: int) -> Array:
        data = np.empty(end - start, np.uint8)
        blocks = range(start // BLOCK_BYTES, -(-end // BLOCK_BYTES)) if end > start else range(0)
        for first in range(0, len(blocks), REQUESTS):
            for block, held in self._read_blocks(blocks[first : first + REQUESTS]).items():
                base = block * BLOCK_BYTES
                low, high = max(start, base), min(end, base + len(held))
                data[low - start : high - start] = held[low - base : high - base]
        data.flags.writeable = False
        return data

    view = read

    def gather(self, starts: Array, length: int, spread: int) -> Array:
        """Read `length` bytes from each start.

        Rows that lie close together come from whole blocks; a lone row gets a request of its own.
        """
        rows = np.empty((len(starts), length), np.uint8)
        blocks, block_of, counts = np.unique(starts // BLOCK_BYTES, return_inverse=True, return_counts=True)
        compact = spread <= BLOCK_BYTES * CACHE_BLOCKS // 2  # the next rows will want the same blocks
        whole = [
            index
            for index, block in enumerate(blocks.tolist())
            if compact or counts[index] >= 4 or self._folder.cached(self, block) is not None
        ]
        for first in range(0, len(whole), REQUESTS):
            wave = whole[first : first + REQUESTS]
            held = self._read_blocks(blocks[wave].tolist())
            for row in np.flatnonzero(np.isin(block_of, wave)).tolist():
                start = int(starts[row])
                data = held[start // BLOCK_BYTES][start % BLOCK_BYTES :][:length]
                rows[row] = data if len(data) == length else self.read(start, start + length)
        lone = np.flatnonzero(~np.isin(block_of, whole))
        for first in range(0, len(lone), 8 * REQUESTS):
            chosen = lone[first : first + 8 * REQUESTS]
            rows[chosen] = self._fetch([(start, start + length) for start in starts[chosen].tolist()])
        return rows
