import hashlib
import json
import random
import threading
import time
from datetime import UTC, datetime

import pytest

from tests.support.project import Built, sentences
from tokenmill import build
from tokenmill.concurrency import in_parallel
from tokenmill.loader import TokenStore
from tokenmill.packing import shards
from tokenmill.run import steps
from tokenmill.storage import s3 as s3_module
from tokenmill.storage import staging
from tokenmill.storage.location import Location


def uploads(s3, s3_server):
    return s3_server.fs.call_s3("list_multipart_uploads", Bucket="tests", Prefix=s3.split("/")[-1]).get("Uploads", [])


def test_files_that_no_build_wrote_are_kept_without_overwrite(project):
    sources = {"a": project.write("a.jsonl", ["one"])}
    project.write("out/train.bin", "mine")
    project.write("out/notes.txt", "mine")
    assert "train.bin, which no tokenmill build wrote" in project.error(project.build, sources)
    assert (project.folder / "out/train.bin").read_text() == "mine"
    assert project.build(sources, {"overwrite": True}).texts() == ["one"]
    project.write("out/val.bin", "mine")
    assert "val.bin" in project.error(project.build, sources, validation="1%")
    assert (project.folder / "out/notes.txt").read_text() == "mine"


@pytest.mark.parametrize("placeholder", ["{id}", "{date}/mix"])
def test_placeholders_keep_earlier_builds_and_name_the_newest(project, placeholder):
    def again():
        return project.build({"a": "a.jsonl"}, output=f"out/{placeholder}")

    project.write("a.jsonl", ["one"])
    first = again()
    assert str(first.folder).endswith(placeholder.format(id=first.id, date=datetime.now(UTC).date()))
    assert again().up_to_date
    project.write("a.jsonl", ["two"])
    second = again()
    latest = json.loads((project.folder / "out/latest.json").read_text())
    assert (latest["id"], project.folder / "out" / latest["path"]) == (second.id, second.folder)
    assert Built(first.folder).texts() == (["one"] if placeholder == "{id}" else ["two"])


@pytest.mark.slow
def test_a_fault_in_mid_upload_leaves_the_earlier_build_and_no_upload(project, s3, s3_server, monkeypatch):
    monkeypatch.setattr(s3_module, "UPLOAD_BYTES", 5 << 20)
    before = project.build({"a": project.write("a.jsonl", ["one"])}, output=s3)
    stored, calls, gather = s3_server.fs.cat(s3_server.fs.find(s3)), [], shards.gather

    def failing(*arguments):
        calls.append(1)
        if len(calls) == 9:
            while not uploads(s3, s3_server):
                time.sleep(0.05)
            raise OSError(28, "No space left on device")
        return gather(*arguments)

    monkeypatch.setattr(shards, "gather", failing)
    project.write("a.jsonl", ["x" * 1_000_000] * 10)
    assert "No space left" in project.error(project.build, {"a": "a.jsonl"}, output=s3)
    assert s3_server.fs.cat(s3_server.fs.find(s3)) == stored
    assert not uploads(s3, s3_server)

    after = project.build({"a": "a.jsonl"}, output=s3).manifest
    assert after["id"] != before.manifest["id"]
    assert hashlib.sha256(s3_server.fs.cat_file(f"{s3}/train.bin")).hexdigest() == after["files"]["train.bin"]["sha256"]


@pytest.mark.parametrize(("expected", "room"), [(600 * 10**9, 1200 * 10**9), (0, 160 * 10**9)])
def test_a_large_file_fits_10000_equal_uploads(expected, room):
    assert s3_module.upload_bytes(expected) * s3_module.MAX_REQUESTS >= room
    assert 5 << 20 <= s3_module.upload_bytes(expected) <= 5 << 30


def test_after_a_fault_in_mid_swap_readers_refuse_until_a_rerun(project, monkeypatch):
    sources = {"a": project.write("a.jsonl", sentences(50))}
    project.build(sources, shard_tokens=1000)
    move = Location.move_to
    with monkeypatch.context() as patch:
        patch.setattr(Location, "move_to", lambda self, to: 1 / 0 if "offsets" in to.name else move(self, to))
        with pytest.raises(ZeroDivisionError):
            project.build(sources, shuffle=True)
    assert "stopped while publishing" in project.error(TokenStore, project.folder / "out", "train")
    built = project.build(sources, shard_tokens=5000)
    assert built.texts() == sentences(50)
    assert {path.name for path in built.folder.iterdir()} == {*built.manifest["files"], "manifest.json"}


def test_builds_that_publish_at_the_same_moment_leave_one_of_them(project, monkeypatch):
    barrier, take_samples, move = threading.Barrier(3), steps.take_samples, Location.move_to
    monkeypatch.setattr(steps, "take_samples", lambda *arguments: (barrier.wait(60), take_samples(*arguments))[1])
    monkeypatch.setattr(Location, "move_to", lambda self, to: (time.sleep(random.random() / 20), move(self, to)))
    project.write("a.jsonl", sentences(200))
    recipes = [
        project.recipe({"a": "a.jsonl"}, f"{n}.yaml", seed=n, shuffle=True, shard_tokens=3000 + 999 * n)
        for n in range(3)
    ]
    ids = [manifest["id"] for manifest in in_parallel(lambda recipe: build(recipe, direct=True), recipes)]
    built = Built(project.folder / "out")
    assert built.id in ids
    found = {path.name: hashlib.sha256(path.read_bytes()).hexdigest() for path in built.folder.iterdir()}
    del found["manifest.json"]
    assert found == {name: file["sha256"] for name, file in built.manifest["files"].items()}


@pytest.mark.slow
def test_a_lock_outlasts_its_lease_while_held_and_expires_when_not(s3, monkeypatch):
    monkeypatch.setattr(staging, "LEASE_SECONDS", 2.0)
    folder, events = Location(s3), []
    (folder / ".lock-from-a-machine-that-died").write(b".")

    def rival():
        with staging.locked(folder):
            events.append("rival")

    with staging.locked(folder) as check:
        thread = threading.Thread(target=rival)
        thread.start()
        time.sleep(3.5)
        check()
        events.append("holder")
    thread.join()
    assert events == ["holder", "rival"]
    assert not folder.children()
