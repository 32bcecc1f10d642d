"""Threads that can be told to stop, and an ordered map with bounded read-ahead."""

import os
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Executor, Future, ThreadPoolExecutor, wait
from contextvars import ContextVar, copy_context
from threading import Event
from typing import Any, TypeVar

T = TypeVar("T")
R = TypeVar("R")

#: Work in this context ends soon after the event is set. Python cannot interrupt a thread in any other way.
STOP: ContextVar[Event | None] = ContextVar("stop", default=None)


class Stopped(Exception):
    """The work is no longer wanted."""


def check_stop() -> None:
    if (event := STOP.get()) is not None and event.is_set():
        raise Stopped("the build was stopped")


def pause(seconds: float) -> None:
    if (event := STOP.get()) is None:
        time.sleep(seconds)
    else:
        event.wait(seconds)
    check_stop()


def result_of(future: "Future[R]") -> R:
    """Wait for a future, but not past a stop."""
    while not wait([future], timeout=0.1).done:
        check_stop()
    return future.result()


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class Threads(ThreadPoolExecutor):
    """A pool whose work inherits the submitter's context, and so its stop event."""

    def submit(self, fn: Callable[..., R], /, *args: Any, **kwargs: Any) -> "Future[R]":
        return super().submit(copy_context().run, fn, *args, **kwargs)

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self.shutdown(wait=kind is None, cancel_futures=True)


def ordered_map(
    executor: Executor, function: Callable[[T], R], items: Iterable[T], ahead: int
) -> Generator[R, None, None]:
    """Like `executor.map`, with at most `ahead` items in hand.

    An error from `items` is raised in its turn, so that read-ahead never changes what the caller sees.
    """
    pending: deque[Future[R]] = deque()
    failure = None
    source = iter(items)
    try:
        while True:
            check_stop()
            try:
                item = next(source)
            except StopIteration:
                break
            except Exception as error:
                failure = error
                break
            pending.append(executor.submit(function, item))
            while pending and (len(pending) >= ahead or pending[0].done()):
                yield result_of(pending.popleft())
        while pending:
            yield result_of(pending.popleft())
        if failure is not None:
            raise failure
    finally:
        for future in pending:
            future.cancel()


def in_parallel(function: Callable[[T], R], items: Iterable[T], at_once: int = 16) -> list[R]:
    """For requests, whose time is spent waiting."""
    with Threads(at_once) as threads:
        return list(ordered_map(threads, function, items, 2 * at_once))
