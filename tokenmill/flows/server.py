"""Find a Prefect server or start one on loopback. Prefect is imported only when needed."""

import json
import os
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from http.client import HTTPConnection, HTTPException
from tempfile import TemporaryFile
from typing import Any

from tokenmill.caller import default_variable, logging_kept
from tokenmill.concurrency import EXIT_WOULD_WAIT, in_background, pause
from tokenmill.errors import TokenmillError
from tokenmill.storage.location import home
from tokenmill.storage.retry import describe
from tokenmill.storage.sync import owner_is_dead, owner_name

HOST = "127.0.0.1"
#: A first start makes the database, and with no bytecode cached the imports alone can take a minute.
START_SECONDS = 300
DASHBOARD_PORT = 4200
_UI = {"PREFECT_SERVER_UI_SHOW_PROMOTIONAL_CONTENT": "false"}
_BRIEF = {"PREFECT_API_BLOCKS_REGISTER_ON_START": "false"}  # a build uses none, and they take seconds at first
_DASHBOARD = "dashboard.json"


def keep_prefect_private() -> None:
    """Turn off Prefect's telemetry, before it is imported."""
    default_variable("PREFECT_SERVER_ANALYTICS_ENABLED", "false")
    default_variable("DO_NOT_TRACK", "1")


def api_url(port: int) -> str:
    return f"http://{HOST}:{port}/api"


def _is_healthy(port: int) -> bool:
    connection = HTTPConnection(HOST, port, timeout=5)  # urllib would send it through a proxy
    try:
        connection.request("GET", "/api/health")
        return connection.getresponse().status == 200
    except (OSError, HTTPException):
        return False
    finally:
        connection.close()


def dashboard_port() -> int | None:
    """Return the port of this user's `tokenmill dashboard`, if it is running."""
    with suppress(OSError, ValueError, KeyError):
        note = json.loads((home() / _DASHBOARD).read())
        if not owner_is_dead(note["owner"]) and _is_healthy(note["port"]):
            return int(note["port"])
    return None


@contextmanager
def announced(port: int) -> Iterator[None]:
    (home() / _DASHBOARD).write(json.dumps({"port": port, "owner": owner_name()}).encode())
    try:
        yield
    finally:
        (home() / _DASHBOARD).remove()


def _claim_port(port: int | None) -> int:
    if port is None:
        with suppress(TokenmillError):
            return _claim_port(DASHBOARD_PORT)
        return _claim_port(0)
    with socket.socket() as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            probe.bind((HOST, port))
        except (OSError, OverflowError) as error:
            raise TokenmillError(f"cannot listen on port {port}: {error}. Choose another with --port.") from None
        return int(probe.getsockname()[1])


class LocalServer:
    """Prefect's server in a child process, on the user's own Prefect database. It never outlives this process."""

    def __init__(self, port: int | None = 0, dashboard: bool = False) -> None:
        """Start the server. A port of 0 is any free one. None is Prefect's usual one if that is free."""
        keep_prefect_private()
        self.port = _claim_port(port)
        self.url = api_url(self.port)
        home().make_folder()
        self._log = TemporaryFile(dir=home().url)  # noqa: SIM115
        self.process = subprocess.Popen(
            [
                sys.executable,
                "-P",
                "-m",
                "tokenmill.flows.server_process",
                str(self.port),
                str(int(dashboard)),
            ],
            stdin=subprocess.PIPE,
            stdout=self._log,
            stderr=self._log,
            env=(_UI if dashboard else _BRIEF)
            | dict(os.environ)
            | {"PREFECT_API_URL": self.url, "PREFECT_SERVER_UI_API_URL": "/api"},
            start_new_session=True,  # so that Ctrl-C leaves it up long enough to record the run's end
        )

    def failure(self) -> TokenmillError:
        self._log.seek(0)
        last = self._log.read().decode(errors="replace").strip().splitlines()[-1:] or ["it gave no reason"]
        return TokenmillError(f"Prefect's server is not running: {last[0]}. To build without Prefect, pass --direct.")

    def wait_until_ready(self) -> None:
        deadline = time.monotonic() + START_SECONDS
        while not _is_healthy(self.port):
            if self.process.poll() is not None or time.monotonic() > deadline:
                raise self.failure()
            pause(0.05)

    def close(self) -> None:
        assert self.process.stdin
        self.process.stdin.close()
        try:
            self.process.wait(2)
        except subprocess.TimeoutExpired:
            self.process.kill()
            self.process.wait()
        self._log.close()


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
    """Return settings that cut Prefect's retries. With its five, a stopped server would hold up a build for minutes."""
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
def connected() -> Iterator[None]:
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
