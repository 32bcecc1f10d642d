"""What a release has stored must keep opening."""

import json
from pathlib import Path

import numpy as np

import tokenmill
from tokenmill.audit.checks.verify import verify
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
