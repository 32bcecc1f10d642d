"""What a run shows on Prefect's dashboard. Users' names and paths are escaped, since it renders Markdown."""

import re
from base64 import b64encode
from collections.abc import Callable
from concurrent.futures import wait
from typing import TypeVar
from urllib.parse import quote

from prefect import artifacts

from tokenmill.audit.report.chart import curriculum_svg
from tokenmill.audit.report.summary import summary_rows
from tokenmill.concurrency import Threads
from tokenmill.format.text import count, one_line
from tokenmill.run.status import Progress, Result
from tokenmill.storage.location import is_url

T = TypeVar("T")

UPDATE_SECONDS = 2.0


def as_text(text: str) -> str:
    """Markdown that shows `text` as it is."""
    return re.sub(r"[^\w ]|_", lambda mark: f"&#{ord(mark[0])};", one_line(text))


def slug(name: str) -> str:
    """Artifact keys and deployment names take few characters."""
    return re.sub(r"[^a-z0-9]+", "-", name.lower()).strip("-")[:60] or "recipe"


def _describe(progress: Progress) -> str:
    units = (
        f", {progress.tokenized} units tokenized, {progress.cached} cached"
        if progress.tokenized + progress.cached
        else ""
    )
    return as_text(f"{progress.name}: {count(progress.tokens)} tokens{units}")


def _percent(progress: Progress) -> float:
    return 100.0 if progress.done else min(100 * progress.tokens / (progress.goal or float("inf")), 99.0)


def with_progress_bar(step: Callable[[], T], poll: Callable[[], Progress]) -> T:
    """An update blocks for tens of milliseconds, so the step runs on another thread."""
    with Threads(1) as thread:
        future = thread.submit(step)
        shown = poll()
        bar = artifacts.create_progress_artifact(_percent(shown), description=_describe(shown), _sync=True)  # type: ignore[call-arg]
        while True:
            done = bool(wait([future], UPDATE_SECONDS).done)
            if (now := poll()) != shown:
                artifacts.update_progress_artifact(bar, _percent(now), _describe(now), _sync=True)  # type: ignore[call-arg,arg-type]
            if done:
                return future.result()
            shown = now


def publish_artifacts(result: Result) -> None:
    manifest, key = result.manifest, slug(result.manifest["name"])
    rows = summary_rows(manifest)
    table = [list(rows[0]), *(row.values() for row in rows)]
    lines = ["| " + " | ".join(map(as_text, cells)) + " |" for cells in table]
    lines.insert(1, "|" + " --- |" * len(rows[0]))
    notes = [f"\n**Warning:** {as_text(warning)}" for warning in manifest["warnings"]]
    artifacts.create_markdown_artifact("\n".join(lines + notes), f"{key}-sources", "Asked, delivered and dropped")
    picture = "data:image/svg+xml;base64," + b64encode(curriculum_svg(manifest).encode()).decode()
    artifacts.create_image_artifact(picture, f"{key}-curriculum", "The curriculum, by token position")
    link = quote(result.output if is_url(result.output) else f"file://{result.output}", safe=":/")
    artifacts.create_link_artifact(link, as_text(result.output), f"{key}-output", f"Build {manifest['id']}")
