"""tokenmill beside its peers, on any Parquet files with a `text` column.

python benchmarks/build.py FILE... [--only peers,slow,smollm2,lock,warm,filters,prefect] [--chart chart.svg]
"""

import argparse
import json
import random
import subprocess
import sys
from collections import Counter
from collections.abc import Callable
from functools import partial
from html import escape
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
from huggingface_hub import hf_hub_download
from measure import EOS, GPT2, SMOL, Bench, Run, as_web_jsonl, in_turns, print_table, require_equal, scratch, timed
from peers import text_column

GROUPS = "peers", "slow", "smollm2", "lock", "warm", "filters", "prefect"
COLD = "tokenmill"


def peer(bench: Bench, name: str, files: list[str], tokenizer: str = GPT2, old: bool = False) -> Run:
    bench.clear("peer")
    (bench.folder / "peer").mkdir()
    arguments = name, hf_hub_download(tokenizer, "tokenizer.json"), EOS[tokenizer], bench.folder / "peer", *files
    environment = {"PYTHONPATH": bench.old} if old and bench.old else {}
    return timed([sys.executable, Path(__file__).with_name("peers.py"), *arguments], environment)


def fast_peers(bench: Bench, files: list[str], rounds: int) -> dict[str, Run]:
    lines = as_web_jsonl(files, bench.folder / "jsonl")
    parquet: dict[str, Callable[[], Run]] = {
        COLD: partial(bench.build, files, "--direct"),
        "gigatoken loop": partial(peer, bench, "gigatoken_loop", files),
        "reading and encoding alone": partial(peer, bench, "gigatoken_alone", files),
    }
    jsonl: dict[str, Callable[[], Run]] = {
        "tokenmill, JSONL": partial(bench.build, lines, "--direct"),
        "gigatoken loop, JSONL": partial(peer, bench, "gigatoken_loop", lines),
    }
    if earlier := bench.earlier:
        parquet["earlier release"] = partial(parquet[COLD], environment={"PYTHONPATH": earlier})
        jsonl["earlier release, JSONL"] = partial(jsonl["tokenmill, JSONL"], environment={"PYTHONPATH": earlier})
    runs = in_turns(parquet | jsonl, rounds)
    for cases in (parquet, jsonl):
        require_equal("token counts", {name: runs[name].tokens for name in cases})
    against = {COLD: "gigatoken loop", "earlier release": COLD, "reading and encoding alone": "gigatoken loop"}
    print_table(runs, against | {f"{name}, JSONL": f"{other}, JSONL" for name, other in against.items()})
    return {name: run for name, run in runs.items() if "earlier" not in name}


def smollm2(bench: Bench, files: list[str], rounds: int) -> None:
    """A tokenizer that gigatoken takes only once it is rewritten, also beside transformers' `tokenizers`."""
    cases = {
        "tokenmill, SmolLM2": partial(bench.build, files, "--direct", tokenizer=SMOL),
        "tokenizers loop": partial(peer, bench, "tokenizers_loop", files, SMOL),
    }
    if bench.old:
        cases["on tokenizers 0.2x"] = partial(cases["tokenmill, SmolLM2"], environment={"PYTHONPATH": bench.old})
    runs = in_turns(cases, rounds)
    require_equal("token counts", {name: run.tokens for name, run in runs.items()})
    require_equal("builds", {name: run.printed["id"] for name, run in runs.items() if "loop" not in name})
    print_table(runs, {"tokenmill, SmolLM2": "tokenizers loop", "on tokenizers 0.2x": "tokenmill, SmolLM2"})


def lock(bench: Bench, files: list[str], rounds: int) -> None:
    """How long the builder holds Python's lock, imports aside, where there are enough workers for processes."""
    record = bench.folder / "samples.txt"
    spy = "py-spy", "record", "--gil", "--nonblocking", "--rate", "250", "--format", "raw", "-o", str(record), "--"
    for name, inputs in (("Parquet", files), ("JSONL", as_web_jsonl(files, bench.folder / "jsonl"))):
        total = bench.build(inputs, "--direct", "--workers", "8").processor_seconds
        bench.build(inputs, "--direct", "--workers", "8", under=spy)
        stacks = [line.rsplit(" ", 1) for line in record.read_text().splitlines()]
        held = sum(int(samples) for stack, samples in stacks if "importlib._bootstrap" not in stack) / 250
        print(f"\n{name}: the lock is held for {held:.2f} s of {total:.1f} processor seconds, {held / total:.1%}.")


def slow_peers(bench: Bench, files: list[str]) -> dict[str, Run]:
    """Once, on every fifth file: they take minutes."""
    some = files[::5]
    cases: dict[str, Callable[[], Run]] = {
        "tokenmill, a fifth": partial(bench.build, some, "--direct"),
        "one encode call a row": partial(peer, bench, "row_by_row", some),
        "nanoGPT's datasets.map": partial(peer, bench, "nanogpt", some),
    }
    if bench.old:
        cases["datatrove"] = partial(peer, bench, "datatrove", some, old=True)
    runs = in_turns(cases, 1)
    require_equal("token counts", {name: run.tokens for name, run in runs.items()})
    print_table(runs, dict.fromkeys(list(cases)[1:], "tokenmill, a fifth"))
    return {name: run for name, run in runs.items() if COLD not in name}


def warm(bench: Bench, files: list[str], rounds: int) -> None:
    cases: dict[str, Callable[[], Run]] = {
        COLD: partial(bench.build, files, "--direct"),
        "a new mix": partial(bench.build, files, "--direct", keep=("cache",), seed=1),
        "an unchanged recipe": partial(bench.build, files, keep=("cache", "out"), seed=1),
        "a copy with SHA-256": partial(peer, bench, "copy_with_sha256", [str(bench.folder / "out/train.bin")]),
    }
    if bench.earlier:
        earlier = partial(cases["a new mix"], environment={"PYTHONPATH": bench.earlier})
        cases["to fill its cache"] = partial(earlier, seed=0)
        cases["a new mix, earlier release"] = earlier
    runs = in_turns(cases, rounds)
    require_equal("units tokenized", {"expected": 0, "found": runs["a new mix"].printed["units"]["tokenized"]})
    require_equal("verdicts", {"expected": True, "found": runs["an unchanged recipe"].printed["up_to_date"]})
    print_table(
        runs,
        {"a new mix": "a copy with SHA-256", "an unchanged recipe": COLD, "a new mix, earlier release": "a new mix"},
    )


def write_evaluation_set(path: Path, files: list[str]) -> None:
    """50,000 items of 40 of the input's own words. One in a hundred is a real passage."""
    chance = random.Random(0)
    passages = [
        text.split() for text in pq.read_table(files[-1], columns=[text_column(files[-1])])[0].to_pylist()[:5000]
    ]
    words, counts = zip(*Counter(word for passage in passages for word in passage).items(), strict=True)
    drawn = np.array(chance.choices(words, counts, k=2_000_000), object).reshape(-1, 40)
    items = (chance.choice(passages)[:40] if number % 100 == 0 else item for number, item in enumerate(drawn))
    path.write_text("".join(json.dumps({"text": " ".join(item)}) + "\n" for item in items))


def filters(bench: Bench, files: list[str], rounds: int) -> None:
    write_evaluation_set(bench.folder / "items.jsonl", files)
    cases: dict[str, Callable[[], Run]] = {
        COLD: partial(bench.build, files, "--direct"),
        "dedup": partial(bench.build, files, "--direct", dedup="exact"),
        "decontaminate": partial(bench.build, files, "--direct", decontaminate={"path": "items.jsonl"}),
        "best-fit": partial(bench.build, files, "--direct", packing={"best_fit": 2048}),
    }
    print_table(in_turns(cases, rounds), dict.fromkeys(list(cases)[1:], COLD))
    train, packing = bench.manifest()["splits"]["train"], bench.manifest()["packing"]
    print(f"\nBest-fit: {train['padding'] / train['tokens']:.2%} padding, {train['documents']:,} documents, {packing}")


def prefect(bench: Bench, files: list[str], rounds: int) -> None:
    runs = in_turns({"embedded server, first use": partial(bench.build, files)}, 1)
    runs |= in_turns({"embedded server": partial(bench.build, files)}, rounds)
    with subprocess.Popen(
        [sys.executable, "-m", "tokenmill", "dashboard", "--port", "0"], stdout=-1, stderr=-1
    ) as server:
        try:
            assert server.stdout
            next(line for line in server.stdout if b"The dashboard is at" in line)
            bench.build(files[:1])  # a server that has run a flow before, as a team's has
            cases = {COLD: partial(bench.build, files, "--direct"), "running server": partial(bench.build, files)}
            runs = in_turns(cases, rounds) | runs
        finally:
            server.terminate()
    require_equal("builds", {name: run.printed["id"] for name, run in runs.items()})
    print_table(runs, dict.fromkeys(list(runs)[1:], COLD))


def chart(runs: dict[str, Run], path: str) -> None:
    speeds = sorted(((run.tokens / run.seconds / 1e6, name) for name, run in runs.items()), reverse=True)
    rows = []
    print()
    for number, (speed, name) in enumerate(speeds):
        print(f"{name:>28} {'█' * round(40 * speed / speeds[0][0])} {speed:.1f}M tokens/s")
        y, width, colour = 40 + 28 * number, 400 * speed / speeds[0][0], "#2a6fdb" if COLD in name else "#9aa3ad"
        rows.append(
            f'<text x="210" y="{y + 15}" text-anchor="end">{escape(name)}</text>'
            f'<rect x="220" y="{y}" width="{width:.1f}" height="20" fill="{colour}"/>'
            f'<text x="{226 + width:.1f}" y="{y + 15}">{speed:.1f}</text>'
        )
    if path:
        Path(path).write_text(
            f'<svg xmlns="http://www.w3.org/2000/svg" width="680" height="{50 + 28 * len(rows)}" '
            'font-family="sans-serif" font-size="14"><rect width="100%" height="100%" fill="white"/>'
            f'<text x="220" y="24" font-weight="bold">Million GPT-2 tokens a second, cold</text>{"".join(rows)}</svg>\n'
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+")
    parser.add_argument("--only", default=",".join(GROUPS))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--scratch", help="a folder on the disk to measure")
    parser.add_argument("--chart", help="where to write an SVG")
    parser.add_argument("--earlier", help="a checkout of an earlier release, to measure beside this one")
    parser.add_argument("--old", help="a folder that `pip install --target` has given tokenizers 0.2x")
    arguments = parser.parse_args()
    files, only = sorted(str(Path(file).resolve()) for file in arguments.files), arguments.only.split(",")
    with scratch(arguments.scratch) as bench:
        bench.earlier, bench.old = arguments.earlier, arguments.old
        bench.build(files[:1], "--direct")  # downloads the tokenizers and warms the disk cache
        bench.build(files[:1], "--direct", tokenizer=SMOL)
        runs = fast_peers(bench, files, arguments.rounds) if "peers" in only else {}
        runs |= slow_peers(bench, files) if "slow" in only else {}
        for group in (smollm2, lock, warm, filters, prefect):
            if group.__name__ in only:
                group(bench, files, arguments.rounds)
    if runs:
        chart(runs, arguments.chart)


if __name__ == "__main__":
    main()
