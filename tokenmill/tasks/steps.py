"""The build's steps as Prefect tasks."""

from functools import partial
from pathlib import Path
from typing import Any

from prefect import get_run_logger, task
from prefect.cache_policies import NO_CACHE

from tokenmill.errors import TransientError
from tokenmill.run.status import Result
from tokenmill.steps.build import RETRY_SECONDS, Build
from tokenmill.storage.home import home
from tokenmill.tasks.artifacts import publish_artifacts, with_progress_bar


def _is_transient(task: Any, task_run: Any, state: Any) -> bool:
    return isinstance(state.result(raise_on_failure=False), TransientError)


_RETRIES: dict[str, Any] = {
    "retries": len(RETRY_SECONDS),
    "retry_delay_seconds": RETRY_SECONDS,
    "retry_condition_fn": _is_transient,
}


@task(
    name="tokenize",
    task_run_name="{source}",
    cache_key_fn=lambda context, parameters: parameters["build"].source_key(parameters["source"]),
    persist_result=True,
    result_serializer="json",
    **_RETRIES,
)
def _tokenize(build: Build, source: str) -> list[str]:
    receipts = with_progress_bar(partial(build.tokenize, source), partial(build.source_progress, source))
    progress = build.source_progress(source)
    get_run_logger().info("%d units tokenized, %d from the cache.", progress.tokenized, progress.cached)
    return receipts


def tokenize_task(build: Build, source: str) -> Any:
    """Prefect would return a hit whose parts are gone, so a hit counts only while their receipts hold."""
    results = Path((home() / "task-results").url)
    return _tokenize.with_options(refresh_cache=not build.is_cached(source), result_storage=results)


@task(name="pack", task_run_name="pack", cache_policy=NO_CACHE, persist_result=False, **_RETRIES)
def pack_task(build: Build) -> None:
    result: Result = with_progress_bar(build.join, build.packing_progress)
    publish_artifacts(result)
