"""Run steps side by side, with retries. This runner is `--direct`; Prefect's makes each call a task."""

import logging
from collections.abc import Callable, Mapping
from concurrent.futures import Future, wait
from contextlib import ExitStack
from threading import Event
from typing import Any, Self, TypeVar

from tokenmill.concurrency import STOP, SUBJECT, Threads, check_stop, pause, setting
from tokenmill.errors import TokenmillError, TransientError
from tokenmill.storage.retry import advice, describe

R = TypeVar("R")
log = logging.getLogger("tokenmill")

#: A step that fails for a passing reason is tried again after each of these pauses.
RETRY_SECONDS = [2.0, 10.0]
STEPS_AT_ONCE = 32
#: How long steps that were told to stop are waited for.
STOPPING_SECONDS = 2.5


def call_step(step: Callable[..., R], subject: str | None, arguments: tuple[Any, ...]) -> R:
    check_stop()
    try:
        with setting(SUBJECT, subject):
            return step(*arguments)
    except OSError as error:
        where = f" ({error.filename})" if error.filename else ""
        raise TokenmillError(f"{describe(error)}{where}.{advice(error)}") from None


def _raise_together(errors: list[BaseException]) -> None:
    ours = [error for error in errors if isinstance(error, TokenmillError)]
    if unexpected := [error for error in errors if error not in ours]:
        raise unexpected[0]
    if ours:
        raise ours[0].reworded("\n".join(dict.fromkeys(map(str, ours))))


class Runner:
    """Runs steps on threads. As a context, it gives the steps its `stop` event."""

    def __init__(self) -> None:
        self.stop, self._stack = Event(), ExitStack()
        self._threads = Threads(STEPS_AT_ONCE, "tokenmill-step")

    def __enter__(self) -> Self:
        self._stack.enter_context(setting(STOP, self.stop))
        self._stack.callback(self._threads.shutdown, wait=False, cancel_futures=True)
        return self

    def __exit__(self, *_: object) -> None:
        self.stop.set()
        self._stack.close()

    def _start(self, step: Callable[..., R], name: str | None, arguments: tuple[Any, ...]) -> "Future[R]":
        def with_retries() -> R:
            for seconds in RETRY_SECONDS:
                try:
                    return call_step(step, name, arguments)
                except TransientError as error:
                    log.warning("%s Starting the step again in %g s.", error, seconds)
                pause(seconds)
            return call_step(step, name, arguments)

        return self._threads.submit(with_retries)

    def _finish(self, futures: list["Future[R]"]) -> list[R]:
        """Wait for the steps, and return their results.

        A step that fails does not stop the others, whose parts are then cached for the next run.
        """
        try:
            while wait(futures, timeout=0.2).not_done:
                check_stop()
        except BaseException:
            self.stop.set()
            wait(futures, timeout=STOPPING_SECONDS)
            raise
        _raise_together([error for future in futures if (error := future.exception())])
        return [future.result() for future in futures]

    def one(self, step: Callable[..., R], *arguments: Any) -> R:
        return self._finish([self._start(step, None, arguments)])[0]

    def each(self, step: Callable[..., R], calls: Mapping[str, tuple[Any, ...]]) -> dict[str, R]:
        """Run a step once for each source or split. `calls` holds the arguments for each source or split."""
        futures = [self._start(step, name, arguments) for name, arguments in calls.items()]
        return dict(zip(calls, self._finish(futures), strict=True))
