"""From WARC to tokens: how well the main text is found, and how fast beside the bare libraries and datatrove.

    python benchmarks/crawl.py PAGES.parquet [--only quality,speed,datatrove,tenfold,keep] [--copies 16] [--old DIR]

The pages have the columns url, html and main_content. datatrove needs warcio, faust-cchardet, python-magic, and the
tokenizers 0.2x that `--old` holds.
"""

import argparse
import gzip
import re
from collections import Counter
from functools import partial
from pathlib import Path
from statistics import mean

import pyarrow.parquet as pq
from build import peer
from measure import Bench, Run, in_turns, scratch

from tokenmill.loader import TokenStore

FILES = 8


def write_crawl(pages: list[dict[str, str]], folder: Path, copies: int) -> list[str]:
    """Write each page so many times, with a word of its own in every paragraph, and a gzip member a record."""
    folder.mkdir()
    paths = [folder / f"{number}.warc.gz" for number in range(min(FILES, copies))]
    for copy in range(copies):
        with open(paths[copy % len(paths)], "ab") as sink:
            for page in pages:
                html = page["html"].replace("</p>", f" copy{copy}</p>") if copy else page["html"]
                block = b"HTTP/1.1 200 OK\r\nContent-Type: text/html; charset=utf-8\r\n\r\n" + html.encode()
                head = (
                    f"WARC/1.0\r\nWARC-Type: response\r\nWARC-Record-ID: <urn:{copy}:{sink.tell()}>\r\n"
                    f"WARC-Target-URI: {page['url'] or 'https://example.org/'}\r\nWARC-Date: 2026-01-01T00:00:00Z\r\n"
                    "WARC-Identified-Payload-Type: text/html\r\nContent-Type: application/http; msgtype=response\r\n"
                    f"Content-Length: {len(block)}\r\n\r\n"
                )
                sink.write(gzip.compress(head.encode() + block + b"\r\n\r\n", 1))
    return list(map(str, paths))


def f1(found: str, wanted: str) -> float:
    ours, theirs = (Counter(re.findall(r"\w+", text.lower())) for text in (found, wanted))
    return 2 * (ours & theirs).total() / max(ours.total() + theirs.total(), 1)


def quality(bench: Bench, pages: list[dict[str, str]], given: argparse.Namespace) -> None:
    """The texts are read back from train.bin. A page that was dropped scores 0."""
    files = write_crawl(pages, bench.folder / "once", 1)
    for extract in ("fast", "precise"):
        bench.build({"path": files, "extract": extract}, "--direct", tokenizer="bytes", validation=0)
        rows = pq.read_table(bench.folder / "out/train.docs.parquet")["row"].to_pylist()
        with TokenStore(bench.folder / "out") as store:
            texts = {row: store.decode(store[number]) for number, row in enumerate(rows)}
        score = mean(f1(texts.get(row, ""), page["main_content"]) for row, page in enumerate(pages))
        print(f"{extract}: F1 {score:.3f}, and dropped {bench.manifest()['sources']['text']['dropped']}")


def print_times(runs: dict[str, Run], against: str) -> None:
    print(f"\n| case | seconds | peak MB | × {against} |\n|---|---|---|---|")
    for name, run in runs.items():
        print(
            f"| {name} | {run.seconds:.2f} | {run.peak_bytes / 1e6:,.0f} | {run.seconds / runs[against].seconds:.2f} |"
        )


def speed(bench: Bench, pages: list[dict[str, str]], given: argparse.Namespace) -> None:
    files = write_crawl(pages, bench.folder / "speed", given.copies)
    cases = {"fast": partial(bench.build, files, "--direct"), "loop": partial(peer, bench, "resiliparse_loop", files)}
    print(f"\n{given.copies * len(pages):,} pages")
    print_times(in_turns(cases, given.rounds), "loop")


def datatrove(bench: Bench, pages: list[dict[str, str]], given: argparse.Namespace) -> None:
    files = write_crawl(pages, bench.folder / "few", 4)
    cases = {name: partial(bench.build, {"path": files, "extract": name}, "--direct") for name in ("fast", "precise")}
    cases["datatrove"] = partial(peer, bench, "datatrove_crawl", files, old=True)
    print(f"\n{4 * len(pages):,} pages")
    print_times(in_turns(cases, 1), "datatrove")


def tenfold(bench: Bench, pages: list[dict[str, str]], given: argparse.Namespace) -> None:
    sizes = {"once": given.copies // 4, "ten times": 10 * (given.copies // 4)}
    files = {name: write_crawl(pages, bench.folder / f"{copies}", copies) for name, copies in sizes.items()}
    print(f"\n{sizes['once'] * len(pages):,} pages")
    print_times(in_turns({name: partial(bench.build, own, "--direct") for name, own in files.items()}, 1), "once")


def keep(bench: Bench, pages: list[dict[str, str]], given: argparse.Namespace) -> None:
    (bench.folder / "rate.py").write_text("def rate(text):\n    return text.count('.') / len(text)\n")
    source = {"path": write_crawl(pages, bench.folder / "scored", FILES), "score": {"function": "rate.py:rate"}}
    bench.build(source | {"keep": "top 50%"}, "--direct")
    again = partial(bench.build, keep=("cache",))
    cases = {
        "a new mix": partial(again, source | {"keep": "top 50%"}, "--direct", seed=1),
        "a moved keep": partial(again, source | {"keep": "top 40%"}, "--direct"),
        "a repeat": partial(again, source | {"keep": "top 50%", "repeat": {"top 5%": 3}}, "--direct"),
    }
    print_times(in_turns(cases, given.rounds), "a new mix")


def main() -> None:
    groups = {group.__name__: group for group in (quality, speed, datatrove, tenfold, keep)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pages")
    parser.add_argument("--only", default=",".join(groups))
    parser.add_argument("--copies", type=int, default=16)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--old", help="a folder that `pip install --target` has given tokenizers 0.2x")
    given = parser.parse_args()
    with scratch(None) as bench:
        bench.old = given.old
        for name in given.only.split(","):
            groups[name](bench, pq.read_table(given.pages).to_pylist(), given)


if __name__ == "__main__":
    main()
