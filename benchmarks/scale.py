"""How time and memory grow: more input, tiny documents, one huge file, and many small ones.

    python benchmarks/scale.py FILE... [--only tenfold,tiny,huge,many]

The inputs are made from the given Parquet files, in the scratch folder. `tenfold` needs 50 times their size.
"""

import argparse
import random
from functools import partial
from pathlib import Path

import orjson
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from huggingface_hub import hf_hub_download
from measure import GPT2, Bench, in_turns, print_table, require_equal, scratch
from peers import text_column


def texts_of(file: str) -> pa.ChunkedArray:
    return pq.read_table(file, columns=[text_column(file)])[0]


def tenfold(bench: Bench, files: list[str], inputs: Path) -> None:
    for number, file in enumerate(files):
        texts = texts_of(file)
        for copy in range(10):
            table = pa.table({"text": pc.binary_join_element_wise(str(copy), texts, " ")})
            pq.write_table(table, inputs / f"{number}-{copy}.parquet", row_group_size=1000)
    cases = {
        "once": partial(bench.build, files, "--direct"),
        "ten times": partial(bench.build, str(inputs), "--direct"),
    }
    print_table(in_turns(cases, 1), {"ten times": "once"})


def tiny(bench: Bench, files: list[str], inputs: Path) -> None:
    """JSONL lines of ten tokens with the EOS, all distinct: nine words that are a token each."""
    vocabulary = orjson.loads(Path(hf_hub_download(GPT2, "tokenizer.json")).read_bytes())["model"]["vocab"]
    words = [word for word in vocabulary if word.isascii() and word.isalpha() and f"Ġ{word}" in vocabulary]
    chance = random.Random(0)
    heads, tails = (
        list(dict.fromkeys(" ".join(chance.choices(words, k=k)) for _ in range(150_000)))[:100_000] for k in (4, 5)
    )
    for name, millions in (("5", 5), ("50", 50)):
        with open(inputs / f"{name}.jsonl", "w") as sink:
            for first in heads[: millions * 10]:
                sink.write("".join([f'{{"text":"{first} {second}"}}\n' for second in tails]))
    large = str(inputs / "50.jsonl")
    cases = {
        "5M lines": partial(bench.build, str(inputs / "5.jsonl"), "--direct"),
        "50M lines": partial(bench.build, large, "--direct"),
        "50M lines, a new mix": partial(bench.build, large, "--direct", keep=("cache",), seed=1),
        "the same with dedup": partial(bench.build, large, "--direct", keep=("cache",), dedup="exact"),
        "the same by length": partial(bench.build, {"path": large, "order_by": "length"}, "--direct", keep=("cache",)),
        "the same with best-fit": partial(bench.build, large, "--direct", keep=("cache",), packing={"best_fit": 2048}),
    }
    print_table(in_turns(cases, 1), {"50M lines": "5M lines"} | dict.fromkeys(list(cases)[3:], "50M lines, a new mix"))


def huge(bench: Bench, files: list[str], inputs: Path) -> None:
    table = pa.table({"text": pa.chunked_array([chunk for file in files for chunk in texts_of(file).chunks])})
    pq.write_table(table, inputs / "one.parquet", row_group_size=len(table), write_batch_size=100)
    with (
        open(inputs / "one.jsonl", "wb") as plain,
        pa.CompressedOutputStream(str(inputs / "one.jsonl.zst"), "zstd") as packed,
    ):
        for batch in table.to_batches(1000):
            lines = b"".join(orjson.dumps(row) + b"\n" for row in batch.to_pylist())
            plain.write(lines)
            packed.write(lines)
    names = {"one row group": "one.parquet", "one JSONL file": "one.jsonl", "one zstd stream": "one.jsonl.zst"}
    cases = {"the files as given": partial(bench.build, files, "--direct")}
    runs = in_turns(
        cases | {name: partial(bench.build, str(inputs / file), "--direct") for name, file in names.items()}, 1
    )
    require_equal("token counts", {name: run.tokens for name, run in runs.items()})
    print_table(runs, dict.fromkeys(names, "the files as given"))


def many(bench: Bench, files: list[str], inputs: Path) -> None:
    texts = [text[:2000] for text in texts_of(files[-1]).to_pylist()[:2000]]
    for number in range(100_000):
        (folder := inputs / f"{number // 10_000}/{number // 100 % 100}").mkdir(parents=True, exist_ok=True)
        (folder / f"{number}.txt").write_text(f"{number} {texts[number % len(texts)]}")
    cases = {"10,000 files": inputs / "0", "100,000 files": inputs}
    runs = in_turns({name: partial(bench.build, str(folder), "--direct") for name, folder in cases.items()}, 1)
    print_table(runs, {"100,000 files": "10,000 files"})
    print(f"\n100,000 files made {runs['100,000 files'].printed['units']['tokenized']} units.")


def main() -> None:
    groups = {group.__name__: group for group in (tenfold, tiny, huge, many)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+")
    parser.add_argument("--only", default=",".join(groups))
    parser.add_argument("--scratch", help="a folder on the disk to measure")
    arguments = parser.parse_args()
    files = sorted(str(Path(file).resolve()) for file in arguments.files)
    for name in arguments.only.split(","):
        with scratch(arguments.scratch) as bench:
            (bench.folder / "inputs").mkdir()
            groups[name](bench, files, bench.folder / "inputs")


if __name__ == "__main__":
    main()
