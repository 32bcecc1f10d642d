"""Every target is served once: in a length warm-up, past the last whole window, and in each validation."""

from collections import Counter
from itertools import islice

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.loader.builds import counting, first_ids, write_build
from tests.support.project import BYTE_EOS, sentences
from tokenmill import TokenmillError
from tokenmill.loader import Loader

ORDERS = st.sampled_from(["curriculum", "sequential", "shuffled"])


def targets(batches):
    return [target for batch in batches for target in batch[1][batch[1] != -100].tolist()]


@given(st.integers(2, 900), st.lists(st.tuples(st.sampled_from([2, 4, 8, 16]), st.integers(1, 5)), max_size=5), ORDERS)
def test_a_run_that_changes_its_length_serves_every_target_once_an_epoch(tokens, phases, order):
    seen, state = [], None
    for seq_len, batch_size in [*phases, (16, None)]:
        keys = {"order": order, "max_seq_len": 16, "drop_last": False, "epochs": 2}
        loader = Loader(counting(tokens), batch_size=batch_size or 3, seq_len=seq_len, **keys)
        if state:
            loader.load_state_dict(state)
        seen += targets(islice(loader, batch_size and 3))
        state = loader.state_dict()
    assert Counter(seen) == dict.fromkeys(range(1, tokens), 2)


def test_after_a_warm_up_nothing_that_it_served_comes_again(project):
    sources = {"a": project.write("a.jsonl", sentences(300, words=(1, 3)))}
    built = project.build(sources)
    loader = Loader(built.folder, batch_size=3, seq_len=16, max_seq_len=64, order="sequential")
    served = len(targets(islice(loader, 11)))
    rest = project.build(sources, after={"build": "out", "state": loader.state_dict()}, output="next")
    assert rest.texts() == [text for text, start in zip(built.texts(), built.offsets(), strict=False) if start > served]


def test_each_loop_over_val_is_the_same_fair_sample(tmp_path):
    write_build(tmp_path, counting(101), val={"tokens": counting(2001), "spans": {"a": 1160, "b": 2001}})
    val = Loader(tmp_path, "val", batch_size=4, seq_len=10)
    first = first_ids(islice(val, 16))
    assert first_ids(islice(val, 16)) == first
    assert 0.3 < sum(start >= 1160 for batch in first for start in batch) / 64 < 0.55


@pytest.mark.parametrize("packing", [None, {"best_fit": 32}])
def test_isolate_trains_no_token_to_predict_the_next_document(project, packing):
    built = project.build({"a": project.write("a.jsonl", sentences(200, words=(1, 3)))}, packing=packing)
    plain, apart = (
        Loader(built.folder, batch_size=3, seq_len=32, isolate=each, drop_last=False) for each in (False, True)
    )
    for (x, y), (_, isolated, info) in zip(plain, apart, strict=True):
        y[x == BYTE_EOS] = -100
        assert isolated.tolist() == y.tolist() and info["lengths"].shape == (3,)


@pytest.mark.parametrize(
    ("variables", "step"),
    [
        ({"PMI_RANK": "1", "PMI_SIZE": "2"}, slice(1, None, 2)),
        ({"WORLD_SIZE": "2", "SLURM_PROCID": "1"}, slice(1, None, 2)),
        ({"SLURM_PROCID": "0", "SLURM_STEP_NUM_TASKS": "4", "SLURM_PTY_PORT": "4000"}, slice(None)),
    ],
)
def test_launchers(monkeypatch, variables, step):
    whole = first_ids(Loader(counting(201), batch_size=5, seq_len=10))
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert first_ids(Loader(counting(201), batch_size=5, seq_len=10)) == whole[step]
    with pytest.raises(TokenmillError, match="rank needs world_size"):
        Loader(counting(201), batch_size=5, seq_len=10, rank=0)
