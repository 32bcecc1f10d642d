"""The one owner of what a run starts and must stop: its threads, its cluster and its staging folder."""

from contextlib import ExitStack
from threading import Lock
from typing import TYPE_CHECKING, Self

from tokenmill.concurrency import STOP, Threads, Workers, cores, setting
from tokenmill.errors import TokenmillError, TransientError
from tokenmill.plan.plan import Plan
from tokenmill.run.workers import ThreadWorkers
from tokenmill.sources.origins.copies import forget_copies
from tokenmill.storage.location import Location
from tokenmill.storage.staging import staging_folder

if TYPE_CHECKING:
    from tokenmill.run.cluster import Cluster

#: Units in flight beyond the cores, when they spend part of their time waiting for a network.
WAITING_UNITS = 3
REMOTE_LOOKUPS = 16


class Resources:
    """Each is started by the first step that asks for it, so that its cost and its faults are that step's."""

    def __init__(self, plan: Plan) -> None:
        self._plan, self._stack, self._lock = plan, ExitStack(), Lock()
        self._cores = plan.options.workers or cores()
        files = [inputs.units[0].files[0] for inputs in plan.sources.values() if inputs.units]
        local = plan.cache.is_local and all(Location(file.url).is_local for file in files)
        self._threads = self._owned(ThreadWorkers(self._cores, 0 if local else WAITING_UNITS))
        #: For reading the cache, which must not wait behind the tokenizing of other sources.
        self.lookups = Threads(self._cores if plan.cache.is_local else REMOTE_LOOKUPS, "tokenmill-lookup")
        self._stack.callback(self.lookups.shutdown, wait=False, cancel_futures=True)
        self._stack.callback(forget_copies)
        self._cluster: Cluster | None = None
        self._refusal: TokenmillError | None = None
        self._staging: Location | None = None

    def _owned(self, workers: Workers) -> Workers:
        self._stack.callback(workers.shutdown, wait=False, cancel_futures=True)
        return workers

    def _connected(self, address: str) -> "Cluster":
        """A refusal stands for the steps that ask later. A cluster that was lost is sought again."""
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
        address = self._plan.options.dask
        return self._connected(address) if address and not self._plan.recipe.sources[source].local else self._threads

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
