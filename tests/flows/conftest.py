import json
import os
import signal
import subprocess
import urllib.request

import pytest

from tests.support.project import COMMAND
from tests.support.servers import answers, free_port, listening, wait_for
from tokenmill.storage.retry import http_status, retrying

FINAL = "COMPLETED", "FAILED", "CANCELLED", "CRASHED"


class Dashboard:
    """`tokenmill dashboard`, with a home and a database of its own. `environment` is that of its machine."""

    def __init__(self, folder):
        self.folder, self.port = folder, free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.environment = {"TOKENMILL_HOME": str(folder / "home"), "PREFECT_HOME": str(folder / "prefect")}
        self.start()

    def start(self):
        self.process = subprocess.Popen(
            [*COMMAND, "dashboard", "--port", str(self.port)],
            env=os.environ | self.environment,
            stdout=subprocess.DEVNULL,
        )
        wait_for(
            lambda: answers(f"{self.url}/api/health") and (self.folder / "home/dashboard.json").exists(), "Prefect", 200
        )

    def stop(self):
        self.process.send_signal(signal.SIGINT)
        self.process.wait(20)

    def ask(self, route, **body):
        request = urllib.request.Request(f"{self.url}/api/{route}", json.dumps(body).encode())
        request.add_header("Content-Type", "application/json")

        def post():
            with urllib.request.urlopen(request) as reply:
                return json.load(reply)

        # 503 is Prefect's word for a busy database: its own client retries too.
        return retrying(post, route, [0.5] * 19, lambda error: http_status(error) == 503)

    def runs(self, name):
        return self.ask("flow_runs/filter", flow_runs={"name": {"any_": [name]}}, sort="START_TIME_ASC")

    def of_run(self, route, run):
        return self.ask(f"{route}/filter", flow_runs={"id": {"any_": [run["id"]]}})

    def tasks(self, run, count):
        """They reach the server as events, a moment after the run ends."""

        def finished():
            tasks = self.of_run("task_runs", run)
            return len(tasks) == count and all(t["state_type"] in FINAL for t in tasks) and tasks

        return {task["name"]: task for task in wait_for(finished, "the run's tasks")}

    def log(self, run):
        lines = self.ask("logs/filter", logs={"flow_run_id": {"any_": [run["id"]]}})
        return "\n".join(line["message"] for line in lines)


@pytest.fixture(scope="module")
def dashboard(tmp_path_factory):
    """Stopped with its module: an idle server, and any schedule left on it, takes time from the other tests."""
    server = Dashboard(tmp_path_factory.mktemp("dashboard"))
    yield server
    server.stop()
    with pytest.raises(ConnectionError):
        listening(server.port)
