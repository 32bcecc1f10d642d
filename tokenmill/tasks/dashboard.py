"""Show a build on Prefect's dashboard: its progress, its log, its artifacts and its outcome.

Each run's outcome is kept on this machine until the server has it, so that an outage leaves no run wrong.
"""

import json
import logging
import re
import time
from base64 import b64encode
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import asdict, dataclass
from threading import Event
from typing import TYPE_CHECKING, Any
from urllib.parse import quote
from uuid import UUID

from prefect import artifacts, get_client, get_run_logger, states
from prefect.client.schemas.actions import ArtifactCreate
from prefect.client.schemas.filters import FlowRunFilter, FlowRunFilterId
from prefect.context import FlowRunContext
from prefect.exceptions import ObjectNotFound
from prefect.logging.handlers import APILogHandler

from tokenmill.audit.report.chart import curriculum_svg
from tokenmill.audit.report.summary import summary_rows
from tokenmill.concurrency import LISTENER, SUBJECT, Stopped, in_background, setting, ticking
from tokenmill.format.text import count, one_line, plural
from tokenmill.run.status import Progress, Result
from tokenmill.storage.location import Location, home, is_url, modified_at
from tokenmill.storage.retry import describe

if TYPE_CHECKING:
    from tokenmill.tuning.search import Tuning


#: An outcome that this server has no run for may be another server's. It is kept for this long.
KEPT_SECONDS = 30 * 24 * 3600
_STATES = {"COMPLETED": states.Completed, "FAILED": states.Failed, "CANCELLED": states.Cancelled}


def _folder() -> Location:
    return home() / "outcomes"


@dataclass(frozen=True)
class Outcome:
    run: str
    state: str
    message: str
    artifacts: list[dict[str, str]]

    @property
    def _filter(self) -> FlowRunFilter:
        return FlowRunFilter(id=FlowRunFilterId(any_=[UUID(self.run)]))

    def keep(self) -> None:
        with suppress(OSError):  # the build does not depend on it
            (_folder() / f"{self.run}.json").write(json.dumps(asdict(self)).encode())

    def send_artifacts(self, client: Any) -> None:
        present = {each.key for each in client.read_artifacts(flow_run_filter=self._filter)}
        for each in self.artifacts:
            if each["key"] not in present:
                client.create_artifact(ArtifactCreate.model_validate(each | {"flow_run_id": self.run}))

    def send(self, client: Any) -> None:
        state = client.read_flow_run(UUID(self.run)).state
        self.send_artifacts(client)
        if state.is_final() and not state.is_crashed():
            return
        for task in client.read_task_runs(flow_run_filter=self._filter):
            if not task.state or not task.state.is_final():
                client.set_task_run_state(task.id, _STATES[self.state](), force=True)
        client.set_flow_run_state(UUID(self.run), _STATES[self.state](message=self.message), force=True)


def send_outcomes(client: Any) -> None:
    """Tell the server how this machine's runs ended, where it does not know."""
    for name, details in _folder().entries().items():
        if name.endswith(".json") and (data := (_folder() / name).read_if_present()):
            try:
                Outcome(**json.loads(data)).send(client)
            except ObjectNotFound:
                if time.time() - modified_at(details) < KEPT_SECONDS:
                    continue
            (_folder() / name).remove()


def as_text(text: str) -> str:
    """Escape text, so that Markdown shows it as it is."""
    return re.sub(r"[^\w ]|_", lambda mark: f"&#{ord(mark[0])};", one_line(text))


def slug(name: str) -> str:
    """Reduce a name to the few characters that artifact keys and deployment names take."""
    return re.sub(r"[^a-z0-9]+", "-", name.lower()).strip("-")[:60] or "recipe"


def what_was_built(result: Result) -> str:
    splits = result.manifest["splits"].items()
    sizes = "; ".join(
        f"{name} {plural(s['tokens'], 'token')} in {plural(s['documents'], 'document')}" for name, s in splits
    )
    return f"Build {result.manifest['id']}: {sizes}."


def _card(kind: str, key: str, description: str, data: str) -> dict[str, str]:
    return {"type": kind, "key": key, "description": description, "data": data}


def artifacts_of(result: Result) -> list[dict[str, str]]:
    manifest, key = result.manifest, slug(result.manifest["name"])
    rows = summary_rows(manifest)
    table = [list(rows[0]), *(row.values() for row in rows)]
    lines = ["| " + " | ".join(map(as_text, cells)) + " |" for cells in table]
    lines.insert(1, "|" + " --- |" * len(rows[0]))
    notes = [f"\n**Warning:** {as_text(warning)}" for warning in manifest["warnings"]]
    picture = "data:image/svg+xml;base64," + b64encode(curriculum_svg(manifest).encode()).decode()
    # A browser follows no link from a page to file:// or s3://, so the places are text to copy.
    folder = result.output if is_url(result.output) else "file://" + quote(result.output)
    places = "\n".join(f"    {one_line(place)}" for place in (folder, f"{folder}/report.html"))
    said = f"{as_text(what_was_built(result))}\n\nThe output and its report:\n\n{places}"
    return [
        _card("markdown", f"{key}-sources", "Asked, delivered and dropped", "\n".join(lines + notes)),
        _card("image", f"{key}-curriculum", "The curriculum, by token position", picture),
        _card("markdown", f"{key}-output", f"Build {manifest['id']}", said),
    ]


log = logging.getLogger("tokenmill")

#: Between two lines on a step's progress: at first, and at most. Prefect's page refreshes its log, and not its cards.
UPDATE_SECONDS = 2.0
SLOWEST_UPDATE_SECONDS = 30.0
CANCEL_SECONDS = 1.0
#: How long a step, and the end of a run, wait for a server that does not answer.
STEP_PATIENCE = 2.0
RUN_PATIENCE = 10.0


def _percent(progress: Progress) -> float:
    return 100.0 if progress.done else min(100 * progress.tokens / (progress.goal or float("inf")), 99.0)


def _describe(progress: Progress) -> str:
    name, tokens = one_line(progress.name), count(progress.tokens)
    if progress.done:
        units = f", {progress.tokenized} units tokenized, {progress.cached} cached" if progress.source else ""
        return f"{name}: {tokens} tokens{units}"
    if not progress.tokens and progress.source:
        return f"{name}: waiting for a worker"
    if not progress.goal:
        return f"{name}: {tokens} tokens"
    return (
        f"{name}: {tokens} of {'about ' * progress.estimated}{count(progress.goal)} tokens ({_percent(progress):.0f}%)"
    )


class Dashboard:
    def __init__(self) -> None:
        self._away = self._warned = False

    def lose(self, cause: BaseException) -> None:
        self._away = True
        if not self._warned:
            self._warned = True
            with setting(SUBJECT, None):
                log.warning("Prefect's server does not answer (%s). The build goes on without it.", describe(cause))

    def _try(self, request: Callable[[], object]) -> None:
        try:
            request()
            self._away = False
        except Exception as error:  # its client raises many kinds
            self.lose(error)

    def _send(self, request: Callable[[], object], patience: float) -> None:
        if not self._away:
            in_background(lambda: self._try(request)).join(patience)

    def catch_up(self) -> None:
        """Send the outcomes of runs that ended while the server was away."""

        def send() -> None:
            with get_client(sync_client=True) as client:
                send_outcomes(client)

        self._send(send, RUN_PATIENCE)

    def watching_for_cancel(self, stop: Event) -> AbstractContextManager[None]:
        """Set `stop` when the run is cancelled.

        Prefect ends a cancelled run only where a worker or `serve` started its process.
        """
        context: Any = FlowRunContext.get()

        def look() -> None:
            state = context.client.read_flow_run(context.flow_run.id).state
            if state.is_cancelling() or state.is_cancelled():
                stop.set()

        return ticking(CANCEL_SECONDS, lambda: self._try(look), patience=0)

    @contextmanager
    def showing_progress(self) -> Iterator[None]:
        """Show the progress of the step that runs in this context: in its log, and on a card."""
        began = due = time.monotonic()
        also, card = LISTENER.get(), None
        newest: Progress | None = None
        shown: Progress | None = None

        def listen(progress: Progress) -> None:
            nonlocal newest
            newest = progress
            if also:
                also(progress)

        def update_card(progress: Progress) -> None:
            nonlocal card
            figures: dict[str, Any] = {"progress": _percent(progress), "description": as_text(_describe(progress))}
            if card is None:
                card = artifacts.create_progress_artifact(**figures, _sync=True)  # type: ignore[call-arg]
            else:
                artifacts.update_progress_artifact(card, **figures, _sync=True)  # type: ignore[call-arg]

        def show(last: bool = False) -> None:
            nonlocal shown, due
            if (progress := newest) and progress != shown and (last or time.monotonic() >= due):
                shown, due = progress, (now := time.monotonic()) + min((now - began) / 20, SLOWEST_UPDATE_SECONDS)
                get_run_logger().info("%s", _describe(progress))
                self._send(lambda: update_card(progress), STEP_PATIENCE)

        with setting(LISTENER, listen), ticking(UPDATE_SECONDS, show, STEP_PATIENCE):
            yield
        show(last=True)

    def announce(self, result: Result) -> None:
        say, output = get_run_logger(), one_line(result.output)
        if result.up_to_date:
            say.info("%s is already up to date.", output)
        else:
            say.info("Published %s: %d units tokenized, %d cached.", output, result.tokenized, result.cached)
        if result.replaced:
            say.info("%s", one_line(result.replaced))
        say.info("%s Its report is %s/report.html", what_was_built(result), output)
        for warning in result.manifest["warnings"]:
            say.warning("%s", one_line(warning))
        self._end("COMPLETED", f"{what_was_built(result)} It is in {output}.", artifacts_of(result))

    def announce_tuning(self, tuning: "Tuning") -> None:
        get_run_logger().info("%s", tuning.verdict)
        shares = (f"- {as_text(name)}: {share:.1%}" for name, share in tuning.mix.items())
        key, text = f"{slug(tuning.search.plan.loaded.name)}-mix", "\n".join([as_text(tuning.verdict), "", *shares])
        self._end("COMPLETED", tuning.verdict, [_card("markdown", key, "The mix", text)])

    def fail(self, error: BaseException) -> None:
        if isinstance(error, Stopped):
            self._end("CANCELLED", "The run was cancelled.", [])
        else:
            get_run_logger().error("%s", error)
            self._end("FAILED", str(error), [])

    def _end(self, state: str, message: str, cards: list[dict[str, str]]) -> None:
        """Send the log before the state changes, since the run's page stops refreshing then."""
        context: Any = FlowRunContext.get()
        outcome = Outcome(str(context.flow_run.id), state, message, cards)
        outcome.keep()
        self._send(lambda: outcome.send_artifacts(context.client), RUN_PATIENCE)
        self._send(APILogHandler().flush, RUN_PATIENCE)
