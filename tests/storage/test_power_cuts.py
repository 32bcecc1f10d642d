"""Record what a build or an export asks of the disk, then try every state in which a power cut could leave it.

The model promises only what POSIX does. A file's bytes are safe once it is synced, and are zeros otherwise. A change
of name is safe once its folder is synced; until then any of the changes may be lost, in any combination.
"""

import errno
import fcntl
import hashlib
import json
import os
import random
import shutil
import stat
import threading
from itertools import combinations
from pathlib import Path

import pytest

from tests.storage.swaps import Edition, output_at
from tests.support.project import sentences
from tokenmill.errors import TokenmillError
from tokenmill.exports.export import export
from tokenmill.loader import Loader
from tokenmill.packing.publish import finish_swap, swap_in
from tokenmill.storage import sync
from tokenmill.storage.location import Location
from tokenmill.storage.staging import staging_folder
from tokenmill.storage.writer import FileWriter


class Disk:
    """Notes, at each sync and after each rename, what the visible files are and what of that is safe."""

    def __init__(self, root, monkeypatch):
        self.root, self.events, self.states = root, [], {}
        self._lock = threading.RLock()
        self._safe = self._visible()
        self._synced = {(inode, data) for inode, data in self._safe.values()}
        fsync, replace = os.fsync, os.replace

        def synced(descriptor):
            with self._lock:
                self._cut()
                fsync(descriptor)
                self._note_sync(os.fstat(descriptor))

        def replaced(source, target):
            with self._lock:
                replace(source, target)
                if (name := os.path.relpath(target, root)) in self._visible():
                    self.events.append(name)
                self._cut()

        monkeypatch.setattr(os, "fsync", synced)
        monkeypatch.setattr(os, "replace", replaced)
        monkeypatch.delattr(fcntl, "F_FULLFSYNC", raising=False)

    def _files(self):
        return {str(path.relative_to(self.root)): path for path in self.root.rglob("*") if path.is_file()}

    def _visible(self):
        files = {name: path for name, path in self._files().items() if not name.startswith((".", "incomplete-"))}
        return {name: (path.stat().st_ino, path.read_bytes()) for name, path in files.items()}

    def _note_sync(self, status):
        if stat.S_ISDIR(status.st_mode):
            for folder in (path for path in [self.root, *self.root.glob("[!.]*/")] if path.is_dir()):
                if os.path.samestat(folder.stat(), status) and not folder.name.startswith("incomplete-"):
                    here = str(folder.relative_to(self.root))
                    self._safe = {name: file for name, file in self._safe.items() if str(Path(name).parent) != here}
                    self._safe |= {
                        name: file for name, file in self._visible().items() if str(Path(name).parent) == here
                    }
                    self.events.append(f"sync {here}")
            return
        for path in self._files().values():
            try:
                if os.path.samestat(path.stat(), status):
                    self._synced.add((status.st_ino, path.read_bytes()))
            except FileNotFoundError:  # a heartbeat's temporary file
                pass

    def _cut(self):
        now = self._visible()
        changed = [name for name in {*now, *self._safe} if now.get(name) != self._safe.get(name)]
        for count in range(len(changed) + 1):
            for kept in combinations(changed, count):
                state = {name: file for name, file in (self._safe | {n: now.get(n) for n in kept}).items() if file}
                state = {name: file[1] if file in self._synced else bytes(len(file[1])) for name, file in state.items()}
                self.states[frozenset(state.items())] = state

    def is_all_safe(self):
        return self._safe == self._visible() and self._synced >= set(self._safe.values())


def lay_out(state, folder):
    shutil.rmtree(folder, ignore_errors=True)
    for name, data in state.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)
    return folder


def what_is_in(state):
    """The id of the build that a reader would take this for, checked to be whole; or None for a refusal."""
    place = json.loads(state["latest.json"])["path"] + "/" if "latest.json" in state else ""
    manifest = json.loads(state[place + "manifest.json"])
    if manifest["status"] != "complete":
        return None
    for name, file in manifest["files"].items():
        assert hashlib.sha256(state[place + name]).hexdigest() == file["sha256"], name
    return manifest["id"]


@pytest.mark.parametrize("place", ["", "/{id}"])
def test_every_cut_leaves_the_old_build_the_new_one_or_a_refusal_that_a_rerun_mends(project, monkeypatch, place):
    sources = {"a": project.write("a.jsonl", sentences(20))}
    old = project.build(sources, output="out" + place, shard_tokens=2000)
    with monkeypatch.context() as patch:
        disk = Disk(project.folder / "out", patch)
        new = project.build(sources, output="out" + place, shuffle=True)
    assert disk.is_all_safe()

    folder = new.id if place else "."
    inside = [os.path.normpath(f"{folder}/{name}") for name in ("manifest.json", *new.manifest["files"])]
    events = disk.events[disk.events.index(inside[0]) :]
    assert events[:2] == [inside[0], f"sync {folder}"]  # the mark
    assert sorted(events[2 : len(inside) + 1]) == sorted(inside[1:])
    assert events[len(inside) + 1 :] == [
        f"sync {folder}",
        inside[0],
        f"sync {folder}",
        *["latest.json", "sync ."] * bool(place),
    ]

    found = [(what_is_in(state), state) for state in disk.states.values()]
    assert {id for id, _ in found} == {old.id, new.id, *[None] * (not place)}
    refused = [state for id, state in found if id is None]
    for state in refused:
        with pytest.raises(TokenmillError, match="stopped while publishing"):
            Loader(lay_out(state, project.folder / "cut"), batch_size=1, seq_len=8)
    for state in refused[::40]:
        lay_out(state, project.folder / "cut")
        mended = project.build(sources, output="cut", shuffle=True)
        assert mended.data() == new.data()
        assert {path.name for path in mended.folder.iterdir()} == {*mended.manifest["files"], "manifest.json"}


def test_a_cut_export_has_only_whole_files_and_its_manifest_last(project, monkeypatch):
    built = project.read("a.jsonl", sentences(20))
    (to := project.folder / "to").mkdir()
    disk = Disk(to, monkeypatch)
    export(str(built.folder), "tokenstore", str(to))
    whole = {path.name: path.read_bytes() for path in to.iterdir()}
    assert disk.is_all_safe() and len(disk.states) > 8
    for state in disk.states.values():
        assert state.items() <= whole.items()
        assert "manifest.json" not in state or state == whole


def test_a_rerun_mends_an_export_that_was_cut_while_naming_its_files(project, monkeypatch):
    built, move = project.read("a.jsonl", sentences(20)), Location.move_to
    project.write("to/notes.txt", "mine")
    to, cut = project.folder / "to", project.folder / "cut"
    with monkeypatch.context() as patch:
        patch.setattr(sync.os, "getpid", lambda: 2**22 + 1)  # above every system's ids, so that process is gone
        patch.setattr(Location, "move_to", lambda self, at: (move(self, at), cut.exists() or shutil.copytree(to, cut)))
        export(str(built.folder), "megatron", str(to), per_stage=True)
    assert len(list(cut.glob("0*/*"))) == 1
    export(str(built.folder), "megatron", str(cut), per_stage=True)
    assert Location.of(cut).files_below().keys() == Location.of(to).files_below().keys()


def test_a_swap_stopped_at_any_move_is_finished_without_its_writer(tmp_path, monkeypatch):
    move, new = Location.move_to, Edition(2, without=["report.html"])
    for fatal in range(len(new.files) + 3):  # the mark, the stale report and the manifest too
        Edition(1).publish(tmp_path)
        moves = iter(range(100))
        with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
            patch.setattr(Location, "move_to", lambda self, to: (1 / (next(moves) - fatal), move(self, to)))  # noqa: B023
            new.publish(tmp_path)
        assert finish_swap(output_at(tmp_path), new.fingerprint)
        assert new.is_all_there_is(tmp_path)


@pytest.mark.parametrize("damage", [lambda file: file.write(bytes(file.size())), Location.remove])
def test_a_swap_whose_staged_file_was_harmed_is_not_finished(tmp_path, monkeypatch, damage):
    (old := Edition(1)).publish(tmp_path)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Location, "move_to", lambda self, to: 1 / 0)
        (new := Edition(2)).publish(tmp_path)
    damage(Location.of(*tmp_path.glob(".staging-*/train.bin")))
    assert finish_swap(output_at(tmp_path), new.fingerprint) is None
    assert output_at(tmp_path).current()[1]["id"] == old.id


def test_a_swap_that_is_called_again_with_a_new_manifest_goes_on(tmp_path, monkeypatch):
    edition, move, output = Edition(1, 100_000), Location.move_to, output_at(tmp_path)
    with staging_folder(output.root) as staging:
        staged = {name: staging / name for name in edition.files}
        for name, at in staged.items():
            at.write(edition.files[name])
        with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
            patch.setattr(Location, "move_to", lambda self, to: (move(self, to), to.name == "train.bin" and 1 / 0))
            swap_in(output, staged, dict(edition.manifest))
        swap_in(output, staged, edition.manifest)
        with pytest.raises(TokenmillError, match="cleared this build's files"):
            swap_in(output, staged, dict(edition.manifest))
    assert edition.is_all_there_is(tmp_path) and len(edition.manifest["samples"]) == 1


def test_write_back_starts_before_the_end_and_its_failure_is_not_lost(tmp_path, monkeypatch):
    monkeypatch.setattr("tokenmill.storage.writer.WRITE_BACK_BYTES", 1000)
    began, answers = threading.Event(), [OSError(errno.EIO, "Input/output error")]

    def fsync(descriptor):
        began.set()
        if answers:
            raise answers.pop()

    monkeypatch.setattr(os, "fsync", fsync)
    with pytest.raises(OSError, match="Input/output"), FileWriter(Location.of(tmp_path / "a")) as file:
        file.write(bytes(100_000))
        assert began.wait(20)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("size", [0, 1 << 20, (3 << 20) + 7])
def test_a_file_of_whole_blocks_and_a_rest_is_written_and_synced(tmp_path, monkeypatch, size):
    monkeypatch.setattr("tokenmill.storage.writer.WRITE_BACK_BYTES", 1 << 20)
    data, synced, fsync = random.Random(size).randbytes(size), [], os.fsync
    monkeypatch.setattr(
        os, "fsync", lambda descriptor: synced.append(os.fstat(descriptor).st_size) or fsync(descriptor)
    )
    with FileWriter(Location.of(tmp_path / "a")) as file:
        for start in range(0, size, 700_001):
            file.write(data[start : start + 700_001])
    assert ((tmp_path / "a").read_bytes(), synced[-1]) == (data, size)


def test_cached_parts_are_not_synced(project, monkeypatch):
    synced = set()
    monkeypatch.setattr(os, "fsync", lambda descriptor: synced.add(os.fstat(descriptor).st_ino))
    project.read("a.jsonl", sentences(20))
    parts = {path.stat().st_ino for path in project.folder.glob("cache/parts/*/*")}
    assert parts and synced and parts.isdisjoint(synced)


@pytest.mark.parametrize(("answer", "calls"), [(None, ["full"]), (errno.ENOTSUP, ["full", "plain"]), (errno.EIO, None)])
def test_macos_gets_its_full_sync(tmp_path, monkeypatch, answer, calls):
    made = []

    def control(descriptor, command):
        made.append("full" if command == 51 else command)
        if answer:
            raise OSError(answer, os.strerror(answer))

    monkeypatch.setattr(fcntl, "F_FULLFSYNC", 51, raising=False)
    monkeypatch.setattr(fcntl, "fcntl", control)
    monkeypatch.setattr(os, "fsync", lambda descriptor: made.append("plain"))
    if calls is None:
        with pytest.raises(OSError):
            sync.sync_folder(str(tmp_path))
    else:
        sync.sync_folder(str(tmp_path))
        assert made == calls
