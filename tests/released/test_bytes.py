"""The same recipe must give the same bytes in every release, and what a release has stored must keep opening."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import tokenmill
from tests.released import recipes
from tokenmill.audit.checks.verify import verify
from tokenmill.loader import Loader, load_state

HERE = Path(__file__).parent
RECORDED = json.loads((HERE / "recorded.json").read_text())

CASES = {
    "plain": ({}, "2bb4dc43d11129e3a424ec8b58e43dec"),
    "filtered": ({"dedup": "exact", "packing": {"best_fit": 64}, "seed": 7}, "a3175c47c30643c70ae5baeb46ba9403"),
}


@pytest.mark.parametrize("case", CASES)
def test_a_recipe_keeps_its_id(project, case):
    keys, recorded = CASES[case]
    for number in range(3):
        project.write(
            f"web/{number}.jsonl", [f"web {number} {row % 150} " + "x" * (row * 7 % 90) for row in range(200)]
        )
    sources = {
        "web": "web",
        "code": {"path": project.write("code.jsonl", [f"c{n * n}" for n in range(99)]), "max_epochs": 3},
    }
    stages = [{"mix": {"web": "15k", "code": 600}}, {"tokens": "1k", "mix": {"web": "70%", "code": "30%"}}]
    assert project.build(sources, stages=stages, shuffle=True, validation="5%", test=500, **keys).id == recorded


#: The endings of the keys that have moved, since a release may have stored a wrong result under them.
CORRECTED = {
    "other formats": ("33deca34182f63349e26979780070f43.part", "7d628e3eaf221dce53ca5b565ddbba17.part"),  # CSV, JSON
    "order_by": (".sidecar",),  # scores were rounded to float64
}


@pytest.fixture(scope="module")
def inputs():
    recipes.write_inputs()
    yield
    recipes.Steady.store.clear()


@pytest.mark.parametrize("case", recipes.RECIPES)
def test_a_recipe_keeps_its_bytes_its_counts_and_its_cache_keys(inputs, tmp_path, case):
    found, recorded = recipes.outcome(case, tmp_path), dict(RECORDED[case])
    keys, recorded_keys = set(found.pop("keys")), set(recorded.pop("keys"))
    assert found == recorded
    moved = {key for key in recorded_keys if key.endswith(CORRECTED.get(case, ()))}
    assert not moved & keys
    keys, recorded_keys = keys - set(sorted(keys - recorded_keys)[: len(moved)]), recorded_keys - moved
    # A budget may read one unit more or less ahead, in its source's order.
    assert len(keys ^ recorded_keys) <= 4 * ("stages" in recipes.RECIPES[case] or "grouped" in case)


def test_a_released_build_verifies_traces_and_is_made_again_from_its_released_cache(project):
    assert not verify(str(HERE / "build")).warnings
    (document,) = tokenmill.trace(HERE / "build", token=0)
    assert document.text.startswith(f"document {document.row} ")
    rows = "".join(json.dumps({"text": f"document {n} " + "x" * (n % 9)}) + "\n" for n in range(120))
    recipes.Steady().pipe("/a.jsonl", rows.encode())
    for name in ("build", "cache"):
        shutil.copytree(HERE / name, project.folder / name)
    again = project.run(str(project.folder / "build/manifest.json"), cache=str(project.folder / "cache"))
    assert (again.tokenized, again.data()) == (0, (HERE / "build/train.bin").read_bytes())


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
