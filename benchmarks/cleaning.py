"""The quality rules beside datatrove's, and what cleaning adds to a build.

    python benchmarks/cleaning.py FILE... [--only rules,builds,tenfold,huge] [--every 20] [--rounds 1]

The files are Parquet. `rules` needs datatrove and spaCy, which are slow, so it takes one document in `--every`.
"""

import argparse
import sys
import time
from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from measure import Bench, Run, in_turns, scratch, timed
from scale import texts_of

from tokenmill.filters.language import languages_of
from tokenmill.filters.quality.signals import signals_of
from tokenmill.filters.quality.thresholds import fails
from tokenmill.parts.redact import redacted
from tokenmill.recipe.quality import RULE_SETS, thresholds

CLEAN = {"quality": list(RULE_SETS), "language": "en"}
_ONE_DOCUMENT = """
import json, sys, time, pyarrow as pa
from tokenmill.filters import language
from tokenmill.filters.quality import signals
from tokenmill.parts import redact
def clean(size):
    texts = pa.array([sys.argv[1].encode() * (size // len(sys.argv[1].encode()))], pa.large_binary())
    began = time.process_time()
    signals.signals_of(texts), language.languages_of(texts), redact.redacted(texts, ["email", "ip"])
    return time.process_time() - began
clean(100)
print(json.dumps({"small": clean(8 << 20), "large": clean(64 << 20)}))
"""


def processor_time(action: Callable[[], Any]) -> tuple[Any, float]:
    began = time.process_time()
    return action(), time.process_time() - began


def rules(bench: Bench, given: argparse.Namespace) -> None:
    from datatrove.data import Document
    from datatrove.pipeline.filters import FineWebQualityFilter, GopherQualityFilter, GopherRepetitionFilter

    filters = [GopherQualityFilter(), GopherRepetitionFilter(), FineWebQualityFilter()]
    samples = [texts_of(file)[:: given.every].combine_chunks().cast(pa.large_binary()) for file in given.files]
    texts = pa.concat_arrays(samples)
    documents = [Document(text.decode(), "") for text in texts.to_pylist()]
    filters[0].filter(documents[0])  # loads spaCy
    signals_of(texts[:1]), languages_of(texts[:1])

    def judge() -> list[np.ndarray]:
        signals = signals_of(texts)
        return [np.array([fails(signals, each) for each in thresholds({name: {}})]) for name in RULE_SETS]

    ours, our_seconds = processor_time(judge)
    origins = np.repeat(np.arange(len(samples)), list(map(len, samples)))
    reached, chained_seconds = np.ones(len(texts), bool), 0.0
    print(f"\n{len(texts):,} documents, {texts.nbytes / 1e6:.1f} MB")
    print("\n| rule set | datatrove drops | same verdict | in the worst file | dropped by one alone |")
    print("|---|---|---|---|---|")
    for name, peer, failed in zip(RULE_SETS, filters, ours, strict=True):
        verdicts, seconds = zip(*(processor_time(partial(peer.filter, each)) for each in documents), strict=True)
        dropped = np.array([verdict is not True for verdict in verdicts])
        chained_seconds += np.array(seconds)[reached].sum()  # in a pipeline, a dropped document goes no further
        reached &= ~dropped
        same = dropped == failed.any(0)
        reasons = Counter(
            f"datatrove's {verdicts[at][1]}" if dropped[at] else thresholds({name: {}})[failed[:, at].argmax()].name
            for at in np.flatnonzero(~same)
        )
        worst = min(same[origins == file].mean() for file in range(len(samples)))
        differing = ", ".join(f"{reason}: {count}" for reason, count in reasons.most_common())
        print(f"| {name} | {dropped.mean():.1%} | {same.mean():.2%} | {worst:.2%} | {differing} |")
    print("\n| job | MB of text per CPU second | speed |\n|---|---|---|")
    for job, seconds, ratio in (
        ("datatrove's three sets, chained", chained_seconds, ""),
        ("the three sets", our_seconds, f"{chained_seconds / our_seconds:.0f} × datatrove"),
        ("language", processor_time(partial(languages_of, texts))[1], ""),
        ("redact", processor_time(partial(redacted, texts, ["email", "ip"]))[1], ""),
    ):
        print(f"| {job} | {texts.nbytes / seconds / 1e6:.2f} | {ratio} |")


def print_builds(runs: dict[str, Run], against: dict[str, str]) -> None:
    """Cleaning leaves fewer tokens of the same input, so whole times are compared."""
    print("\n| case | M tokens | seconds | peak MB | time | memory |\n|---|---|---|---|---|---|")
    for name, run in runs.items():
        ratios = " | "
        if peer := runs.get(against.get(name, "")):
            ratios = f"{run.seconds / peer.seconds:.2f} × {against[name]} | {run.peak_bytes / peer.peak_bytes:.2f} ×"
        print(f"| {name} | {run.tokens / 1e6:,.0f} | {run.seconds:.2f} | {run.peak_bytes / 1e6:,.0f} | {ratios} |")


def warm_up(bench: Bench, files: list[str]) -> None:
    """Compile the kernels and fetch the tokenizer, as any second run would find them."""
    pq.write_table(pa.table({"text": texts_of(files[0])[:200]}), small := bench.folder / "small.parquet")
    bench.build({"path": str(small), "quality": {"gopher": {"min_alphabetic_words": "off"}}}, "--direct", dedup="near")


def copies(files: list[str], folder: Path, count: int) -> str:
    """Each copy puts a letter of its own into the longer words, so that no page is near its other copies."""
    folder.mkdir()
    for number, file in enumerate(files):
        texts = texts_of(file)
        for copy in range(count):
            marked = pc.replace_substring_regex(texts, r"\b([a-z]{5})", rf"\1{'bcdfgklmnp'[copy]}") if copy else texts
            pq.write_table(pa.table({"text": marked}), folder / f"{number}-{copy}.parquet", row_group_size=1000)
    return str(folder)


def builds(bench: Bench, given: argparse.Namespace) -> None:
    warm_up(bench, given.files)
    path = copies(given.files, bench.folder / "corpus", 1)
    clean = {"path": path, **CLEAN}
    moved = clean | {"quality": {name: {} for name in RULE_SETS} | {"gopher": {"min_words": 80}}}
    cases = {
        "plain": partial(bench.build, path, "--direct"),
        "a new mix, plain": partial(bench.build, path, "--direct", keep=("cache",), seed=1),
        "dedup: near alone": partial(bench.build, path, "--direct", dedup="near"),
        "clean": partial(bench.build, clean, "--direct", dedup="near"),
        "a new mix": partial(bench.build, clean, "--direct", keep=("cache",), dedup="near", seed=1),
        "a moved threshold": partial(bench.build, moved, "--direct", keep=("cache",), dedup="near"),
    }
    against = {"dedup: near alone": "plain", "clean": "plain", "a new mix": "a new mix, plain"}
    against["a moved threshold"] = "a new mix"
    print_builds(in_turns(cases, given.rounds), against)


def tenfold(bench: Bench, given: argparse.Namespace) -> None:
    warm_up(bench, given.files)
    cases = {
        name: partial(
            bench.build, {"path": copies(given.files, bench.folder / name, count), **CLEAN}, "--direct", dedup="near"
        )
        for name, count in (("once", 1), ("tenfold", 10))
    }
    print_builds(in_turns(cases, given.rounds), {"tenfold": "once"})


def huge(bench: Bench, given: argparse.Namespace) -> None:
    """Signals, language and redaction. In linear time, 64 MiB take 8 times as long as 8 MiB."""
    print("\n| 64 MiB of | CPU seconds | against 8 MiB | peak MB |\n|---|---|---|---|")
    for unit in ("spam ", "a", "水", ",", "\n"):
        run = timed([sys.executable, "-c", _ONE_DOCUMENT, unit])
        small, large = run.printed["small"], run.printed["large"]
        print(f"| `{unit!r}` | {large:.2f} | {large / small:.1f} × | {run.peak_bytes / 1e6:,.0f} |")


def main() -> None:
    parts = {part.__name__: part for part in (rules, builds, tenfold, huge)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("files", nargs="+")
    parser.add_argument("--only", default=",".join(parts))
    parser.add_argument("--every", type=int, default=20)
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--scratch")
    given = parser.parse_args()
    with scratch(given.scratch) as bench:
        for name in given.only.split(","):
            parts[name](bench, given)


if __name__ == "__main__":
    main()
