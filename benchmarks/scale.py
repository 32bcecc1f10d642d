"""How time and memory grow: more input, tiny documents, one huge file, and many small ones.

    python benchmarks/scale.py FILE... [--only tenfold,tiny,remix,huge,many]

The inputs are made from the given Parquet files, in the scratch folder. `tenfold` needs 50 times their size.
"""

import argparse
import random
from functools import partial
from pathlib import Path

import orjson
import pyarrow as pa
import pyarrow.parquet as pq
from build import peer
from huggingface_hub import hf_hub_download
from measure import GPT2, Bench, as_web_jsonl, in_turns, print_table, require_equal, scratch
from peers import text_column


def texts_of(file: str) -> pa.ChunkedArray:
    return pq.read_table(file, columns=[text_column(file)])[0]


def ten_names(files: list[str], folder: Path) -> list[str]:
    """Link each file under ten names. Nothing here drops a duplicate, or gains by one."""
    folder.mkdir(exist_ok=True)
    links = {folder / f"{copy}-{Path(file).name}": file for copy in range(10) for file in files}
    for link, file in links.items():
        link.symlink_to(file)
    return list(map(str, links))


def tenfold(bench: Bench, files: list[str], inputs: Path) -> None:
    cases, against = {}, {}
    for kind, own in (("Parquet", files), ("JSONL", as_web_jsonl(files, inputs / "jsonl"))):
        names = ten_names(own, inputs)
        cases[kind] = partial(bench.build, names, "--direct")
        against[kind] = f"gigatoken loop, {kind}"
        cases[against[kind]] = partial(peer, bench, "gigatoken_loop", names)
    print_table(in_turns(cases, 1), against)


def write_tiny_lines(path: Path, millions: int) -> None:
    """JSONL lines of ten tokens with the EOS, all distinct: nine words that are a token each."""
    vocabulary = orjson.loads(Path(hf_hub_download(GPT2, "tokenizer.json")).read_bytes())["model"]["vocab"]
    words = [word for word in vocabulary if word.isascii() and word.isalpha() and f"Ġ{word}" in vocabulary]
    chance = random.Random(0)
    heads, tails = (
        list(dict.fromkeys(" ".join(chance.choices(words, k=k)) for _ in range(150_000)))[:100_000] for k in (4, 5)
    )
    with open(path, "w") as sink:
        for first in heads[: millions * 10]:
            sink.write("".join([f'{{"text":"{first} {second}"}}\n' for second in tails]))


def tiny(bench: Bench, files: list[str], inputs: Path) -> None:
    write_tiny_lines(large := inputs / "50.jsonl", 50)
    cases = {"50M lines": partial(bench.build, str(large), "--direct")}
    if bench.earlier:
        cases["earlier release"] = partial(cases["50M lines"], environment={"PYTHONPATH": bench.earlier})
    runs = in_turns(cases, 1)
    require_equal("builds", {name: run.printed["id"] for name, run in runs.items()})
    print_table(runs, {"50M lines": "earlier release"})


def remix(bench: Bench, files: list[str], inputs: Path) -> None:
    """The filters, on tiny documents from the cache."""
    write_tiny_lines(inputs / "50.jsonl", 50)
    bench.build(large := str(inputs / "50.jsonl"), "--direct")
    cases = {
        "50M lines, a new mix": partial(bench.build, large, "--direct", keep=("cache",), seed=1),
        "the same with dedup": partial(bench.build, large, "--direct", keep=("cache",), dedup="exact"),
        "the same by length": partial(bench.build, {"path": large, "order_by": "length"}, "--direct", keep=("cache",)),
        "the same with best-fit": partial(bench.build, large, "--direct", keep=("cache",), packing={"best_fit": 2048}),
    }
    print_table(in_turns(cases, 1), dict.fromkeys(list(cases)[1:], "50M lines, a new mix"))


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
    groups = {group.__name__: group for group in (tenfold, tiny, remix, huge, many)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+")
    parser.add_argument("--only", default=",".join(groups))
    parser.add_argument("--scratch", help="a folder on the disk to measure")
    parser.add_argument("--earlier", help="a checkout of an earlier release, to measure beside this one")
    arguments = parser.parse_args()
    files = sorted(str(Path(file).resolve()) for file in arguments.files)
    for name in arguments.only.split(","):
        with scratch(arguments.scratch) as bench:
            bench.earlier = arguments.earlier
            (bench.folder / "inputs").mkdir()
            groups[name](bench, files, bench.folder / "inputs")


if __name__ == "__main__":
    main()
