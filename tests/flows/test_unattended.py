"""Schedules and work pools, on a real Prefect server."""

import json
import os
import shutil
import signal
import subprocess
import threading
import time
from pathlib import Path

import psutil
import pytest

from tests.support.project import Built, jsonl
from tests.support.servers import BIN, stop, wait_for

DEPLOYMENTS = Path(__file__).parents[2] / "deployments"

#: Prefect's client would retry for a minute. Without retries, any outage outlasts them, as one of five minutes does.
SHORT_CLOCKS = {"PREFECT_CLIENT_MAX_RETRIES": "0"}
OUTAGE_SECONDS = float(os.environ.get("TOKENMILL_TEST_OUTAGE", 0))
pytestmark = pytest.mark.slow


def test_a_schedule_outlives_ctrl_c_and_its_dashboard_and_tokenizes_only_what_was_added(project, dashboard, hub):
    project.write("data/first.jsonl", ["first"])
    hub.files["held.jsonl"], reading, release = jsonl(["held"]), threading.Event(), threading.Event()
    sources = {"a": "data", "b": f"{hub.url}/files/held.jsonl"}
    recipe, log = project.recipe(sources, "scheduled.yaml", output="out/{id}"), project.folder / "serve.log"
    assert "five fields" in project.command("serve", recipe, "--cron", "nightly", ok=False).stderr

    def runs(state):
        return [run for run in dashboard.runs("scheduled") if run["state_type"] == state]

    def serve():
        with log.open("a") as sink:
            every_five_seconds, options = "* * * * * */5", {"stdout": sink, "stderr": sink}
            environment = dashboard.environment | ({} if OUTAGE_SECONDS else SHORT_CLOCKS)
            return project.start("serve", recipe, "--cron", every_five_seconds, environment=environment, **options)

    server = serve()
    try:
        wait_for(lambda: "Building scheduled" in log.read_text(), "serve")
        hub.fault = lambda path, start, end: None if end == 1 or reading.set() or release.wait(1000) else 500
        assert reading.wait(100)
        server.send_signal(signal.SIGINT)
        server.wait(30)
        assert (len(runs("CRASHED")), runs("RUNNING")) == (1, [])

        reading.clear()
        hold, hub.fault = hub.fault, lambda *_: None
        server = serve()
        wait_for(lambda: log.read_text().count("Building scheduled") == 2, "serve again")
        hub.fault = hold
        assert reading.wait(100)
        cancelled = {"state": {"type": {"any_": ["CANCELLED"]}}}
        wait_for(lambda: dashboard.ask("flow_runs/filter", flow_runs=cancelled), "a run that comes due meanwhile")
        dashboard.stop()
        wait_for(lambda: "Waiting for it" in log.read_text(), "word of the dashboard")
        time.sleep(OUTAGE_SECONDS)
        release.set()
        wait_for(lambda: list(project.folder.glob("out/*/manifest.json")), "the build, with no dashboard", 100)
        project.write("second.jsonl", ["second"])
        (project.folder / "second.jsonl").rename(project.folder / "data/second.jsonl")
        dashboard.start()
        first, second, *_ = wait_for(lambda: runs("COMPLETED")[1:] and runs("COMPLETED"), "a run after that", 100)
    finally:
        release.set()
        children = psutil.Process(server.pid).children(recursive=True) if server.poll() is None else []
        stop(server)
        psutil.wait_procs(children, 30)
    assert "1 units tokenized, 2 cached" in dashboard.log(second)
    assert f"{dashboard.url}/v2/" in log.read_text()
    assert "Traceback" not in log.read_text() and len(log.read_text().splitlines()) < 20
    assert any(
        str(project.folder / "out") in each["data"]
        for each in dashboard.of_run("artifacts", first)
        if each["type"] == "markdown"
    )
    built = sorted(Built(folder).texts() for folder in project.folder.glob("out/*/"))
    assert built == [["first", "held"], ["first", "second", "held"]]
    (deployment,) = dashboard.ask("deployments/filter", deployments={"name": {"like_": "scheduled"}})
    assert deployment["global_concurrency_limit"] is None  # its lease would end a build in an outage


def test_the_work_pool_deployment_builds_on_dask_to_s3(project, dashboard, cluster, s3, s3_server):
    cluster.add_worker()
    recipe = project.recipe({"a": project.write("a.jsonl", ["one"])}, "pooled.yaml", output=s3, cache=f"{s3}-cache")
    environment = (
        os.environ | dashboard.environment | {"PREFECT_API_URL": f"{dashboard.url}/api", "TOKENMILL_RECIPE": recipe}
    )

    def prefect(*arguments):
        command = [BIN / "prefect", "--no-prompt", *arguments]
        subprocess.run(command, env=environment, cwd=project.folder, check=True, capture_output=True, timeout=200)

    def run(**parameters):
        created = dashboard.ask(f"deployments/{deployment['id']}/create_flow_run", parameters=parameters)
        prefect("worker", "start", "--pool", "tokenmill", "--run-once")
        (finished,) = dashboard.ask("flow_runs/filter", flow_runs={"id": {"any_": [created["id"]]}})
        return finished["state_type"], dashboard.log(finished)

    dashboard.ask("work_pools/", name="tokenmill", type="process")
    prefect("deploy", "--prefect-file", DEPLOYMENTS / "prefect.yaml", "--all")
    (deployment,) = dashboard.ask("deployments/filter", deployments={"name": {"any_": ["nightly"]}})
    assert deployment["global_concurrency_limit"] is None
    assert deployment["schedules"][0]["schedule"]["cron"] == "0 2 * * *"

    assert run(dask=cluster.address)[0] == "COMPLETED"
    with cluster.client(workers=1) as client:
        assert list(client.run(lambda dask_worker: dask_worker.state.executed_count).values()) == [1]
    assert s3_server.fs.cat_file(f"{s3}/train.bin") == b"o\0n\0e\0\0\1"
    written = s3_server.fs.info(f"{s3}/manifest.json")
    state, log = run()
    assert (state, "already up to date" in log) == ("COMPLETED", True)
    assert s3_server.fs.info(f"{s3}/manifest.json") == written
    built = json.loads(s3_server.fs.cat_file(f"{s3}/manifest.json"))["id"]
    assert f"Build {built}: train 4 tokens in 1 document. Its report is {s3}/report.html" in log
    state, log = run(recipe=project.recipe({"a": {"path": "a.jsonl", "text": "body"}}, "wrong.yaml"))
    assert (state, 'has no column "body"' in log) == ("FAILED", True)


def test_the_compose_file_is_valid():
    if not (compose := shutil.which("docker-compose")):
        pytest.skip("docker-compose is not installed")
    command = [compose, "-f", DEPLOYMENTS / "compose.yaml", "config", "--format", "json"]
    services = json.loads(subprocess.run(command, check=True, capture_output=True).stdout)["services"]
    assert set(services) == {"server", "deploy", "worker", "dask-scheduler", "dask-worker", "s3"}
    assert {port["host_ip"] for service in services.values() for port in service.get("ports", [])} == {"127.0.0.1"}


def test_two_outputs_of_one_recipe_have_two_schedules(project, dashboard):
    recipe = project.recipe({"a": project.write("a.jsonl", ["one"])}, "twice.yaml")
    arguments = "serve", recipe, "--cron", "0 0 1 1 *", "--output"
    servers = [project.start(*arguments, output, environment=dashboard.environment) for output in ("x", "y")]

    def outputs():
        found = dashboard.ask("deployments/filter", deployments={"name": {"like_": "twice"}})
        return {Path(each["parameters"]["output"]).name for each in found}

    try:
        wait_for(lambda: outputs() == {"x", "y"}, "both deployments")
    finally:
        for each in servers:
            stop(each)
