"""The one owner of what a run starts and must stop: its threads and processes, its cluster and its staging folder."""

import sys
from contextlib import ExitStack
from threading import Lock
from typing import TYPE_CHECKING, Self

from tokenmill.concurrency import STOP, Threads, Workers, setting
from tokenmill.errors import TokenmillError, TransientError
from tokenmill.plan.plan import Plan
from tokenmill.run.executors.machine import default_workers
from tokenmill.run.executors.processes import ProcessWorkers
from tokenmill.run.executors.workers import ThreadWorkers
from tokenmill.sources.origins.copies import forget_copies
from tokenmill.storage.location import Location
from tokenmill.storage.writing.staging import staging_folder
from tokenmill.tokenizer.encoder import release_encoders

if TYPE_CHECKING:
    from tokenmill.run.executors.cluster import Cluster

#: Units in flight beyond the cores, when they spend part of their time waiting for a network.
WAITING_UNITS = 3
REMOTE_LOOKUPS = 16
#: With less than this to read, starting processes costs more than Python's lock does.
PROCESS_BYTES = 48 << 20
#: A byte that goes through a template or the user's function holds that lock about this many times as long.
PYTHON_WEIGHT = 4
#: Other file systems may exist only in the caller's process, and an HTTP server with no ranges is downloaded once.
_PROCESS_PROTOCOLS = {"file", "s3", "s3a", "gs", "gcs", "az", "abfs", "hf", "hub"}


def _gains_by_processes(plan: Plan) -> bool:
    """One unit does not: it shares its batches among threads."""
    units = [unit for inputs in plan.sources.values() for unit in inputs.units]
    protocols = {plan.cache.protocol, *(Location(unit.files[0].url).protocol for unit in units)}
    to_read = 0
    for name, inputs in plan.sources.items():
        stored, budget = sum(unit.size for unit in inputs.units), plan.curriculum.budget(name)
        given = plan.recipe.sources[name]
        weight = PYTHON_WEIGHT if given.masked or given.map else 1
        to_read += weight * (stored if budget is None else min(stored, 2 * budget))
    return len(units) > 1 and to_read >= PROCESS_BYTES and protocols <= _PROCESS_PROTOCOLS and bool(sys.executable)


class Resources:
    """Each is started by the first step that asks for it, so that its cost and its faults are that step's."""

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
        self._in_processes, self._lanes = self._cores > 1 and _gains_by_processes(plan), 1 if local else 2
        self._refusal: TokenmillError | None = None
        self._staging: Location | None = None

    def _owned(self, workers: Workers) -> Workers:
        self._stack.callback(workers.shutdown, wait=False, cancel_futures=True)
        return workers

    def _connected(self, address: str) -> "Cluster":
        """A refusal stands for the steps that ask later. A cluster that was lost is sought again."""
        from tokenmill.run.executors.cluster import Cluster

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
                self._processes = ProcessWorkers(self._cores, self._lanes, (plan.tokenizer, plan.evaluation_sets))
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
        """And whether to cut the packing into jobs. One machine alone would fetch a remote part once for each."""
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
