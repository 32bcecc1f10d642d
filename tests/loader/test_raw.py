from itertools import chain, islice

import numpy as np
import pytest

from tests.loader.builds import counting, first_ids, write_build
from tokenmill.errors import TokenmillError
from tokenmill.loader import Loader, periodic_tokens, write_tokens


def starts(data, *split, **options):
    return list(chain(*first_ids(Loader(data, *split, batch_size=1, seq_len=10, order="sequential", **options))))


@pytest.mark.parametrize(("dtype", "first"), [("uint16", 65_505), (np.uint32, 2**32 - 31)])
def test_a_raw_file_is_read_with_its_stated_dtype_and_never_guessed(tmp_path, dtype, first):
    write_tokens(tmp_path / "tokens.bin", range(first, first + 31), dtype)
    assert np.fromfile(tmp_path / "tokens.bin", dtype).tolist() == list(range(first, first + 31))
    assert starts(tmp_path / "tokens.bin", dtype=dtype) == [first, first + 10, first + 20]
    for path in (tmp_path / "tokens.bin", tmp_path):
        with pytest.raises(TokenmillError, match="Pass dtype="):
            starts(path)


@pytest.mark.parametrize(
    ("ids", "message"),
    [
        ([1, 65_536], 'id 65536 at position 1 does not fit uint16. Use dtype="uint32"'),
        (np.array([70_000], np.uint32), "does not fit"),
        ([5, 6, -100], "id -100 at position 2"),
        ([1.5], "sequence of integers"),
        ([2**70], "sequence of integers"),
        ([[1, 2]], "shape"),
    ],
)
def test_ids_that_do_not_fit_are_not_written(tmp_path, ids, message):
    with pytest.raises(TokenmillError, match=message):
        write_tokens(tmp_path / "tokens.bin", ids)
    assert not list(tmp_path.iterdir())


def test_shards_go_by_split_and_number_and_no_window_crosses_two(tmp_path):
    for name, first in {
        "web_train_10": 200,
        "web_train_9": 100,
        "web_val_0": 300,
        "train.offsets": 900,
    }.items():
        write_tokens(tmp_path / f"{name}.bin", counting(first + 25, first))
    write_tokens(tmp_path / "web_train_11.bin", [])
    (tmp_path / "manifest.json").write_text('{"made by": "another tool"}')
    assert starts(tmp_path, dtype="uint16") == [100, 110, 200, 210]
    assert starts(tmp_path, "val", dtype="uint16") == [300, 310]
    with pytest.raises(TokenmillError, match='no token file with "test"'):
        starts(tmp_path, "test", dtype="uint16")
    with pytest.raises(TokenmillError, match="no whole number of uint32"):
        starts(tmp_path, dtype="uint32")
    write_tokens(tmp_path / "extra.bin", counting(25))
    with pytest.raises(TokenmillError, match=r"extra\.bin names no split"):
        starts(tmp_path, dtype="uint16")


def test_random_windows_are_weighted_by_shard_length(tmp_path):
    write_tokens(tmp_path / "a.bin", counting(1010))
    write_tokens(tmp_path / "b.bin", counting(8010, 5000))
    x, y = Loader(tmp_path, batch_size=4000, seq_len=10, order="random", dtype="uint16").get_batch()
    assert np.array_equal(y, x + 1)
    assert np.mean(x[:, 0] >= 5000) == pytest.approx(0.75, abs=0.03)


def test_llmc_and_numpy_headers_are_not_taken_for_tokens(tmp_path):
    header = np.array([20240520, 1, 21, *[0] * 253], "<i4").tobytes()
    (tmp_path / "a.bin").write_bytes(header + counting(21).astype("<u2").tobytes())
    np.save(tmp_path / "b.npy", counting(121, 100).astype(np.uint16))
    assert starts(tmp_path) == [0, 10, 100, 110]
    with pytest.raises(TokenmillError, match="holds uint16 by its header"):
        starts(tmp_path, dtype="uint32")
    (tmp_path / "a.bin").write_bytes(header + bytes(40))
    with pytest.raises(TokenmillError, match="that its header describes"):
        starts(tmp_path)


def test_a_builds_own_file_takes_its_dtype_from_the_manifest(tmp_path):
    write_build(tmp_path, counting(70_021, 70_000), dtype="uint32", val={"tokens": counting(11)})
    assert (starts(tmp_path / "train.bin"), starts(tmp_path / "val.bin")) == ([70_000, 70_010], [0])
    with pytest.raises(TokenmillError, match="holds uint32"):
        starts(tmp_path / "train.bin", dtype="uint16")
    with pytest.raises(TokenmillError, match='is not "val"'):
        starts(tmp_path / "train.bin", "val")


def test_arrays_in_memory():
    assert starts(list(range(21))) == starts(counting(21).astype(">u2")) == [0, 10]
    assert starts([counting(15), counting(70_011, 70_000)]) == [0, 70_000]
    with pytest.raises(TokenmillError, match="id -1"):
        starts(counting(20, -1))
    with pytest.raises(TokenmillError, match="needs a tokenmill build"):
        starts(counting(21), boundaries=True)
    with pytest.raises(TokenmillError, match="a path, a URL or an array of ids, not set"):
        starts({1, 2})


def test_a_state_knows_raw_tokens_by_their_content(tmp_path):
    write_tokens(tmp_path / "same.bin", counting(100))
    loader = Loader(counting(100), batch_size=1, seq_len=10)
    loader.get_batch()
    same = Loader(tmp_path / "same.bin", batch_size=1, seq_len=10, dtype="uint16")
    same.load_state_dict(loader.state_dict())
    assert first_ids(same) == first_ids(loader)
    with pytest.raises(TokenmillError, match="another build"):
        Loader(counting(101, 1), batch_size=1, seq_len=10).load_state_dict(loader.state_dict())


def test_a_model_learns_the_periodic_stream():
    tokens = periodic_tokens(10_000)
    assert len(tokens) == 10_000 and sorted(tokens[:97]) == list(range(97))
    assert np.array_equal(tokens[97:], tokens[:-97])
    counts, losses = np.full((97, 97), 0.01), []
    for x, y in islice(Loader(tokens, batch_size=4, seq_len=32, order="random"), 30):
        losses.append(-np.log(counts[x, y] / counts.sum(axis=1)[x]).mean())
        np.add.at(counts, (x, y), 1)
    assert losses[0] == pytest.approx(np.log(97)) and losses[-1] < 0.1
