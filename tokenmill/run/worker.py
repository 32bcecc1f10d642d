"""Run jobs in another process, and send back their results, progress and log."""

import fcntl
import gc
import io
import logging
import os
import pickle
import sys
import traceback
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection
from threading import Event, Lock
from typing import Any

from tokenmill.concurrency import LISTENER, STOP, Cores, Threads, in_background, setting, tell
from tokenmill.run.status import LogLine

log = logging.getLogger("tokenmill")


def packed_job(residents: Sequence[object], job: Callable[..., Any], arguments: tuple[Any, ...]) -> bytes:
    """Serialise a job.

    `residents` are large values that each worker has been sent once. The job refers to them by their place.
    """
    places = {id(resident): place for place, resident in enumerate(residents) if resident is not None}

    class Packer(pickle.Pickler):
        def persistent_id(self, value: Any) -> int | None:
            return places.get(id(value))

    Packer(sink := io.BytesIO(), pickle.HIGHEST_PROTOCOL).dump((job, arguments))
    return sink.getvalue()


class _Forwarder(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        tell(LogLine(record.levelno, record.getMessage()))


_forwarder = _Forwarder(logging.WARNING)


def run_packed(
    residents: Sequence[object], packed: bytes, cores: Cores, stop: Event, send: Callable[[object], object]
) -> Any:
    """Run a serialised job on a worker. What it tells and logs goes to `send`."""

    class Unpacker(pickle.Unpickler):
        def persistent_load(self, place: int) -> object:
            return residents[place]

    log.addHandler(_forwarder)
    job, arguments = Unpacker(io.BytesIO(packed)).load()
    with setting(STOP, stop), setting(LISTENER, send):
        return cores.run_job(job, *arguments)


def hear(news: object, logged: set[LogLine]) -> None:
    """Pass on a job's news in the builder. What several workers log alike is logged once."""
    if not isinstance(news, LogLine):
        tell(news)
    elif news not in logged:
        logged.add(news)
        log.log(news.level, "%s", news.text)


#: Errors of these packages are sure to survive the way back.
_KNOWN = "builtins", "tokenmill"


class _Server:
    def __init__(self, own_cores: int, most_cores: int) -> None:
        self._own_cores, self._cores, self._sending = own_cores, Cores(own_cores, most_cores), Lock()
        self._residents: Any = None

    def _send(self, connection: Connection, kind: str, content: object) -> None:
        with self._sending:
            connection.send((kind, content))

    def _run(self, connection: Connection, packed: bytes, stop: Event) -> None:
        try:
            result = run_packed(self._residents, packed, self._cores, stop, partial(self._send, connection, "news"))
            self._send(connection, "result", result)
        except BaseException as error:
            error.add_note(text := traceback.format_exc())
            self._send(connection, "error", error if type(error).__module__.startswith(_KNOWN) else RuntimeError(text))

    def serve(self, connection: Connection) -> None:
        thread, stop = Threads(1), Event()
        with suppress(EOFError, OSError):
            while True:
                match connection.recv():
                    case "residents", (residents, settings):
                        self._residents = self._residents or residents
                        if settings:  # what a program has told fsspec, such as an endpoint
                            import fsspec

                            fsspec.config.conf.update(settings)
                    case "job", packed:
                        self._cores.count, stop = self._own_cores, Event()
                        thread.submit(self._run, connection, packed, stop)
                    case "cores", count:
                        self._cores.count = count
                    case "stop", _:
                        stop.set()
        os._exit(0)


def _end_with_builder() -> None:
    """Have the kernel end this process when its input closes. No thread can, while a `map` holds Python's lock."""
    fcntl.fcntl(0, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(0, fcntl.F_SETFL, os.O_ASYNC | os.O_NONBLOCK)


def main(own_cores: int, most_cores: int, *descriptors: int) -> None:
    _end_with_builder()
    sys.stdout = sys.stderr
    gc.set_threshold(50_000)  # imports and JSON rows make many objects and no garbage
    server = _Server(own_cores, most_cores)
    first, *others = (partial(server.serve, Connection(each)) for each in descriptors)
    import tokenmill.parts.tokenize  # noqa: F401  # on one thread, before any lane unpacks a job

    for serve in others:
        in_background(serve)
    first()


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
