"""Start a deployment's runs as they come due, each in a process of its own.

Prefect's own runner gives up on a server that is away, and on Ctrl-C leaves its run Running and holding the one slot.
"""

import os
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any
from uuid import UUID

from prefect import get_client, states
from prefect.exceptions import ObjectNotFound
from prefect.settings import get_current_settings

from tokenmill.storage.retry import describe

POLL_SECONDS = 2.0
ENDING_SECONDS = 5.0


class ServedDeployment:
    def __init__(self, deployment: Any, say: Callable[[str], None]) -> None:
        self._deployment, self._say = deployment, say
        self._id: UUID = deployment.apply()
        self._runs: dict[UUID, subprocess.Popen[bytes]] = {}
        self._away = False

    def _start_due_runs(self, client: Any) -> None:
        """The server cancels one that comes due while another is running."""
        for run in client.get_scheduled_flow_runs_for_deployments([self._id], datetime.now(UTC)):
            if (state := client.set_flow_run_state(run.id, states.Pending()).state) and state.is_pending():
                settings = get_current_settings().to_environment_variables(exclude_unset=True)
                self._runs[run.id] = subprocess.Popen(
                    [sys.executable, "-P", "-m", "prefect.engine"],
                    env=os.environ | settings | {"PREFECT__FLOW_RUN_ID": str(run.id)},
                    process_group=0,  # Ctrl-C is ours to pass on
                )

    def _close_ended_runs(self, client: Any) -> None:
        for run, process in list(self._runs.items()):
            if (status := process.poll()) is None:
                continue
            if not (state := client.read_flow_run(run).state).is_final():
                message = f"Its process ended with status {status} before the run's end was recorded."
                end = states.Cancelled if state.is_cancelling() else states.Crashed
                client.set_flow_run_state(run, end(message=message), force=True)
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
