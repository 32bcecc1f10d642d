"""The CUDA path. This file needs only NumPy, torch and pytest: `pytest -s tests/loader/test_cuda.py`.

Without a GPU, the ring runs against a side stream that copies as late as CUDA may.
"""

import random
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from pathlib import Path

import numpy as np
import pytest

from tests.loader.builds import counting, write_build, write_mixed, write_packed
from tokenmill.errors import TokenmillError
from tokenmill.loader import Loader

torch = pytest.importorskip("torch")
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
STALL_CYCLES = 10**9


class LateCopy:
    def __init__(self, source):
        self.source, self.target = source, torch.full_like(source, 0xEE)

    def synchronize(self):
        if self.source is not None:
            self.target.copy_(self.source)
        self.source = None


class StalledStream:
    """Stands in for SideStream. A copy happens only once the host waits for it, or the test reads it."""

    def __init__(self):
        self.buffers, self.copies = 0, []

    def pinned(self, size):
        self.buffers += 1
        return torch.empty(size, dtype=torch.uint8)

    def copy(self, pinned):
        self.copies.append(copy := LateCopy(pinned))
        return copy.target, copy

    def claim(self, copied, event):
        event.synchronize()


@pytest.fixture(params=["stalled stand-in", pytest.param("gpu", marks=needs_gpu)])
def on_cuda(request, monkeypatch):
    """Makes a Loader that takes the CUDA path."""
    if request.param == "gpu":
        return lambda *args, **options: Loader(*args, device="cuda", **options)
    return stand_in(monkeypatch, StalledStream())


def stand_in(monkeypatch, stream):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr("tokenmill.loader.cuda.SideStream", lambda device: stream)
    return lambda *args, **options: Loader(*args, device="cuda", **options)


def assert_same(tensors, arrays):
    if isinstance(arrays, dict):
        assert tensors.keys() == arrays.keys()
        assert_same(list(tensors.values()), list(arrays.values()))
    elif isinstance(arrays, list | tuple):
        for tensor, array in zip(tensors, arrays, strict=True):
            assert_same(tensor, array)
    elif isinstance(arrays, np.ndarray):
        assert tensors.is_contiguous()
        np.testing.assert_array_equal(tensors.cpu().numpy(), arrays, strict=True)
    else:
        assert tensors == arrays


@pytest.mark.parametrize(
    ("dtype", "first", "int32"),
    [
        ("uint16", 62_000, False),
        ("uint16", 62_000, True),
        ("uint32", 2**32 - 4000, False),
        ("uint32", 70_000, True),
    ],
)
@pytest.mark.parametrize("boundaries", [False, True])
def test_kept_batches_equal_the_numpy_ones(on_cuda, tmp_path, dtype, first, int32, boundaries):
    offsets = [*range(0, 3500, 11), 3500]
    write_build(tmp_path, counting(first + 3500, first), dtype=dtype, offsets=offsets)
    options = {"batch_size": 3, "seq_len": 14, "int32": int32, "boundaries": boundaries, "drop_last": False}
    assert_same(list(on_cuda(tmp_path, **options)), list(Loader(tmp_path, **options)))


def test_packed_rows_and_resuming(on_cuda, tmp_path):
    write_packed(tmp_path, [[*range(1, size), 0] for size in range(2, 40)], 16)
    options = {"batch_size": 1, "seq_len": 16, "boundaries": True}
    first, second = on_cuda(tmp_path, **options), on_cuda(tmp_path, **options)
    batches = list(islice(first, 7))
    second.load_state_dict(first.state_dict())
    assert_same(batches + list(second), list(Loader(tmp_path, **options)))


@pytest.mark.parametrize("int32", [False, True])
def test_masks_and_sources_of_a_blend(on_cuda, tmp_path, int32):
    pytest.importorskip("pyarrow")  # to write the builds
    write_mixed(tmp_path / "a", random.Random(0), 13)
    write_mixed(tmp_path / "b", random.Random(1), 13, first=70_000, packed=True, dtype="uint32")
    blend, masked = {tmp_path / "a": 2, tmp_path / "b": 1}, {tmp_path / "a": range(9)}
    options = {"batch_size": 3, "seq_len": 13, "int32": int32, "sources": True, "mask_documents": masked}
    assert_same(list(on_cuda(blend, **options)), list(Loader(blend, **options)))


@pytest.mark.parametrize("ring_buffers", [1, 4])
def test_no_pinned_buffer_is_refilled_before_its_copy_has_happened(monkeypatch, ring_buffers):
    monkeypatch.setattr("tokenmill.loader.cuda.RING_BUFFERS", ring_buffers)
    monkeypatch.setattr("tokenmill.loader.cuda.COPIES_AHEAD", 100)  # as if the GPU were 100 batches behind
    stream, shape = StalledStream(), {"batch_size": 4, "seq_len": 8}
    batches = list(stand_in(monkeypatch, stream)(counting(3201), **shape))
    assert_same(batches, list(Loader(counting(3201), **shape)))
    assert (stream.buffers, len(stream.copies)) == (ring_buffers, 100)
    assert len(stream.copies[0].target) < 4 * 9 * 2 + 16  # the ids travel narrow


@pytest.mark.parametrize(
    ("before", "after", "in_thread", "used"), [(3, 3, 0, 3), (0, 2, 0, 2), (0, 0, 1, 1), (0, 0, 0, 0)]
)
def test_a_second_thread_gets_the_gpu_that_the_program_chose(monkeypatch, before, after, in_thread, used):
    make, chosen, devices = stand_in(monkeypatch, None), threading.local(), []
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: chosen.index)
    monkeypatch.setattr("tokenmill.loader.cuda.SideStream", lambda device: devices.append(device) or StalledStream())

    def in_second_thread(action):
        chosen.index = in_thread
        action()

    chosen.index = before
    loader = make(counting(100), batch_size=1, seq_len=8)
    chosen.index = after
    action = loader.get_batch if before == after else iter(loader).__next__
    with ThreadPoolExecutor(1) as thread:
        thread.submit(in_second_thread, action).result()
    assert devices == [torch.device("cuda", used)]


@needs_gpu
@pytest.mark.parametrize("stalled", ["training stream", "side stream"])
def test_100_batches_fetched_while_a_stream_stalls_equal_the_cpu_batches(monkeypatch, stalled):
    from tokenmill.loader.cuda import SideStream

    copy = SideStream.copy

    def slow_copy(self, pinned):
        with torch.cuda.stream(self._stream):
            torch.cuda._sleep(STALL_CYCLES // 100)
        return copy(self, pinned)

    tokens = np.random.default_rng(0).integers(2**16, size=100 * 16 * 512 + 1, dtype=np.uint16)
    shape = {"batch_size": 16, "seq_len": 512}
    list(Loader(tokens, device="cuda", **shape))  # first allocations wait for the GPU, and would end the stall
    if stalled == "side stream":
        monkeypatch.setattr(SideStream, "copy", slow_copy)
    else:
        torch.cuda._sleep(STALL_CYCLES)
    batches = list(Loader(tokens, device="cuda", **shape))
    assert batches[0][0].is_cuda
    assert_same(batches, list(Loader(tokens, **shape)))


@needs_gpu
def test_the_benchmark_runs_on_the_gpu():
    script = Path(__file__).parents[2] / "benchmarks" / "loader.py"
    report = subprocess.check_output([sys.executable, script, "--device", "cuda"], text=True)
    print(report)
    assert "on cuda" in report and "curriculum" in report


def test_a_device_that_is_not_there_is_a_clear_error():
    missing = f"cuda:{torch.cuda.device_count()}"
    with pytest.raises(TokenmillError, match="does not exist" if torch.cuda.is_available() else "needs CUDA"):
        Loader(counting(100), batch_size=1, seq_len=8, device=missing)
    with pytest.raises(TokenmillError, match="not a device"):
        Loader(counting(100), batch_size=1, seq_len=8, device="gpu")


def test_cpu_tensors_equal_the_numpy_batches(tmp_path):
    write_build(tmp_path, counting(500), offsets=[0, 13, 200, 500])
    options = {"batch_size": 3, "seq_len": 14, "boundaries": True, "drop_last": False}
    assert_same(list(Loader(tmp_path, device="cpu", **options)), list(Loader(tmp_path, **options)))
