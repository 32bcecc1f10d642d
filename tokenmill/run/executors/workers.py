"""Workers on this process's own threads."""

from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

from tokenmill.concurrency import Cores, Threads, Workers

R = TypeVar("R")


class ThreadWorkers(Workers):
    def __init__(self, cores: int, waiting: int) -> None:
        """`waiting` more jobs than cores may be under way, where they spend part of their time on a network."""
        self.slots = cores + waiting
        self._threads, self._cores = Threads(self.slots, "tokenmill-job"), Cores(cores)

    def submit(self, fn: Callable[..., R], /, *args: Any, **kwargs: Any) -> "Future[R]":
        return self._threads.submit(self._cores.run_job, fn, *args)

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        for pool in (self._threads, self._cores):
            pool.shutdown(wait, cancel_futures=cancel_futures)
