"""A power cut loses whatever was not flushed, so the order of flushes and renames decides what is left."""

import errno
import os

import pytest

from tests.support.project import Built
from tokenmill.storage.exports.export import export


@pytest.fixture
def calls(monkeypatch):
    """Each flush and rename as it ends: its kind, the file's inode, and a rename's target."""
    seen, fsync, replace = [], os.fsync, os.replace

    def flushing(descriptor):
        fsync(descriptor)
        seen.append(("flush", os.fstat(descriptor).st_ino, None))

    def renaming(source, target):
        inode = os.stat(source).st_ino
        replace(source, target)
        seen.append(("rename", inode, target))

    monkeypatch.setattr(os, "fsync", flushing)
    monkeypatch.setattr(os, "replace", renaming)
    return seen


def story(calls, folder):
    """A letter for each change to the folder: `m` names the manifest, `f` another file, and `|` flushes the names."""
    letters, flushed = "", set()
    for kind, inode, target in calls:
        if kind == "flush":
            flushed.add(inode)
            letters += "|" * (inode == folder.stat().st_ino)
        elif os.path.dirname(target) == str(folder) and not os.path.basename(target).startswith("."):
            assert inode in flushed, f"{target} got its name before its bytes were stored"
            flushed.remove(inode)
            letters += "m" if target.endswith("manifest.json") else "f"
    return letters


def test_each_step_of_a_publish_is_stored_before_the_next(project, calls):
    built = project.build({"a": project.write("a.jsonl", ["one", "two", "three"])}, shard_tokens=5)
    assert story(calls, built.folder) == "m|" + "f" * len(built.manifest["files"]) + "|m|"


def test_an_export_is_stored_before_it_is_named(project, calls, tmp_path):
    built = project.read("a.jsonl", ["one"])
    calls.clear()
    export(str(built.folder), "megatron", str(tmp_path / "to"))
    assert story(calls, tmp_path / "to") == "ff|"


def failing_with(number):
    def fsync(descriptor):
        raise OSError(number, os.strerror(number))

    return fsync


def test_a_disk_that_fails_to_store_the_files_leaves_the_earlier_build(project, monkeypatch):
    before = project.read("a.jsonl", ["one"])
    monkeypatch.setattr(os, "fsync", failing_with(errno.EIO))
    assert "Input/output error" in project.error(project.read, "a.jsonl", ["two"])
    assert Built(before.folder).texts() == ["one"]


def test_a_file_system_that_cannot_flush_still_takes_a_build(project, monkeypatch):
    monkeypatch.setattr(os, "fsync", failing_with(errno.EINVAL))
    assert project.read("a.jsonl", ["one"]).texts() == ["one"]
