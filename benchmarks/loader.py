"""The loader against nanoGPT's way of making batches, in one run. Needs only NumPy and torch.

    python benchmarks/loader.py [--device cuda] [--folder DIR]

It measures tokens per second, the time to open and resume at three sizes, and resident memory over a
sweep. It exits with 1 if a target is missed.
"""

import argparse
import json
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # a bare clone is enough

from tokenmill.loader import Loader

BATCH_SIZE, SEQ_LEN = 64, 1024
DOCUMENT_TOKENS = 700
ROUNDS = 7
SPEEDUP_TARGET = 15  # on the CPU, in the default order
OPEN_RATIO_TARGET = 2
GROWTH_TARGET_MB = 128


def write_build(folder: Path, tokens: int, *, sparse: bool = False) -> Path:
    """The least that the loader needs of a build. A sparse one takes no disk and reads as zeros."""
    folder.mkdir()
    ids = np.random.default_rng(0).integers(50257, size=1 << 22, dtype=np.uint16)
    with open(folder / "train.bin", "wb") as file:
        for _ in range(0, 0 if sparse else tokens, len(ids)):
            file.write(ids.data)
        file.truncate(2 * tokens)
    offsets = np.append(np.arange(0, 1 if sparse else tokens, DOCUMENT_TOKENS), tokens).astype("<u8")
    offsets.tofile(folder / "train.offsets.bin")
    edges = {"main": (0, tokens * 9 // 10), "anneal": (tokens * 9 // 10, tokens)}
    train = {
        "tokens": tokens,
        "shards": [{"file": "train.bin", "tokens": tokens}],
        "spans": [{"name": name, "start": a, "end": b, "hash": name} for name, (a, b) in edges.items()],
    }
    manifest = {
        "format": "tokenmill", "format_version": 1, "status": "complete", "id": str(tokens),
        "dtype": "uint16", "vocab_size": 50257, "special_ids": {"eos": 50256}, "packing": None,
        "splits": {"train": train}, "files": {"train.offsets.bin": {"bytes": offsets.nbytes}},
    }  # fmt: skip
    (folder / "manifest.json").write_text(json.dumps(manifest))
    return folder


def nanogpt_batch(path: Path, device: str) -> tuple[Any, Any]:
    """What nanoGPT's get_batch does: map the file anew, slice and widen each row, stack, pin and send."""
    import torch

    tokens = np.memmap(path, np.uint16, "r")
    starts = torch.randint(len(tokens) - SEQ_LEN, (BATCH_SIZE,))

    def stack(rows: list[Any]) -> Any:
        return torch.stack([torch.from_numpy(row.astype(np.int64)) for row in rows])

    x = stack([tokens[at : at + SEQ_LEN] for at in starts])
    y = stack([tokens[at + 1 : at + 1 + SEQ_LEN] for at in starts])
    if device == "cpu":
        return x, y
    return x.pin_memory().to(device, non_blocking=True), y.pin_memory().to(device, non_blocking=True)


def tokens_per_second(get_batch: Callable[[], Any], seconds: float, device: str) -> float:
    import torch

    batches, started = 0, time.perf_counter()
    while time.perf_counter() - started < seconds:
        get_batch()
        batches += 1
    if device != "cpu":
        torch.cuda.synchronize()
    return batches * BATCH_SIZE * SEQ_LEN / (time.perf_counter() - started)


def speed(build: Path, device: str) -> float:
    """Print the median of interleaved rounds, and return the default order's ratio to nanoGPT."""
    import torch

    if device == "cpu":
        torch.set_num_threads(1)  # nanoGPT's best: its small copies lose by sharing them among threads
    loader = partial(Loader, build, batch_size=BATCH_SIZE, seq_len=SEQ_LEN, epochs=None, device=device)
    cases: dict[str, Callable[[], Any]] = {
        "nanoGPT get_batch": partial(nanogpt_batch, build / "train.bin", device),
        **{order: loader(order=order).get_batch for order in ("curriculum", "sequential", "shuffled", "random")},
        "curriculum, boundaries": loader(boundaries=True).get_batch,
        "random, in memory": loader(order="random", in_memory=True).get_batch,
    }
    rates: dict[str, list[float]] = {name: [] for name in cases}
    for _ in range(ROUNDS):
        for name, get_batch in cases.items():
            rates[name].append(tokens_per_second(get_batch, 0.4, device))
    medians = {name: statistics.median(values) for name, values in rates.items()}
    print(f"batch {BATCH_SIZE} x {SEQ_LEN} on {device}")
    for name, rate in medians.items():
        print(f"  {name:24} {rate / 1e6:8.0f}M tokens/s {rate / medians['nanoGPT get_batch']:6.1f}x")
    return medians["curriculum"] / medians["nanoGPT get_batch"]


def opening(folder: Path) -> float:
    """Print the time to open, resume at the middle and get a batch; return largest build / smallest."""
    print("open, resume at the middle, first batch (sparse files)")
    sizes = (10**8, 10**9, 10**11)
    builds = {tokens: write_build(folder / str(tokens), tokens, sparse=True) for tokens in sizes}
    best = dict.fromkeys(sizes, float("inf"))
    for _ in range(5 * ROUNDS):  # interleaved, and the best of each, since a busy machine adds whole ticks
        for tokens, build in builds.items():
            started = time.perf_counter()
            with Loader(build, batch_size=BATCH_SIZE, seq_len=SEQ_LEN) as loader:
                loader.load_state_dict(loader.state_dict(batches=len(loader) // 2))
                loader.get_batch()
                best[tokens] = min(best[tokens], time.perf_counter() - started)
    for tokens, seconds in best.items():
        print(f"  {tokens:15,} tokens {1000 * seconds:8.1f} ms")
    return best[sizes[-1]] / best[sizes[0]]


def peak_mb() -> float:
    if (status := Path("/proc/self/status")).exists():  # ru_maxrss would carry the parent's peak over
        return int(status.read_text().partition("VmHWM:")[2].split()[0]) / 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


def sweep(build: Path, order: str) -> None:
    before = peak_mb()
    if order == "memmap":
        tokens = np.memmap(build / "train.bin", np.uint16, "r")
        for start in range(0, len(tokens), BATCH_SIZE * SEQ_LEN):
            tokens[start : start + BATCH_SIZE * SEQ_LEN].astype(np.int64)
    else:
        for _ in Loader(build, batch_size=BATCH_SIZE, seq_len=SEQ_LEN, order=order):
            pass
    print(peak_mb() - before)


def memory(build: Path) -> float:
    """Print the growth of peak resident memory over one epoch, each in a new process; return our largest."""
    print(f"growth of resident memory over {(build / 'train.bin').stat().st_size / 1e9:.1f} GB")
    growth = {}
    for order in ("memmap", "curriculum", "shuffled"):
        growth[order] = float(subprocess.check_output([sys.executable, __file__, "--sweep", build, order]))
        print(f"  {'one np.memmap' if order == 'memmap' else order:24} {growth[order]:8.0f} MB")
    return max(growth["curriculum"], growth["shuffled"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--folder", help="where to put 2.2 GB of scratch files")
    parser.add_argument("--sweep", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.sweep:
        return sweep(Path(args.sweep[0]), args.sweep[1])
    with tempfile.TemporaryDirectory(dir=args.folder) as scratch:
        speedup = speed(write_build(Path(scratch, "speed"), 10**8), args.device)
        if args.device != "cpu":
            return None
        met = {
            f"{SPEEDUP_TARGET} times nanoGPT": speedup >= SPEEDUP_TARGET,
            "the same opening time at any size": opening(Path(scratch)) <= OPEN_RATIO_TARGET,
            "flat memory": memory(write_build(Path(scratch, "sweep"), 10**9)) <= GROWTH_TARGET_MB,
        }
    if missed := [target for target, reached in met.items() if not reached]:
        sys.exit(f"missed: {'; '.join(missed)}")


if __name__ == "__main__":
    main()
