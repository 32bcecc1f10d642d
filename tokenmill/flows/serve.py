"""Serve the dashboard, and run a recipe on a schedule, each run in a process of its own.

Prefect's own runner gives up on a server that is away, and on Ctrl-C leaves its run Running and holding the one slot.
"""

import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import replace
from datetime import UTC, datetime
from tempfile import TemporaryFile
from typing import Any
from uuid import UUID

from prefect import get_client, settings, states
from prefect.client.schemas.schedules import CronSchedule
from prefect.exceptions import ObjectNotFound
from prefect.types.entrypoint import EntrypointType

from tokenmill.digest import digest
from tokenmill.errors import TokenmillError, redact
from tokenmill.flows.build import build_flow
from tokenmill.flows.server import (
    LocalServer,
    announced,
    api_url,
    check_server,
    dashboard_port,
    few_retries,
)
from tokenmill.plan.make import make_plan
from tokenmill.plan.plan import Options
from tokenmill.storage.location import Location
from tokenmill.storage.retry import describe
from tokenmill.tasks.dashboard import Dashboard, send_outcomes, slug

POLL_SECONDS = 2.0
ENDING_SECONDS = 5.0


class ServedDeployment:
    def __init__(self, deployment: Any, say: Callable[[str], None]) -> None:
        self._deployment, self._say = deployment, say
        self._id: UUID = deployment.apply()
        self._runs: dict[UUID, subprocess.Popen[bytes]] = {}
        self._away = False
        self._output = TemporaryFile("a+b")  # noqa: SIM115

    def _start_due_runs(self, client: Any) -> None:
        """Cancel a run that comes due while another is running.

        Prefect's own limit is a lease, and ends the build if the server is away when that is renewed.
        """
        for run in client.get_scheduled_flow_runs_for_deployments([self._id], datetime.now(UTC)):
            if self._runs:
                client.set_flow_run_state(run.id, states.Cancelled(message="The run before it has not ended."))
            elif (state := client.set_flow_run_state(run.id, states.Pending()).state) and state.is_pending():
                own = settings.get_current_settings().to_environment_variables(exclude_unset=True)
                self._output.truncate(0)
                self._runs[run.id] = subprocess.Popen(
                    [sys.executable, "-P", "-m", "prefect.engine"],
                    env=os.environ | own | {"PREFECT__FLOW_RUN_ID": str(run.id)},
                    stdout=self._output,  # its log is on the dashboard. In an outage, it prints hundreds of lines
                    stderr=self._output,
                    process_group=0,  # Ctrl-C is ours to pass on
                )
                api = redact(str(client.api_url))  # Prefect Cloud's does not lead to its pages
                page = f"{api.removesuffix('api/')}v2/runs/flow-run/" if api.endswith("/api/") else ""
                self._say(f"A run has started: {page}{run.id}")

    def _close_ended_runs(self, client: Any) -> None:
        for run, process in list(self._runs.items()):
            if (status := process.poll()) is None:
                continue
            send_outcomes(client)
            if not (state := client.read_flow_run(run).state).is_final():
                self._output.seek(0)
                last = redact(" ".join(self._output.read().decode(errors="replace").splitlines()[-1:]))
                message = f"Its process ended with status {status} before the run's end was recorded. {last}"
                state = (states.Cancelled if state.is_cancelling() else states.Crashed)(message=message.strip())
                client.set_flow_run_state(run, state, force=True)
            self._say(f"{state.name}. {state.message or ''}".strip())
            del self._runs[run]

    def _poll(self, client: Any) -> None:
        try:
            if self._away:
                try:
                    client.read_deployment(self._id)
                except ObjectNotFound:  # it came back with a new database
                    self._id, self._runs = self._deployment.apply(), {}
                self._away = False
                self._say("Prefect's server is back, and the schedule goes on.")
            self._close_ended_runs(client)
            self._start_due_runs(client)
        except Exception as error:  # its client raises many kinds
            if not self._away:
                self._say(f"Prefect's server does not answer ({describe(error)}). Waiting for it.")
            self._away = True

    def _end(self, client: Any) -> None:
        for process in self._runs.values():
            process.terminate()
            with suppress(subprocess.TimeoutExpired):
                process.wait(ENDING_SECONDS)
            process.kill()
            process.wait()
        with suppress(Exception):  # the server may be away
            self._close_ended_runs(client)
            client.pause_deployment(self._id)

    def run_forever(self) -> None:
        with get_client(sync_client=True) as client:
            try:
                while True:
                    self._poll(client)
                    time.sleep(POLL_SECONDS)
            finally:
                self._end(client)


@contextmanager
def _dashboard(port: int | None, say: Callable[[str], None]) -> Iterator[LocalServer]:
    with closing(LocalServer(port, dashboard=True)) as server:
        server.wait_until_ready()
        with settings.temporary_settings({settings.PREFECT_API_URL: server.url}):
            Dashboard().catch_up()
        with announced(server.port):
            say(f"The dashboard is at {server.url.removesuffix('/api')}")
            yield server


def run_dashboard(port: int | None, say: Callable[[str], None]) -> None:
    if running := dashboard_port():
        raise TokenmillError(f"a dashboard is already running at {api_url(running).removesuffix('/api')}.")
    say("Starting Prefect's server. Builds on this machine will use it; Ctrl-C stops it.")
    with _dashboard(port, say) as server:
        server.process.wait()
        raise server.failure()


def serve(recipe: str, cron: str, timezone: str, options: Options, say: Callable[[str], None]) -> None:
    """Build a recipe on a schedule. Each run reads the recipe afresh, in a process of its own."""
    for value in (recipe, options.output, options.cache, options.dask, *(options.overrides or {}).values()):
        if value and redact(value) != value:
            raise TokenmillError(f"{value} has credentials in it, which Prefect would store. Use the environment.")
    name = make_plan(recipe, options).loaded.name
    output, cache = (place and Location.of(place).url for place in (options.output, options.cache))
    parameters = {"recipe": Location.of(recipe).url, **vars(replace(options, output=output, cache=cache))}

    try:
        schedule = CronSchedule(cron=cron, timezone=timezone)
    except ValueError:
        raise TokenmillError(
            f'cannot schedule "{cron}" in the time zone "{timezone}". Write five fields, as in --cron "0 2 * * *" '
            "for 02:00 daily, and a zone such as UTC or Europe/Paris."
        ) from None
    with ExitStack() as stack:
        if not settings.get_current_settings().api.url:
            port = dashboard_port() or stack.enter_context(_dashboard(None, say)).port
            stack.enter_context(settings.temporary_settings({settings.PREFECT_API_URL: api_url(port)}))
        stack.enter_context(settings.temporary_settings(few_retries()))
        check_server()
        deployment: Any = build_flow.to_deployment(
            # Two recipes of one name, or two outputs of one recipe, must not take over each other's deployment.
            f"{slug(name)}-{digest(parameters['recipe'], *filter(None, (output, options.overrides)))[:6]}",
            schedules=[schedule],
            paused=False,  # an earlier `serve` paused it as it ended
            parameters=parameters,
            entrypoint_type=EntrypointType.MODULE_PATH,
        )
        served = ServedDeployment(deployment, say)
        say(f'Building {name} on the schedule "{cron}" ({timezone}). Ctrl-C stops it.')
        served.run_forever()
