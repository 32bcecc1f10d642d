import math
import os
from collections import Counter, OrderedDict

import numpy as np
import pytest
import safetensors.numpy
from hypothesis import given
from hypothesis import strategies as st

from tokenmill.errors import TokenmillError
from tokenmill.loader import load_state, save_state

plain = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(),
    lambda inner: st.lists(inner) | st.lists(inner).map(tuple) | st.dictionaries(st.text() | st.integers(), inner),
    max_leaves=12,
)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run" / "state.safetensors"


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@given(plain)
def test_plain_values_come_back_with_their_types(tmp_path_factory, state):
    path = tmp_path_factory.mktemp("state") / "state.safetensors"
    save_state(state, path)
    assert repr(load_state(path)) == repr(state)


def test_awkward_values_and_numpy_arrays_survive(path):
    state = {
        1: (None, math.inf, -math.inf, -0.0, 2**80),
        "1": [{}, [], (), Counter({3: 1}), OrderedDict(b=1, a=2)],
        "a": {"b": np.arange(6, dtype=np.uint16).reshape(2, 3).T},
        "a.b": np.float32(0.1),
        "__metadata__": np.zeros((0, 2)),
        "float": {"tensor": "x"},
    }
    save_state(state, path)
    assert repr(load_state(path)) == repr(state)
    assert safetensors.numpy.load_file(path)["a.b"].tolist() == [[0, 3], [1, 4], [2, 5]]


@pytest.mark.slow
def test_a_model_with_tied_weights_and_its_optimizer_go_on_as_if_never_stopped(torch, path):
    def make(seed):
        torch.manual_seed(seed)
        model = torch.nn.Sequential(torch.nn.Embedding(9, 4), torch.nn.BatchNorm1d(4), torch.nn.Linear(4, 9))
        model[2].weight = model[0].weight
        optimizer = torch.optim.AdamW(model.parameters())
        return model, optimizer, torch.optim.lr_scheduler.MultiStepLR(optimizer, [2])

    def step(model, optimizer, scheduler):
        optimizer.zero_grad()
        model(torch.arange(9)).square().sum().backward()
        optimizer.step()
        scheduler.step()

    unbroken, resumed = make(0), make(1)
    step(*unbroken)
    save_state([part.state_dict() for part in unbroken], path)
    state = load_state(path, map_location="cpu")
    assert state[0]["0.weight"] is state[0]["2.weight"]
    assert state[0]._metadata == unbroken[0].state_dict()._metadata
    for part, saved in zip(resumed, state, strict=True):
        part.load_state_dict(saved)
    for _ in range(3):
        step(*unbroken)
        step(*resumed)
    torch.testing.assert_close(resumed[0].state_dict(), unbroken[0].state_dict(), rtol=0, atol=0)


def test_views_of_one_tensor_keep_their_own_values(torch, path):
    base = torch.arange(9.0).reshape(3, 3)
    state = [base, base.T, base[0], base[1, 1], base.view(torch.int32), base.bfloat16(), base > 3, base[:0]]
    save_state([*state, np.arange(3)], path)
    *loaded, array = load_state(path)
    path.write_bytes(b"")  # what was loaded is no map of the file
    torch.testing.assert_close(loaded, state, rtol=0, atol=0)
    assert isinstance(array, np.ndarray) and array.tolist() == [0, 1, 2]


def test_map_location_moves_every_tensor(torch, path):
    save_state({"deep": [(torch.ones(2),)]}, path)
    assert load_state(path, map_location=torch.device("meta"))["deep"][0][0].is_meta


def loop():
    items = []
    items.append(items)
    return items


@pytest.mark.parametrize("value", [{1}, b"x", print, {1.5: 0}, {True: 0}, np.array(["a"]), loop()])
def test_anything_else_is_refused_by_its_key_path_and_the_old_file_stays(path, value):
    save_state("old", path)
    with pytest.raises(TokenmillError, match=r"cannot save state\['optimizer'\]\[0\]\[3\]"):
        save_state({"optimizer": [{3: value}]}, path)
    assert load_state(path) == "old"


def test_tensors_that_safetensors_cannot_hold_are_refused_by_their_key_path(torch, path):
    for tensor in (torch.eye(2).to_sparse(), torch.ones(1, dtype=torch.complex128), torch.ones(1).to("meta")):
        with pytest.raises(TokenmillError, match=r"cannot save state\['w'\]"):
            save_state({"w": tensor}, path)


def test_a_full_disk_leaves_the_old_file_and_nothing_else(path):
    resource = pytest.importorskip("resource")
    save_state("old", path)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, limits[1]))
    try:
        with pytest.raises(TokenmillError, match="cannot write"):
            save_state(np.zeros(1 << 18), path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert load_state(path) == "old" and os.listdir(path.parent) == [path.name]


def test_files_that_are_no_checkpoint_are_named(path):
    with pytest.raises(TokenmillError, match="no checkpoint at"):
        load_state(path)
    save_state(np.zeros(100), path)
    os.truncate(path, 500)
    with pytest.raises(TokenmillError, match="damaged"):
        load_state(path)
    for metadata, message in [
        (None, "not written by save_state"),
        ({"tokenmill_checkpoint": "2"}, "Upgrade"),
    ]:
        safetensors.numpy.save_file({"w": np.zeros(1)}, path, metadata)
        with pytest.raises(TokenmillError, match=message):
            load_state(path)
