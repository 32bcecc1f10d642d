"""Run each step as a Prefect task of the same name, joined to the tasks that made its arguments."""

from collections.abc import Callable
from concurrent.futures import Future
from functools import wraps
from typing import Any, Self, TypeVar

from prefect import get_run_logger, task
from prefect.cache_policies import NO_CACHE
from prefect.states import Cancelled, Completed

from tokenmill.concurrency import Stopped
from tokenmill.errors import TransientError
from tokenmill.format.text import one_line
from tokenmill.mixing.supply import Shortfall, SourceParts
from tokenmill.run import runner
from tokenmill.run.runner import Runner, call_step
from tokenmill.tasks.dashboard import Dashboard

R = TypeVar("R")


class _Opaque:
    """Hides a value from Prefect, which would walk every field of a plan that may list a million files."""

    def __init__(self, value: Any) -> None:
        self.value = value


def _opened(argument: Any) -> Any:
    if isinstance(argument, dict):
        return {name: _opened(each) for name, each in argument.items()}
    return argument.value if isinstance(argument, _Opaque) else argument


def _is_transient(task: Any, task_run: Any, state: Any) -> bool:
    return isinstance(state.result(raise_on_failure=False), TransientError)


def _final_state(label: str, value: Any, arguments: tuple[Any, ...]) -> Any:
    """Return a task's final state.

    The cache of parts is the task's cache. A result stored by Prefect would outlive the parts that it names.
    """
    if isinstance(value, Shortfall):
        for source, why in value.why.items():
            get_run_logger().info("%s: back to its task, since %s.", one_line(source), why)
    hit = not value.tokenized if isinstance(value, SourceParts) else getattr(value, "from_cache", False)
    remeasured = any(isinstance(each, SourceParts) and each is not value for each in arguments)
    return Completed(name="Cached" if hit and not remeasured else "Completed", message=label, data=_Opaque(value))


class TaskRunner(Runner):
    def __init__(self, dashboard: Dashboard) -> None:
        super().__init__()
        self._dashboard = dashboard
        self._makers: dict[int, tuple[Any, Any]] = {}  # each value so far, and its task's future, by the value's id

    def __enter__(self) -> Self:
        super().__enter__()
        self._stack.enter_context(self._dashboard.watching_for_cancel(self.stop))
        return self

    def _from_its_task(self, argument: Any) -> Any:
        """Replace a step's result by the future that made it, so that Prefect draws the edge between the tasks."""
        if isinstance(argument, dict):
            return {name: self._from_its_task(each) for name, each in argument.items()}
        return self._makers[id(argument)][1] if id(argument) in self._makers else argument

    def _start(self, step: Callable[..., R], name: str | None, arguments: tuple[Any, ...]) -> "Future[R]":
        label = step.__name__ if name is None else f"{step.__name__} {name}"

        @wraps(step)
        def body(*given: Any) -> Any:
            values = tuple(map(_opened, given))
            try:
                with self._dashboard.showing_progress():
                    return _final_state(label, call_step(step, name, values), values)
            except Stopped:
                return Cancelled(message=f"{label}: the build was stopped.")

        as_task = task(
            name=step.__name__,
            task_run_name=lambda: label,
            cache_policy=NO_CACHE,
            persist_result=False,
            retries=len(runner.RETRY_SECONDS),
            retry_delay_seconds=runner.RETRY_SECONDS,
            retry_condition_fn=_is_transient,
        )
        submitted: Any = as_task(body).submit(*map(self._from_its_task, arguments))
        future: Future[R] = Future()

        def relay(_: object) -> None:
            try:
                if submitted.state.is_cancelled():
                    raise Stopped("the build was stopped")
                value = submitted.result().value
            except BaseException as error:
                future.set_exception(error)
            else:
                self._makers[id(value)] = value, submitted
                future.set_result(value)

        submitted.add_done_callback(relay)
        return future
