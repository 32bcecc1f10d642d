"""Run the flow from this process, on whichever Prefect server there is."""

import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from typing import Any

from tokenmill.caller import logging_kept
from tokenmill.concurrency import EXIT_WOULD_WAIT, in_background
from tokenmill.errors import TokenmillError
from tokenmill.flows.server import LocalServer, api_url, dashboard_port, keep_prefect_private
from tokenmill.plan.plan import Plan
from tokenmill.run.status import Result
from tokenmill.storage.retry import describe

SENDING_SECONDS = 30


def check_server() -> None:
    from prefect import get_client

    with get_client(sync_client=True) as client:
        if error := client.api_healthcheck():
            raise TokenmillError(
                f"cannot reach the Prefect server at {client.api_url}: {describe(error)}. "
                "Start it, unset PREFECT_API_URL, or pass --direct."
            )


def few_retries() -> dict[Any, Any]:
    """Prefect's settings. With its five retries, a server that has stopped would hold up a build for minutes."""
    from prefect import settings

    return {} if "PREFECT_CLIENT_MAX_RETRIES" in os.environ else {settings.PREFECT_CLIENT_MAX_RETRIES: 1}


def _send_what_is_queued() -> None:
    """Send the last log lines and events. Prefect would do it at exit, when a server of ours is gone."""
    from prefect.events.worker import EventsWorker
    from prefect.logging.handlers import APILogWorker

    def drain() -> None:
        for kind in (APILogWorker, EventsWorker):
            kind.drain_all()

    sending = in_background(drain)  # under a running event loop, as in a notebook, it would only give a coroutine
    sending.join(1)
    with suppress(TokenmillError):
        if sending.is_alive():
            check_server()
            sending.join(SENDING_SECONDS)
    if sending.is_alive():
        EXIT_WOULD_WAIT.set()


@contextmanager
def _connected() -> Iterator[None]:
    """Connect to the server that Prefect is set up for, else this machine's dashboard, else one of our own."""
    keep_prefect_private()
    with ExitStack() as stack:
        port = None if os.environ.get("PREFECT_API_URL") else dashboard_port()
        own = None if port or os.environ.get("PREFECT_API_URL") else stack.enter_context(closing(LocalServer()))

        with logging_kept():
            from prefect import settings

            import tokenmill.flows.build  # noqa: F401  # while the server starts

        updates = few_retries()
        if not settings.get_current_settings().api.url:  # a Prefect profile may name one too
            if own:
                own.wait_until_ready()
            updates[settings.PREFECT_API_URL] = own.url if own else api_url(port or 0)
        stack.enter_context(settings.temporary_settings(updates))
        check_server()
        stack.callback(_send_what_is_queued)
        yield


def run_with_prefect(plan: Plan, earlier_log: Sequence[str]) -> Result:
    with _connected():
        from tokenmill.flows.build import run_planned

        return run_planned(plan, earlier_log)
