import gc
import json
import os
import random
import subprocess
import sys
import threading
from itertools import chain, islice
from pathlib import Path

import numpy as np
import pytest

from tests.loader.builds import counting, edit_manifest, first_ids, write_build, write_mixed
from tests.support.servers import wait_for
from tokenmill.errors import TokenmillError
from tokenmill.loader import Loader, TokenStore
from tokenmill.storage.pinned import disk


@pytest.fixture
def build(tmp_path):
    val = {"tokens": counting(5030, 5000), "spans": {"web": 21, "code": 27, "tiny": 30}}
    return write_build(tmp_path, counting(1001), spans={"main": 800, "anneal": 1001}, val=val, eos=9)


def test_the_loader_works_where_numpy_is_the_only_package(build):
    write_mixed(build / "a", random.Random(0), 10)
    write_mixed(build / "b", random.Random(1), 10, packed=True)
    script = f"""
import sys

class OnlyNumPy:
    def find_spec(name, *_):
        if name.partition(".")[0] not in {{"numpy", "tokenmill", *sys.stdlib_module_names}}:
            raise ModuleNotFoundError(name, name=name)

sys.meta_path.insert(0, OnlyNumPy)
from tokenmill import TokenmillError
from tokenmill.loader import Loader, TokenStore, save_state

shape = dict(batch_size=2, seq_len=10)
print(sum(1 for _ in Loader({str(build)!r}, **shape)), len(TokenStore({str(build)!r})), end=" ")
blend = Loader({{{str(build / "a")!r}: 1, {str(build / "b")!r}: 2}}, sources=True, skip_steps=[0], **shape)
print(blend.get_batch()[2]["source"].shape)
for attempt in (
    lambda: Loader({str(build)!r}, device="cpu", **shape),
    lambda: Loader("s3://tests/none", **shape),
    lambda: save_state(1, {str(build / "state")!r}),
):
    try:
        attempt()
    except TokenmillError as error:
        print(error)
"""
    counts, *errors = subprocess.check_output([sys.executable, "-c", script], text=True).splitlines()
    assert counts == "50 1 (2, 10)"
    for error, package in zip(errors, ["needs torch", "install s3fs", "install safetensors"], strict=True):
        assert package in error


@pytest.mark.parametrize(("dtype", "first"), [("uint16", 65_000), ("uint32", 2**32 - 600)])
@pytest.mark.parametrize("in_memory", [False, True])
def test_batches_are_new_contiguous_int64_arrays(tmp_path, dtype, first, in_memory):
    write_build(tmp_path, counting(first + 501, first), dtype=dtype, shard_tokens=64)
    batches = list(Loader(tmp_path, batch_size=5, seq_len=10, order="sequential", in_memory=in_memory))
    assert np.ravel([x for x, _ in batches]).tolist() == list(range(first, first + 500))
    for x, y in batches:
        assert x.dtype == y.dtype == np.int64 and x.flags.c_contiguous and y.flags.c_contiguous
        assert np.array_equal(y, x + 1) and not np.shares_memory(x, y)


def test_int32_is_given_when_asked_and_refused_when_it_would_wrap():
    x, y = Loader(counting(70_010, 70_000), batch_size=1, seq_len=9, int32=True).get_batch()
    assert x.dtype == y.dtype == np.int32 and y[0, -1] == 70_009
    with pytest.raises(TokenmillError, match="too large for int32"):
        Loader(counting(2**31 + 1, 2**31 - 9), batch_size=1, seq_len=9, int32=True).get_batch()


def test_one_batch_needs_one_token_more_than_its_size(tmp_path):
    with pytest.raises(TokenmillError, match="has 32 tokens, and one batch of 4 x 8 needs 33"):
        Loader(write_build(tmp_path, counting(32)), batch_size=4, seq_len=8)
    assert len(list(Loader(write_build(tmp_path, counting(33)), batch_size=4, seq_len=8))) == 1


def test_an_empty_split_is_a_clear_error(tmp_path):
    write_build(tmp_path, counting(50), val={"tokens": [], "offsets": [0]})
    with pytest.raises(TokenmillError, match="has 0 tokens"):
        Loader(tmp_path, "val", batch_size=4, seq_len=8, drop_last=False)


def test_a_validation_set_smaller_than_a_batch_is_padded_on_every_rank(build):
    options = {"batch_size": 4, "seq_len": 10, "world_size": 2, "drop_last": False, "order": "sequential"}
    [(x, y)], [(other_x, other_y)] = (Loader(build, "val", rank=rank, **options) for rank in (0, 1))
    assert y[y != -100].tolist() == np.fromfile(Path(build, "val.bin"), "<u2")[1:].tolist()
    assert (y[3:] == -100).all() and (x[3:] == 9).all()
    assert (other_y == -100).all() and other_x.shape == (4, 10)


def test_validation_is_read_for_one_source_at_a_time(build):
    def targets(source):
        options = {"batch_size": 2, "seq_len": 5, "drop_last": False, "order": "sequential"}
        return [id for _, y in Loader(build, "validation", source=source, **options) for id in y[y >= 0]]

    assert targets("web") == list(range(5001, 5021))
    assert targets("code") == list(range(5022, 5027))
    assert targets("tiny") == [5028, 5029]  # shorter than one window


def test_iteration_goes_on_after_a_break_and_starts_again_after_the_end(build):
    loader = Loader(build, batch_size=10, seq_len=10)
    whole = first_ids(loader)
    assert first_ids(islice(loader, 3)) + first_ids(islice(loader, 7)) == whole
    assert len(loader) == loader.step == 10
    assert first_ids(loader.get_batch() for _ in range(25)) == whole * 2 + whole[:5]
    assert [loader.window_starts(step).tolist() for step in range(10)] == whole
    with pytest.raises(TokenmillError, match="gives steps 0 to 9"):
        loader.window_starts(10)


def test_stages_are_told_before_the_first_batch(build):
    loader = Loader(build, batch_size=3, seq_len=10, rank=1, world_size=2)
    assert (loader.stage, loader.stage_steps) == ("main", {"main": 0, "anneal": 13})
    shuffled = Loader(build, batch_size=3, seq_len=10, order="shuffled")
    assert (shuffled.stage, shuffled.stage_steps) == (None, {})


@pytest.mark.parametrize(
    ("rank", "size"),
    [
        ("RANK", "WORLD_SIZE"),
        ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
        ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
    ],
)
def test_before_the_process_group_the_launchers_environment_halves_the_batches(build, monkeypatch, rank, size):
    whole = first_ids(Loader(build, batch_size=5, seq_len=10))
    monkeypatch.setenv(size, "2")
    monkeypatch.setenv(rank, "1")
    assert first_ids(Loader(build, batch_size=5, seq_len=10)) == whole[1::2]
    assert first_ids(Loader(build, batch_size=5, seq_len=10, world_size=1)) == whole


def test_a_rank_is_never_guessed(build, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    loader = Loader(build, batch_size=5, seq_len=10)
    assert len(loader) == 10
    with pytest.raises(TokenmillError, match="nothing tells this process's rank"):
        loader.get_batch()
    monkeypatch.setenv("RANK", "1")
    assert len(list(loader)) == 10
    with pytest.raises(TokenmillError, match="nothing tells"):  # rank 1 of 2 says nothing of a group of 4
        Loader(build, batch_size=5, seq_len=10, world_size=4).get_batch()


def test_ranks_that_appear_after_a_first_batch_still_share_the_rest(build, monkeypatch):
    whole = first_ids(Loader(build, batch_size=5, seq_len=10))
    loader = Loader(build, batch_size=5, seq_len=10)
    loader.get_batch()
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("RANK", "1")
    assert first_ids(loader) == whole[2::2]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"order": "shuffle"}, 'Did you mean "shuffled"'),
        ({"split": "test"}, 'no split "test". Choose from: train, val'),
        ({"split": "val", "source": "wbe"}, 'Did you mean "web"'),
        ({"source": "web"}, "sources are interleaved"),
        ({"batch_size": 0}, "batch_size must be at least 1"),
        ({"seq_len": 1e3}, "seq_len must be an integer"),
        ({"epochs": 0}, "epochs must be at least 1"),
        ({"rank": 2, "world_size": 2}, "rank 2 does not fit"),
        ({"dtype": "uint32"}, "holds uint16, not uint32"),
        ({"dtype": "int32"}, "pass int32=True"),
    ],
)
def test_mistakes_are_named(build, options, message):
    with pytest.raises(TokenmillError, match=message):
        Loader(build, **{"batch_size": 1, "seq_len": 2} | options)


@pytest.mark.parametrize(
    ("name", "text", "output"),
    [
        ("mix.yaml", b"sources: {}\noutput: out/my mix  # for now\n", "out/my mix"),
        ("mix.yml", '\ufeffoutput: "../builds/{id}"\r\n'.encode(), "../builds"),
        ("mix.yaml", "sources:\n  output: {path: a.txt}\n# output: old\n".encode("utf-16"), "out/mix"),
        ("mix.json", b'{"sources": {}, "output": "built"}', "built"),
    ],
)
def test_a_recipe_is_refused_with_the_name_of_its_output(tmp_path, name, text, output):
    (recipe := tmp_path / name).write_bytes(text)
    shape = {"batch_size": 1, "seq_len": 2, "dtype": "uint16"}
    for opening in (lambda: Loader(recipe, **shape), lambda: Loader({recipe: 1}, **shape), lambda: TokenStore(recipe)):
        with pytest.raises(TokenmillError, match="is a recipe") as refusal:
            opening()
        assert f"its output, {os.path.normpath(tmp_path / output)}," in str(refusal.value)


def sparse_build(folder, tokens):
    write_build(folder, counting(10))
    os.truncate(folder / "train.bin", 2 * tokens)

    def grow(manifest):
        train = manifest["splits"]["train"]
        train["tokens"] = train["shards"][0]["tokens"] = train["spans"][0]["end"] = tokens

    edit_manifest(folder, grow)
    return folder


def test_tokens_past_two_to_the_32_are_read_from_the_right_place(tmp_path):
    with open(sparse_build(tmp_path, 2**32 + 1025) / "train.bin", "r+b") as file:
        file.seek(2 * 2**32)
        file.write(counting(1025).astype("<u2").tobytes())
    loader = Loader(tmp_path, batch_size=4, seq_len=256, order="sequential")
    loader.load_state_dict(json.loads(json.dumps(loader.state_dict(batches=2**22))))
    [(_, y)] = loader
    assert y.ravel().tolist() == list(range(1, 1025))


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("order", ["curriculum", "shuffled"])
def test_a_sweep_leaves_little_of_the_file_mapped(tmp_path, order):
    def mapped_bytes():
        maps = Path("/proc/self/smaps").read_text().split(str(tmp_path))[1:]
        return 1024 * sum(int(text.partition("Rss:")[2].split()[0]) for text in maps)

    loader = Loader(sparse_build(tmp_path, 100_000_000), batch_size=64, seq_len=1024, order=order)
    peak = max(mapped_bytes() for step, _ in enumerate(loader) if step % 300 == 299)
    assert 0 < peak <= 2 * disk.RESIDENT_REGIONS << disk.REGION_BITS < 100_000_000


def test_a_publish_under_a_running_loader_gives_the_old_tokens(build):
    loader = Loader(build, batch_size=1, seq_len=10, order="sequential")
    seen = first_ids(islice(loader, 1))
    write_build(build, counting(3001, 2000))
    assert seen + first_ids(loader) == [[start] for start in range(0, 1000, 10)]


@pytest.mark.parametrize("change", ["publish", "overwrite", "shorten"])
def test_tokens_that_are_no_longer_there_are_an_error_and_never_a_mixture(tmp_path, monkeypatch, change):
    monkeypatch.setattr(disk, "OPEN_FILES", 2)
    write_build(tmp_path, counting(1001), shard_tokens=400)
    os.utime(tmp_path / "train-00001.bin", (0, 0))
    loader = Loader(tmp_path, batch_size=2, seq_len=10, order="sequential")
    seen = first_ids(islice(loader, 1))
    if change == "publish":
        write_build(tmp_path, counting(3001, 2000), shard_tokens=400)
    else:
        (tmp_path / "train-00001.bin").write_bytes(bytes(800 if change == "overwrite" else 0))
    with pytest.raises(TokenmillError, match="was replaced"):
        for x, _ in loader:
            seen.append(x[:, 0].tolist())
    assert list(chain(*seen)) == list(range(0, 20 * len(seen), 10))
    assert loader.state_dict()["windows"] == 2 * len(seen)


def test_a_build_in_memory_needs_its_files_no_more(build):
    loader = Loader(build, batch_size=10, seq_len=10, order="sequential", in_memory=True)
    os.truncate(build / "train.bin", 0)
    assert list(chain(*first_ids(loader))) == list(range(0, 1000, 10))


@pytest.mark.parametrize("how", ["close", "drop"])
def test_no_thread_outlives_a_loader(build, how):
    before = set(threading.enumerate())
    loader = Loader(build, batch_size=1, seq_len=10, epochs=None)
    loader.get_batch()
    [thread] = set(threading.enumerate()) - before
    if how == "close":
        loader.close()
    else:
        del loader
        gc.collect()
    assert wait_for(lambda: not thread.is_alive(), "the thread's end", seconds=10)
