"""A build leaves its caller as it was, keeps secrets out of its files, and takes its workers with it."""

import json
import logging
import os
import signal
from contextlib import nullcontext

import psutil
import pytest

from tests.support.project import sentences
from tests.support.servers import wait_for
from tokenmill import api
from tokenmill.plan import make
from tokenmill.plan.plan import Options
from tokenmill.run import processes

CELL = """
import csv, logging, os, random, tokenmill
for name in ("DO_NOT_TRACK", "PREFECT_SERVER_ANALYTICS_ENABLED"):
    del os.environ[name]
logging.basicConfig(filename="mine.log", filemode="w", level=logging.INFO)
logging.info("before")
random.seed(0)
state = lambda: (dict(os.environ), random.getstate(), csv.field_size_limit(), logging.getLogger().level)
before = state()
manifest = tokenmill.build("recipe.yaml")
logging.info("after")
import prefect.settings
assert not prefect.settings.get_current_settings().server.analytics_enabled
assert state() == before, set(state()[0].items()) ^ set(before[0].items())
assert manifest["splits"]["train"]["tokens"] == 4
"""


@pytest.mark.slow
def test_a_notebook_is_left_as_it_was(project):
    from jupyter_client.manager import start_new_kernel

    project.recipe({"a": project.write("a.csv", "text\none\n")})
    manager, client = start_new_kernel(cwd=str(project.folder))
    try:
        reply = client.execute_interactive(CELL, timeout=200)["content"]
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
    assert reply["status"] == "ok", reply
    log = (project.folder / "mine.log").read_text()
    assert "before" in log and "after" in log


def files_with(project, secret):
    written = [path for folder in ("out", "cache") for path in (project.folder / folder).rglob("*") if path.is_file()]
    assert written
    return [path.name for path in written if secret.encode() in path.read_bytes()]


def test_what_redact_hides_is_not_quoted_from_other_rows(project):
    rows = [
        {"text": "fine", "ok": 1},
        {"text": "x@corp.org at 10.9.8.7", "ok": 0},
        {"text": ["mail it to this address, which is y@corp.org"], "ok": 1},
        {"text": "a" * 292 + " z@corp.org", "ok": 0},
    ]
    built = project.read("a.jsonl", rows, where="ok == 1", redact=["email", "ip"], on_bad_row="skip")
    assert built.sources["data"]["dropped"] == {"where": 2, "bad_row": 1}
    assert files_with(project, "@co") == files_with(project, "10.9.8") == []


def test_a_maps_url_loses_its_secrets(project, hub):
    hub.files["m.py"] = b"def fix(text): return text.upper()"
    url = hub.url.replace("://", "://me:PASSWORD@") + "/files/m.py?token=TOKEN123:fix"
    built = project.build({"a": {"path": project.write("a.jsonl", ["one"]), "map": url}}, {"allow_code": True})
    assert built.texts() == ["ONE"] and built.manifest["recipe"]["sources"]["a"]["map"] == f"{hub.url}/files/m.py:fix"
    assert files_with(project, "PASSWORD") == files_with(project, "TOKEN123") == []


def with_map(project, body):
    project.write("m.py", f"import os, re\nprint('loading')\ndef fix(text):\n    {body}\n    return text")
    return project.recipe({"a": {"path": project.write("a.jsonl", ["one"]), "map": "m.py:fix"}})


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
@pytest.mark.slow
def test_a_stuck_map_ends_with_its_builder(project, number):
    recipe = with_map(project, "open('began', 'w').close(); re.match('(a+)+b', 'a' * 99)")
    builder = project.start("build", recipe, "--direct")
    wait_for((project.folder / "began").exists, "the map")
    workers = psutil.Process(builder.pid).children()
    try:
        builder.send_signal(number)
        builder.communicate(timeout=20)
        wait_for(lambda: all(not each.is_running() or each.status() == "zombie" for each in workers), "their end", 10)
    finally:
        for each in filter(psutil.Process.is_running, workers):
            each.kill()
    assert workers


@pytest.mark.parametrize("body", ["os.abort()", "os._exit(3)"])
def test_a_map_that_crashes_is_named_with_its_file(project, body):
    error = project.error(project.run, with_map(project, body))
    assert "a.jsonl, with map: m.py:fix" in error and "memory" not in error


def test_what_a_map_prints_goes_to_stderr(project):
    done = project.command("build", with_map(project, "print('mapping'); os.write(1, b'raw')"), "--direct", "--json")
    assert json.loads(done.stdout)["tokens"] == {"train": 4}
    assert "loading" in done.stderr and "mapping" in done.stderr and "raw" in done.stderr


def test_a_suspended_worker_is_named(project, monkeypatch, caplog):
    monkeypatch.setattr(processes, "SILENT_SECONDS", 0.3)
    note = f"open({str(project.folder / 'pid')!r}, 'w').write(str(os.getpid()))"
    recipe = with_map(project, f"{note}; os.kill(os.getpid(), {int(signal.SIGSTOP)})")

    class Waker(logging.Handler):
        def emit(self, record):
            if "(suspended)" in record.getMessage():
                os.kill(int((project.folder / "pid").read_text()), signal.SIGCONT)

    monkeypatch.setattr(logging.getLogger("tokenmill"), "handlers", [Waker()])
    assert project.run(recipe).texts() == ["one"]
    assert any("(suspended)" in line and "a.jsonl" in line for line in caplog.messages)


def test_a_fault_of_ours_is_not_blamed_on_the_user(project, monkeypatch):
    monkeypatch.setattr(make, "resolve_tokenizer", lambda: None)
    with pytest.raises(TypeError):
        project.read("a.jsonl", ["one"])


def test_progress_says_who_waits_and_what_survives(project, small_units):
    heard, texts = [], sentences(3000)
    sources = {
        "a": {"path": project.write("a.jsonl", texts), "tokens": "2k"},
        "b": {"path": "a.jsonl", "language": "en"},
    }
    sources["b"]["path"] = project.write(
        "b.jsonl", ["This is a sentence in the English language.", "1 2 3 4 5 6 7 8 9"]
    )
    recipe = project.recipe(sources, shuffle=True, accept="no-validation")
    api.run(recipe, Options(), True, lambda plan: nullcontext(heard.append))
    of_a, of_b = ([each for each in heard if each.source == name] for name in "ab")
    assert of_a[0].tokens == of_b[0].tokens == 0
    assert max(each.tokens for each in of_a) > 2000  # a wave holds more than the budget, and the figure goes on
    assert (of_b[-1].done, of_b[-1].tokens) == (True, 44)
