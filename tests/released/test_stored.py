"""What a release has stored must keep opening."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest

import tokenmill
from tests.released.record import ROWS, SHAPE, write_inputs
from tests.support.project import Built
from tokenmill.audit.verify import verify
from tokenmill.loader import Loader, load_state

HERE = Path(__file__).parent


def test_a_released_build_verifies_and_traces():
    assert not verify(str(HERE / "build")).warnings
    (document,) = tokenmill.trace(HERE / "build", token=0)
    assert document.text.startswith(f"document {document.row} ")


def test_a_released_loader_state_and_checkpoint_resume():
    saved, checkpoint = (
        json.loads((HERE / "loader-state.json").read_text()),
        load_state(HERE / "checkpoint.safetensors"),
    )
    assert (checkpoint["step"], checkpoint["rate"]) == (7, 0.1)
    assert np.array_equal(checkpoint["weights"], np.arange(6, dtype="float32").reshape(2, 3))
    for state in (saved["state"], checkpoint["loader"]):
        with Loader(HERE / "build", batch_size=2, seq_len=16, seed=5) as loader:
            loader.load_state_dict(state)
            assert loader.get_batch()[0].tolist() == saved["next"]


BUILDS = ["first/plain", "second/plain", "second/after", "second/chat"]


def rows_in(built, split="train"):
    return {int(re.search(r"(?i)row(\d+)", text)[1]) for text in built.texts(split)}


@pytest.fixture
def stored(project):
    """The builds of both releases, with their inputs, in the place that their manifests name."""
    write_inputs(project.folder)
    project.write("clean.py", "def fix(text): return ' '.join(text.upper().split())")
    for release in ("first", "second"):
        shutil.copytree(HERE / release, project.folder / release)
    manifest = project.folder / "second/after/manifest.json"
    record = json.loads(manifest.read_text())
    record["after"]["build"] = str(project.folder / "second/plain")
    manifest.write_text(json.dumps(record))
    return project


@pytest.mark.parametrize("name", BUILDS)
def test_each_releases_builds_verify_and_are_not_built_again(stored, name):
    assert verify(str(stored.folder / name)).summary
    before = Built(stored.folder / name)
    assert f"install {before.manifest['tokenmill']}" in stored.error(stored.run, str(before.folder / "manifest.json"))
    assert Built(before.folder).manifest == before.manifest


@pytest.mark.parametrize("name", ["first/plain", "second/plain", "first/val", "second/val", "second/blend"])
def test_each_releases_states_resume_to_the_same_batches(name):
    saved, (folder, kind) = json.loads((HERE / f"{name}.json").read_text()), (HERE / name).parts[-2:]
    build = {HERE / folder / "plain": 2, HERE / folder / "chat": 1} if kind == "blend" else HERE / folder / "plain"
    keys = SHAPE | ({"split": "val", "batch_size": 1} if kind == "val" else {})
    for state in (saved["state"], load_state(HERE / f"{name}.safetensors")["loader"]):
        with Loader(build, **keys) as loader:
            loader.load_state_dict(state)
            assert [[each.tolist() for each in loader.get_batch()] for _ in range(3)] == saved["next"]


@pytest.mark.slow
@pytest.mark.parametrize("name", BUILDS)
@pytest.mark.parametrize("key", ["after", "splits_from"])
def test_a_new_map_lets_no_row_of_an_earlier_releases_build_in(stored, name, key):
    old = Built(stored.folder / name)
    stored.write("more.jsonl", ["row99"])
    gone = rows_in(old, "val") | (rows_in(old) if key == "after" else set())
    gone |= rows_in(Built(stored.folder / "second/plain")) if (name, key) == ("second/after", "after") else set()
    sources = {"renamed": {"path": "rows.jsonl", "map": "clean.py:fix"}, "more": "more.jsonl"}
    built = stored.build(sources, validation=None, **{key: name})
    assert rows_in(built) == {99, *range(len(ROWS))} - gone

    stored.write("more.jsonl", ["row98"])
    further = stored.build(
        {"a": {"path": "rows.jsonl", "redact": "ip"}, "more": "more.jsonl"}, after="out", output="next"
    )
    assert rows_in(further) == {98} | (rows_in(old) - rows_in(built) if key == "splits_from" else set())


def test_a_file_that_has_changed_since_an_earlier_release_stops_a_new_map(stored):
    manifest = stored.folder / "second/plain/manifest.json"
    record = json.loads(manifest.read_text())
    record["sources"]["a"]["inputs"][0]["url"] = str(stored.folder / stored.write("rows.jsonl", ["new", *ROWS]))
    manifest.write_text(json.dumps(record))
    sources = {"a": {"path": "rows.jsonl", "map": "clean.py:fix"}}
    assert "rows.jsonl has changed" in stored.error(stored.build, sources, splits_from="second/plain")
