"""Where units run: on this machine's threads, or on a Dask cluster."""

from collections.abc import Callable
from concurrent.futures import Future
from typing import TYPE_CHECKING

from tokenmill.concurrency import Threads
from tokenmill.parts.tokenize import Outcome, UnitJob, tokenize_unit

if TYPE_CHECKING:
    from tokenmill.run.cluster import Cluster


class Workers:
    def __init__(self, units_at_once: int) -> None:
        self._units_at_once = units_at_once
        self.threads = Threads(units_at_once, "tokenmill-unit")
        self.cluster: Cluster | None = None

    def slots(self, local: bool) -> int:
        return self._units_at_once if local or self.cluster is None else self.cluster.slots

    def tokenize(
        self, job: UnitJob, need: int | None, at_least: int, advance: Callable[[int], None], local: bool
    ) -> Future[Outcome]:
        if local or self.cluster is None:
            return self.threads.submit(tokenize_unit, job, need, at_least, advance)
        return self.cluster.tokenize(job, need, at_least)

    def close(self) -> None:
        self.threads.shutdown(wait=False, cancel_futures=True)
        if self.cluster is not None:
            self.cluster.close()
