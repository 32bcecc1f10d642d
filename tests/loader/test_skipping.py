import random
from itertools import chain, islice

import numpy as np
import pytest

from tests.loader.builds import counting, first_ids, global_batches, resumed, write_build, write_documents
from tokenmill import TokenmillError
from tokenmill.format.files import BuildFiles, find_manifest
from tokenmill.loader import Loader
from tokenmill.loader.order import ORDERS
from tokenmill.loader.served import passes, run_state
from tokenmill.loader.state import position_in


@pytest.fixture(scope="module")
def build(tmp_path_factory):
    return write_build(tmp_path_factory.mktemp("build"), counting(1001), spans={"main": 600, "anneal": 1001})


def numbered(loader, batches=None):
    return [(loader.step - 1, loader.stage, x[:, 0].tolist()) for x, _ in islice(loader, batches)]


@pytest.mark.parametrize("seed", range(30))
def test_other_steps_keep_their_numbers_and_batches_through_any_restarts(build, seed):
    chance = random.Random(seed)
    options = {"batch_size": chance.randint(3, 9), "seq_len": 10, "epochs": 2, "order": ORDERS[seed % 5]}
    options |= {"drop_last": seed % 2 == 0, "world_size": 2, "rank": chance.randrange(2)}
    skipped = {step for first in chance.sample(range(34), 3) for step in range(first, first + chance.randint(1, 5))}
    expected = [each for each in numbered(Loader(build, **options), 60) if each[0] not in skipped]
    loader, seen = Loader(build, skip_steps=skipped, **options), []
    for stop in (*sorted(chance.choices(range(len(expected) + 1), k=3)), len(expected)):
        foreseen = loader.state_dict(batches=stop - len(seen))
        seen += numbered(loader, stop - len(seen))
        assert loader.state_dict() == foreseen
        loader = resumed(foreseen, build, skip_steps=skipped, **options)
    assert seen == expected
    if options["order"] != "random":
        assert len(loader) == len(Loader(build, **options)) and not list(loader)


def test_a_skip_may_be_added_on_going_back_and_dropped_once_it_is_past(build):
    options = {"batch_size": 5, "seq_len": 10}
    whole = first_ids(loader := Loader(build, **options))
    loader = resumed(loader.state_dict(batches=4), build, skip_steps=[2, range(6, 9)], **options)
    assert first_ids(islice(loader, 3)) == [whole[4], whole[5], whole[9]]
    assert loader.window_starts(7).tolist() == whole[7]
    loader = resumed(loader.state_dict(), build, **options)
    assert first_ids(loader) == whole[10:] and position_in(loader.state_dict())["skipped"] == [[30, 45]]


@pytest.mark.parametrize(
    ("stop", "batch_size", "lost"), [(2, 2, (24, 32)), (2, 8, (24, 32)), (2, 5, (23, 33)), (9, 12, (24, 32))]
)
def test_at_another_batch_size_a_skip_stays_with_its_windows(build, stop, batch_size, lost):
    options = {"seq_len": 10, "skip_steps": range(6, 8), "order": "sequential", "drop_last": False}
    before = first_ids(islice(loader := Loader(build, batch_size=4, **options), stop))
    loader = resumed(loader.state_dict(), build, batch_size=batch_size, **options)
    before += first_ids(islice(loader, 1))
    loader = resumed(loader.state_dict(), build, batch_size=batch_size, **options)
    after = [start for x, y in loader for start in x[y[:, 0] > 0, 0]]
    assert [*chain(*before), *after] == [10 * window for window in range(100) if window not in range(*lost)]


def test_skipping_any_number_of_steps_takes_no_time(build):
    options = {"batch_size": 2, "seq_len": 10}
    endless = Loader(build, epochs=None, skip_steps=range(1, 10**15), **options)
    assert [step for step, *_ in numbered(endless, 3)] == [0, 10**15, 10**15 + 1]
    assert first_ids([endless.get_batch()]) == [endless.window_starts(10**15 + 2).tolist()]
    assert len(list(Loader(build, skip_steps=range(3, 10**30), **options))) == 3
    with pytest.raises(TokenmillError, match="leaves none of this loader's 50 steps"):
        Loader(build, skip_steps=range(50), **options).get_batch()


def test_the_documents_of_skipped_steps_do_not_count_as_served(tmp_path):
    write_documents(tmp_path, [[number] * 5 for number in range(1, 41)])
    loader = Loader(tmp_path, batch_size=2, seq_len=10, order="stages", skip_steps=[1, 4, 5])
    seen = {id for x, y in islice(loader, 5) for id in (*x.ravel(), *y.ravel())}
    build = BuildFiles(*find_manifest(tmp_path), tokens_only=True)
    [counts] = passes(build, run_state(build, loader.state_dict()))
    assert set(np.flatnonzero(counts) + 1) == seen


@pytest.mark.parametrize("seed", range(20))
def test_the_steps_that_serve_some_tokens_are_those_whose_batches_hold_them(build, tmp_path, seed):
    chance = random.Random(seed)
    blend = {build: 2, write_build(tmp_path, counting(2700, 2000)): 1} if seed % 3 else build
    options = {"batch_size": chance.randint(2, 6), "seq_len": 10, "epochs": 2, "order": ORDERS[seed % 4]}
    options |= {"world_size": 2, "skip_steps": range(3, 6), "drop_last": seed % 2 == 0}
    ranges = [(first, first + chance.randint(1, 60)) for first in chance.sample(range(940), 5)]
    wanted, expected = set(chain(*(range(*each) for each in ranges))), []
    for rank in (0, 1):
        for x, y in (loader := Loader(blend, rank=rank, **options)):
            rows = [row for row in range(len(x)) if y[row, 0] > 0 and wanted & {*x[row], *y[row]}]
            expected += [(loader.step - 1, rank, row, x[row, 0]) for row in rows]
    assert [window[:4] for window in loader.steps_serving(ranges, build)] == sorted(expected) != []


def test_all_ranks_skip_together(build):
    ranks = [Loader(build, batch_size=2, seq_len=10, rank=r, world_size=3, skip_steps=[0, 5]) for r in range(3)]
    whole = first_ids(Loader(build, batch_size=6, seq_len=10))
    assert global_batches(ranks) == whole[1:5] + whole[6:]


@pytest.mark.parametrize(
    ("steps", "message"),
    [(136, "a list or a range"), ("1-3", "a list or a range"), ([-1], "from 0"), (range(0, 10**12, 2), "more than")],
)
def test_what_is_no_list_of_steps_is_refused(build, steps, message):
    with pytest.raises(TokenmillError, match=message):
        Loader(build, batch_size=1, seq_len=10, skip_steps=steps)
