import json
import random
import shutil
from itertools import chain, islice

import numpy as np
import pytest

from tests.loader.builds import counting, first_ids, global_batches, resumed, write_build
from tokenmill import TokenmillError
from tokenmill.format.files import BuildFiles, find_manifest
from tokenmill.loader import Loader, save_state
from tokenmill.loader.order import ORDERS
from tokenmill.loader.schedule import LONGEST_ROUND, BlendSchedule, turns_of
from tokenmill.loader.served import run_state
from tokenmill.loader.state import position_in

SHAPE = {"batch_size": 4, "seq_len": 4}


@pytest.fixture(scope="module")
def builds(tmp_path_factory):
    """Build n holds the ids from 1000 n on, in 200 windows."""
    folder, spans = tmp_path_factory.mktemp("blend"), {"main": 500, "anneal": 801}
    return [write_build(folder / str(n), counting(1000 * n + 801, 1000 * n), spans=spans) for n in range(5)]


def windows(loader, batches=None):
    return list(chain(*first_ids(islice(loader, batches))))


def worst_stretch(members, weights):
    """The furthest that any stretch is from any member's share, in windows."""
    shares = np.array(weights) / sum(weights)
    return max(np.ptp(np.append(0, np.cumsum((members == index) - share))) for index, share in enumerate(shares))


@pytest.mark.parametrize("seed", range(40))
def test_every_stretch_is_within_two_windows_of_the_weights(seed):
    chance = random.Random(seed)
    weights = [chance.randint(1, 9) ** chance.randint(1, 3) for _ in range(chance.randint(2, 12))]
    weights = {0: [0.55] + [0.05] * 9, 1: [1, 0, 1, 1], 2: [chance.random() ** 3 for _ in range(10)]}.get(seed, weights)
    weave, places = BlendSchedule(turns_of(weights)), 10**15 + np.arange(20_000)
    members = weave.members(places)
    assert worst_stretch(members, weights) < 2
    own = places[members == 0]
    assert np.array_equal(weave.place(0, weave.before(0, own)), own)


def test_weights_are_relative_and_exact_where_they_can_be():
    assert turns_of([0.7, 0.3]) == turns_of([7e9, 3e9]) == [7, 3] and turns_of([1 / 3] * 3) == [1, 1, 1]
    shares = np.array([2**0.5, 3**0.5, 1]) / (2**0.5 + 3**0.5 + 1)
    assert np.abs(turns_of(shares.tolist()) - shares * LONGEST_ROUND).max() < 1


def test_the_turns_are_those_that_stored_states_rely_on():
    assert BlendSchedule([5, 2, 3]).members(np.arange(10)).tolist() == [0, 2, 0, 1, 0, 2, 0, 1, 0, 2]


@pytest.mark.parametrize("seed", range(25))
def test_under_any_changes_each_build_gives_the_windows_that_it_would_alone(builds, seed):
    chance, common, seen, state = random.Random(seed), {"seq_len": 4, "order": ORDERS[seed % 5], "seed": seed}, [], None
    for _ in range(4):
        members = [0, *chance.sample(range(1, 5), chance.randint(0, 4))]
        weights = [chance.randint(n == 0, 9) for n in members]
        blend = {builds[n]: weight for n, weight in zip(members, weights, strict=True)} if members[1:] else builds[0]
        options = common | {"batch_size": chance.randint(1, 3), "world_size": chance.randint(1, 2)}
        ranks = [Loader(blend, rank=rank, **options) for rank in range(options["world_size"])]
        for rank in ranks if state else ():
            rank.load_state_dict(json.loads(json.dumps(state)))
        new = list(chain(*global_batches(ranks, chance.randint(1, 8))))
        assert worst_stretch(np.array([members.index(start // 1000) for start in new]), weights) < 2
        seen, state = seen + new, ranks[0].state_dict()
        assert state == ranks[-1].state_dict() and ranks[0].step == len(seen) // (len(ranks) * options["batch_size"])
    for n, build in enumerate(builds):
        own = [start for start in seen if start // 1000 == n]
        assert own == windows(Loader(build, batch_size=1, **common), len(own))


def test_the_stream_is_the_same_whatever_the_ranks_the_stops_the_paths_and_the_scale(builds, tmp_path):
    blend = {builds[0]: 0.5, builds[1]: 0.2, builds[2]: 0.3}
    whole = windows(Loader(blend, **SHAPE))
    ranks = [Loader(blend, batch_size=1, seq_len=4, rank=rank, world_size=3) for rank in range(3)]
    before = list(chain(*global_batches(ranks, 7)))
    moved = {shutil.copytree(builds[2], tmp_path / "moved"): 30, str(builds[1]): 20, builds[0]: 50}
    assert before + windows(resumed(ranks[1].state_dict(), moved, batch_size=1, seq_len=4)) == whole


def test_a_blend_ends_when_a_build_runs_out_and_says_which(builds, caplog):
    loader = Loader({builds[0]: 1, builds[1]: 3}, **SHAPE)
    seen = windows(loader)
    assert len(seen) == len(set(seen)) == 4 * len(loader) and 264 <= len(seen) <= 268
    assert f"since {builds[1]} has run out" in caplog.text
    seen += windows(resumed(loader.state_dict(), builds[0], batch_size=1, seq_len=4))
    assert [start for start in seen if start < 1000] == windows(Loader(builds[0], **SHAPE))
    twice = windows(Loader({builds[0]: 1, builds[1]: 1}, epochs=2, **SHAPE))
    assert [start for start in twice if start < 1000] == windows(Loader(builds[0], epochs=2, **SHAPE))


def test_a_step_is_traced_to_its_builds_since_the_weights_were_set(builds):
    state = Loader({builds[0]: 1, builds[1]: 1}, **SHAPE).state_dict(batches=5)
    blend = {builds[0]: 1, builds[2]: 2}
    loader = resumed(resumed(state, blend, **SHAPE).state_dict(batches=3), blend, **SHAPE)
    for step, starts in enumerate(first_ids(resumed(state, blend, **SHAPE)), 5):
        assert loader.window_builds(step) == [str(builds[start // 1000]) for start in starts]
        assert loader.window_starts(step).tolist() == [start % 1000 for start in starts]
    with pytest.raises(TokenmillError, match="before the blend's weights were last changed"):
        loader.window_starts(4)
    assert (loader.stage, loader.stage_steps) == (None, {})


def test_a_checkpoint_of_a_blend_tells_what_each_build_has_served(builds, tmp_path):
    blend = {builds[0]: 1, builds[1]: 3}
    state = Loader(blend, skip_steps=range(2, 4), **SHAPE).state_dict(batches=5)
    save_state({"loader": resumed(state, builds[0], **SHAPE).state_dict(batches=1)}, tmp_path / "run")
    found = [run_state(BuildFiles(*find_manifest(build), tokens_only=True), tmp_path / "run") for build in blend]
    assert [(each["windows"], each["skipped"]) for each in found] == [(11, [[2, 4]]), (21, [[6, 12]])]


def test_a_member_that_was_built_again_never_repeats_in_silence(builds, tmp_path, caplog):
    before = windows(loader := Loader({builds[0]: 1, builds[1]: 1}, **SHAPE), 9)
    branch = write_build(tmp_path / "branch", [*range(500), *range(700, 999)], spans={"main": 500, "anneal": 799})
    with pytest.raises(TokenmillError, match="allow_new_build=True"):
        resumed(loader.state_dict(), {branch: 1, builds[1]: 1}, **SHAPE)
    seen = before + windows(resumed(loader.state_dict(), {branch: 1, builds[1]: 1}, True, **SHAPE))
    assert len(set(seen)) == len(seen) > 390 and "joins" not in caplog.text
    resumed(loader.state_dict(), {builds[2]: 1, builds[1]: 1}, **SHAPE)
    assert f"{builds[2]} joins from its first window" in caplog.text
    with pytest.raises(TokenmillError, match="from other builds"):
        resumed(loader.state_dict(), {builds[2]: 1, builds[3]: 1}, **SHAPE)


def test_a_tokenizer_that_is_only_saved_in_another_way_is_the_same(tmp_path):
    one = write_build(tmp_path / "one", counting(50), tokenizer=b'{"model": {"a": 1}, "padding": null}')
    two = write_build(tmp_path / "two", counting(60), tokenizer=b'{"model":{"a":1},"padding":{}}')
    assert len(Loader({one: 1, two: 1}, **SHAPE)) == 6


def test_mistakes_are_named(builds, tmp_path):
    a, b, *_ = builds
    for blend, options, message in [
        ({}, {}, "a weight above 0"),
        ({a: 0}, {}, "a weight above 0"),
        *(({a: 1, b: weight}, {}, "must be a number") for weight in (-1, "70%", float("nan"), float("inf"), None)),
        ({a: 1, b: 1e-9}, {}, "less than one part in 1,000,000"),
        ({0.7: a}, {}, "maps paths or URLs to weights"),
        ({a: 1, f"{a}/": 1}, {}, "the same build"),
        ({a: 1, tmp_path / "none": 1}, {}, "there is no build"),
        ({a: 1, write_build(tmp_path / "t", counting(99), tokenizer=b'{"model": 1}'): 1}, {}, "different tokenizers"),
        ({a: 1, write_build(tmp_path / "e", counting(99), eos=1): 1}, {}, "the same `eos`"),
        ({a: 99, write_build(tmp_path / "s", counting(3)): 1}, {}, "has 3 tokens"),
        ({a: 1, b: 1}, {"mask_documents": [0]}, "Name the build"),
    ]:
        with pytest.raises(TokenmillError, match=message):
            Loader(blend, **SHAPE | options)


@pytest.mark.parametrize(
    "change",
    [{"blend": []}, {"blend": [3]}, {"since": -1}, {"since": 99}, {"turns": 1}, {"skip_steps": [[2, 1, 0, 1]]}],
)
def test_a_damaged_state_is_refused(builds, change):
    loader = Loader({builds[0]: 1, builds[1]: 1}, **SHAPE)
    with pytest.raises(TokenmillError, match="damaged"):
        loader.load_state_dict(position_in(loader.state_dict(batches=2)) | change)
