"""The loader on torchtitan's own base class. torchtitan 0.4 needs a newer torch than the other tests use."""

from itertools import islice

import pytest

pytest.importorskip("torchtitan.components.data.loader", exc_type=ImportError)
import torch.distributed.checkpoint as dcp

from tests.loader.builds import counting, write_build
from tokenmill.loader import Loader
from tokenmill.trainers.torchtitan import DataLoader

pytestmark = pytest.mark.slow


def made(path, rank=0, world_size=1, **loader):
    shape = {"max_context_length": 10, "num_tokens_per_microbatch": 20, "tokenizer": None}
    return DataLoader.Config(path=path, loader=loader).build(dp_rank=rank, dp_world_size=world_size, **shape)


def test_microbatches_are_the_loaders_and_a_checkpoint_loads_after_changes(tmp_path):
    one, two = (write_build(tmp_path / str(count), counting(count)) for count in (401, 301))
    expected = list(Loader(one, batch_size=2, seq_len=10, isolate=True))
    for rank in (0, 1):
        for batch, (x, y, info) in zip(made(one, rank, 2), expected[rank::2], strict=True):
            inputs = batch.to_input_dict("cpu")
            assert [inputs[name].tolist() for name in ("input", "labels", "positions")] == [
                each.ravel().tolist() for each in (x, y, info["position_ids"])
            ]
            assert batch.loss_token_counts == (y != -100).sum() and not batch.padding_mask.any()

    first = made(one)
    assert len(list(islice(first, 3))) == 3
    dcp.save({"dataloader": first}, checkpoint_id=tmp_path / "checkpoint")
    changed = made({one: 1, two: 0}, skip_steps=[3])
    dcp.load({"dataloader": changed}, checkpoint_id=tmp_path / "checkpoint")
    assert next(iter(changed)).input.tolist() == expected[4][0].ravel().tolist()
