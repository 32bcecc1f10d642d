import json
import random
from itertools import islice
from pathlib import Path

import numpy as np
import pytest

from tests.loader.builds import counting, write_build, write_documents, write_packed
from tokenmill import TokenmillError
from tokenmill.format.files import BuildFiles, find_manifest
from tokenmill.loader import Loader, save_state, served
from tokenmill.loader.served import passes, run_state
from tokenmill.loader.state import position_in

RELEASED = Path(__file__).parents[1] / "released"


def opened(folder):
    return BuildFiles(*find_manifest(folder), tokens_only=True)


def counted(folder, state):
    build = opened(folder)
    return np.concatenate(list(passes(build, state and run_state(build, state)))).tolist()


@pytest.mark.parametrize("seed", range(60))
def test_passes_are_the_epochs_in_which_a_document_was_in_a_batch(tmp_path, monkeypatch, seed):
    monkeypatch.setattr(served, "INDEX_BLOCK", 16)
    monkeypatch.setattr(served, "_WINDOW_BLOCK", 11)
    chance = random.Random(seed)
    seq_len = chance.randint(1, 12)
    documents = [[number + 1] * chance.choice([2, 3, 7, 30]) for number in range(50)]
    if seed % 2:
        write_packed(tmp_path, documents, seq_len)
    else:
        total = sum(map(len, documents))
        write_documents(tmp_path, documents, spans={"a": total // 3, "b": total})
    order = chance.choice(["curriculum", "stages", "sequential", "shuffled"])
    options = {"batch_size": 1, "seq_len": seq_len, "order": order, "seed": seed}
    epoch, loader = len(Loader(tmp_path, **options)), Loader(tmp_path, epochs=3, **options)
    seen = set()
    for x, y in islice(loader, chance.choice([0, epoch, *chance.sample(range(3 * epoch), 6)])):
        seen |= {(id, (loader.step - 1) // epoch) for id in {*x[0], *y[0]}}
    expected = [sum((number + 1, each) in seen for each in range(3)) for number in range(50)]
    assert counted(tmp_path, loader.state_dict()) == expected


def test_with_no_state_all_was_served_once(tmp_path):
    assert counted(write_documents(tmp_path, [[1, 0], [2, 0], [3, 0]]), None) == [1, 1, 1]


def test_a_released_state_is_read_from_json_and_from_a_checkpoint():
    build, saved = opened(RELEASED / "build"), json.loads((RELEASED / "loader-state.json").read_text())["state"]
    for state in (saved, RELEASED / "loader-state.json", str(RELEASED / "checkpoint.safetensors")):
        assert run_state(build, state) == saved
    loader = Loader(RELEASED / "build", batch_size=14, seq_len=16, seed=5)
    read = loader.window_starts(0)[:, None] + np.arange(17)
    touched = np.searchsorted(np.fromfile(RELEASED / "build/train.offsets.bin", "<u8"), read, side="right") - 1
    assert np.flatnonzero(counted(RELEASED / "build", saved)).tolist() == np.unique(touched).tolist()


@pytest.fixture
def build(tmp_path):
    return write_build(tmp_path / "build", counting(100), val={"tokens": counting(50)})


def state_of(build, *split, **options):
    return Loader(build, *split, batch_size=2, seq_len=4, **options).state_dict(batches=3)


def test_only_the_header_of_a_checkpoint_is_read(build, tmp_path):
    state, path = state_of(build), tmp_path / "run.safetensors"
    save_state({"model": np.zeros(1000), "ranks": [{"data": state}, {"data": state}]}, path)
    path.write_bytes(path.read_bytes()[:-8000])
    assert run_state(opened(build), path) == position_in(state)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_json_is_read_as_editors_save_it(build, tmp_path, encoding):
    (tmp_path / "state.json").write_text("\n" + json.dumps(state_of(build), indent=2), encoding)
    assert run_state(opened(build), tmp_path / "state.json") == position_in(state_of(build))


def test_states_that_do_not_tell_what_was_served_are_refused(build, tmp_path):
    state = position_in(state_of(build))
    save_state({"train": state, "val": state_of(build, "val")}, tmp_path / "two")
    save_state({"step": 3}, tmp_path / "none")
    (tmp_path / "cut").write_bytes((tmp_path / "two").read_bytes()[:40])
    (tmp_path / "run.pt").write_bytes(b"PK\x03\x04\x00\x00\x08\x08\x00\x00")
    (tmp_path / "empty").touch()
    for given, message in [
        (state_of(write_build(tmp_path / "other", counting(99))), "from another build"),
        (state_of(build, "val"), 'a loader of "val"'),
        (state_of(build, order="random"), "with replacement"),
        (state | {"windows": -1}, "damaged"),
        (state | {"seed": "0"}, "seed is not of type int"),
        (state | {"packed": True}, "damaged"),
        (state | {"skipped": [[4, 9]]}, "damaged"),
        (state | {"version": 3}, "Upgrade"),
        (tmp_path / "two", r"two: .*state\['train'\] and state\['val'\]"),
        (tmp_path / "none", "holds no loader's state"),
        (tmp_path / "cut", "damaged"),
        (tmp_path / "run.pt", "json.dump"),
        (tmp_path / "empty", "damaged"),
        (tmp_path / "absent", "there is no loader's state"),
        (tmp_path, "directory"),
    ]:
        with pytest.raises(TokenmillError, match=message):
            run_state(opened(build), given)
