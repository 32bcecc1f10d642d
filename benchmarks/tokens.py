"""Token files as a source, fill-in-the-middle and `find`, each beside its yardstick, and at ten times the size.

    python benchmarks/tokens.py FILE... [--only source,fim,find] [--rounds 3]

The files are Parquet. They are built once, and that build is the token file and what `find` searches.
"""

import argparse
import json
import sys
from functools import partial
from pathlib import Path

from build import peer
from crawl import print_times
from huggingface_hub import hf_hub_download
from measure import GPT2, Bench, in_turns, require_equal, scratch, timed
from scale import ten_names

TEXT = "the quick brown fox"


def source(bench: Bench, files: list[str], rounds: int) -> None:
    raw = {"path": [str(bench.folder / "first/train.bin")], "format": "tokens", "dtype": "uint16"}
    cases = {
        "a raw .bin": partial(bench.build, raw, "--direct"),
        "a synced copy with SHA-256": partial(peer, bench, "copy_with_sha256", raw["path"]),
    }
    runs = in_turns(cases, rounds)
    require_equal("token counts", {name: run.tokens for name, run in runs.items()})
    runs["ten times"] = bench.build(raw | {"path": ten_names(raw["path"], bench.folder / "ten")}, "--direct")
    print_times(runs, "a synced copy with SHA-256")
    print_times({"find in that": timed(finding(bench.folder / "out"))}, "find in that")


def fim(bench: Bench, files: list[str], rounds: int) -> None:
    definition = json.loads(Path(hf_hub_download(GPT2, "tokenizer.json")).read_text())
    (end,) = definition["added_tokens"]
    for number, name in enumerate(("prefix", "suffix", "middle"), end["id"] + 1):
        definition["added_tokens"].append(end | {"id": number, "content": f"<|fim_{name}|>"})
    (bench.folder / "tokenizer.json").write_text(json.dumps(definition))
    build = partial(bench.build, tokenizer={"path": "tokenizer.json", "eos": end["content"]})
    cases = {
        "plain": partial(build, files, "--direct"),
        "fim": partial(build, {"path": files, "fim": "50%"}, "--direct"),
    }
    print_times(in_turns(cases, rounds), "plain")


def finding(build: Path) -> list[object]:
    return [sys.executable, "-m", "tokenmill", "find", build, TEXT, "--limit", 0, "--json"]


def find(bench: Bench, files: list[str], rounds: int) -> None:
    runs = in_turns({"find": partial(timed, finding(bench.folder / "first"))}, rounds)
    runs["decoding"] = peer(bench, "decode_and_search", [str(bench.folder / "first/train.bin"), TEXT])
    require_equal("matches", {"find": len(runs["find"].printed["matches"]), "decoding": runs["decoding"].tokens})
    print_times(runs, "find")


def main() -> None:
    groups = {group.__name__: group for group in (source, fim, find)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+")
    parser.add_argument("--only", default=",".join(groups))
    parser.add_argument("--rounds", type=int, default=3)
    given = parser.parse_args()
    files = sorted(str(Path(file).resolve()) for file in given.files)
    with scratch(None) as bench:
        bench.build(files, "--direct", output="first", validation=0)
        for name in given.only.split(","):
            groups[name](bench, files, given.rounds)


if __name__ == "__main__":
    main()
