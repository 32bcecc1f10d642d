"""`train-tokenizer` beside the trainer of `tokenizers` 0.23, and its memory at ten times the corpus.

    python benchmarks/vocabulary.py FILE... --old DIR [--only trainers,memory] [--cases 50:16384,5:32768] [--rounds 1]

The files are Parquet, and DIR holds `tokenizers` 0.23: pip install --no-deps --target DIR 'tokenizers==0.23.*'.
A case is the MB of text and the size of the vocabulary. Both sides are timed as whole processes, from the same file.
"""

import argparse
import random
import sys
from functools import partial
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import yaml
from measure import Bench, Run, scratch, timed
from scale import texts_of

UNSEEN_BYTES = 10**7
_OURS = """
import sys; from tokenmill.cli.main import main
print("{}"); main()
"""
_PEER = """
import sys, pyarrow.parquet as pq
from tokenizers import Tokenizer, models, pre_tokenizers, trainers
tokenizer = Tokenizer(models.BPE())
tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
trainer = trainers.BpeTrainer(vocab_size=int(sys.argv[2]), special_tokens=["<|endoftext|>"], show_progress=False,
                              initial_alphabet=pre_tokenizers.ByteLevel.alphabet())
batches = pq.ParquetFile(sys.argv[1]).iter_batches(256)
tokenizer.train_from_iterator((batch[0].to_pylist() for batch in batches), trainer)
tokenizer.save(sys.argv[3]); print("{}")
"""
_COUNT = """
import json, sys, pyarrow.parquet as pq, tokenizers
texts = pq.read_table(sys.argv[2])[0].to_pylist()
print(json.dumps({"tokens": sum(map(len, tokenizers.Tokenizer.from_file(sys.argv[1]).encode_batch_fast(texts)))}))
"""


def write(texts: list[str], file: Path) -> Path:
    file.parent.mkdir(exist_ok=True)
    pq.write_table(pa.table({"text": texts}), file, row_group_size=256)
    return file


def take(texts: list[str], size: float) -> list[str]:
    taken = []
    while size > 0 and texts:
        taken.append(texts.pop())
        size -= len(taken[-1].encode())
    return taken


def train(bench: Bench, path: Path, entries: int, *flags: str) -> Run:
    bench.clear("ours")
    recipe = bench.folder / "recipe.yaml"
    recipe.write_text(yaml.safe_dump({"tokenizer": "ours", "sources": {"text": {"path": str(path)}}}))
    arguments = ["train-tokenizer", recipe, "--vocab-size", entries, "--to", bench.folder / "ours", *flags]
    return timed([sys.executable, "-P", "-c", _OURS, *arguments])


def fastest(runs: list[Run]) -> Run:
    return min(runs, key=lambda run: run.seconds)


def trainers(bench: Bench, given: argparse.Namespace, corpus: list[str]) -> None:
    old = partial(timed, environment={"PYTHONPATH": given.old})
    print(
        "\n| MB | entries | seconds | 0.23's | speed | by processor time | peak MB | 0.23's | tokens on unseen text |"
    )
    print("|---" * 9 + "|")
    for megabytes, entries in (map(int, case.split(":")) for case in given.cases.split(",")):
        left, files = corpus.copy(), [bench.folder / "ours/tokenizer.json", bench.folder / "peer.json"]
        unseen = write(take(left, UNSEEN_BYTES), bench.folder / "unseen.parquet")
        text = write(take(left, megabytes * 1e6), bench.folder / "text.parquet")
        rounds = [
            (train(bench, text, entries), old([sys.executable, "-c", _PEER, text, entries, files[1]]))
            for _ in range(given.rounds)
        ]
        ours, peer = map(fastest, zip(*rounds, strict=True))
        tokens, peers_tokens = (old([sys.executable, "-c", _COUNT, file, unseen]).tokens for file in files)
        print(
            f"| {megabytes} | {entries:,} | {ours.seconds:.1f} | {peer.seconds:.1f} "
            f"| {peer.seconds / ours.seconds:.1f} × | {peer.processor_seconds / ours.processor_seconds:.1f} × "
            f"| {ours.peak_bytes / 1e6:,.0f} | {peer.peak_bytes / 1e6:,.0f} | {tokens / peers_tokens - 1:+.2%} |",
            flush=True,
        )


def memory(bench: Bench, given: argparse.Namespace, corpus: list[str]) -> None:
    print("\n| copies of the corpus | --sample | seconds | peak MB |\n|---|---|---|---|")
    for copy in range(10):
        write([f"{copy}\n{text}" for text in corpus], bench.folder / f"copies/{copy}.parquet")
    for files, sample in (("0.parquet", "20MB"), ("*", "20MB"), ("*", "100MB"), ("*", "500MB")):
        run = train(bench, bench.folder / "copies" / files, 16384, "--sample", sample)
        copies = 10 if files == "*" else 1
        print(f"| {copies} | {sample} | {run.seconds:.1f} | {run.peak_bytes / 1e6:,.0f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("files", nargs="+")
    parser.add_argument("--old", required=True, metavar="DIR")
    parser.add_argument("--only", default="trainers,memory")
    parser.add_argument("--cases", default="5:32768,50:16384,170:32768")
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--scratch", metavar="DIR")
    given = parser.parse_args()
    corpus = [text for file in given.files for text in texts_of(file).to_pylist()]
    random.Random(0).shuffle(corpus)
    with scratch(given.scratch) as bench:
        for name in given.only.split(","):
            {"trainers": trainers, "memory": memory}[name](bench, given, corpus)


if __name__ == "__main__":
    main()
