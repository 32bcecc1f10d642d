"""What s3fs does not do for us: requests that a stop interrupts, and multipart uploads and copies of any size."""

from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import Any

from tokenmill.concurrency import STOP, Threads, check_stop, in_parallel, setting, stoppably
from tokenmill.errors import TokenmillError, TransientError
from tokenmill.storage.location import Location
from tokenmill.storage.retry import http_status, retrying

UPLOAD_BYTES = 16 << 20
UPLOADS_AT_ONCE = 4
#: A server may say nothing until a copy is done, so one request copies no more than this where the file allows.
COPY_BYTES = 64 << 20
COPIES_AT_ONCE = 8
WHOLE_COPY_BYTES = 5 << 30
#: What stores answer to a request that they do not have.
_UNSUPPORTED = (400, 405, 501)
MAX_REQUESTS = 10_000  # of one multipart upload
#: The key of an object's metadata under which a published file carries its SHA-256.
LABEL = "tokenmill-sha256"


def _address(location: Location) -> dict[str, str]:
    bucket, key, _ = location.fs.split_path(location.path)
    return {"Bucket": bucket, "Key": key}


def _call(location: Location, method: str, doing: str = "writing", **arguments: Any) -> Any:
    fs, arguments = location.fs, _address(location) | arguments

    def once() -> Any:
        check_stop()
        return stoppably(lambda: fs.call_s3(method, **arguments))

    return retrying(once, f"{doing} {location}")


def size_and_label(location: Location) -> tuple[int, str | None] | None:
    """Return an object's size and label, or None when there is no such object."""
    try:
        head = _call(location, "head_object", "looking up")
    except FileNotFoundError:
        return None
    except OSError as error:
        if http_status(error) in (400, 403):
            location.info()  # which gets the reason
        raise
    return head["ContentLength"], {key.lower(): value for key, value in head.get("Metadata", {}).items()}.get(LABEL)


def _metadata(label: str | None) -> dict[str, str]:
    return {LABEL: label} if label else {}


class _Multipart:
    def __init__(self, location: Location, label: str | None = None) -> None:
        self._location, self._label = location, label
        with setting(STOP, None):  # only the reply has the id by which to abort it
            self._id = _call(location, "create_multipart_upload", Metadata=_metadata(label))["UploadId"]

    def add(self, method: str, number: int, **arguments: Any) -> dict[str, Any]:
        try:
            reply = _call(self._location, method, UploadId=self._id, PartNumber=number, **arguments)
        except FileNotFoundError:
            raise self._gone() from None
        return {"PartNumber": number, "ETag": reply.get("CopyPartResult", reply)["ETag"]}

    def complete(self, added: list[dict[str, Any]], size: int) -> None:
        try:
            _call(self._location, "complete_multipart_upload", UploadId=self._id, MultipartUpload={"Parts": added})
        except FileNotFoundError:  # also the answer to a retry, when only the first reply was lost
            if size_and_label(self._location) != (size, self._label):
                raise self._gone() from None

    def abort(self) -> None:
        with setting(STOP, None), suppress(Exception):  # the fault that led here is the one to report
            _call(self._location, "abort_multipart_upload", UploadId=self._id)

    def _gone(self) -> TransientError:
        return TransientError(f"another process cancelled the upload of {self._location}. Run the command again.")


def upload_bytes(expected_bytes: int) -> int:
    """Return the size of a multipart upload's requests. R2 takes only equal ones. There is room for twice the bytes."""
    return max(UPLOAD_BYTES, -(-2 * expected_bytes // MAX_REQUESTS))


class S3Upload:
    """A new object, sent several ranges at once; s3fs's own file sends one at a time."""

    def __init__(self, location: Location, expected_bytes: int, label: str | None = None) -> None:
        self._location, self._request_bytes, self._label = location, upload_bytes(expected_bytes), label
        self._buffer = bytearray()
        self._size = 0
        self._upload: _Multipart | None = None
        self._threads = Threads(UPLOADS_AT_ONCE)
        self._sending: deque[Future[dict[str, Any]]] = deque()
        self._sent: list[dict[str, Any]] = []

    def _start_sending(self, size: int) -> None:
        if self._count() == MAX_REQUESTS:
            raise TokenmillError(f"{self._location} is larger than one upload can be. Set shard_tokens, or build less.")
        self._upload = self._upload or _Multipart(self._location, self._label)
        if len(self._sending) == UPLOADS_AT_ONCE:
            self._sent.append(self._sending.popleft().result())
        body = bytes(memoryview(self._buffer)[:size])
        del self._buffer[:size]
        self._sending.append(self._threads.submit(self._upload.add, "upload_part", self._count() + 1, Body=body))

    def _count(self) -> int:
        return len(self._sent) + len(self._sending)

    def write(self, data: memoryview) -> None:
        self._buffer += data
        self._size += data.nbytes
        while len(self._buffer) >= self._request_bytes:
            self._start_sending(self._request_bytes)

    def close(self) -> None:
        if self._upload is None:
            _call(self._location, "put_object", Body=bytes(self._buffer), Metadata=_metadata(self._label))
            return
        if self._buffer:
            self._start_sending(len(self._buffer))
        self._sent += [future.result() for future in self._sending]
        self._threads.shutdown()
        self._upload.complete(self._sent, self._size)

    def abort(self) -> None:
        self._threads.shutdown(cancel_futures=True)
        if self._upload is not None:
            self._upload.abort()


def copy_object(source: Location, target: Location, size: int, label: str | None = None) -> None:
    """Copy an object, in the best way that the store has. The target changes in one step, or not at all."""
    on_server = [_copy_ranges] * (size > COPY_BYTES) + [_copy_whole] * (size <= WHOLE_COPY_BYTES)
    for copy in on_server:
        try:
            return copy(source, target, size, label)
        except OSError as error:
            if http_status(error) not in _UNSUPPORTED:
                raise
    upload = S3Upload(target, size, label)
    try:
        for start in range(0, size, UPLOAD_BYTES):
            upload.write(memoryview(source.read(start, min(start + UPLOAD_BYTES, size))))
        upload.close()
    except BaseException:
        upload.abort()
        raise


def _copy_whole(source: Location, target: Location, size: int, label: str | None) -> None:
    _call(target, "copy_object", CopySource=_address(source), Metadata=_metadata(label), MetadataDirective="REPLACE")


def _copy_ranges(source: Location, target: Location, size: int, label: str | None) -> None:
    origin = _address(source)
    step = max(COPY_BYTES, -(-size // MAX_REQUESTS))
    upload = _Multipart(target, label)

    def copy_range(start: int) -> dict[str, Any]:
        span = f"bytes={start}-{min(start + step, size) - 1}"
        return upload.add("upload_part_copy", start // step + 1, CopySource=origin, CopySourceRange=span)

    try:
        upload.complete(in_parallel(copy_range, range(0, size, step), COPIES_AT_ONCE), size)
    except BaseException:
        upload.abort()
        raise


def unfinished_uploads(folder: Location, wanted: Callable[[str], object] = bool) -> list[tuple[Location, str]]:
    """List the unfinished uploads to the `wanted` paths below the folder. S3 charges for them, and lists them apart."""
    address = _address(folder)
    prefix = f"{address['Key']}/".lstrip("/")
    found: list[tuple[Location, str]] = []
    page = {"Prefix": prefix}
    with suppress(OSError):  # listing uploads is a permission of its own, and not every store can
        while page:
            reply = _call(folder, "list_multipart_uploads", "listing", **page)  # s3fs leaves the Key out
            paths = ((each["Key"].removeprefix(prefix), each["UploadId"]) for each in reply.get("Uploads", []))
            found += [(folder / path, id) for path, id in paths if wanted(path)]
            markers = {key: reply[f"Next{key}"] for key in ("KeyMarker", "UploadIdMarker") if f"Next{key}" in reply}
            page = page | markers if reply.get("IsTruncated") and markers else {}
    return found


def abort_uploads(uploads: list[tuple[Location, str]]) -> None:
    for location, id in uploads:
        with suppress(PermissionError, FileNotFoundError):
            _call(location, "abort_multipart_upload", UploadId=id)
