"""Dask workers, killed processes and a restarted S3 server."""

import json
import random
import threading
import time

import pytest

from tests.support.chats import TOKENIZER, write_sources
from tests.support.hub import parquet
from tests.support.project import Built, finish, jsonl, sentences
from tests.support.servers import wait_for
from tokenmill.audit.verify import verify
from tokenmill.concurrency import Threads
from tokenmill.errors import TokenmillError
from tokenmill.packing import pack

KEYS = {"shuffle": True, "validation": "2%", "shard_tokens": "300k"}

pytestmark = pytest.mark.slow


def test_dask_from_s3_to_s3_gives_the_local_bytes_though_a_worker_dies(
    project, cluster, s3, s3_server, hub, gpt2, monkeypatch
):
    first, _ = cluster.add_worker(), cluster.add_worker()
    files = {f"{n}.jsonl": jsonl(sentences(4000, n)) for n in range(6)} | {"special.jsonl": jsonl(["a<|endoftext|>b"])}
    for name, data in files.items():
        project.write(f"data/{name}", data)
        s3_server.fs.pipe_file(f"{s3}/data/{name}", data)
    hub.files = {f"{n}.parquet": parquet({"text": sentences(300, 10 + n)}) for n in range(2)}
    sources = {"slow": {"path": [f"{hub.url}/files/{name}" for name in hub.files]}}
    sources["small"] = {"path": project.write("small.jsonl", sentences(50, 20)), "local": True}
    local = project.build(sources | {"web": "data"}, tokenizer=gpt2, **KEYS)

    # Each worker is held in the middle of a unit until both are there, and then one is killed.
    both_reading = threading.Barrier(2, action=first.kill)
    reads = []

    def hold(path, start, end):
        if start == 4 and len(reads) < 2:
            reads.append(path)
            both_reading.wait(60)

    hub.fault = hold
    monkeypatch.setattr(pack, "JOB_TOKENS", 1)
    with cluster.client(workers=2) as client:
        options, places = {"dask": cluster.address}, {"output": f"{s3}/out", "cache": f"{s3}/cache"}
        remote = project.build(sources | {"web": f"{s3}/data"}, options, tokenizer=gpt2, **places, **KEYS)
        (executed,) = client.run(lambda dask_worker: dask_worker.state.executed_count).values()
    assert first.wait(5) == -9
    assert (remote.manifest["id"], remote.tokenized) == (local.id, 10)
    assert remote.manifest["splits"] == local.manifest["splits"]
    train = remote.manifest["splits"]["train"]["shards"]
    assert executed >= 9 + len(train) - 2 > 10  # units and shards, but for what the dead worker finished
    assert b"".join(s3_server.fs.cat_file(f"{s3}/out/{shard['file']}") for shard in train) == local.data()
    spelled = [64, 27, 91, 437, 1659, 5239, 91, 29, 65, 50256]
    assert spelled in [document.tolist() for document in local.documents() + local.documents("val")]

    victim = max(s3_server.fs.glob(f"{s3}/cache/parts/*/*.part"), key=s3_server.fs.size)
    s3_server.fs.pipe_file(victim, b"\xff\xff" + s3_server.fs.cat_file(victim)[2:])
    places["output"] = f"{s3}/mended"
    mended = project.build(sources | {"web": f"{s3}/data"}, options, tokenizer=gpt2, **places, **KEYS)
    assert (mended.manifest["id"], mended.tokenized) == (local.id, 1)


def test_masks_cleaning_and_a_function_that_the_workers_lack_give_the_local_bytes_and_so_does_after(
    project, cluster, s3, s3_server, monkeypatch
):
    cluster.add_worker()
    sources = write_sources(project)
    # It runs on a worker only from the text that it was sent.
    code = project.write("clean.py", "import pathlib\npathlib.Path(__file__).unlink(True)\nfix = str.lower")
    sources["text"] = {"path": sources["text"], "map": "clean.py:fix", "redact": "ip"}
    sources["text"]["quality"] = {"gopher": {"min_words": 6, "min_stop_words": "off", "min_alphabetic_words": "off"}}
    text = (project.folder / code).read_text()
    keys = {"tokenizer": TOKENIZER, "shuffle": True, "shard_tokens": "30k", "dedup": "near"}
    monkeypatch.setattr(pack, "JOB_TOKENS", 1)
    cluster.client(workers=1).close()
    manifests = []
    for root, options in ((str(project.folder), {}), (s3, {"dask": cluster.address})):
        common = keys | {"cache": f"{root}/cache"}
        for own in (
            {"output": f"{root}/first", "validation": "5%", "stages": [{"mix": {"text": "5k", "chat": "30k"}}]},
            {"output": f"{root}/next", "after": f"{root}/first"},
        ):
            project.write(code, text)
            manifests.append(project.build(sources, options, **common | own).manifest)
    for local, remote in zip(manifests[:2], manifests[2:], strict=True):
        assert (local["id"], local["files"]["train.mask.bin"]) == (remote["id"], remote["files"]["train.mask.bin"])
        assert local["sources"]["text"]["dropped"] == remote["sources"]["text"]["dropped"]
    assert manifests[3]["sources"]["text"]["dropped"].keys() >= {"gopher", "served", "held_out"}
    verify(f"{s3}/next")


def test_workers_are_checked_before_any_work(project, cluster, s3, s3_server, tmp_path):
    other = tmp_path / "other-release"
    other.mkdir()
    (other / "sitecustomize.py").write_text("import tokenmill\ntokenmill.__version__ = '0.0.1'\n")
    cluster.add_worker(PYTHONPATH=str(other))
    cluster.add_worker(AWS_ACCESS_KEY_ID="", AWS_SECRET_ACCESS_KEY="")
    s3_server.fs.pipe_file(f"{s3}/a.jsonl", jsonl(["one"]))
    cluster.client(workers=2).close()
    message = project.error(project.build, {"a": f"{s3}/a.jsonl"}, {"dask": cluster.address}, cache=f"{s3}/cache")
    for expected in ("has tokenmill 0.0.1", "cannot read and write the cache", f"cannot read {s3}/a.jsonl"):
        assert expected in message
    assert not s3_server.fs.find(f"{s3}/cache")


def test_a_restart_of_s3_is_waited_out(project, s3, s3_server):
    if not s3_server.durable:
        pytest.skip("moto forgets its objects when it stops")
    for number in range(12):
        s3_server.fs.pipe_file(f"{s3}/data/{number}.jsonl", data := jsonl(sentences(5000, number)))
        project.write(f"data/{number}.jsonl", data)
    recipe = project.recipe({"a": f"{s3}/data"}, "remote.yaml", output=f"{s3}/out", cache=f"{s3}/cache", **KEYS)
    build = project.start("build", recipe, "--direct", "--json", "--workers", "1")
    wait_for(lambda: s3_server.fs.find(f"{s3}/cache/parts"), "a first part")
    s3_server.kill()
    try:
        while "Retry" not in build.stderr.readline():
            assert build.poll() is None
    finally:
        s3_server.start()
    assert json.loads(finish(build).stdout)["id"] == project.build({"a": "data"}, **KEYS).id
    assert not verify(f"{s3}/out").warnings


def test_after_sigkill_at_any_moment_the_same_command_finishes(project):
    for number in range(10):
        project.write(f"data/{number}.jsonl", sentences(2500, number, (50, 150)))
    keys = KEYS | {"shard_tokens": "100k"}
    expected = project.build({"a": "data"}, output="expected", cache="other-cache", **keys).id
    earlier = {"a": project.write("earlier.jsonl", sentences(3000))}
    moments = ["cache/parts/*/*.receipt", "out/.staging-*/train-*", "out/.lock-*"]
    chance = random.Random(4)
    for round_, moment in enumerate(moments):
        cache = f"cache-{round_}"
        old = project.build(earlier, cache="other-cache", **keys)
        recipe = project.recipe({"a": "data"}, cache=cache, **keys)
        build = project.start("build", recipe, "--direct")
        while not any(project.folder.glob(moment.replace("cache", cache))) and build.poll() is None:
            time.sleep(0.0005)
        time.sleep(chance.random() * (0.01 if "lock" in moment else 0.1))
        build.kill()
        build.communicate()

        if json.loads((old.folder / "manifest.json").read_text())["status"] == "complete":
            assert Built(old.folder).id in (old.id, expected)
            assert not verify(str(old.folder)).warnings
        else:
            assert "stopped while publishing" in project.error(verify, str(old.folder))
        finished = len(list(project.folder.glob(f"{cache}/parts/*/*.receipt")))
        again = project.run(recipe)
        assert (again.id, again.tokenized) == (expected, 10 - finished)
        assert not verify(str(again.folder)).warnings
        if not again.up_to_date:
            assert {path.name for path in again.folder.iterdir()} == {*again.manifest["files"], "manifest.json"}


def test_dask_says_that_it_waits_for_a_worker_and_that_its_scheduler_is_gone(
    project, cluster, hub, monkeypatch, caplog
):
    monkeypatch.setattr("tokenmill.run.cluster.WATCH_SECONDS", 0.2)
    monkeypatch.setattr("tokenmill.run.cluster.CONNECT_SECONDS", 3)
    monkeypatch.setattr("tokenmill.run.runner.RETRY_SECONDS", [0.1, 0.1])
    texts, reads, release = sentences(100), threading.Semaphore(0), threading.Event()
    hub.files["a.parquet"] = parquet({"text": texts})
    hub.fault = lambda path, start, end: None if start != 4 or reads.release() or release.wait(100) else 500
    worker = cluster.add_worker()
    cluster.client(1).close()  # on a busy machine, the scheduler starts later than those 3 s
    with Threads(1) as thread:
        build = thread.submit(project.build, {"a": f"{hub.url}/files/a.parquet"}, {"dask": cluster.address})
        try:
            assert reads.acquire(timeout=60)
            caplog.clear()
            worker.kill()
            wait_for(lambda: "has no worker" in caplog.text, "word of the workers")
            worker = cluster.add_worker()
            assert reads.acquire(timeout=60)
            cluster.scheduler.kill()
            with pytest.raises(TokenmillError, match=f"cannot reach the Dask scheduler at {cluster.address}"):
                build.result(60)
        finally:
            release.set()
    assert "lost the Dask scheduler" in caplog.text
