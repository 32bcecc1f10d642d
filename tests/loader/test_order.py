from collections import Counter
from itertools import accumulate, chain, islice

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from tests.loader.builds import counting, first_ids, global_batches, write_build
from tokenmill.loader import Loader
from tokenmill.loader.order import hashed, permuted

stage_sizes = st.lists(st.integers(1, 400), min_size=1, max_size=4)


def staged(factory, sizes, **options):
    spans = {f"s{i}": end for i, end in enumerate(accumulate(sizes))}
    return write_build(factory.mktemp("build"), counting(sum(sizes)), spans=spans, **options), spans


@given(st.integers(1, 3000), st.integers(0, 2**64))
def test_a_permutation_of_any_size_is_one(size, seed):
    assert sorted(permuted(np.arange(size), size, hashed(seed, np.zeros(size)))) == list(range(size))


@pytest.mark.parametrize("size", [2, 5, 16, 37])
def test_each_index_lands_everywhere_about_equally_often(size):
    draws = 1000 * size
    counts = np.bincount(permuted(np.zeros(draws, int), size, hashed(0, np.arange(draws))), minlength=size)
    assert counts.min() > 850 and counts.max() < 1150


@pytest.mark.slow
@given(
    sizes=stage_sizes,
    seq_len=st.integers(1, 9),
    batch_size=st.integers(1, 5),
    world_size=st.integers(1, 3),
    epochs=st.integers(1, 3),
    order=st.sampled_from(["curriculum", "stages", "sequential", "shuffled"]),
    shard_tokens=st.sampled_from([None, 7, 100]),
)
def test_each_epoch_holds_each_window_once_and_only_the_last_partial_batch_is_dropped(
    tmp_path_factory, sizes, seq_len, batch_size, world_size, epochs, order, shard_tokens
):
    windows = list(range(0, sum(sizes) - seq_len, seq_len))
    assume(len(windows) * epochs >= batch_size * world_size)
    build, _ = staged(tmp_path_factory, sizes, shard_tokens=shard_tokens)
    common = {"seq_len": seq_len, "epochs": epochs, "order": order}
    sequence = [start for [start] in first_ids(Loader(build, batch_size=1, **common))]
    assert len(sequence) == epochs * len(windows)
    for epoch in np.reshape(sequence, (epochs, -1)):
        assert sorted(epoch) == windows

    ranks = [
        Loader(build, batch_size=batch_size, rank=rank, world_size=world_size, **common) for rank in range(world_size)
    ]
    steps = len(sequence) // (batch_size * world_size)
    assert {len(rank) for rank in ranks} == {steps}
    assert list(chain(*global_batches(ranks))) == sequence[: steps * batch_size * world_size]
    for x, y in ranks[-1]:
        assert np.array_equal(x, x[:, :1] + np.arange(seq_len)) and np.array_equal(y, x + 1)


@given(
    sizes=stage_sizes,
    seq_len=st.integers(1, 9),
    batch_size=st.integers(1, 5),
    seed=st.integers(0, 9),
    order=st.sampled_from(["curriculum", "stages"]),
)
def test_a_stages_windows_all_come_before_the_next_stages(tmp_path_factory, sizes, seq_len, batch_size, seed, order):
    assume(sum(sizes) > batch_size * seq_len)
    build, spans = staged(tmp_path_factory, sizes)
    loader = Loader(build, batch_size=batch_size, seq_len=seq_len, seed=seed, order=order)
    stages, first_steps = [], {}
    for step, (x, _) in enumerate(loader):
        names = [next(name for name, end in spans.items() if start < end) for start in x[:, 0]]
        assert (loader.step, loader.stage) == (step + 1, names[-1])
        stages += names
        first_steps = dict.fromkeys(names, step) | first_steps
    assert stages == sorted(stages)
    assert first_steps.items() <= loader.stage_steps.items()


def test_the_curriculum_shuffles_but_moves_no_window_far():
    starts = np.ravel(first_ids(Loader(counting(60_001), batch_size=100, seq_len=2)))
    moves = np.abs(starts - np.arange(0, 60_000, 2))
    assert np.mean(moves > 0) > 0.99 and moves.max() < 60_000 / 64


def test_the_stages_order_spreads_a_long_document_over_its_whole_stage(tmp_path):
    write_build(tmp_path, counting(60_001), spans={"main": 40_000, "anneal": 60_001})
    starts = np.array(first_ids(Loader(tmp_path, batch_size=200, seq_len=2, order="stages")))
    shares = ((starts >= 8_000) & (starts < 16_000)).mean(axis=1)
    assert 0.1 < shares[:100].min() < shares[:100].max() < 0.3 and not shares[100:].any()


@pytest.mark.parametrize("order", ["curriculum", "stages", "shuffled"])
def test_seeds_and_epochs_each_give_another_order(order):
    runs = [Loader(counting(201), batch_size=100, seq_len=2, order=order, seed=s, epochs=2) for s in (0, 1)]
    assert len({tuple(epoch) for run in runs for epoch in first_ids(run)}) == 4


def test_random_windows_start_anywhere_and_never_end():
    loader = Loader(counting(14), batch_size=50, seq_len=4, order="random")
    counts = Counter(chain(*first_ids(islice(loader, 100))))
    assert sorted(counts) == list(range(10)) and min(counts.values()) > 420
    with pytest.raises(TypeError, match="endless"):
        len(loader)


@pytest.mark.parametrize(
    ("order", "starts"),
    [
        ("curriculum", [10070, 9750, 9730, 9800]),
        ("stages", [45180, 37440, 45080, 47030]),
        ("shuffled", [49880, 3770, 23430, 22430]),
        ("random", [14952, 2878, 38656, 22148]),
    ],
)
def test_the_orders_are_those_that_stored_states_rely_on(order, starts):
    """If this fails, old checkpoints would resume on other windows."""
    loader = Loader(counting(50_000), batch_size=4, seq_len=10, order=order, seed=7, epochs=2)
    assert loader.window_starts(1500).tolist() == starts
