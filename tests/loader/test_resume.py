from itertools import chain, islice

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from tests.loader.builds import counting, first_ids, global_batches, resumed, write_build
from tokenmill.errors import TokenmillError
from tokenmill.loader import Loader

ORDERS = ["curriculum", "stages", "sequential", "shuffled", "random"]


@pytest.fixture(scope="module")
def build(tmp_path_factory):
    spans, val = {"main": 1503, "anneal": 2001}, {"tokens": counting(100)}
    return write_build(tmp_path_factory.mktemp("build"), counting(2001), spans=spans, val=val)


@pytest.mark.parametrize("order", ORDERS)
def test_resumed_at_step_3_and_7_and_at_one_and_a_half_epochs(build, order):
    options = {"batch_size": 10, "seq_len": 10, "order": order, "epochs": 2}
    loader, seen = Loader(build, **options), []
    for stop in (3, 7, 30, 40):
        seen += first_ids(islice(loader, stop - len(seen)))
        loader = resumed(loader.state_dict(), build, **options)
        assert loader.step == stop
    assert seen == first_ids(islice(Loader(build, **options), 40))


@pytest.mark.parametrize("order", ORDERS)
def test_stopped_on_4_ranks_and_resumed_on_2_with_twice_the_batch(build, order):
    common = {"seq_len": 10, "order": order}
    four = [Loader(build, batch_size=2, rank=rank, world_size=4, **common) for rank in range(4)]
    before = global_batches(four, 9)
    assert all(rank.state_dict() == four[0].state_dict() for rank in four)
    two = [resumed(four[0].state_dict(), build, batch_size=4, rank=r, world_size=2, **common) for r in (0, 1)]
    assert before + global_batches(two, 16) == first_ids(islice(Loader(build, batch_size=8, **common), 25))


@given(old=st.integers(1, 30), new=st.integers(1, 30), stop=st.integers(0, 40), drop_last=st.booleans())
def test_at_any_other_batch_size_no_window_is_lost_or_repeated(build, old, new, stop, drop_last):
    def real_starts(batches):
        return [start for x, y in batches for start in x[y[:, 0] >= 0, 0]]

    common = {"seq_len": 10, "epochs": 2, "drop_last": drop_last}
    sequence = real_starts(Loader(build, batch_size=400, **common))
    first = Loader(build, batch_size=old, **common)
    before = real_starts(islice(first, stop))
    second = resumed(first.state_dict(), build, batch_size=new, **common)
    expected_batches = len(second) - second.step
    after = list(second)
    assert len(after) == expected_batches
    assert before + real_starts(after) == sequence[: 400 - drop_last * ((400 - len(before)) % new)]


def test_a_finished_run_resumes_as_finished_or_into_more_epochs(build):
    options = {"batch_size": 30, "seq_len": 10}
    loader = Loader(build, **options)
    whole = first_ids(loader)
    again = resumed(loader.state_dict(), build, **options)
    assert (first_ids(again), first_ids(again)) == ([], whole)
    assert first_ids([resumed(loader.state_dict(), build, **options).get_batch()]) == whole[:1]
    longer = resumed(loader.state_dict(), build, epochs=2, **options)
    assert whole + first_ids(longer) == first_ids(Loader(build, epochs=2, **options))
    with pytest.raises(TokenmillError, match="Raise epochs"):
        loader.load_state_dict(longer.state_dict())


def test_a_state_loaded_in_mid_loop_takes_effect_at_once(build):
    loader = Loader(build, batch_size=10, seq_len=10)
    batches = iter(loader)
    next(batches)
    state, following = loader.state_dict(), first_ids(islice(batches, 4))
    loader.load_state_dict(state)
    assert first_ids(islice(batches, 4)) == following


@pytest.mark.parametrize("change", [{"seq_len": 20}, {"seed": 1}, {"order": "shuffled"}, {"split": "val"}])
@pytest.mark.parametrize("allow_new_build", [False, True])
def test_a_state_from_another_order_of_windows_is_refused(build, change, allow_new_build):
    options = {"batch_size": 2, "seq_len": 10}
    with pytest.raises(TokenmillError, match=f"saved with {next(iter(change))}="):
        resumed(Loader(build, **options).state_dict(), build, allow_new_build, **options | change)


@pytest.mark.parametrize(
    ("change", "message"),
    [({"version": 3}, "Upgrade"), ({"windows": -1}, "damaged"), ({"windows": "3"}, "damaged")],
)
def test_a_damaged_or_newer_state_is_refused(build, change, message):
    loader = Loader(build, batch_size=2, seq_len=10)
    with pytest.raises(TokenmillError, match=message):
        loader.load_state_dict(loader.state_dict() | change)
    with pytest.raises(TokenmillError, match="not a loader's state"):
        loader.load_state_dict({"loader": loader.state_dict()})


def with_anneal(folder, main, anneal, first_id):
    spans = {"main": main} | ({"anneal": main + anneal} if anneal else {})
    return write_build(folder, [*range(main), *range(first_id, first_id + anneal)], spans=spans)


@given(
    main=st.integers(10, 600),
    old_anneal=st.sampled_from([0, 1, 90]),
    new_anneal=st.sampled_from([1, 7, 300]),
    seq_len=st.integers(1, 8),
    windows_short=st.integers(0, 20),
    order=st.sampled_from(["curriculum", "stages"]),
)
def test_a_branch_into_a_new_anneal_goes_on_as_the_new_build_would_have(
    tmp_path_factory, main, old_anneal, new_anneal, seq_len, windows_short, order
):
    options = {"batch_size": 1, "seq_len": seq_len, "order": order}
    old = Loader(with_anneal(tmp_path_factory.mktemp("old"), main, old_anneal, 10_000), **options)
    new = with_anneal(tmp_path_factory.mktemp("new"), main, new_anneal, 20_000)
    stop = old.stage_steps.get("anneal", len(old)) - windows_short
    assume(0 <= stop <= min(len(old), len(Loader(new, **options))))
    before = first_ids(islice(old, stop))
    with pytest.raises(TokenmillError, match="allow_new_build=True"):
        resumed(old.state_dict(), new, **options)
    branch = resumed(old.state_dict(), new, allow_new_build=True, **options)
    assert before + first_ids(branch) == first_ids(Loader(new, **options))


def test_no_token_of_the_next_stage_is_seen_before_the_stages_last_window(tmp_path):
    loader = Loader(with_anneal(tmp_path, 505, 100, 10_000), batch_size=1, seq_len=10)
    touches = [y.max() >= 10_000 for _, y in loader]
    assert touches.index(True) == loader.stage_steps["anneal"] - 1


@pytest.mark.parametrize(
    ("options", "steps", "new", "message"),
    [
        ({}, 51, (500, 100, 20_000), 'stage "anneal" differs and has begun'),
        ({}, 1, (510, 100, 10_000), 'stage "main" differs and has begun'),
        ({"order": "shuffled"}, 1, (500, 100, 20_000), "begins every stage at once"),
        ({"epochs": 2}, 61, (500, 100, 20_000), 'stage "anneal" differs'),
        ({}, 50, (500, 0, 0), "past that build's end"),
    ],
)
def test_a_new_build_that_differs_in_a_begun_stage_is_refused(tmp_path, options, steps, new, message):
    options |= {"batch_size": 1, "seq_len": 10}
    state = Loader(with_anneal(tmp_path / "old", 500, 100, 10_000), **options).state_dict(batches=steps)
    with pytest.raises(TokenmillError, match=message):
        resumed(state, with_anneal(tmp_path / "new", *new), allow_new_build=True, **options)


def test_a_stage_cannot_be_added_behind_a_run_in_its_second_epoch(tmp_path):
    options = {"batch_size": 1, "seq_len": 10, "epochs": 2}
    state = Loader(with_anneal(tmp_path / "old", 500, 0, 0), **options).state_dict(batches=50)
    with pytest.raises(TokenmillError, match='stage "anneal" is new'):
        resumed(state, with_anneal(tmp_path / "new", 500, 100, 600), allow_new_build=True, **options)


def test_a_state_follows_a_build_to_another_place_and_sharding(build, tmp_path):
    spans, val = {"main": 1503, "anneal": 2001}, {"tokens": counting(100)}
    write_build(tmp_path, counting(2001), spans=spans, val=val, shard_tokens=333)
    loader = Loader(build, batch_size=7, seq_len=10)
    loader.get_batch()
    moved = resumed(loader.state_dict(), tmp_path, batch_size=7, seq_len=10)
    assert list(chain(*first_ids(moved))) == list(chain(*first_ids(loader)))
