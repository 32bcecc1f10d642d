"""Workers in processes of their own, so that Python's lock is no limit on the cores.

The standard pool would import the caller's script again, and could neither stop a job nor hear how it is getting on.
"""

import logging
import os
import select
import signal
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from math import ceil
from multiprocessing.connection import Connection, Pipe
from threading import Lock
from typing import Any, TypeVar

import psutil

from tokenmill.concurrency import STOP, Stopped, Threads, Workers, check_stop
from tokenmill.errors import TokenmillError, TransientError
from tokenmill.run.status import LogLine
from tokenmill.run.worker import hear, packed_job

R = TypeVar("R")
log = logging.getLogger("tokenmill")

#: A job that has run this long is lent the cores that have none. A helper must first load an encoder of its own.
LENDING_SECONDS = 1.5
SILENT_SECONDS = 20.0
#: One thread's buffers are freed and asked for again with every batch, and each fresh page costs a fault.
_TUNING = {
    "OPENBLAS_NUM_THREADS": "1",
    "RAYON_NUM_THREADS": "1",
    "ARROW_DEFAULT_MEMORY_POOL": "system",
    "MALLOC_ARENA_MAX": "1",
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(64 << 20),
}


def _how(code: int) -> str:
    return f"with status {code}" if code >= 0 else f"by signal {-code} ({signal.strsignal(-code)})"


class _Lane:
    """Carries one job at a time to a process."""

    def __init__(self, process: "subprocess.Popen[bytes]", connection: Connection) -> None:
        self.process, self.connection, self.greeted = process, connection, False
        self.readable = select.poll()  # the connection's own `poll` makes a selector each time, under Python's lock
        self.readable.register(connection, select.POLLIN)


class ProcessWorkers(Workers):
    def __init__(self, cores: int, threads: int, lanes: int, residents: Sequence[object]) -> None:
        """Share the cores among processes of `threads` each, which start when a job finds the others full.

        Each thread takes `lanes` jobs at once.
        """
        self._cores, self._threads_each, self._lanes_each, self._residents = cores, threads, threads * lanes, residents
        self.slots, self._most_processes = cores * lanes, ceil(cores / threads)
        self._threads, self._lock = Threads(self.slots, "tokenmill-lane"), Lock()
        self._lanes: list[_Lane] = []
        self._busy: set[_Lane] = set()
        self._logged: set[LogLine] = set()
        self._closed = False

    def _start_process(self) -> None:
        ours, theirs = zip(*(Pipe() for _ in range(self._lanes_each)), strict=True)
        descriptors = [each.fileno() for each in theirs]
        numbers = self._threads_each, self._cores, *descriptors
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", "tokenmill.run.worker", *map(str, numbers)],
            stdin=subprocess.PIPE,  # which closes when the builder ends, and so ends the worker
            stdout=2,  # what a `map` prints must not reach the output of --json
            pass_fds=descriptors,
            env=_TUNING | dict(os.environ) | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
            process_group=0,  # Ctrl-C is the builder's to handle
        )
        for each in theirs:
            each.close()
        self._lanes += [_Lane(process, connection) for connection in ours]

    def _take_lane(self) -> _Lane:
        with self._lock:
            if self._closed:
                raise Stopped("the build was stopped")
            self._lanes = [lane for lane in self._lanes if lane.process.poll() is None]
            jobs, processes = Counter(lane.process for lane in self._busy), {lane.process for lane in self._lanes}
            if len(processes) < self._most_processes and all(jobs[each] >= self._threads_each for each in processes):
                self._start_process()
            lane = min((each for each in self._lanes if each not in self._busy), key=lambda each: jobs[each.process])
            self._busy.add(lane)
            return lane

    def _share(self) -> int:
        with self._lock:
            return max(self._cores // len({lane.process for lane in self._busy}), self._threads_each)

    def _see_through(self, lane: _Lane, packed: bytes, subject: object) -> tuple[bool, Any]:
        connection, stop = lane.connection, STOP.get()
        if not lane.greeted:
            settings = sys.modules["fsspec"].config.conf if "fsspec" in sys.modules else {}
            connection.send(("residents", (self._residents, settings)))
            lane.greeted = True
        connection.send(("job", packed))
        lending_from, cores = time.monotonic() + LENDING_SECONDS, self._threads_each
        heard, patience = time.monotonic(), SILENT_SECONDS
        while True:
            if (silence := time.monotonic() - heard) > patience:
                state = psutil.Process(lane.process.pid).status().replace("stopped", "suspended")
                log.warning(
                    "Waiting for process %d (%s), silent for %.0f s on %s.", lane.process.pid, state, silence, subject
                )
                patience *= 4
            if lane.readable.poll(100):
                heard = time.monotonic()
                kind, content = connection.recv()
                if kind != "news":
                    return kind == "result", content
                hear(content, self._logged)
            if stop and stop.is_set():
                connection.send(("stop", None))
                stop = None
            if time.monotonic() > lending_from and (share := self._share()) != cores:
                connection.send(("cores", cores := share))

    def _run(self, packed: bytes, subject: object) -> Any:
        check_stop()
        lane = self._take_lane()
        try:
            succeeded, outcome = self._see_through(lane, packed, subject)
        except (EOFError, OSError):
            lane.process.kill()
            code = lane.process.wait()
            check_stop()
            ended = f"a worker process ended {_how(code)} while it worked on {subject}."
            if code in (-signal.SIGKILL, -signal.SIGTERM):
                raise TransientError(f"{ended} If it ran out of memory, lower --workers.") from None
            raise TokenmillError(ended) from None
        finally:
            with self._lock:
                self._busy.remove(lane)
        if not succeeded:
            raise outcome
        return outcome

    def submit(self, fn: Callable[..., R], /, *args: Any, **kwargs: Any) -> "Future[R]":
        return self._threads.submit(self._run, packed_job(self._residents, fn, args), args[0] if args else fn)

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Kill the processes.

        A process may be killed at any moment without harm, and that is far quicker than its own exit.
        """
        with self._lock:
            self._closed = True
        self._threads.shutdown(wait=False, cancel_futures=cancel_futures)
        for lane in self._lanes:
            lane.process.kill()
        for lane in self._lanes if wait else ():
            lane.process.wait()
