"""`after` beside a new mix of as many tokens from the cache, and at ten times the documents.

    python benchmarks/after.py FILE... [--only text,tiny] [--rounds 3]

The earlier run has read a third of its build. Both recipes then ask for half as much as that build held.
"""

import argparse
import json
import shutil
from functools import partial
from pathlib import Path
from typing import Any

from measure import Bench, Run, in_turns, print_table, require_equal, scratch
from scale import write_tiny_lines

from tokenmill.loader import Loader

SHAPE = {"batch_size": 512, "seq_len": 1024}


def compare(bench: Bench, label: str, path: Any, rounds: int) -> None:
    tokens = bench.build(path, "--direct").tokens
    bench.clear("earlier")
    shutil.move(bench.folder / "out", bench.folder / "earlier")
    with Loader(bench.folder / "earlier", **SHAPE) as loader:
        for _ in range(len(loader) // 3):
            loader.get_batch()
        (bench.folder / "state.json").write_text(json.dumps(loader.state_dict()))
    cached = set(bench.folder.glob("cache/parts/*/*"))
    build = partial(bench.build, {"path": path, "tokens": tokens // 2}, "--direct", keep=("cache",))
    after = partial(build, after={"build": "earlier", "state": "state.json"})

    def first_after() -> Run:
        """The first also hashes the cached documents."""
        for file in set(bench.folder.glob("cache/parts/*/*")) - cached:
            file.unlink()
        return after()

    cases = {f"{label}: a new mix": partial(build, seed=1), "the first after": first_after, "a later after": after}
    runs = in_turns(cases, rounds)
    require_equal(
        "units tokenized", {"expected": 0} | {n: run.printed["units"]["tokenized"] for n, run in runs.items()}
    )
    print_table(runs, dict.fromkeys(list(cases)[1:], next(iter(cases))))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+")
    parser.add_argument("--only", default="text,tiny")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--scratch", help="a folder on the disk to measure")
    arguments = parser.parse_args()
    with scratch(arguments.scratch) as bench:
        if "text" in arguments.only:
            compare(bench, "text", [str(Path(file).resolve()) for file in arguments.files], arguments.rounds)
        for millions in (3, 30) if "tiny" in arguments.only else ():
            write_tiny_lines(lines := bench.folder / "tiny.jsonl", millions)
            compare(bench, f"{millions}M lines", str(lines), arguments.rounds)


if __name__ == "__main__":
    main()
