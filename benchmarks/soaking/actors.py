"""The processes that faults happen to: builders, and Dask's scheduler and worker. All come from one fork server."""

import asyncio
import multiprocessing
import os
import signal
import time
import traceback
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from importlib import import_module
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

import psutil

import tokenmill
from soaking.guards import GUARDS, scale_down
from soaking.tripwire import Moment, Tripwire, watch_files
from tokenmill.run import resources

#: Nothing here should take a tenth of this.
PATIENCE_SECONDS = 120

_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload(["soaking.warm"])


@dataclass(frozen=True)
class Surroundings:
    folder: str  # changes to files below it are steps
    environment: dict[str, str]
    without: str | None
    in_processes: bool  # however little there is to read


class Outcome(NamedTuple):
    kind: str  # built, refused, interrupted, crashed or killed
    message: str = ""
    steps: Counter[str] | None = None


class Actor:
    def __init__(self, role: Callable[..., None], surroundings: Surroundings, *arguments: Any) -> None:
        self.orders, orders = _FORKS.Pipe()
        self.line, line = _FORKS.Pipe()
        self._process = _FORKS.Process(target=_enter, args=(role, surroundings, orders, line, *arguments))
        self._process.start()
        orders.close()
        line.close()
        self.alive = True

    def children(self) -> list[psutil.Process]:
        return psutil.Process(self._process.pid).children()

    def signal(self, number: int) -> None:
        os.kill(self._process.pid, number)

    def kill(self) -> None:
        if self.alive:
            self.alive = False
            self._process.kill()
            self._process.join()

    def reply(self) -> Any:
        if not self.orders.poll(PATIENCE_SECONDS):
            raise TimeoutError(f"a process has said nothing for {PATIENCE_SECONDS} s")
        return self.orders.recv()

    def ask(self, *order: Any) -> Any:
        self.orders.send(order)
        return self.reply()


def share_paths() -> None:
    """The fork server finds its modules by the environment alone."""
    here = Path(__file__).resolve()
    os.environ["PYTHONPATH"] = os.pathsep.join([str(here.parents[1]), str(here.parents[2])])


def _enter(
    role: Callable[..., None], surroundings: Surroundings, orders: Connection, line: Connection, *rest: Any
) -> None:
    import_module("soaking.warm")  # the fork server would hide a failure to
    os.environ.update(surroundings.environment)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    scale_down()
    if surroundings.in_processes:
        resources._gains_by_processes = lambda plan: True
        resources.THREADS_PER_PROCESS = 1
    if surroundings.without:
        GUARDS[surroundings.without]()
    wire = Tripwire(line)
    watch_files(surroundings.folder, wire)
    with suppress(EOFError, OSError, KeyboardInterrupt):  # the soak is over
        role(orders, wire, *rest)
    os._exit(0)


def builder(orders: Connection, wire: Tripwire) -> None:
    while True:
        recipe, options, moment = orders.recv()
        wire.arm(moment)
        try:
            tokenmill.build(recipe, direct=True, **options)
            outcome = Outcome("built", steps=wire.steps)
        except tokenmill.TokenmillError as error:
            outcome = Outcome("refused", str(error))
        except KeyboardInterrupt:
            outcome = Outcome("interrupted")
        except Exception:
            outcome = Outcome("crashed", traceback.format_exc())
        orders.send(outcome)


def scheduler(orders: Connection, wire: Tripwire) -> None:
    from distributed import Scheduler

    async def serve() -> None:
        async with Scheduler(host="127.0.0.1", port=0, dashboard=False, dashboard_address="127.0.0.1:0") as running:
            orders.send(running.address)
            await asyncio.to_thread(orders.poll, None)

    asyncio.run(serve())


def worker(orders: Connection, wire: Tripwire, address: str, folder: str) -> None:
    from distributed import Worker

    def obey(running: Any) -> None:
        """Each order is a moment to wait for, and is answered once no task is running."""
        while True:
            moment: Moment | None = orders.recv()[0]
            wire.arm(None)
            while running.state.executing_count or running.state.ready:
                time.sleep(0.01)
            wire.arm(moment)
            orders.send(True)

    async def serve() -> None:
        options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "local_directory": folder}
        async with Worker(address, nthreads=2, memory_limit=0, **options) as running:
            await asyncio.to_thread(obey, running)

    asyncio.run(serve())
