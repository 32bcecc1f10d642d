"""Run units and shards on a Dask cluster. Tokens travel through the shared cache, never the scheduler."""

import hashlib
import logging
import uuid
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

import tokenmill
from tokenmill.errors import TokenmillError, TransientError, raise_together
from tokenmill.parts.tokenize import Outcome, UnitJob, tokenize_unit
from tokenmill.plan.preflight import probe_name
from tokenmill.sources.origins.hub import STREAMED
from tokenmill.sources.origins.stored import check_unchanged, open_bytes
from tokenmill.sources.units import InputFile
from tokenmill.storage.location import Location
from tokenmill.storage.retry import describe
from tokenmill.tokenizer.resolve import Tokenizer

try:
    import distributed
except ImportError:
    raise TokenmillError("--dask needs Dask. Install tokenmill with its dask extra: pip install '.[dask]'.") from None

T = TypeVar("T")
log = logging.getLogger("tokenmill")

CONNECT_SECONDS = 15
WORKER_WAIT_SECONDS = 60


@cache
def version() -> str:
    """The release and a hash of its code, since two checkouts can share a version number."""
    import tokenizers

    root = Path(tokenmill.__file__).parent
    code = hashlib.sha256(b"".join(path.read_bytes() for path in sorted(root.rglob("*.py")))).hexdigest()[:8]
    return f"tokenmill {tokenmill.__version__} (code {code}) on tokenizers {tokenizers.__version__.partition('.')[0]}.x"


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


class _Shared(distributed.WorkerPlugin):  # type: ignore[misc]
    """Brings the tokenizer to each worker once, also to one that joins later."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer, self.version = tokenizer, version()


def _on_worker(shared: str, function: Callable[..., T], *arguments: Any) -> T:
    worker: Any = distributed.get_worker()
    if version() != worker.plugins[shared].version:
        raise TokenmillError(f"the Dask worker {worker.address} has {version()}. Install the same on every machine.")
    return function(*arguments)


def _tokenize(shared: str, job: UnitJob, need: int | None, at_least: int) -> Outcome:
    worker: Any = distributed.get_worker()
    job = replace(job, tokenizer=worker.plugins[shared].tokenizer, threads=worker.state.nthreads)
    return tokenize_unit(job, need, at_least)


class Cluster:
    def __init__(self, address: str, tokenizer: Tokenizer, cache: Location, files: Sequence[InputFile]) -> None:
        """Checks that every worker has this tokenmill, and reaches the cache and `files`."""
        self._name = f"tokenmill-{uuid.uuid4().hex}"
        try:
            self._client = distributed.Client(address, timeout=CONNECT_SECONDS, set_as_default=False)
        except (OSError, ValueError):
            raise TokenmillError(
                f"cannot reach the Dask scheduler at {address}. Start it, or leave out --dask."
            ) from None
        try:
            self._check(address, cache, files)
            self._client.register_plugin(_Shared(tokenizer), name=self._name)
        except BaseException:
            self._client.close()
            raise
        self.slots = sum(self._client.nthreads().values())
        self._executor = self._client.get_executor(pure=False)

    def _check(self, address: str, cache: Location, files: Sequence[InputFile]) -> None:
        try:
            self._client.wait_for_workers(1, timeout=WORKER_WAIT_SECONDS)
        except TimeoutError:
            raise TokenmillError(
                f"the Dask cluster at {address} has no worker. Start one: dask worker {address}"
            ) from None
        probe = cache / probe_name()
        probe.write(b"tokenmill")
        try:
            found = self._without_tokenmill() or self._client.run(_problems_here, version(), probe, files)
        finally:
            probe.remove()
        problems = [f"the worker {worker} {problem}" for worker, each in found.items() for problem in each]
        raise_together(problems, f"the Dask cluster at {address}")

    def _without_tokenmill(self) -> dict[str, list[str]]:
        """Asked with the standard library alone: such a worker could not even unpack our question."""
        from importlib.util import find_spec

        found = self._client.run(find_spec, "tokenmill")
        return {
            worker: ["does not have tokenmill. Install it there."] for worker, spec in found.items() if spec is None
        }

    def sees(self, folder: Location) -> bool:
        """Whether every worker can write where this machine will look."""
        probe = folder / probe_name()
        probe.write(b"tokenmill")
        try:
            return not any(self._client.run(_problems_here, version(), probe, []).values())
        finally:
            probe.remove()

    def submit(self, function: Callable[..., T], *arguments: Any) -> Future[T]:
        inner = self._executor.submit(_on_worker, self._name, function, *arguments)
        outer: Future[T] = Future()

        def relay(done: Future[T]) -> None:
            if not outer.set_running_or_notify_cancel():
                return
            error = TransientError("Dask cancelled a task") if done.cancelled() else done.exception()
            if isinstance(error, distributed.KilledWorker | distributed.CancelledError | OSError):
                error = TransientError(f"the Dask cluster lost a task: {describe(error)}. Check its workers' memory.")
            if error is None:
                outer.set_result(done.result())
            else:
                outer.set_exception(error)

        inner.add_done_callback(relay)
        outer.add_done_callback(lambda _: inner.cancel())
        return outer

    def tokenize(self, job: UnitJob, need: int | None, at_least: int) -> Future[Outcome]:
        return self.submit(
            _tokenize, self._name, replace(job, tokenizer=replace(job.tokenizer, data=b"")), need, at_least
        )

    def close(self) -> None:
        self._executor.shutdown(wait=False)
        with suppress(Exception):  # the scheduler may be gone
            self._client.unregister_worker_plugin(self._name)
        self._client.close(timeout=2)
