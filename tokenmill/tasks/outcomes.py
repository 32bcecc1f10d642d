"""Keep each run's outcome on this machine until Prefect's server has it, so that an outage leaves no run wrong."""

import json
import time
from contextlib import suppress
from dataclasses import asdict, dataclass
from typing import Any
from uuid import UUID

from prefect import states
from prefect.client.schemas.actions import ArtifactCreate
from prefect.client.schemas.filters import FlowRunFilter, FlowRunFilterId
from prefect.exceptions import ObjectNotFound

from tokenmill.storage.location import Location, home, modified_at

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
