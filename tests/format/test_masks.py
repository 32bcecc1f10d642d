import numpy as np
import pytest

from tests.loader.builds import counting, write_build
from tokenmill import TokenmillError
from tokenmill.format.files import BuildFiles, find_manifest
from tokenmill.format.splits import masks_of


def opened(folder):
    return BuildFiles(*find_manifest(folder), tokens_only=True)


@pytest.mark.parametrize("tokens", [1, 8, 63, 64, 65])
def test_every_range_gives_its_bits(tmp_path, tokens):
    mask = np.random.default_rng(tokens).random(tokens) < 0.5
    stored = masks_of(opened(write_build(tmp_path, counting(tokens), mask=mask, shard_tokens=13)), "train")
    for masks in (stored, stored.in_memory()):
        for length in range(tokens + 1):
            starts = np.arange(tokens - length + 1)
            expected = np.array([mask[start : start + length] for start in starts])
            assert np.array_equal(masks.gather(starts, length), expected)
            assert np.array_equal(masks.gather(starts[::8], length), expected[::8])
            assert np.array_equal(masks.read(starts[-1] // 2, starts[-1] // 2 + length), expected[starts[-1] // 2])
        with pytest.raises(IndexError):
            masks.gather(np.array([1]), tokens)


def test_only_a_split_with_masks_has_them(tmp_path):
    build = write_build(tmp_path, counting(20), mask=np.ones(20, bool), val={"tokens": counting(9)})
    assert masks_of(opened(build), "validation") is None
    assert masks_of(opened(build), "train").read(0, 20).all()


def test_a_mask_of_another_length_is_refused(tmp_path):
    with pytest.raises(TokenmillError, match="not a bit for each of 20 tokens"):
        masks_of(opened(write_build(tmp_path, counting(20), mask=np.ones(9, bool))), "train")
