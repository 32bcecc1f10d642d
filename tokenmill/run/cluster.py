"""Workers on a Dask cluster. Tokens travel through the shared cache, never the scheduler."""

import hashlib
import logging
import pickle
import sys
import time
import uuid
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, suppress
from contextvars import Context, copy_context
from functools import cache
from itertools import count
from pathlib import Path
from threading import Event
from typing import Any, TypeVar

from tokenmill.concurrency import SUBJECT, Cores, Workers, pause, setting, ticking
from tokenmill.errors import TokenmillError, TransientError, raise_together
from tokenmill.inputs.hub import STREAMED
from tokenmill.inputs.stored import check_unchanged, open_bytes
from tokenmill.inputs.units import InputFile
from tokenmill.plan.preflight import probe_name
from tokenmill.run.status import LogLine
from tokenmill.run.worker import hear, packed_job, run_packed
from tokenmill.storage.location import Location
from tokenmill.storage.retry import describe

try:
    import distributed
    from distributed.comm.core import CommClosedError
except ImportError:
    raise TokenmillError("--dask needs Dask. Install tokenmill with its dask extra: pip install '.[dask]'.") from None

T = TypeVar("T")
log = logging.getLogger("tokenmill")

CONNECT_SECONDS = 15
WORKER_WAIT_SECONDS = 60
#: A cluster that has lost every worker may be getting new ones from an autoscaler.
LOST_WORKERS_SECONDS = 600
WATCH_SECONDS = 2.0


def _no_worker(address: str) -> str:
    return f"the Dask cluster at {address} has no worker. Start one: dask worker {address}."


@cache
def version() -> str:
    """Return the release and a hash of its code, since two checkouts can share a version number."""
    import tokenizers

    package, root = sys.modules["tokenmill"], Path(__file__).parents[1]
    code = hashlib.sha256(b"".join(path.read_bytes() for path in sorted(root.rglob("*.py")))).hexdigest()[:8]
    return f"tokenmill {package.__version__} (code {code}) on tokenizers {tokenizers.__version__.partition('.')[0]}.x"


def _problems_here(expected: str, probe: Location, files: Sequence[InputFile]) -> list[str]:
    if version() != expected:
        return [f"has {version()}, and this machine has {expected}. Install the same on both."]
    problems = []
    try:
        probe.write(probe.read())
    except Exception as error:
        problems.append(
            f"cannot read and write the cache {probe.parent} ({describe(error)}). Set cache to storage that all "
            "machines share, and give the worker its credentials."
        )
    for file in files:
        try:
            check_unchanged(file)
            if file.format != STREAMED:
                with open_bytes(file, [(0, 1)]) as stored:
                    stored.read(1)
        except Exception as error:
            problems.append(
                f"cannot read {file.name} ({describe(error)}). Give it access, or set local: true on the source."
            )
    return problems


class _Residents(distributed.WorkerPlugin):  # type: ignore[misc]
    """Brings a build's large values to each worker once, also to one that joins later."""

    def __init__(self, values: Sequence[object]) -> None:
        self.values, self.version = values, version()

    def setup(self, worker: Any) -> None:
        self.cores, self.stop = Cores(worker.state.nthreads), Event()

    def teardown(self, worker: Any) -> None:
        self.stop.set()
        self.cores.shutdown(wait=False, cancel_futures=True)


def _on_worker(build: str, job: int, packed: bytes) -> Any:
    worker: Any = distributed.get_worker()
    residents = worker.plugins[build]
    if version() != residents.version:
        raise TokenmillError(f"the Dask worker {worker.address} has {version()}. Install the same on every machine.")

    def send(news: object) -> None:
        worker.log_event(build, (job, pickle.dumps(news)))

    return run_packed(residents.values, packed, residents.cores, residents.stop, send)


class Cluster(Workers):
    def __init__(self, address: str, residents: Sequence[object], cache: Location, files: Sequence[InputFile]) -> None:
        """Connect, and check that every worker has this tokenmill and reaches the cache and `files`."""
        self._name, self._address, self._residents = f"tokenmill-{uuid.uuid4().hex}", address, residents
        self._jobs: dict[int, tuple[Future[Any], Context]] = {}
        self._numbers, self._idle_since, self._stack = count(), 0.0, ExitStack()
        self._logged: set[LogLine] = set()
        self.lost = False
        try:
            self._client = distributed.Client(address, timeout=CONNECT_SECONDS, set_as_default=False)
        except (OSError, ValueError):
            raise TokenmillError(
                f"cannot reach the Dask scheduler at {address}. Start it, or leave out --dask."
            ) from None
        try:
            self._check(address, cache, files)
            self._client.register_plugin(_Residents(residents), name=self._name)
            self._client.subscribe_topic(self._name, self._hear)
        except BaseException as error:
            self._client.close()
            if isinstance(error, CommClosedError):
                raise self._lost_a_worker(error) from None
            raise
        self.slots = sum(self._client.nthreads().values())
        self._executor = self._client.get_executor(pure=False)
        with setting(SUBJECT, None):
            self._stack.enter_context(ticking(WATCH_SECONDS, self._watch, patience=0))

    def _lost_a_worker(self, error: BaseException) -> TransientError:
        return TransientError(f"lost a worker of the Dask cluster at {self._address}: {describe(error)}.")

    def _ask_workers(self, question: Callable[..., T], *arguments: Any) -> dict[str, T]:
        try:
            return self._client.run(question, *arguments)
        except OSError as error:
            raise self._lost_a_worker(error) from None

    def _check(self, address: str, cache: Location, files: Sequence[InputFile]) -> None:
        deadline = time.monotonic() + WORKER_WAIT_SECONDS
        if not self._client.nthreads():
            log.warning("%s Waiting up to %g s for one.", _no_worker(address), WORKER_WAIT_SECONDS)
        while not self._client.nthreads():
            if time.monotonic() > deadline:
                raise TokenmillError(_no_worker(address))
            pause(0.2)
        probe = cache / probe_name()
        probe.write(b"tokenmill")
        try:
            found = self._without_tokenmill() or self._ask_workers(_problems_here, version(), probe, files)
        finally:
            probe.remove()
        problems = [f"the worker {worker} {problem}" for worker, each in found.items() for problem in each]
        raise_together(problems, f"the Dask cluster at {address}")

    def _without_tokenmill(self) -> dict[str, list[str]]:
        """Find the workers that lack tokenmill.

        It asks with the standard library alone, since they could not unpack ours.
        """
        from importlib.util import find_spec

        found = self._ask_workers(find_spec, "tokenmill")
        return {
            worker: ["does not have tokenmill. Install it there."] for worker, spec in found.items() if spec is None
        }

    def sees(self, folder: Location) -> bool:
        """Tell whether every worker can write where this machine will look."""
        probe = folder / probe_name()
        probe.write(b"tokenmill")
        try:
            return not any(self._ask_workers(_problems_here, version(), probe, []).values())
        finally:
            probe.remove()

    def _hear(self, event: tuple[float, tuple[int, bytes]]) -> None:
        number, news = event[1]
        if job := self._jobs.get(number):
            job[1].copy().run(hear, pickle.loads(news), self._logged)

    def _settle(self, number: int, error: BaseException | None, result: Any = None) -> None:
        if (job := self._jobs.pop(number, None)) and job[0].set_running_or_notify_cancel():
            job[0].set_result(result) if error is None else job[0].set_exception(error)

    def _watch(self) -> None:
        """Notice a lost cluster.

        Dask itself would wait for a lost scheduler, or for a worker, for ever and without a word.
        """
        try:
            workers = self._client.status == "running" and self._client.nthreads()
        except Exception:  # its connections fail in many ways
            workers = False
        if workers is False:
            self.lost = True
            for number in list(self._jobs):
                self._settle(number, TransientError(f"lost the Dask scheduler at {self._address}."))
        elif workers or not self._jobs:
            self._idle_since = 0.0
        elif not self._idle_since:
            self._idle_since = time.monotonic()
            log.warning("%s Waiting up to %g s for one.", _no_worker(self._address), LOST_WORKERS_SECONDS)
        elif time.monotonic() - self._idle_since > LOST_WORKERS_SECONDS:
            for number in list(self._jobs):
                self._settle(number, TokenmillError(_no_worker(self._address)))

    def submit(self, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> "Future[T]":
        number, outer = next(self._numbers), Future[T]()
        packed = packed_job(self._residents, fn, args)
        try:
            inner = self._executor.submit(_on_worker, self._name, number, packed)
        except Exception as error:  # a closed client raises the bare base class
            self.lost = True
            raise TransientError(f"lost the Dask scheduler at {self._address}: {describe(error)}.") from None
        self._jobs[number] = outer, copy_context()

        def relay(done: Future[T]) -> None:
            if done.cancelled() or isinstance(done.exception(), distributed.CancelledError):
                self.lost |= not outer.cancelled()
                self._settle(number, TransientError(f"lost the Dask scheduler at {self._address}, or a task on it."))
            elif isinstance(error := done.exception(), distributed.KilledWorker):
                self._settle(number, TransientError(f"{describe(error)}. Check the Dask workers' memory."))
            else:
                self._settle(number, error, None if error else done.result())

        inner.add_done_callback(relay)
        outer.add_done_callback(lambda _: inner.cancel())
        return outer

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        self._stack.close()
        with suppress(Exception):  # the scheduler may be gone
            self._executor.shutdown(wait=False)
            if not self.lost:
                self._client.unregister_worker_plugin(self._name)
        with suppress(Exception):
            self._client.close(timeout=2)
