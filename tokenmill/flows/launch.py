"""Run the flow from this process, with Prefect's start-up hidden behind the tokenizing."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from typing import Any

from tokenmill.concurrency import Threads
from tokenmill.errors import TokenmillError
from tokenmill.flows.notices import Notices
from tokenmill.flows.server import LocalServer, api_url, dashboard_port, keep_prefect_private
from tokenmill.run.direct import SOURCES_AT_ONCE
from tokenmill.run.status import Result
from tokenmill.steps.build import Build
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

        updates: dict[Any, Any] = {}
        if not settings.get_current_settings().api.url:  # a Prefect profile may name one too
            if own:
                own.wait_until_ready()
            updates = {settings.PREFECT_API_URL: own.url if own else api_url(port or 0)}
        stack.enter_context(settings.temporary_settings(updates))
        check_server()
        if own:
            stack.callback(_send_what_is_queued)
        yield


def run_with_prefect(build: Build) -> Result:
    def head_start(name: str) -> None:
        """The source's task takes over from here, and meets any fault again."""
        with suppress(Exception):
            build.is_cached(name)
            build.tokenize(name)

    with Notices() as notices:
        threads = Threads(SOURCES_AT_ONCE, "tokenmill-source")
        for name in build.streams:
            threads.submit(head_start, name)
        threads.shutdown(wait=False)
        with _connected():
            from tokenmill.flows.build import run_prepared

            return run_prepared(build, notices)
