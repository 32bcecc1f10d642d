"""The flow: one task for each source, joined by the packer."""

from contextlib import ExitStack
from contextvars import ContextVar
from pathlib import PurePosixPath
from typing import Any

from prefect import flow, get_run_logger, runtime
from prefect.task_runners import ThreadPoolTaskRunner

from tokenmill.errors import redact
from tokenmill.flows.notices import Notices
from tokenmill.plan.plan import Options, make_plan
from tokenmill.run.direct import SOURCES_AT_ONCE, raise_failures
from tokenmill.run.status import Result
from tokenmill.steps.build import Build
from tokenmill.tasks.steps import pack_task, tokenize_task

#: A build that this process has already planned. As a parameter it would be stored in Prefect's database.
_PREPARED: ContextVar[tuple[Build, Notices] | None] = ContextVar("prepared", default=None)


def _run_name() -> str:
    prepared = _PREPARED.get()
    return prepared[0].plan.loaded.name if prepared else PurePosixPath(runtime.flow_run.parameters["recipe"]).stem


@flow(
    name="tokenmill",
    flow_run_name=_run_name,
    task_runner=ThreadPoolTaskRunner(SOURCES_AT_ONCE),
    persist_result=False,
)  # type: ignore[call-overload,untyped-decorator]
def build_flow(
    recipe: str,
    output: str | None = None,
    cache: str | None = None,
    workers: int | None = None,
    dask: str | None = None,
    smoke: bool = False,
    overwrite: bool = False,
    accelerator: bool = True,
) -> dict[str, Any]:
    """Build a recipe, given as an absolute path or a URL. Returns what `tokenmill build --json` prints."""
    log = get_run_logger()
    with ExitStack() as stack:
        build, notices = _PREPARED.get() or (None, stack.enter_context(Notices()))
        notices.send_to(log.warning)
        if build is None:
            plan, current = make_plan(recipe, Options(output, cache, workers, dask, smoke, overwrite, accelerator))
            if current:
                log.info("%s is already up to date.", current[0])
                return Result.unchanged(str(current[0]), current[1]).as_json()
            build = Build(plan)
        stack.enter_context(build)  # leaving it stops the tasks, which Prefect would wait for

        sources = [tokenize_task(build, source).submit(build, source) for source in build.streams]
        outcomes = [source.result(raise_on_failure=False) for source in sources]
        raise_failures([outcome for outcome in outcomes if isinstance(outcome, BaseException)])
        pack_task.submit(build, wait_for=sources, return_state=False).result()

    assert build.result
    log.info(
        "Published %s: %d units tokenized, %d cached.",
        build.result.output,
        build.result.tokenized,
        build.result.cached,
    )
    return build.result.as_json()


def run_prepared(build: Build, notices: Notices) -> Result:
    parameters: dict[str, Any] = {
        name: redact(value) if isinstance(value, str) else value for name, value in vars(build.plan.options).items()
    }
    token = _PREPARED.set((build, notices))
    try:
        build_flow(redact(build.plan.loaded.label), **parameters)
    finally:
        _PREPARED.reset(token)
    assert build.result
    return build.result
