"""Near-duplicates: what is found and what is spared, MinHash beside datatrove's, and builds that grow.

    python benchmarks/near.py FILE... [--only pairs,speed,copies,tenfold] [--pairs 6000] [--documents 300000]

The files are Parquet, and some of their text should be Chinese or Japanese. `speed` needs datatrove, spaCy and
xxhash 3.
"""

import argparse
import random
import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from cleaning import print_builds, processor_time, warm_up
from measure import Bench, in_turns, scratch
from scale import texts_of

from tokenmill.filters.dedup.index import NearIndex
from tokenmill.filters.dedup.signatures import signatures_of
from tokenmill.tables.records import Spill

Words = list[str]
EDGES = (0.5, 0.6, 0.7, 0.75, 0.8, 0.85, 0.9, 0.92)


def binary(texts: list[str]) -> pa.LargeBinaryArray:
    return pa.array(texts, pa.large_string()).cast(pa.large_binary())


def matches(texts: pa.LargeBinaryArray) -> np.ndarray:
    return NearIndex(Spill(), 0.8).matches(signatures_of(texts))


def jaccard(one: Words, other: Words) -> float:
    ones, others = ({*zip(*(words[at:] for at in range(5)), strict=False)} for words in (one, other))
    return len(ones & others) / len(ones | others)


def words_in(files: list[str], pattern: str) -> Words:
    found = re.compile(pattern).findall
    return [word for file in files for text in texts_of(file)[::4].to_pylist() for word in found(text.lower())]


def edited(words: Words, pool: Words, chance: random.Random) -> Words:
    """With scattered words replaced, added and removed, or with another beginning or end."""
    aim, words = chance.uniform(0.48, 0.97), [*words]
    lost = (len(words) - 4) * (1 - aim) / (1 + aim)  # runs of five
    if chance.random() < 0.5:
        for _ in range(max(1, round(lost / 5))):
            at = chance.randrange(len(words))
            removed, added = chance.choice([(1, 1), (1, 0), (0, 1)])
            words[at : at + removed] = chance.choices(pool, k=added)
        return words
    count = max(1, round(lost))
    new, kept = chance.choices(pool, k=count), len(words) - count * chance.randint(0, 1)
    return words[:kept] + new if chance.random() < 0.5 else new + words[-kept:]


def excerpts(pool: Words, shortest: int, longest: int, chance: random.Random) -> Iterator[Words]:
    while True:
        start = chance.randrange(len(pool) - longest)
        yield pool[start : start + chance.randint(shortest, longest)]


def pairs(bench: Bench, given: argparse.Namespace) -> None:
    """Each pair meets an index of its own, since excerpts of one corpus overlap. The template's pages share one."""
    chance = random.Random(0)
    spaced, unspaced = words_in(given.files, r"[a-z0-9]+"), words_in(given.files, "[ぁ-ゖァ-ヺ一-龥]")
    kinds = {
        "100 to 1,500 words": (spaced, " ", 100, 1500),
        "8 to 40 words": (spaced, " ", 8, 40),
        "no spaces, 20 to 1,000 characters": (unspaced, "", 20, 1000),
    }
    labels = [f"to {EDGES[0]}", *(f"to {edge}" for edge in EDGES[1:]), "to 1"]
    print(f"\n| dropped, by true similarity | {' | '.join(labels)} | at most 0.6 | at least 0.9 |")
    print("|---" * (len(labels) + 3) + "|")
    for kind, (pool, gap, shortest, longest) in kinds.items():
        true, dropped = np.empty(given.pairs), np.empty(given.pairs, bool)
        for number, words in zip(range(given.pairs), excerpts(pool, shortest, longest, chance), strict=False):
            twin = edited(words, pool, chance)
            true[number], dropped[number] = (
                jaccard(words, twin),
                matches(binary([gap.join(words), gap.join(twin)]))[1] == 0,
            )
        print_shares(kind, true, dropped)
    template = next(excerpts(spaced, 120, 120, chance))
    pages = [template + chance.choices(spaced, k=60) for _ in range(10 * given.pairs)]
    twins = [edited(page, spaced, chance) for page in pages[-given.pairs :]]
    found = matches(binary([" ".join(words) for words in pages + twins]))
    true = np.array([jaccard(*pair) for pair in zip(pages[-given.pairs :], twins, strict=True)])
    print_shares(f"among {len(pages):,} pages of one template", true, found[len(pages) :] >= 0)
    print(f"\nThose pages are {jaccard(*pages[:2]):.2f} alike, and {(found[: len(pages)] >= 0).sum()} were dropped.")


def print_shares(kind: str, true: np.ndarray, dropped: np.ndarray) -> None:
    bins = np.searchsorted(EDGES, true)
    shares = [f"{dropped[bins == each].mean():.1%}" if each in bins else "" for each in range(len(EDGES) + 1)]
    totals = [f"{dropped[which].sum():,} of {which.sum():,}" for which in (true <= 0.6, true >= 0.9)]
    print(f"| {kind} | {' | '.join(shares + totals)} |")


def speed(bench: Bench, given: argparse.Namespace) -> None:
    """datatrove's time is that of its signatures alone, in memory."""
    from datatrove.pipeline.dedup import MinhashDedupSignature

    peer = MinhashDedupSignature(str(bench.folder / "signatures"))
    texts = pa.concat_arrays([texts_of(file)[:: given.every].combine_chunks() for file in given.files])
    strings, texts = texts.to_pylist(), texts.cast(pa.large_binary())

    def sign(some: list[str]) -> list[list[list[int]]]:
        return [peer.get_signature(shingles) for shingles in map(peer.get_shingles, some) if shingles.size]

    sign(strings[:1]), matches(texts[:2])  # loads spaCy and the kernels
    theirs = processor_time(partial(sign, strings))[1]
    print(f"\n{len(texts):,} documents, {texts.nbytes / 1e6:.1f} MB")
    print("\n| job | MB of text per CPU second | speed |\n|---|---|---|")
    for job, seconds in (
        ("datatrove's signatures", theirs),
        ("signatures", processor_time(partial(signatures_of, texts))[1]),
        ("signatures and the search", processor_time(partial(matches, texts))[1]),
    ):
        print(f"| {job} | {texts.nbytes / seconds / 1e6:.2f} | {theirs / seconds:.0f} × datatrove |")


def write_pages(folder: Path, count: int, pool: Words, own: int, shared: str = "") -> str:
    """Each is the shared text, and `own` words drawn by chance."""
    folder.mkdir()
    words, chance, rows = pa.array(pool), np.random.default_rng(0), 50_000
    for start in range(0, count, rows):
        drawn = words.take(chance.integers(len(words), size=min(rows, count - start) * own))
        texts = pc.binary_join(pa.ListArray.from_arrays(np.arange(0, len(drawn) + 1, own), drawn), " ")
        texts = pc.binary_join_element_wise(shared, texts, " ")
        pq.write_table(pa.table({"text": texts}), folder / f"{start:09}.parquet", row_group_size=5000)
    return str(folder)


def copies(bench: Bench, given: argparse.Namespace) -> None:
    """100,000 pages of 200 words."""
    warm_up(bench, given.files)
    pool = words_in(given.files[:1], r"[a-z]+")
    runs, kept = {}, {}
    for name, own in {"distinct": 200, "copies, but for two words": 2, "one template, 0.6 alike": 50}.items():
        path = write_pages(bench.folder / str(own), 100_000, pool, own, " ".join(pool[1000 : 1200 - own]))
        runs |= in_turns({name: partial(bench.build, path, "--direct", dedup="near", validation=0)}, given.rounds)
        kept[name] = bench.manifest()["splits"]["train"]["documents"]
    print_builds(runs, dict.fromkeys([*runs][1:], "distinct"))
    print("\nPages kept: " + "; ".join(f"{name}: {count:,}" for name, count in kept.items()))


def tenfold(bench: Bench, given: argparse.Namespace) -> None:
    """Distinct documents of 20 words, so that the index is as large as it can be beside the text."""
    warm_up(bench, given.files)
    pool, cases = words_in(given.files[:1], r"[a-z]+"), {}
    for name, count in (("once", given.documents), ("tenfold", 10 * given.documents)):
        cases[name] = partial(bench.build, write_pages(bench.folder / name, count, pool, 20), "--direct", dedup="near")
    cases["tenfold, dedup: exact"] = partial(cases["tenfold"], dedup="exact")
    print_builds(in_turns(cases, given.rounds), {"tenfold": "once"})


def main() -> None:
    parts = {part.__name__: part for part in (pairs, speed, copies, tenfold)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("files", nargs="+")
    parser.add_argument("--only", default=",".join(parts))
    parser.add_argument("--pairs", type=int, default=6000)
    parser.add_argument("--documents", type=int, default=300_000)
    parser.add_argument("--every", type=int, default=20)
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--scratch")
    given = parser.parse_args()
    with scratch(given.scratch) as bench:
        for name in given.only.split(","):
            parts[name](bench, given)


if __name__ == "__main__":
    main()
