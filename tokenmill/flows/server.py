"""Find a Prefect server, or start one on loopback. Prefect itself is not imported: that takes seconds."""

import json
import os
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from http.client import HTTPConnection, HTTPException
from tempfile import TemporaryFile

from tokenmill.caller import default_variable
from tokenmill.concurrency import pause
from tokenmill.errors import TokenmillError
from tokenmill.storage.location import home
from tokenmill.storage.sync import owner_is_dead, owner_name

HOST = "127.0.0.1"
#: A first start makes the database, and with no bytecode cached the imports alone can take a minute.
START_SECONDS = 300
DASHBOARD_PORT = 4200
_UI = {"PREFECT_SERVER_UI_SHOW_PROMOTIONAL_CONTENT": "false"}
_BRIEF = {"PREFECT_API_BLOCKS_REGISTER_ON_START": "false"}  # a build uses none, and they take seconds at first
_DASHBOARD = "dashboard.json"


def keep_prefect_private() -> None:
    """Prefect reads these when it is imported, and would otherwise call home."""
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
