"""The child process behind `ProcessWorkers`. It ends when its connections close, however the builder ended."""

import gc
import os
import sys
import traceback
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection
from threading import Event, Lock
from typing import Any

from tokenmill.concurrency import Cores, Threads, in_background
from tokenmill.run.executors.remote import run_packed

#: Errors of these packages are sure to survive the way back.
_KNOWN = "builtins", "tokenmill"


class _Server:
    def __init__(self, most_cores: int) -> None:
        self._cores, self._sending = Cores(1, most_cores), Lock()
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
                        self._cores.count, stop = 1, Event()
                        thread.submit(self._run, connection, packed, stop)
                    case "cores", count:
                        self._cores.count = count
                    case "stop", _:
                        stop.set()
        os._exit(0)


def main(most_cores: int, *descriptors: int) -> None:
    gc.set_threshold(50_000)  # imports and JSON rows make many objects and no garbage
    server = _Server(most_cores)
    first, *others = (partial(server.serve, Connection(each)) for each in descriptors)
    import tokenmill.parts.tokenize  # noqa: F401  # on one thread, before any lane unpacks a job

    for serve in others:
        in_background(serve)
    first()


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
