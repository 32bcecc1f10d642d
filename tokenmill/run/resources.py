"""Own what a run starts and must stop: its threads and processes, its cluster and its staging folder."""

import sys
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import ExitStack
from threading import Lock
from typing import TYPE_CHECKING, Any, Self, TypeVar

from tokenmill.concurrency import STOP, Cores, Threads, Workers, setting
from tokenmill.errors import TokenmillError, TransientError
from tokenmill.inputs.stored import forget_copies
from tokenmill.machine import usable_cores, usable_memory
from tokenmill.plan.plan import Plan
from tokenmill.run.processes import ProcessWorkers
from tokenmill.storage.location import Location
from tokenmill.storage.staging import staging_folder
from tokenmill.tokenizer.encoder import release_encoders

if TYPE_CHECKING:
    from tokenmill.run.cluster import Cluster


#: What docs/building.md states, and the benchmarks hold against.
WORKER_BYTES = 500 * 10**6
BUILDER_BYTES = 300 * 10**6


def default_workers() -> int:
    return max(min(usable_cores(), (usable_memory() - BUILDER_BYTES) // WORKER_BYTES), 1)


R = TypeVar("R")


class ThreadWorkers(Workers):
    def __init__(self, cores: int, waiting: int) -> None:
        """Start the threads.

        `waiting` more jobs than cores may be under way, where they spend part of their time on a network.
        """
        self.slots = cores + waiting
        self._threads, self._cores = Threads(self.slots, "tokenmill-job"), Cores(cores)

    def submit(self, fn: Callable[..., R], /, *args: Any, **kwargs: Any) -> "Future[R]":
        return self._threads.submit(self._cores.run_job, fn, *args)

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        for pool in (self._threads, self._cores):
            pool.shutdown(wait, cancel_futures=cancel_futures)


#: Units in flight beyond the cores, when they spend part of their time waiting for a network.
WAITING_UNITS = 3
REMOTE_LOOKUPS = 16
#: With less than this to read, starting processes costs more than Python's lock does.
PROCESS_BYTES = 48 << 20
#: A byte that goes through a template or a function, or is a page's, holds that lock so many times as long.
PYTHON_WEIGHT = 4
PAGE_WEIGHT = 16
#: Arrow reads these outside that lock. So several threads can share a process, and load the tokenizer once.
_NATIVE_FORMATS = {"parquet", "arrow", "jsonl", "tokens"}
THREADS_PER_PROCESS = 4
#: Other file systems may exist only in the caller's process, and an HTTP server with no ranges is downloaded once.
_PROCESS_PROTOCOLS = {"file", "s3", "s3a", "gs", "gcs", "az", "abfs", "hf", "hub"}


def _can_use_processes(plan: Plan) -> bool:
    units = (unit for inputs in plan.sources.values() for unit in inputs.units)
    protocols = {plan.cache.protocol, *(Location(unit.files[0].url).protocol for unit in units)}
    return protocols <= _PROCESS_PROTOCOLS and bool(sys.executable)


def _threads_each(plan: Plan) -> int:
    """Return how many threads can share a process without waiting for Python's lock."""
    formats = {each for inputs in plan.sources.values() for each in inputs.formats}
    in_python = any(plan.recipe.sources[name].runs_python or plan.extracts(name) for name in plan.sources)
    return 1 if in_python or not formats <= _NATIVE_FORMATS else THREADS_PER_PROCESS


def _gains_by_processes(plan: Plan) -> bool:
    """Tell whether there is enough to read to pay for processes. One unit shares its batches among threads."""
    to_read = 0
    for name, inputs in plan.sources.items():
        stored, budget = sum(unit.size for unit in inputs.units), plan.curriculum.budget(name)
        weight = PAGE_WEIGHT if plan.extracts(name) else PYTHON_WEIGHT if plan.recipe.sources[name].runs_python else 1
        to_read += weight * (stored if budget is None else min(stored, 2 * budget))
    return sum(len(inputs.units) for inputs in plan.sources.values()) > 1 and to_read >= PROCESS_BYTES


class Resources:
    """A run's pools.

    Each is started by the first step that asks for it, so that its cost and faults are that step's.
    """

    def __init__(self, plan: Plan) -> None:
        self._plan, self._stack, self._lock = plan, ExitStack(), Lock()
        self._cores = plan.options.workers or default_workers()
        files = [inputs.units[0].files[0] for inputs in plan.sources.values() if inputs.units]
        local = plan.cache.is_local and all(Location(file.url).is_local for file in files)
        self._threads = self._owned(ThreadWorkers(self._cores, 0 if local else WAITING_UNITS))
        #: For reading the cache, which must not wait behind the tokenizing of other sources.
        self.lookups = Threads(self._cores if plan.cache.is_local else REMOTE_LOOKUPS, "tokenmill-lookup")
        self._stack.callback(self.lookups.shutdown, wait=False, cancel_futures=True)
        self._stack.callback(forget_copies)
        self._cluster: Cluster | None = None
        self._processes: ProcessWorkers | None = None
        self._lanes = 1 if local else 2
        # Only a process can be stopped while a `map` is stuck, and only its crash leaves anyone to report it.
        has_code = any(plan.recipe.sources[name].runs_user_code for name in plan.sources)
        self._threads_each = min(_threads_each(plan), self._cores)
        gains = self._cores > self._threads_each and _gains_by_processes(plan)
        self._in_processes = _can_use_processes(plan) and (has_code or gains)
        self._refusal: TokenmillError | None = None
        self._staging: Location | None = None

    def _owned(self, workers: Workers) -> Workers:
        self._stack.callback(workers.shutdown, wait=False, cancel_futures=True)
        return workers

    def _connected(self, address: str) -> "Cluster":
        """Connect to the cluster.

        A refusal stands for the steps that ask later. A cluster that was lost is sought again.
        """
        from tokenmill.run.cluster import Cluster

        plan = self._plan
        with self._lock:
            if self._refusal:
                raise self._refusal
            if self._cluster is None or self._cluster.lost:
                sent = [inputs for name, inputs in plan.sources.items() if not plan.recipe.sources[name].local]
                files = [units[0].files[0] for each in sent for units in (each.units, each.validation_units) if units]
                try:
                    self._cluster = Cluster(address, (plan.tokenizer, plan.evaluation_sets), plan.cache, files)
                except TokenmillError as error:
                    self._refusal = None if isinstance(error, TransientError) else error
                    raise
                self._owned(self._cluster)
            return self._cluster

    def for_units(self, source: str) -> Workers:
        plan = self._plan
        if plan.options.dask and not plan.recipe.sources[source].local:
            return self._connected(plan.options.dask)
        with self._lock:
            if self._in_processes and self._processes is None:
                residents = plan.tokenizer, plan.evaluation_sets
                self._processes = ProcessWorkers(self._cores, self._threads_each, self._lanes, residents)
                self._stack.callback(self._processes.shutdown, cancel_futures=True)
            return self._processes or self._threads

    def release_encoders(self) -> None:
        """Give their memory to the packing. A later unit loads them again."""
        with self._lock:
            processes, self._processes = self._processes, None
        if processes:
            processes.shutdown(wait=False, cancel_futures=True)
        release_encoders()

    def for_shards(self) -> tuple[Workers, bool]:
        """Return the workers that pack, and whether to cut the packing into jobs.

        One machine alone would fetch a remote part once for each.
        """
        plan = self._plan
        if not plan.recipe.shard_tokens:
            return self._threads, False
        if plan.options.dask and (cluster := self._connected(plan.options.dask)).sees(self.staging()):
            return cluster, True
        return self._threads, plan.cache.is_local

    def staging(self) -> Location:
        with self._lock:
            if self._staging is None:
                self._staging = self._stack.enter_context(staging_folder(self._plan.output.root))
            return self._staging

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with setting(STOP, None):  # a build that was stopped still tidies up
            self._stack.close()
