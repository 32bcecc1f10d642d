"""Whose file is it: late writers on disk, foreign files under a manifest, and what killed runs leave."""

import json
import os
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import pytest

from tests.storage.swaps import RELEASED, Edition, output_at
from tests.support.project import sentences
from tokenmill.audit.verify import verify
from tokenmill.errors import TransientError
from tokenmill.exports.export import export
from tokenmill.format import files, output
from tokenmill.loader import Loader, TokenStore
from tokenmill.packing.publish import tidy
from tokenmill.parts import prune
from tokenmill.storage import staging
from tokenmill.storage.location import Location
from tokenmill.storage.sync import owner_name

DEAD = owner_name().replace(f"-{os.getpid()}-", f"-{2**22 + 1}-")
FOREIGN = "is not the file that its manifest describes"


@pytest.mark.parametrize("name", ["mark", "train.bin", "report.html", ".manifest.json"])
def test_a_writer_that_lost_its_lock_on_disk_changes_nothing(tmp_path, monkeypatch, name):
    monkeypatch.setattr(staging, "LEASE_SECONDS", 0.2)
    monkeypatch.setattr(staging, "ticking", lambda *_: nullcontext())  # a suspended process has no heartbeat
    Edition(3).publish(tmp_path)
    asleep, woken, move = threading.Event(), threading.Event(), Location.move_to

    def late(self, target):
        if self.url.endswith(name) and not asleep.is_set():
            asleep.set()
            woken.wait(60)
        move(self, target)

    monkeypatch.setattr(Location, "move_to", late)
    with ThreadPoolExecutor(1) as thread:
        sleeper = thread.submit(Edition(1, without=["report.html"]).publish, tmp_path)
        assert asleep.wait(60)
        (winner := Edition(2)).publish(tmp_path)
        woken.set()
        with pytest.raises(TransientError, match="lost the lock"):
            sleeper.result()
    assert winner.is_all_there_is(tmp_path)


@pytest.mark.parametrize("store", ["disk", pytest.param("s3", marks=pytest.mark.slow)])
@pytest.mark.parametrize("cheap_bytes", [16 << 20, 0])
def test_every_reader_notices_another_build_s_file_and_opens_a_plain_copy(
    project, request, monkeypatch, store, cheap_bytes
):
    monkeypatch.setattr(files, "CHEAP_BYTES", cheap_bytes)
    monkeypatch.setattr(output, "CHEAP_BYTES", cheap_bytes or 50_000)
    sources = {"a": project.write("a.jsonl", sentences(400))}
    built, other = project.build(sources), project.build(sources, output="other", shuffle=True)
    copy = Location.of(project.folder / "copy" if store == "disk" else request.getfixturevalue("s3"))

    def place(train):
        for name in built.manifest["files"]:
            (copy / name).write(train if name == "train.bin" else (built.folder / name).read_bytes())
        (copy / "manifest.json").write((built.folder / "manifest.json").read_bytes())

    place(built.data())
    assert TokenStore(copy.url)[0].tolist() == built.documents()[0].tolist()
    assert output_at(copy.url).current()

    assert len(other.data()) == len(built.data()) > 1 << 16
    place(other.data())
    assert FOREIGN in project.error(Loader, copy.url, batch_size=1, seq_len=8)
    assert FOREIGN in project.error(TokenStore, copy.url)
    assert "train.bin is damaged" in project.error(verify, copy.url)
    assert "train.bin is damaged" in project.error(export, copy.url, "megatron", str(project.folder / "to"))
    assert output_at(copy.url).current() is None


def test_a_late_shard_is_checked_before_it_is_served(project):
    built = project.build({"a": project.write("a.jsonl", sentences(30))}, shard_tokens=100)
    shutil.copy(built.folder / "train-00021.bin", built.folder / "train-00020.bin")
    loader = Loader(built.folder, batch_size=1, seq_len=10, order="sequential")
    assert f"train-00020.bin {FOREIGN}" in project.error(list, loader)


def test_a_large_file_changed_after_its_manifest_is_read_whole_before_it_counts_as_up_to_date(tmp_path, monkeypatch):
    monkeypatch.setattr(output, "CHEAP_BYTES", 50_000)
    Edition(1, 500_000).publish(tmp_path)
    later = (time.time() + 5,) * 2
    os.utime(tmp_path / "train.bin", later)
    assert output_at(tmp_path).current()
    with open(tmp_path / "train.bin", "r+b") as file:
        file.seek(100_000)
        file.write(b"\x07")
    os.utime(tmp_path / "train.bin", later)
    assert output_at(tmp_path).current() is None


def test_a_released_build_is_up_to_date_only_with_its_own_files(tmp_path):
    folder = shutil.copytree(RELEASED, tmp_path / "build")
    assert "samples" not in json.loads((folder / "manifest.json").read_text())
    assert output_at(folder).current()
    (folder / "train.bin").write_bytes(bytes((folder / "train.bin").stat().st_size))
    assert output_at(folder).current() is None


def test_tidying_clears_what_the_dead_left_and_nothing_else(tmp_path):
    (edition := Edition(1)).publish(tmp_path)
    alive = owner_name()
    for owner in (DEAD, alive):
        for name in (f".lock-{owner}", f".lock-{owner}.token", f".probe.{owner}.tmp", f".staging-{owner}/swap.json"):
            (Location.of(tmp_path) / name).write(b".")
    tidy(output_at(tmp_path))
    left = {path.name for path in tmp_path.iterdir()} - {*edition.files, "manifest.json"}
    assert len(left) == 4 and all(alive in name for name in left)


def test_leftovers_in_the_cache_are_cleared_without_listing_its_quiet_folders(tmp_path, monkeypatch):
    cache, listed, listdir = Location.of(tmp_path), [], os.listdir
    part, alive = "ab" * 16 + ".part", owner_name()
    for folder, age in (("00", 900), ("01", 600)):
        (cache / f"parts/{folder}/{part}").write(b"whole")
        os.utime(tmp_path / "parts" / folder, (time.time() - age,) * 2)
    prune.clear_leftovers(cache)
    for name in (f"{part}.{DEAD}.tmp", f"{part}.{alive}.tmp", "notes.tmp"):
        (cache / f"parts/ab/{name}").write(b"half")
    monkeypatch.setattr(os, "listdir", lambda path: listed.append(os.path.basename(path)) or listdir(path))
    prune.clear_leftovers(cache)
    assert "00" not in listed
    assert set(listdir(tmp_path / "parts/ab")) == {f"{part}.{alive}.tmp", "notes.tmp"}

    monkeypatch.setattr(prune, "is_abandoned", lambda name: alive in name)  # now it has been killed
    prune.clear_leftovers(cache)
    assert listdir(tmp_path / "parts/ab") == ["notes.tmp"]


def test_a_killed_run_s_copies_of_remote_parts_are_cleared(tmp_path, monkeypatch):
    monkeypatch.setenv("TOKENMILL_HOME", str(tmp_path))
    for owner in (DEAD, alive := owner_name()):
        (Location.of(tmp_path) / f"scratch/{owner}/0").write(b"tokens")
    prune.clear_leftovers(Location.of(tmp_path / "cache"))
    assert os.listdir(tmp_path / "scratch") == [alive]


def test_a_part_s_notes_go_with_it(tmp_path):
    cache = Location.of(tmp_path)
    for key, kinds in (("aa", ["part", "receipt", "notes"]), ("bb", ["part", "receipt"]), ("cc", ["notes"])):
        for kind in kinds:
            (cache / f"parts/{key}/{key * 16}.{kind}").write(b".")
    items = [item for item in prune.list_cache(cache) if item.files[0].url.startswith(cache.url)]
    assert sorted((item.kind, len(item.files)) for item in items) == [("leftover", 1), ("part", 2), ("part", 3)]
