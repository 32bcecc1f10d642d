"""Run the flow from this process, on whichever Prefect server there is."""

import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from typing import Any

from tokenmill.errors import TokenmillError
from tokenmill.flows.server import LocalServer, api_url, dashboard_port, keep_prefect_private
from tokenmill.plan.plan import Plan
from tokenmill.run.status import Result
from tokenmill.storage.retry import describe


def check_server() -> None:
    from prefect import get_client

    with get_client(sync_client=True) as client:
        if error := client.api_healthcheck():
            raise TokenmillError(
                f"cannot reach the Prefect server at {client.api_url}: {describe(error)}. "
                "Start it, unset PREFECT_API_URL, or pass --direct."
            )


def _send_what_is_queued() -> None:
    """Prefect would do this at exit, when our server is gone."""
    from prefect.events.worker import EventsWorker
    from prefect.logging.handlers import APILogWorker

    for worker in (APILogWorker, EventsWorker):
        worker.drain_all(timeout=1)


@contextmanager
def _connected() -> Iterator[None]:
    """To the server that Prefect is set up for, else this machine's dashboard, else one of our own."""
    keep_prefect_private()
    with ExitStack() as stack:
        port = None if os.environ.get("PREFECT_API_URL") else dashboard_port()
        own = None if port or os.environ.get("PREFECT_API_URL") else stack.enter_context(closing(LocalServer()))

        from prefect import settings

        import tokenmill.flows.build  # noqa: F401  # while the server starts

        # With Prefect's five retries, a server that has stopped would hold up the end of a build for minutes.
        updates: dict[Any, Any] = (
            {} if "PREFECT_CLIENT_MAX_RETRIES" in os.environ else {settings.PREFECT_CLIENT_MAX_RETRIES: 1}
        )
        if not settings.get_current_settings().api.url:  # a Prefect profile may name one too
            if own:
                own.wait_until_ready()
            updates[settings.PREFECT_API_URL] = own.url if own else api_url(port or 0)
        stack.enter_context(settings.temporary_settings(updates))
        check_server()
        if own:
            stack.callback(_send_what_is_queued)
        yield


def run_with_prefect(plan: Plan, earlier_log: Sequence[str]) -> Result:
    with _connected():
        from tokenmill.flows.build import run_planned

        return run_planned(plan, earlier_log)
