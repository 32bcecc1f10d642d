"""How far samples and stretches lie from their source's make-up, on a corpus that is sorted by topic.

python benchmarks/fairness.py FILE... [--copies 6] [--seeds 3]     # up to ten Parquet files, one for each topic
"""

import argparse
from collections.abc import Callable
from pathlib import Path

import numpy as np
import orjson
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq
from measure import Bench, scratch
from peers import text_column

STRETCHES = 40


def jsonl(table: pa.Table, path: Path) -> None:
    with pa.output_stream(path) as sink:
        for batch in table.to_batches(1000):
            sink.write(b"".join(orjson.dumps(row) + b"\n" for row in batch.to_pylist()))


def parquet(table: pa.Table, path: Path) -> None:
    pq.write_table(table, path, row_group_size=1000)


LAYOUTS: dict[str, tuple[int, Callable[[pa.Table, Path], None]]] = {
    "one.parquet": (1, parquet),
    "forty.parquet": (40, parquet),
    "one.jsonl": (1, jsonl),
    "five.jsonl.zst": (5, jsonl),
    "hundreds.jsonl.zst": (300, jsonl),
    "hundreds.csv": (300, pyarrow.csv.write_csv),
}


def corpus(files: list[str], copies: int) -> pa.Table:
    """Each document starts with its topic's digit, which is then its first token."""
    topics = (pq.read_table(file)[text_column(file)].cast(pa.large_string()) for file in files)
    texts = [
        pc.utf8_replace_slice(own, 0, 0, f"{topic} {copy}\n")
        for topic, own in enumerate(topics)
        for copy in range(copies)
    ]
    return pa.table({"text": pa.chunked_array([chunk for each in texts for chunk in each.chunks])})


def shares(bench: Bench, split: str, stretches: int = 1) -> np.ndarray:
    """Return each topic's points in each stretch of the split."""
    tokens = np.memmap(bench.folder / f"out/{split}.bin", np.uint16, "r")
    offsets = np.fromfile(bench.folder / f"out/{split}.offsets.bin", np.int64)
    edges, topics = np.linspace(0, offsets[-1], stretches + 1), tokens[offsets[:-1]] - 15  # GPT-2's "0" is 15
    passed = [np.append(0, np.cumsum(np.diff(offsets) * (topics == topic))) for topic in range(10)]
    return 100 * np.diff([np.interp(edges, offsets, each) for each in passed]).T / edges[1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+")
    parser.add_argument("--copies", type=int, default=6)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--only", default=",".join(LAYOUTS))
    arguments = parser.parse_args()
    table = corpus(arguments.files, arguments.copies)
    print("| layout | M tokens | worst fortieth | 2% budget | 1M validation | rows read |\n|---|---|---|---|---|---|")
    with scratch(None) as bench:
        for layout in arguments.only.split(","):
            count, write = LAYOUTS[layout]
            bench.clear("data")
            (bench.folder / "data").mkdir()
            for number, rows in enumerate(np.array_split(np.arange(len(table)), count)):
                write(table.slice(rows[0], len(rows)), bench.folder / f"data/{number}-{layout}")
            tokens = bench.build("data", "--direct", validation=0).tokens
            whole = shares(bench, "train")
            stretch, misses = abs(shares(bench, "train", STRETCHES) - whole).max(), []
            for seed in range(arguments.seeds):
                source = {"path": "data", "tokens": tokens // 50}
                bench.build(source, "--direct", keep=("cache",), seed=seed, validation="1M")
                misses.append([abs(shares(bench, split) - whole).max() for split in ("train", "val")])
            read = bench.manifest()["sources"]["text"]["rows_read"] / len(table)
            budget, validation = np.max(misses, axis=0)
            print(f"| {layout} | {tokens / 1e6:.0f} | {stretch:.1f} | {budget:.1f} | {validation:.1f} | {read:.0%} |")


if __name__ == "__main__":
    main()
