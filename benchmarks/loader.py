"""The loader against nanoGPT's way of making batches, in one run. Needs only NumPy and torch.

    python benchmarks/loader.py [--device cuda] [--folder DIR]

It measures tokens per second, the time to open and resume at three sizes, and resident memory over a
sweep. It exits with 1 if a target is missed. The rows for sources=True need pyarrow, to write their build.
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
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # a bare clone is enough

from tokenmill.loader import Loader
from tokenmill.loader.order import ORDERS

BATCH_SIZE, SEQ_LEN = 64, 1024
DOCUMENT_TOKENS = 700
SOURCES = ["web", "code", "books", "math", "chat"]
ROUNDS = 7
SPEEDUP_TARGET = 15  # on the CPU, in the default order
FEATURE_TARGET = 0.5  # of the plain loader's speed in the same order
OPEN_RATIO_TARGET = 2
GROWTH_TARGET_MB = 128


def write_sources(path: Path, documents: int) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq

    numbers = np.random.default_rng(0).integers(len(SOURCES), size=documents, dtype=np.int32)
    pq.write_table(pa.table({"source": pa.DictionaryArray.from_arrays(numbers, SOURCES)}), path, row_group_size=1 << 17)


def write_build(folder: Path, tokens: int, *, sparse: bool = False, masked: bool = False) -> Path:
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
        "documents": len(offsets) - 1,
        "padding": 0,
        "shards": [{"file": "train.bin", "tokens": tokens, "sha256": ""}],
        "spans": [{"name": name, "start": a, "end": b, "hash": name} for name, (a, b) in edges.items()],
    }
    if masked:  # turns of about 100 tokens
        turns = np.random.default_rng(0).integers(1, 200, size=tokens // 90)
        np.packbits(np.repeat(np.arange(len(turns)) % 2 == 1, turns)[:tokens], bitorder="little").tofile(
            folder / "train.mask.bin"
        )
        train["trained"] = tokens // 2
    if not sparse and find_spec("pyarrow"):
        write_sources(folder / "train.docs.parquet", len(offsets) - 1)
    manifest = {
        "format": "tokenmill", "format_version": 1 + masked, "status": "complete", "id": folder.name,
        "dtype": "uint16", "vocab_size": 50257, "special_ids": {"eos": 50256, "bos": None}, "packing": None,
        "splits": {"train": train}, "sources": dict.fromkeys(SOURCES),
        "files": {file.name: {"bytes": file.stat().st_size, "sha256": ""} for file in folder.iterdir()},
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


def median_rates(cases: dict[Any, Callable[[], Any]], device: str) -> dict[Any, float]:
    """Of interleaved rounds."""
    rounds = [[tokens_per_second(get_batch, 0.4, device) for get_batch in cases.values()] for _ in range(ROUNDS)]
    return dict(zip(cases, map(statistics.median, zip(*rounds, strict=True)), strict=True))


def speed(build: Path, device: str) -> float:
    """Print each order's speed, and return the default order's ratio to nanoGPT."""
    import torch

    if device == "cpu":
        torch.set_num_threads(1)  # nanoGPT's best: its small copies lose by sharing them among threads
    loader = partial(Loader, build, batch_size=BATCH_SIZE, seq_len=SEQ_LEN, epochs=None, device=device)
    cases: dict[str, Callable[[], Any]] = {
        "nanoGPT get_batch": partial(nanogpt_batch, build / "train.bin", device),
        **{order: loader(order=order).get_batch for order in ORDERS},
        "curriculum, boundaries": loader(boundaries=True).get_batch,
        "random, in memory": loader(order="random", in_memory=True).get_batch,
    }
    medians = median_rates(cases, device)
    print(f"batch {BATCH_SIZE} x {SEQ_LEN} on {device}")
    for name, rate in medians.items():
        print(f"  {name:24} {rate / 1e6:8.0f}M tokens/s {rate / medians['nanoGPT get_batch']:6.1f}x")
    return medians["curriculum"] / medians["nanoGPT get_batch"]


def features(plain: Path, device: str) -> float:
    """Print what each feature leaves of the plain loader's speed in the same order, and return the least."""
    tokens = (plain / "train.bin").stat().st_size // 2
    blend = {write_build(plain.with_name(f"member-{n}"), tokens // 10): n + 1 for n in range(10)}
    kinds: dict[str, tuple[Any, dict[str, Any]]] = {
        "plain": (plain, {}),
        "masks": (write_build(plain.with_name("masked"), tokens, masked=True), {}),
        "blend of ten": (blend, {}),
        **({"sources": (plain, {"sources": True})} if find_spec("pyarrow") else {}),
        "100 documents masked": (plain, {"mask_documents": range(0, 100_000, 1000)}),
    }
    loader = partial(Loader, batch_size=BATCH_SIZE, seq_len=SEQ_LEN, epochs=None, device=device)
    shares = []
    for order in ("curriculum", "stages"):
        cases = {name: loader(data, order=order, **options).get_batch for name, (data, options) in kinds.items()}
        print(f"against the plain loader, order {order}")
        for name, rate in (rates := median_rates(cases, device)).items():
            shares.append(rate / rates["plain"])
            print(f"  {name:24} {rate / 1e6:8.0f}M tokens/s {shares[-1]:6.2f}x")
    return min(shares)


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
    parser.add_argument("--folder", help="where to put 2.6 GB of scratch files")
    parser.add_argument("--sweep", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.sweep:
        return sweep(Path(args.sweep[0]), args.sweep[1])
    with tempfile.TemporaryDirectory(dir=args.folder) as scratch:
        plain = write_build(Path(scratch, "speed"), 10**8)
        speedup, least_share = speed(plain, args.device), features(plain, args.device)
        if args.device != "cpu":
            return None
        met = {
            f"{SPEEDUP_TARGET} times nanoGPT": speedup >= SPEEDUP_TARGET,
            "half of the plain speed with each feature": least_share >= FEATURE_TARGET,
            "the same opening time at any size": opening(Path(scratch)) <= OPEN_RATIO_TARGET,
            "flat memory": memory(write_build(Path(scratch, "sweep"), 10**9)) <= GROWTH_TARGET_MB,
        }
    if missed := [target for target, reached in met.items() if not reached]:
        sys.exit(f"missed: {'; '.join(missed)}")


if __name__ == "__main__":
    main()
