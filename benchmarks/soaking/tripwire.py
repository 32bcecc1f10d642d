"""Hold a build at a chosen step: a change to a file, or a request to S3. The soak strikes, then says how to go on."""

import errno
import os
import resource
import sys
import threading
from collections import Counter
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

from tests.support.proxy import FaultProxy, Reply, Request, s3_error

#: Steps are counted from the start of a build, from its first at the lock, and from its first change to the manifest.
ANCHORS = "start", "lock", "mark"
S3_ERRORS = {"InternalError": 500, "SlowDown": 503, "RequestTimeout": 400}


class Moment(NamedTuple):
    anchor: str
    steps: int


class Tripwire:
    def __init__(self, line: Connection) -> None:
        self._line, self._lock = line, threading.Lock()
        self.arm(None)

    def arm(self, moment: Moment | None) -> None:
        self._moment, self.full = moment, False
        self.steps: Counter[str] = Counter()

    def step(self, path: str, changes: bool) -> str:
        """How to go on. At the moment, this waits to be told."""
        with self._lock:
            begun = {"start": True, "lock": "/.lock-" in path, "mark": changes and path.endswith("/manifest.json")}
            self.steps.update(anchor for anchor in ANCHORS if begun[anchor] or self.steps[anchor])
            if self._moment is None or self.steps[self._moment.anchor] <= self._moment.steps:
                return "go"
            self._moment = None
        self._line.send(path)
        how = self._line.recv()
        self.full = how == "full"
        return how


def watch_files(folder: str, wire: Tripwire) -> None:
    """Python announces each of these calls before it makes it, so the product runs unchanged."""

    def audit(event: str, arguments: tuple[Any, ...]) -> None:
        if event not in ("open", "os.mkdir", "os.remove", "os.rename", "os.rmdir"):
            return
        path = str(arguments[1 if event == "os.rename" else 0])
        if not path.startswith(folder) or (event == "open" and not arguments[2] & (os.O_WRONLY | os.O_RDWR)):
            return
        if wire.step(path, changes=True) == "short":  # writes stop halfway through a file, as on a disk that fills
            resource.setrlimit(resource.RLIMIT_FSIZE, (300, 300))
        if wire.full and event in ("open", "os.mkdir"):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), path)

    sys.addaudithook(audit)


class WatchedProxy(FaultProxy):
    def __init__(self, upstream_port: int, wire: Tripwire) -> None:
        super().__init__(upstream_port)
        self.answer, self._wire = self._answer, wire
        self.under_way: set[int] = set()

    def _answer(self, request: Request) -> Reply | None:
        self.under_way.add(id(request))
        try:
            return self._misbehave(request, self._wire.step(request.path, changes=request.method == "PUT"))
        finally:
            self.under_way.discard(id(request))

    def _misbehave(self, request: Request, how: str) -> Reply | None:
        if self._wire.full and request.method == "PUT":
            return s3_error(507, "InsufficientStorage")
        if how in S3_ERRORS and request.method != "HEAD":
            return s3_error(S3_ERRORS[how], how)
        if how in S3_ERRORS:
            return Reply(503)
        if how in ("drop the reply", "repeat"):
            request.forward()
        return None if how.startswith("drop") else request.forward()
