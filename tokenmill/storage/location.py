"""The one door to storage: a path or URL, with requests that retry and never see a stale listing."""

import hashlib
import os
import shutil
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from functools import cache
from typing import Any

from tokenmill.concurrency import in_parallel, pause
from tokenmill.errors import TokenmillError, TransientError, redact
from tokenmill.storage.retry import http_config, http_status, retrying, s3_config
from tokenmill.storage.sync import replacing, sync_folder

#: What tells a remote file's versions apart, best first. The first one present enters its parts' keys.
VERSION_MARKS = ("ETag", "etag", "md5Hash", "blob_id", "Last-Modified", "last_modified", "mtime", "created")
BUCKETS = ("s3", "s3a", "gs", "gcs", "abfs", "abfss", "az", "oss")
#: How long a store may take over a copy that it has accepted.
COPY_SECONDS = 900.0


def version_mark(info: dict[str, Any]) -> str | None:
    """Return what tells a file's versions apart, from fsspec's details."""
    return next((str(info[key]).strip('"') for key in VERSION_MARKS if info.get(key)), None)


def modified_at(info: dict[str, Any]) -> float:
    """Return when a file was changed, from fsspec's details, or now if they do not say."""
    keys = "mtime", "LastModified", "last_modified", "created"
    when = next((info[key] for key in keys if info.get(key)), time.time())
    return when.timestamp() if isinstance(when, datetime) else float(when)


def is_url(text: str) -> bool:
    return "://" in text


@cache
def _has_aws_keys(environment: tuple[tuple[str, str], ...]) -> bool:
    """Ask botocore, once for each environment, since its last resort is a request."""
    from botocore.session import get_session

    return get_session().get_credentials() is not None


def _s3_options(configured: dict[str, Any]) -> dict[str, Any]:
    """Return s3fs's options, with what the user has configured for it. Without keys, requests go unsigned."""
    # With more than one range at a time, s3fs begins each read with a HEAD, whose errors have no message.
    options = {"config_kwargs": s3_config() | configured.get("config_kwargs", {}), "max_concurrency": 1}
    named = {*configured, *configured.get("client_kwargs", {})}
    if named.isdisjoint(("anon", "key", "username", "profile", "aws_access_key_id")):
        environment = tuple(each for each in os.environ.items() if each[0].startswith("AWS_"))
        options["anon"] = not _has_aws_keys(environment)
    return options


@dataclass(frozen=True)
class Location:
    url: str  # an absolute local path, or a URL

    @staticmethod
    def of(text: "str | os.PathLike[str]", folder: str = ".") -> "Location":
        """Resolve what a user typed; a relative path starts at `folder`."""
        path = os.fspath(text).removeprefix("file://")
        if is_url(path):
            return Location(path if Location(path).has_query else path.rstrip("/"))
        path = os.path.expanduser(path)
        if is_url(folder) and not os.path.isabs(path):
            return Location(folder) / path.removeprefix("./")
        return Location(os.path.abspath(os.path.join(folder, path)))

    def __truediv__(self, name: str) -> "Location":
        return Location(f"{self.url.rstrip('/')}/{name}")

    def __str__(self) -> str:
        return redact(self.url)

    @property
    def is_local(self) -> bool:
        return not is_url(self.url)

    @property
    def protocol(self) -> str:
        return "file" if self.is_local else self.url.partition("://")[0].lower()

    @property
    def is_s3(self) -> bool:
        return self.protocol in ("s3", "s3a")

    @property
    def is_http(self) -> bool:
        return self.protocol in ("http", "https")

    @property
    def has_query(self) -> bool:
        """Whether the URL has a query. It may hold a signature, so it is sent exactly as typed."""
        return self.is_http and "?" in self.url

    @property
    def name(self) -> str:
        return str(self).rpartition("/")[2]

    @property
    def parent(self) -> "Location":
        return Location(self.url.rpartition("/")[0] or "/")

    @property
    def fs(self) -> Any:
        options: dict[str, Any] = {"use_listings_cache": False}
        try:
            import fsspec

            if self.is_http:
                return fsspec.filesystem(self.protocol, client_kwargs=http_config(), encoded=self.has_query)
            if self.is_s3:
                return fsspec.filesystem(self.protocol, **options, **_s3_options(fsspec.config.conf.get("s3", {})))
            # The host, port or account chooses the file system. The path is left out: "::" in it would chain two.
            host = "" if self.is_local else self.url.partition("://")[2].partition("/")[0]
            return fsspec.core.url_to_fs(f"{self.protocol}://{host}", **options)[0]
        except (ImportError, ValueError) as error:
            hint = "A URL needs fsspec, and S3 needs s3fs: pip install s3fs"
            raise TokenmillError(f"cannot open {self}: {str(error).rstrip('.')}. {hint}") from None

    @property
    def path(self) -> str:
        """The name that `fs` knows this location by."""
        if self.is_local or self.is_http:
            return self.url
        from fsspec.core import strip_protocol

        return strip_protocol(self.protocol + self.url[len(self.protocol) :])

    def read(self, start: int | None = None, end: int | None = None) -> bytes:
        """Read the file, or a range of it. Raises FileNotFoundError."""
        if not self.is_local:
            return retrying(lambda: self.fs.cat_file(self.path, start=start, end=end), f"reading {self}")
        with open(self.url, "rb") as file:
            file.seek(start or 0)
            return file.read(-1 if end is None else end - (start or 0))

    def read_if_present(self) -> bytes | None:
        try:
            return self.read()
        except (FileNotFoundError, NotADirectoryError):
            return None

    def write(self, *pieces: Any, durable: bool = False) -> None:
        """Replace the file with these buffers in one step: a reader sees all of them or the old file."""
        if not self.is_local:
            data = b"".join(pieces)
            self.parent.make_folder()
            whole = {"chunksize": 5 << 30} if self.is_s3 else {}  # one request, so that a kill leaves no upload
            retrying(lambda: self.fs.pipe_file(self.path, data, **whole), f"writing {self}")
            return
        # Not "wb": ext4 sends a file that was truncated to the disk when it closes, which would hold up other syncs.
        with replacing(self.url, durable=durable) as aside, open(aside, "r+b") as file:
            file.writelines(pieces)

    def sync_names(self) -> None:
        """Make what was created, renamed or removed in this folder outlast a power cut."""
        if self.is_local:
            sync_folder(self.url)

    def sync_path(self) -> None:
        """Sync the names in this folder and in all those above it, any of which may be new."""
        self.sync_names()
        if self.is_local and self.url != "/":
            self.parent.sync_path()

    def make_folder(self) -> None:
        if self.is_local:
            os.makedirs(self.url, exist_ok=True)
        elif self.protocol not in BUCKETS:  # they have no folders, and their libraries would make the bucket
            self.fs.makedirs(self.path, exist_ok=True)

    def info(self) -> dict[str, Any]:
        """Return fsspec's details of the file. Raises FileNotFoundError."""
        return retrying(self.info_once, f"looking up {self}")

    def info_once(self) -> dict[str, Any]:
        """Ask for the file's details once, for callers with their own retries."""
        try:
            return self.fs.info(self.path)
        except OSError as error:
            if self.is_s3 and http_status(error) in (400, 403):
                self.fs.cat_file(self.path, start=0, end=1)  # the reply to a HEAD has no body to say what is wrong
                raise ConnectionError("the server refused a request, and took the next") from None
            raise

    def size(self) -> int | None:
        """Return the file's size, or None when there is no such file."""
        try:
            return os.path.getsize(self.url) if self.is_local else self.info()["size"]
        except (FileNotFoundError, NotADirectoryError):
            return None

    def entries(self) -> dict[str, dict[str, Any]]:
        """Return the details of each entry of the folder, by name. A missing folder has none."""
        try:
            if self.is_local:
                return dict(_local_entries(self.url))
            listed = retrying(lambda: self.fs.ls(self.path, detail=True), f"listing {self}")
        except FileNotFoundError:
            return {}
        return {entry["name"].rstrip("/").rpartition("/")[2]: entry for entry in listed}

    def children(self) -> dict[str, int]:
        """Return the size of each entry of the folder, by name."""
        return {name: entry["size"] or 0 for name, entry in self.entries().items()}

    def files_below(self) -> dict[str, dict[str, Any]]:
        """Return fsspec's details of every file below the folder, by relative path."""
        found = retrying(lambda: self.fs.find(self.path, detail=True), f"listing {self}")
        prefix = self.path.rstrip("/") + "/"
        return {path.removeprefix(prefix): info for path, info in found.items() if path.startswith(prefix)}

    def move_to(self, target: "Location") -> None:
        """Replace `target`, on the same storage, with this file."""
        if self.is_local:
            os.replace(self.url, target.url)
            return
        size = self.info()["size"]
        sample, deadline = sample_of(self, size), time.monotonic() + COPY_SECONDS
        retrying(lambda: self._copy_to(target), f"moving {self}")
        while target.size() != size or sample_of(target, size) != sample:  # Azure answers before it has copied
            if time.monotonic() > deadline:
                raise TransientError(f"the store has not finished copying to {target}. Run the command again.")
            pause(0.2)
        self.remove()

    def _copy_to(self, target: "Location") -> None:
        try:
            self.fs.cp_file(self.path, target.path)
        except NotImplementedError:
            with self.fs.open(self.path, "rb") as source, target.fs.open(target.path, "wb") as copy:
                shutil.copyfileobj(source, copy, 16 << 20)

    def remove(self) -> None:
        with suppress(FileNotFoundError):
            if self.is_local:
                os.remove(self.url)
            else:
                retrying(lambda: self.fs.rm_file(self.path), f"removing {self}")

    def remove_folder(self) -> None:
        if self.is_local:
            shutil.rmtree(self.url, ignore_errors=True)
            return
        in_parallel(lambda name: (self / name).remove(), self.files_below())
        with suppress(OSError):  # some stores keep the empty folder
            self.fs.rm_file(self.path)


def _local_entries(folder: str) -> Iterator[tuple[str, dict[str, Any]]]:
    for entry in os.scandir(folder):
        with suppress(FileNotFoundError):  # another process may be tidying up
            status = entry.stat()
            yield entry.name, {"size": status.st_size, "mtime": status.st_mtime}


RANGES = 4
RANGE_BYTES = 16 << 10
SAMPLE_BYTES = RANGES * RANGE_BYTES


def sample_spans(size: int) -> list[tuple[int, int]]:
    """Choose the byte ranges that sample a file: its head, its tail, and some evenly between them."""
    length = min(size, RANGE_BYTES)
    starts = sorted({(size - length) * index // (RANGES - 1) for index in range(RANGES)})
    return [(start, start + length) for start in starts if length]


def sample_of(location: Location, size: int) -> str:
    return hashlib.sha256(b"".join(location.read(*span) for span in sample_spans(size))).hexdigest()


def home() -> Location:
    import platformdirs  # the loader runs without it

    return Location.of(os.environ.get("TOKENMILL_HOME") or platformdirs.user_cache_dir("tokenmill"))


def scratch_folder() -> Location:
    """Return this machine's folder for scratch files. Its entries are named by `owner_name`."""
    return home() / "scratch"
