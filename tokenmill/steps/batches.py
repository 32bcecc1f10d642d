"""Share the cores among the batches of however many units are running."""

import os
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Executor, Future
from functools import cache
from threading import Lock, Semaphore
from typing import Any, TypeVar

from tokenmill.concurrency import Threads, ordered_map

T = TypeVar("T")
R = TypeVar("R")


class _Cores(Executor):
    """With a unit for every core, each works on its own batches, which stay in its core's cache. With fewer, the
    spare cores help, so that one large file alone keeps them all busy."""

    def __init__(self, count: int) -> None:
        self._count, self._helpers = count, Threads(count, "tokenmill-batch")
        self._turns, self._lock = Semaphore(count), Lock()
        self._units = self._handed_over = 0

    def _change(self, units: int = 0, handed_over: int = 0) -> None:
        with self._lock:
            self._units += units
            self._handed_over += handed_over

    def _in_turn(self, function: Callable[..., R], *arguments: Any) -> R:
        with self._turns:
            return function(*arguments)

    def submit(self, fn: Callable[..., R], /, *args: Any, **kwargs: Any) -> "Future[R]":
        if self._handed_over < 2 * (self._count - self._units):
            self._change(handed_over=1)
            future = self._helpers.submit(self._in_turn, fn, *args)
            future.add_done_callback(lambda _: self._change(handed_over=-1))
            return future
        future = Future()
        try:
            future.set_result(self._in_turn(fn, *args))
        except Exception as error:
            future.set_exception(error)
        return future

    def of_unit(self, function: Callable[[T], R], batches: Iterable[T]) -> Generator[R, None, None]:
        self._change(units=1)
        try:
            yield from ordered_map(self, function, batches, 2 * self._count)
        finally:
            self._change(units=-1)


_cores = cache(_Cores)
os.register_at_fork(after_in_child=_cores.cache_clear)  # threads do not survive a fork


def map_batches(cores: int, function: Callable[[T], R], batches: Iterable[T]) -> Generator[R, None, None]:
    """`function` of each of one unit's batches, in order, with at most `cores` calls at once in the process."""
    return _cores(cores).of_unit(function, batches)
