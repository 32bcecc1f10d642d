"""The Prefect flows. A build's steps are in `dag`, and a search's in `tuning/search.py`."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import PurePosixPath
from typing import TYPE_CHECKING, Any, TypeVar

from prefect import flow, get_run_logger, runtime
from prefect.states import Cancelled
from prefect.task_runners import ThreadPoolTaskRunner

from tokenmill.concurrency import Stopped
from tokenmill.errors import TokenmillError, redact
from tokenmill.flows.dag import run_build
from tokenmill.plan.make import make_plan
from tokenmill.plan.plan import Options, Plan
from tokenmill.run.runner import STEPS_AT_ONCE, Runner
from tokenmill.run.status import Result, WarningRelay
from tokenmill.tasks.dashboard import Dashboard
from tokenmill.tasks.runner import TaskRunner

if TYPE_CHECKING:
    from tokenmill.tuning.search import Tuning

R = TypeVar("R", Result, "Tuning")
_NAME = "tokenmill"
_FLOW: dict[str, Any] = {
    "task_runner": ThreadPoolTaskRunner(STEPS_AT_ONCE),
    "persist_result": False,
}


def _as_tasks(work: Callable[[Runner], R], announce: Callable[[Dashboard, R], None], dashboard: Dashboard) -> R:
    with WarningRelay(lambda line: get_run_logger().warning("%s", line)), TaskRunner(dashboard) as runner:
        try:
            result = work(runner)
        except Exception as error:
            dashboard.fail(error)
            raise
        announce(dashboard, result)
        return result


@flow(name=_NAME, flow_run_name=lambda: PurePosixPath(runtime.flow_run.parameters["recipe"]).stem, **_FLOW)  # type: ignore[untyped-decorator]
def build_flow(
    recipe: str,
    output: str | None = None,
    cache: str | None = None,
    workers: int | None = None,
    dask: str | None = None,
    smoke: bool = False,
    overwrite: bool = False,
    accelerator: bool = True,
    strict: bool = False,
    allow_code: bool = False,
    overrides: dict[str, Any] | None = None,
    inputs: list[str] | None = None,
) -> dict[str, Any]:
    """Build a recipe, given as an absolute path or a URL. Returns what `tokenmill build --json` prints."""
    options = Options(
        output=output,
        cache=cache,
        workers=workers,
        dask=dask,
        smoke=smoke,
        overwrite=overwrite,
        accelerator=accelerator,
        strict=strict,
        allow_code=allow_code,
        overrides=overrides,
        inputs=inputs,
    )
    dashboard = Dashboard()
    dashboard.catch_up()
    try:
        work = partial(run_build, planner=partial(make_plan, recipe, options))
        return _as_tasks(work, Dashboard.announce, dashboard).as_json()
    except Stopped:
        return Cancelled(message="The run was cancelled.")  # type: ignore[return-value]


def _redacted(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {name: _redacted(each) for name, each in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_redacted, value))
    return value if isinstance(value, int | float | None) else redact(str(value))


def _run_as_flow(
    name: str,
    plan: Plan,
    work: Callable[[Runner], R],
    announce: Callable[[Dashboard, R], None],
    earlier_log: Sequence[str],
) -> R:
    """Run a flow for a plan that this process has made. As a parameter, Prefect would store it."""
    dashboard, outcomes = Dashboard(), list[R | Exception]()

    def build_flow(recipe: str, **options: Any) -> Any:
        for line in earlier_log:
            get_run_logger().warning("%s", line)
        try:
            outcomes.append(result := _as_tasks(work, announce, dashboard))
        except Stopped:
            outcomes.append(TokenmillError("the run was cancelled through Prefect."))
            return Cancelled(message="The run was cancelled.")
        except Exception as error:
            outcomes.append(error)
            raise
        return result.as_json()

    options = _redacted(vars(plan.options))
    try:
        flow(name=name, flow_run_name=lambda: plan.loaded.name, **_FLOW)(build_flow)(
            redact(plan.loaded.label), **options, return_state=True
        )
    except Exception as error:  # the build's own faults are in the state, so this is Prefect's
        if not outcomes:
            raise TokenmillError(
                f"Prefect could not start the run: {error}. To build without it, pass --direct."
            ) from None
        dashboard.lose(error)
    dashboard.catch_up()
    if isinstance(outcomes[0], Exception):
        raise outcomes[0]
    return outcomes[0]


def run_planned(plan: Plan, earlier_log: Sequence[str]) -> Result:
    return _run_as_flow(_NAME, plan, partial(run_build, planner=lambda: plan), Dashboard.announce, earlier_log)


def run_tuning(plan: Plan, work: Callable[[Runner], "Tuning"], earlier_log: Sequence[str]) -> "Tuning":
    return _run_as_flow(f"{_NAME} tune-mix", plan, work, Dashboard.announce_tuning, earlier_log)
