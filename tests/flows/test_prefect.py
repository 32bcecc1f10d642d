"""Builds through a real Prefect server."""

import base64
import gzip
import json
import os
import re
import shutil
import signal
import threading
from pathlib import Path

import psutil
import pytest

from tests.support.hub import parquet
from tests.support.project import Built, finish, jsonl, sentences
from tests.support.servers import wait_for

ODD_NAME = "<b>*code*</b> [x](y)"

pytestmark = pytest.mark.slow


def edges(tasks):
    """The tasks that each task got its arguments from."""
    names = {task["id"]: name for name, task in tasks.items()}
    return {
        name: {names[each["id"]] for given in task["task_inputs"].values() for each in given}
        for name, task in tasks.items()
    }


def test_a_run_shows_its_tasks_retries_cache_hits_and_artifacts(project, dashboard, hub):
    hub.files["web.parquet"] = parquet({"text": sentences(2000)})
    faults = {0: 502, 4: 503}
    hub.fault = lambda path, start, end: faults.pop(start, None)
    sources = {"web": f"{hub.url}/files/web.parquet", ODD_NAME: project.write("code.jsonl", [*sentences(500, 1), ""])}
    recipe = project.recipe(sources, "shown.yaml", shuffle=True, validation="1%")

    def build(*flags):
        printed = json.loads(
            project.command("build", recipe, "--json", *flags, environment=dashboard.environment).stdout
        )
        run = dashboard.runs("shown")[-1]
        assert run["state_type"] == "COMPLETED"
        return printed, run, {name: task["state_name"] for name, task in dashboard.tasks(run, 7).items()}

    printed, first, states = build()
    assert printed["units"] == {"tokenized": 2, "cached": 0}
    assert (
        printed["id"]
        == project.run(recipe, output=str(project.folder / "direct"), cache=str(project.folder / "cold")).id
    )
    tokenizing = ["tokenize web", f"tokenize {ODD_NAME}"]
    others = dict.fromkeys(["plan", "select", "pack train", "pack val", "publish"], "Completed")
    assert states == others | dict.fromkeys(tokenizing, "Completed")
    assert edges(dashboard.tasks(first, 7)) == {
        "plan": set(),
        **{name: {"plan"} for name in tokenizing},
        "select": {"plan", *tokenizing},
        **{name: {"plan", "select"} for name in ("pack train", "pack val")},
        "publish": {"plan", "select", "pack train", "pack val"},
    }
    log = wait_for(lambda: "report.html" in (log := dashboard.log(first)) and log, "the run's last lines")
    assert re.search(r"(?m)^web: reading .*HTTP 503\. Retry 1", log)
    assert re.search(r'(?m)^source "web": looking up .*HTTP 502\. Retry 1', log)
    assert f"Build {printed['id']}: train {printed['tokens']['train']:,} tokens" in log
    artifacts = dashboard.of_run("artifacts", first)
    assert [each["data"] for each in artifacts if each["type"] == "progress"] == [100] * 3
    data = {each["key"]: each["data"] for each in artifacts}
    assert f"file://{project.folder}/out" in data["shown-output"]
    assert b"<svg" in base64.b64decode(data["shown-curriculum"].partition(",")[2])

    # Those parts were made by --direct.
    assert build("--output", "second", "--cache", "cold")[2] == others | dict.fromkeys(tokenizing, "Cached")
    shutil.rmtree(project.folder / "cache")
    printed, _, states = build("--output", "third")
    assert (printed["units"]["tokenized"], states["tokenize web"]) == (2, "Completed")


def test_the_dashboard_in_chromium(project, dashboard):
    playwright = pytest.importorskip("playwright.sync_api")
    if not (chromium := shutil.which("chromium")):
        pytest.skip("Chromium is not installed")
    sources = {"web": project.write("web.jsonl", sentences(500)), ODD_NAME: project.write("code.jsonl", ["x", ""])}
    project.command("build", project.recipe(sources, "seen.yaml"), environment=dashboard.environment)
    (run,) = dashboard.runs("seen")
    dashboard.tasks(run, 6)
    flags = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
    with playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=chromium, args=flags, chromium_sandbox=os.geteuid() != 0)
        page = browser.new_page()
        page.route(lambda url: not url.startswith(dashboard.url), lambda route: route.abort())
        page.goto(f"{dashboard.url}/v2/runs/flow-run/{run['id']}?tab=Artifacts")
        for text in ("seen-sources", "seen-curriculum", "seen-output"):
            page.get_by_text(text).first.wait_for()
        ids = {each["key"]: each["id"] for each in dashboard.of_run("artifacts", run)}
        page.goto(f"{dashboard.url}/v2/artifacts/artifact/{ids['seen-sources']}")
        page.get_by_role("cell", name="1 empty").wait_for()
        assert page.get_by_role("cell", name=ODD_NAME).inner_text().strip() == ODD_NAME
        page.goto(f"{dashboard.url}/v2/artifacts/artifact/{ids['seen-output']}")
        page.get_by_text(f"file://{project.folder}/out/report.html").first.wait_for()
        page.goto(f"{dashboard.url}/v2/artifacts/artifact/{ids['seen-curriculum']}")
        page.wait_for_function(
            "[...document.images].some(i => i.src.startsWith('data:image/svg') && i.naturalWidth > 400)"
        )
        browser.close()


def test_a_permanent_fault_fails_the_run_at_once_and_no_credential_is_stored(project, dashboard, hub):
    hub.files["secret.parquet"] = parquet({"text": sentences(100)})
    url = hub.url.replace("://", "://user:hunter2pass@") + "/files/secret.parquet?signature=hunter2sign"
    sources = {"a": project.write("a.jsonl", ["a"]), "b": url, "c": project.write("c.jsonl", ["c"])}
    recipe = project.recipe(sources, "guarded.yaml")
    environment = {"PREFECT_API_URL": f"{dashboard.url}/api", "HF_TOKEN": "hunter2token"}

    hub.fault = lambda path, start, end: 401 if start == 4 else None
    failed = project.command("build", recipe, environment=environment, ok=False)
    (run,) = dashboard.runs("guarded")
    b = dashboard.tasks(run, 4)["tokenize b"]
    assert (run["state_type"], b["state_type"], b["run_count"]) == ("FAILED", "FAILED", 1)
    assert "access denied (HTTP 401)" in failed.stderr
    lines = dashboard.ask("logs/filter", logs={"flow_run_id": {"any_": [run["id"]]}})
    said = [line for line in lines if "HTTP 401" in line["message"] and not line["task_run_id"]]
    assert min(line["created"] for line in said) < run["state"]["timestamp"]  # or the run's page would lack it
    assert "access denied (HTTP 401)" in run["state"]["message"]
    assert not (project.folder / "out").exists()

    faults = ["drop", 503]
    hub.fault = lambda path, start, end: faults.pop() if start == 4 and faults else None
    passed = project.command("build", recipe, "--json", environment=environment)
    assert json.loads(passed.stdout)["units"] == {"tokenized": 1, "cached": 2}
    assert hub.requests[-1][2] == "Basic " + base64.b64encode(b"user:hunter2pass").decode()
    refused = project.command("build", recipe, "--output", "s3://id:hunter2key@bucket/out", ok=False)
    assert "environment" in refused.stderr

    dashboard.tasks(dashboard.runs("guarded")[1], 7)
    folders = (
        dashboard.folder / "prefect",
        project.folder / "out",
        project.folder / "cache",
        Path(os.environ["TOKENMILL_HOME"]),
    )
    stored = b"".join(path.read_bytes() for folder in folders for path in folder.rglob("*") if path.is_file())
    stored += "".join(done.stdout + done.stderr for done in (failed, passed, refused)).encode()
    assert b"secret.parquet" in stored
    assert b"hunter2" not in stored


def test_two_builds_at_once_with_no_server_share_a_cache_quietly(project, tmp_path):
    recipe = project.recipe({"a": project.write("a.jsonl", jsonl(sentences(20_000)))})
    fresh = {"PREFECT_HOME": str(tmp_path / "prefect"), "TOKENMILL_HOME": str(tmp_path / "home")}
    builds = [project.start("build", recipe, "--output", name, environment=fresh) for name in ("one", "two")]
    servers = [wait_for(psutil.Process(build.pid).children, "an embedded server")[0] for build in builds]
    for build in builds:
        assert {line.split(":")[0] for line in finish(build).stderr.splitlines()} == {"Tokenizing a", "a", "packing"}
    assert Built(project.folder / "one").data() == Built(project.folder / "two").data()
    assert not any(server.is_running() for server in servers)


@pytest.mark.parametrize("how", ["direct", "dashboard", "embedded"])
def test_ctrl_c_stops_a_build_that_is_waiting_and_leaves_no_process(project, dashboard, hub, how):
    hub.files["a.parquet"] = parquet({"text": sentences(100)})
    hub.fault = lambda path, start, end: 429 if start == 4 else None
    recipe = project.recipe({"a": f"{hub.url}/files/a.parquet"}, f"stopped-{how}.yaml")
    flags, environment = ["--direct"] * (how == "direct"), dashboard.environment if how == "dashboard" else {}
    build = project.start("build", recipe, *flags, environment=environment)
    while "HTTP 429" not in build.stderr.readline():
        assert build.poll() is None
    children = psutil.Process(build.pid).children(recursive=True)
    build.send_signal(signal.SIGINT)
    assert "Stopped." in finish(build, ok=False).stderr  # the rate limit would hold it for 1,000 s
    assert (len(children), any(child.is_running() for child in children)) == (how == "embedded", False)
    if how == "dashboard":
        (run,) = dashboard.runs("stopped-dashboard")
        assert (run["state_type"], dashboard.tasks(run, 2)["tokenize a"]["state_type"]) == ("CRASHED", "CANCELLED")


def test_help_a_mistake_and_an_unchanged_recipe_never_import_prefect(project):
    recipe = project.recipe({"a": project.write("a.jsonl", ["one"])})
    project.run(recipe)
    wrong = project.recipe({"a": {"path": "a.jsonl", "text": "body"}}, "wrong.yaml")
    for arguments, ok in ((["--help"], True), (["build", recipe], True), (["build", wrong], False)):
        imports = project.command(*arguments, environment={"PYTHONPROFILEIMPORTTIME": "1"}, ok=ok).stderr
        assert "| tokenmill.cli.main" in imports
        assert "prefect" not in imports


def held_source(hub, release, copies):
    """The URL of a compressed file, of 7.5 MB a copy, whose end comes only once `release` is set."""
    hub.files["a.jsonl.gz"] = data = gzip.compress(jsonl(sentences(300, words=(4000, 4000)) * copies), 0)
    hub.fault = lambda path, start, end: None if end < len(data) or release.wait(120) else 500
    return f"{hub.url}/files/a.jsonl.gz"


def test_a_run_shows_a_source_move_and_outlives_its_server(project, dashboard, hub):
    recipe = project.recipe({"world": held_source(hub, release := threading.Event(), 12)}, "watched.yaml")
    build = project.start("build", recipe, "--json", environment=dashboard.environment)
    try:
        (run,) = wait_for(lambda: dashboard.runs("watched"), "the run")
        line = r"(?m)^world: [5-9]\d[\d.]*M of about ([\d.]+)M tokens \((\d+)%\)"  # the first estimates are rough
        seen = wait_for(lambda: re.search(line, dashboard.log(run)), "a line of progress")
        dashboard.stop()
        while "Prefect's server does not answer" not in build.stderr.readline():
            assert build.poll() is None
        release.set()
        printed = json.loads(finish(build).stdout)
    finally:
        release.set()
        build.kill()
        if dashboard.process.poll() is not None:
            dashboard.start()
    assert float(seen[1]) * 1e6 == pytest.approx(printed["tokens"]["train"], rel=0.3)
    assert 0 < int(seen[2]) < 100
    assert Built(project.folder / "out").id == printed["id"]
    (run,) = dashboard.runs("watched")
    assert run["state_type"] == "COMPLETED" and printed["id"] in run["state"]["message"]
    assert "watched-output" in [each["key"] for each in dashboard.of_run("artifacts", run)]
    assert {each["state_type"] for each in dashboard.of_run("task_runs", run)} == {"COMPLETED"}


def test_a_run_that_is_cancelled_through_prefect_stops(project, dashboard, hub):
    recipe = project.recipe({"a": held_source(hub, release := threading.Event(), 4)}, "cancelled.yaml")
    build = project.start("build", recipe, environment=dashboard.environment)
    try:
        (run,) = wait_for(lambda: dashboard.runs("cancelled"), "the run")
        wait_for(lambda: "tokens" in dashboard.log(run), "the tokenizing")
        dashboard.ask(f"flow_runs/{run['id']}/set_state", state={"type": "CANCELLING"})
        wait_for(lambda: dashboard.runs("cancelled")[0]["state_type"] == "CANCELLED", "its end")
    finally:
        release.set()
    assert "cancelled through Prefect" in finish(build, ok=False).stderr
    task = dashboard.tasks(run, 2)["tokenize a"]
    assert (task["state_type"], task["total_run_time"] > 2) == ("CANCELLED", True)  # its first line comes after 2 s
    assert not (project.folder / "out").exists()


def test_columns_and_a_shortfall_show_as_tasks(project, dashboard):
    texts = sentences(40, words=(20, 20))
    project.write("a.jsonl", texts[:20])
    for number in range(3):
        project.write(f"b/{number}.jsonl", texts[10 * number + 10 :][:10])
    keys = {"dedup": "exact", "decontaminate": {"path": project.write("eval.jsonl", texts[:1])}}
    recipe = project.recipe({"a": "a.jsonl", "b": {"path": "b", "tokens": 500}}, "rounds.yaml", **keys)
    project.command("build", recipe, environment=dashboard.environment)
    (run,) = dashboard.runs("rounds")
    dashboard.tasks(run, 11)
    tasks = sorted(dashboard.of_run("task_runs", run), key=lambda task: task["start_time"])
    assert [task["name"] for task in tasks[5:]] == [
        "select",
        "tokenize b",
        "measure b",
        "select",
        "pack train",
        "publish",
    ]
    assert [each["id"] for each in tasks[6]["task_inputs"]["shortfall"]] == [tasks[5]["id"]]
    assert Built(project.folder / "out").texts()[19] == texts[20]
