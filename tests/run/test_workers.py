"""Worker processes, and how many of them a machine gets."""

import gzip
import logging
import os
import signal
import subprocess
import sys
import threading
from collections import Counter

import psutil
import pytest

from tests.support.hub import parquet
from tests.support.project import finish, jsonl, sentences
from tests.support.servers import wait_for
from tokenmill.concurrency import CORES, LISTENER, Submissions, pause, setting, tell
from tokenmill.errors import TransientError
from tokenmill.run import processes, resources
from tokenmill.run.processes import ProcessWorkers


def workers_of(pid):
    return [child for child in psutil.Process(pid).children() if "tokenmill.run.worker" in child.cmdline()]


@pytest.mark.slow
def test_processes_give_the_bytes_columns_and_errors_of_threads_and_nothing_outlives_the_build(
    project, gpt2, monkeypatch
):
    texts = sentences(900, words=(15, 40))
    project.write("d/a.jsonl.gz", gzip.compress(jsonl({"text": text, "n": len(text)} for text in texts[:450])))
    project.write("d/b.parquet", parquet({"text": texts[450:], "n": range(450)}))
    keys = {"tokenizer": gpt2, "shuffle": True, "decontaminate": {"path": project.write("eval.jsonl", texts[::50])}}
    sources, threads = {"a": {"path": "d", "order_by": "n"}}, set(threading.enumerate())
    expected = project.build(sources, {"workers": 2}, **keys)

    monkeypatch.setattr(resources, "PROCESS_BYTES", 0)
    monkeypatch.setattr(resources, "THREADS_PER_PROCESS", 2)
    monkeypatch.setattr("tokenmill.parts.tokenize.unit_slices", None)  # so that this process can read no unit
    built = project.build(sources, {"workers": 4}, output="processes", cache="cold", **keys)
    assert (built.id, built.tokenized, built.sources) == (expected.id, 2, expected.sources)
    assert built.sources["a"]["dropped"] == {"contaminated": 18}
    project.write("d/c.jsonl", jsonl([{"text": "a", "n": 1}]) + b"broken\n")
    assert 'source "a": d/c.jsonl, line 2' in project.error(project.build, sources, {"workers": 4})
    assert not workers_of(os.getpid())
    wait_for(
        lambda: not any(each.name.startswith("tokenmill") for each in set(threading.enumerate()) - threads),
        "threads",
        10,
    )


def wait_for_cores(count):
    tell(os.getpid())
    while CORES.get().count < count:
        pause(0.01)
    return os.getpid()


def meet(folder, count):
    """Wait until so many jobs run at once, and warn as each of them does."""
    (folder / str(threading.get_native_id())).touch()
    wait_for(lambda: len(list(folder.iterdir())) == count, "the other jobs")
    logging.getLogger("tokenmill").warning("the same words")
    return os.getpid()


def test_jobs_share_a_process_until_its_threads_are_busy_and_their_warning_is_given_once(tmp_path, caplog):
    workers = ProcessWorkers(4, 2, 1, ())
    try:
        jobs = [workers.submit(meet, tmp_path, 4) for _ in range(4)]
        assert sorted(Counter(job.result(60) for job in jobs).values()) == [2, 2]
    finally:
        workers.shutdown()
    assert caplog.messages == ["the same words"]


def test_a_job_is_heard_lent_idle_cores_stopped_and_its_death_is_a_passing_fault(monkeypatch):
    monkeypatch.setattr(processes, "LENDING_SECONDS", 0)
    workers, heard = ProcessWorkers(2, 1, 1, ()), []
    try:
        with setting(LISTENER, heard.append), Submissions(workers) as running:
            running.submit(wait_for_cores, 2)
            assert heard == [running.next_result()] != [os.getpid()]
            running.submit(wait_for_cores, 3)
            wait_for(lambda: len(heard) == 2, "the second job")
        with pytest.raises(TransientError, match="ended by signal 9"):
            workers.submit(signal.raise_signal, 9).result(60)
        assert not psutil.pid_exists(heard[0])  # the stopped job had left that process idle
        assert workers.submit(abs, -1).result(60) == 1
    finally:
        workers.shutdown()


@pytest.mark.slow
def test_a_script_with_no_main_guard_runs_once_and_its_workers_die_with_it(project):
    for number in range(2):
        project.write(f"d/{number}.jsonl", jsonl(["word " * 2000]) * 2600)
    recipe = project.recipe({"a": "d"})
    script = f"print('ran', flush=True)\nimport tokenmill\ntokenmill.build({recipe!r}, direct=True, workers=5)\n"
    run = subprocess.Popen(
        [sys.executable, project.folder / project.write("script.py", script)], stdout=-1, stderr=-1, text=True
    )
    children = wait_for(lambda: any(project.folder.glob("cache/parts/*/*")) and workers_of(run.pid), "a part")
    run.kill()
    assert finish(run, ok=False).stdout == "ran\n"
    wait_for(lambda: all(not each.is_running() or each.status() == "zombie" for each in children), "their end", 20)


@pytest.mark.parametrize(
    ("membership", "files", "workers"),
    [
        ("0::/a/b", {"a/b/cpu.max": "max 100000", "a/memory.max": "max"}, 64),
        ("0::/a/b", {"a/b/cpu.max": "800000 100000", "a/cpu.max": "250000 100000"}, 3),
        ("0::/elsewhere", {"cpu.max": "50000 100000"}, 1),
        ("0::/", {"memory.max": str(4 << 30)}, 7),
        ("0::/", {"memory.max": str(100 << 20)}, 1),
        ("4:cpu,cpuacct:/", {"cpu/cpu.cfs_quota_us": "400000", "cpu/cpu.cfs_period_us": "100000"}, 4),
        ("4:cpu:/\n3:memory:/", {"cpu/cpu.cfs_quota_us": "-1", "memory/memory.limit_in_bytes": str(3 << 30)}, 5),
    ],
)
def test_the_default_follows_the_mask_and_the_container(project, monkeypatch, membership, files, workers):
    for name, text in (files | {"membership": membership}).items():
        project.write(name, text + "\n")
    monkeypatch.setattr("tokenmill.machine.CGROUPS", project.folder)
    monkeypatch.setattr("tokenmill.machine.MEMBERSHIPS", project.folder / "membership")
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(64), raising=False)
    monkeypatch.setattr(os, "sysconf", lambda name: 1 << 20)
    assert resources.default_workers() == workers


def test_a_dask_worker_must_have_the_same_code_and_may_have_other_packages(project, monkeypatch):
    cluster = pytest.importorskip("tokenmill.run.cluster")
    monkeypatch.setattr(cluster, "__file__", str(project.folder / project.write("tokenmill/run/cluster.py", "")))
    before = cluster.version.__wrapped__()
    project.write("other/__init__.py", "x = 1")
    assert cluster.version.__wrapped__() == before
    project.write("tokenmill/api.py", "x = 1")
    assert cluster.version.__wrapped__() != before
