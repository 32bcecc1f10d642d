"""Tune a mix with the built-in GPT, and then train a larger model on the tuned, the proportional and the even mix.

    python benchmarks/tuning.py FILE... [--tokens 200k] [--keep FOLDER]

Each Parquet file is a source, with its text in its last column. Texts are cut into documents of a few paragraphs,
since a trial takes whole ones.
"""

import argparse
import json
import subprocess
import sys
import time
from pathlib import Path
from statistics import mean

import pyarrow as pa
import pyarrow.parquet as pq
import yaml
from measure import scratch

import tokenmill
from tokenmill.recipe.amounts import parse_count
from tokenmill.tuning import gpt

VOCABULARY, DOCUMENT_CHARACTERS, SEEDS = 2048, 1500, (11, 12, 13)
LARGER = {"width": 128, "layers": 5}


def command(folder: Path, *arguments: object) -> str:
    whole = [sys.executable, "-m", "tokenmill", *map(str, arguments)]
    return subprocess.run(whole, cwd=folder, check=True, stdout=subprocess.PIPE, text=True).stdout


def write_sources(files: list[str], folder: Path) -> dict[str, dict[str, str]]:
    for file in map(Path, files):
        texts = pq.read_table(file).columns[-1].to_pylist()
        cut = [text[at : at + DOCUMENT_CHARACTERS] for text in texts for at in range(0, len(text), DOCUMENT_CHARACTERS)]
        pq.write_table(pa.table({"text": cut}), folder / file.name)
    return {Path(file).stem: {"path": str(folder / Path(file).name)} for file in files}


def parameters(**shape: int) -> int:
    return sum(each.numel() for each in gpt.SmallGpt(VOCABULARY, gpt.SEQ_LEN, **shape).parameters())


def compare(folder: Path, recipe: dict, mixes: dict[str, dict[str, float]], tokens: int) -> None:
    """The validation comes from another seed than the search's, so the search has not seen it."""
    names = list(recipe["sources"])
    held = recipe | {"seed": 10, "validation": dict.fromkeys(names, 30_000), "output": str(folder / "held")}
    tokenmill.build(held, direct=True)
    print(f"\n| mix | {' | '.join(names)} | mean | over the seeds |\n{'|---' * (len(names) + 3)}|")
    for label, mix in mixes.items():
        scores = []
        for seed in SEEDS:
            stages = [{"mix": {name: round(share * tokens) for name, share in mix.items()}}]
            keys = {"stages": stages, "seed": seed, "splits_from": held["output"], "output": str(folder / "large")}
            tokenmill.build(recipe | keys, direct=True)
            scores.append(gpt.train_and_score(keys["output"], seed, **LARGER))
        means, cells = [mean(each.values()) for each in scores], [mean(each[name] for each in scores) for name in names]
        by_source = " | ".join(f"{bits:.3f} at {mix[name]:.0%}" for name, bits in zip(names, cells, strict=True))
        print(f"| {label} | {by_source} | {mean(means):.3f} | {min(means):.3f} to {max(means):.3f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+")
    parser.add_argument(
        "--tokens", type=parse_count, default="200k", help="of a trial. The larger model gets twice that"
    )
    parser.add_argument("--keep", type=Path, help="a folder for the search's report")
    given = parser.parse_args()
    with scratch(None) as bench:
        folder, sources = bench.folder, write_sources(given.files, bench.folder)
        recipe = {"tokenizer": str(folder / "tokenizer"), "sources": sources, "stages": "mixed"}
        (folder / "all.yaml").write_text(yaml.safe_dump(recipe))
        command(
            folder, "train-tokenizer", "all.yaml", "--vocab-size", VOCABULARY, "--to", "tokenizer", "--sample", "30MB"
        )
        sizes = {
            name: each["delivered"]["train"]
            for name, each in tokenmill.build(folder / "all.yaml", direct=True)["sources"].items()
        }
        proportional = {name: size / sum(sizes.values()) for name, size in sizes.items()}
        recipe["stages"] = [{"mix": {name: round(share * 2 * given.tokens) for name, share in proportional.items()}}]
        (folder / "recipe.yaml").write_text(yaml.safe_dump(recipe))
        began, flags = (
            time.monotonic(),
            ("--to", (given.keep or folder).resolve() / "tuned.yaml", "--tokens", given.tokens),
        )
        found = json.loads(command(folder, "tune-mix", "recipe.yaml", *flags, "--json"))
        seconds, building = time.monotonic() - began, sum(each["building_seconds"] for each in found["runs"])
        small, large = parameters(width=gpt.WIDTH, layers=gpt.LAYERS), parameters(**LARGER)
        print(f"{len(found['runs'])} runs: {seconds:.0f} s, of which {building / seconds:.1%} to build the trials.")
        print(f"The search's model has {small:,} parameters, and the larger one {large:,}.")
        print(f"Gain shown: {found['gain_shown']}. Rank correlation: {found['rank_correlation']:.2f}.")
        mixes = {"tuned": found["proposed"], "proportional": proportional, "even": dict.fromkeys(sizes, 1 / len(sizes))}
        compare(folder, recipe, mixes, 2 * given.tokens)


if __name__ == "__main__":
    main()
