"""Write a large file as a stream, with its SHA-256, to disk or object storage."""

import hashlib
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from types import TracebackType
from typing import Any, Self, TypedDict

from tokenmill.storage.location import Location
from tokenmill.storage.retry import retrying

UPLOAD_BYTES = 16 << 20
UPLOADS_AT_ONCE = 4
S3_MAX_UPLOADS = 10_000
_HASH_ASIDE_BYTES = 1 << 19
_HASHES_BEHIND = 4


class StoredFile(TypedDict):
    bytes: int
    sha256: str


def upload_bytes(expected_bytes: int, number: int) -> int:
    """The size of a multipart upload's `number`-th request, so that any file fits S3's 10,000.

    A known size spreads over 9,000 requests. An unknown one doubles every 1,000, which reaches S3's 5 TB.
    """
    if expected_bytes and number < 9_000:
        return max(UPLOAD_BYTES, -(-expected_bytes // 9_000))
    return min(UPLOAD_BYTES << (number // 1_000), 5 << 30)


class _S3Upload:
    """A multipart upload that sends several ranges at once; s3fs's own file sends one at a time."""

    def __init__(self, location: Location, expected_bytes: int) -> None:
        self._location, self._expected_bytes = location, expected_bytes
        self._buffer = bytearray()
        self._id: str | None = None
        self._threads = ThreadPoolExecutor(UPLOADS_AT_ONCE)
        self._sending: deque[Future[dict[str, Any]]] = deque()
        self._sent: list[dict[str, Any]] = []

    def _call(self, method: str, **arguments: Any) -> Any:
        fs = self._location.fs
        bucket, key, _ = fs.split_path(self._location.path)
        return retrying(lambda: fs.call_s3(method, Bucket=bucket, Key=key, **arguments), f"writing {self._location}")

    def _send(self, number: int, body: bytes) -> dict[str, Any]:
        reply = self._call("upload_part", UploadId=self._id, PartNumber=number, Body=body)
        return {"PartNumber": number, "ETag": reply["ETag"]}

    def _start_sending(self, size: int) -> None:
        self._id = self._id or self._call("create_multipart_upload")["UploadId"]
        if len(self._sending) == UPLOADS_AT_ONCE:
            self._sent.append(self._sending.popleft().result())
        body = bytes(memoryview(self._buffer)[:size])
        del self._buffer[:size]
        self._sending.append(self._threads.submit(self._send, self._count() + 1, body))

    def _count(self) -> int:
        return len(self._sent) + len(self._sending)

    def write(self, data: memoryview) -> None:
        self._buffer += data
        while len(self._buffer) >= (size := upload_bytes(self._expected_bytes, self._count())):
            self._start_sending(size)

    def close(self) -> None:
        if self._id is None:
            self._location.write(self._buffer)
            return
        if self._buffer:
            self._start_sending(len(self._buffer))
        self._sent += [future.result() for future in self._sending]
        self._threads.shutdown()
        self._call("complete_multipart_upload", UploadId=self._id, MultipartUpload={"Parts": self._sent})

    def abort(self) -> None:
        self._threads.shutdown(cancel_futures=True)
        if self._id is not None:
            self._call("abort_multipart_upload", UploadId=self._id)


class FileWriter:
    """A new file. As a context manager it closes on success, and leaves nothing after an exception.

    Aim it at a name that nothing reads yet: only on S3 does an older file outlive a failed write.
    """

    def __init__(self, location: Location, expected_bytes: int = 0) -> None:
        self._location = location
        self._sha256 = hashlib.sha256()
        self._hasher = ThreadPoolExecutor(1)  # its thread starts with the first large write, and ends with us
        self._hashing: deque[Future[None]] = deque()
        self._bytes = 0
        self.closed = False
        location.parent.make_folder()
        self._file: Any
        if location.is_s3:
            self._file = _S3Upload(location, expected_bytes)
        elif location.is_local:
            self._file = open(location.url, "wb")  # noqa: SIM115
        else:
            self._file = location.fs.open(location.path, "wb")

    def write(self, data: Any) -> int:
        """Append any contiguous buffer. It is hashed on another thread, so it must not be changed afterwards."""
        view = memoryview(data)
        if view.nbytes:
            view = view.cast("B")
            if self._hashing or view.nbytes >= _HASH_ASIDE_BYTES:
                self._hashing.append(self._hasher.submit(self._sha256.update, view))
                self._wait_for_hashes(_HASHES_BEHIND)
            else:
                self._sha256.update(view)
            self._file.write(view)
            self._bytes += view.nbytes
        return view.nbytes

    def _wait_for_hashes(self, leaving: int) -> None:
        while len(self._hashing) > leaving:
            self._hashing.popleft().result()

    def close(self) -> StoredFile:
        self._wait_for_hashes(0)
        if not self.closed:
            self._file.close()
            self.closed = True
        return {"bytes": self._bytes, "sha256": self._sha256.hexdigest()}

    def abort(self) -> None:
        self.closed = True
        with suppress(Exception):  # the fault that led here is the one to report
            if isinstance(self._file, _S3Upload):
                self._file.abort()
            else:
                self._file.close()
                self._location.remove()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        try:
            if error is None:
                self.close()
        finally:
            if not self.closed:
                self.abort()
