"""The loader under torch's DataLoader and process groups, and the example that trains on it."""

import os
import pickle
import re
import subprocess
import sys
from itertools import islice
from pathlib import Path

import pytest

from tests.loader.builds import counting, first_ids, global_batches, upload, write_build
from tests.support.servers import free_port, stop
from tokenmill.errors import TokenmillError
from tokenmill.loader import Loader, load_state, periodic_tokens

torch = pytest.importorskip("torch")
EXAMPLE = Path(__file__).parents[2] / "examples" / "train.py"
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo", "OMP_NUM_THREADS": "1"}


def with_workers(loader, workers=2, **options):
    return torch.utils.data.DataLoader(loader, batch_size=None, num_workers=workers, **options)


def test_4_ranks_with_2_workers_each_are_disjoint_complete_and_equally_long(tmp_path):
    write_build(tmp_path, counting(1701), shard_tokens=500)
    ranks = [with_workers(Loader(tmp_path, batch_size=2, seq_len=10, rank=r, world_size=4)) for r in range(4)]
    assert {len(rank) for rank in ranks} == {21}
    assert global_batches(ranks) == first_ids(Loader(tmp_path, batch_size=8, seq_len=10))


@pytest.mark.parametrize("workers", [0, 2])
def test_under_workers_the_state_counts_the_batches_consumed(tmp_path, workers):
    write_build(tmp_path, counting(1001))
    loader, seen = Loader(tmp_path, batch_size=5, seq_len=10), []
    for consumed in (3, 4, 13):
        seen += first_ids(islice(with_workers(loader, workers), consumed))
        loader.load_state_dict(loader.state_dict(batches=consumed))
    assert seen == first_ids(Loader(tmp_path, batch_size=5, seq_len=10))


def test_under_workers_a_state_without_the_count_is_refused():
    loader = Loader(counting(101), batch_size=5, seq_len=10)
    next(iter(with_workers(loader)))
    with pytest.raises(TokenmillError, match=r"state_dict\(batches=N\)"):
        loader.state_dict()


def test_persistent_workers_finish_a_resumed_pass_and_then_start_again():
    loader = Loader(counting(501), batch_size=5, seq_len=10)
    whole = first_ids(loader)
    loader.load_state_dict(loader.state_dict(batches=3))
    batches = with_workers(loader, persistent_workers=True)
    assert (first_ids(batches), first_ids(batches)) == (whole[3:], whole)


def test_torchdata_resumes_each_worker_from_its_own_state():
    stateful = pytest.importorskip("torchdata.stateful_dataloader").StatefulDataLoader
    shape = {"batch_size": 5, "seq_len": 10}
    seen, state = [], {}
    for consumed in (3, 4, None):
        batches = stateful(Loader(counting(1051), **shape), batch_size=None, num_workers=2)
        batches.load_state_dict(state)
        seen += first_ids(islice(batches, consumed))
        state = batches.state_dict()
    assert seen == first_ids(Loader(counting(1051), **shape))


def test_forked_workers_read_from_s3(tmp_path, s3, s3_server):
    loader = Loader(upload(write_build(tmp_path, counting(1001)), s3, s3_server.fs), batch_size=5, seq_len=10)
    direct = first_ids(loader)
    assert first_ids(with_workers(loader, multiprocessing_context="fork")) == direct


SPAWNING = """
import sys
from tokenmill.errors import TokenmillError
from tokenmill.loader import Loader

if __name__ == "__main__":
    build, store, rank = sys.argv[1:]
    loader = Loader(build, batch_size=5, seq_len=10)  # before torch, let alone the process group
    import torch

    torch.distributed.init_process_group("gloo", f"file://{store}", rank=int(rank), world_size=2)
    spawned = {"num_workers": 1, "multiprocessing_context": "spawn"} if rank == "1" else {}
    print([x[:, 0].tolist() for x, y in torch.utils.data.DataLoader(loader, batch_size=None, **spawned)])
    torch.distributed.destroy_process_group()
"""


@pytest.mark.slow
def test_a_later_process_group_gives_the_rank_even_to_a_spawned_worker(tmp_path):
    whole = first_ids(Loader(write_build(tmp_path, counting(1001)), batch_size=5, seq_len=10))
    (tmp_path / "script.py").write_text(SPAWNING)
    command = [sys.executable, tmp_path / "script.py", tmp_path, tmp_path / "store"]
    options = {"stdout": subprocess.PIPE, "text": True, "env": os.environ | LOOPBACK}
    ranks = [subprocess.Popen([*command, rank], **options) for rank in "01"]
    try:
        printed = [rank.communicate(timeout=180)[0].splitlines()[-1] for rank in ranks]
    finally:
        for rank in ranks:
            stop(rank)
    assert printed == [str(whole[0::2]), str(whole[1::2])]


@pytest.mark.slow
def test_the_example_on_two_processes_learns_and_resumes_to_the_same_weights(tmp_path):
    tokens, spans = periodic_tokens(60 * 256 + 1), {"main": 12_000, "anneal": 60 * 256 + 1}
    val = {"tokens": periodic_tokens(100), "spans": {"web": 100}, "sources": ["web"]}
    write_build(tmp_path, tokens, spans=spans, sources=["web"], val=val)

    def train(checkpoint, *arguments):
        torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
        torchrun += ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
        shape = ["--device=cpu", "--batch-size=4", "--seq-len=32", f"--checkpoint={tmp_path / checkpoint}"]
        command = [*torchrun, EXAMPLE, tmp_path, *shape, *arguments]
        return subprocess.check_output(command, text=True, env=os.environ | LOOPBACK, timeout=300)

    unbroken = train("unbroken")
    first, *_, last, validation = map(float, re.findall(r"loss (\S+)", unbroken))
    assert first > 4.4 and max(last, validation) < first / 2
    assert "step 59/60  stage anneal" in unbroken
    train("broken", "--steps=13")
    assert "at step 13" in train("broken")
    weights = [load_state(tmp_path / checkpoint)["model"] for checkpoint in ("unbroken", "broken")]
    torch.testing.assert_close(*weights, rtol=0, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize("context", ["fork", "spawn"])
def test_torchdata_resumes_at_another_batch_size_and_world_size(context):
    stateful = pytest.importorskip("torchdata.stateful_dataloader").StatefulDataLoader
    state, starts = {}, []
    for consumed, shape in (
        (5, {"batch_size": 4}),
        (3, {"batch_size": 8}),
        (2, {"batch_size": 3, "world_size": 2, "rank": 1}),
    ):
        loader = Loader(counting(1051), seq_len=10, order="sequential", **shape)
        batches = stateful(
            loader, batch_size=None, num_workers=2, multiprocessing_context=context if consumed == 3 else "fork"
        )
        batches.load_state_dict(state)
        starts += [int(x[0, 0]) // 10 for x, _ in islice(batches, consumed)]
        state = batches.state_dict()
    assert starts == [0, 4, 8, 12, 16, 20, 28, 36, 47, 53]


def test_a_loader_that_was_pickled_before_its_ranks_gives_its_workers_the_right_one(monkeypatch):
    sent = pickle.dumps(loader := Loader(counting(201), batch_size=5, seq_len=10))
    whole = first_ids(loader)
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("RANK", "1")
    assert first_ids(with_workers(pickle.loads(sent))) == whole[1::2]
