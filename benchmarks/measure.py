"""Time whole processes, taking turns, and report medians as ratios."""

import json
import os
import shutil
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median
from typing import Any

import psutil
import yaml

GPT2 = "openai-community/gpt2"
SMOL = "HuggingFaceTB/SmolLM2-135M"
EOS = {GPT2: 50256, SMOL: 0}
_TIMER = """
import os, subprocess, sys, time
began = time.perf_counter()
_, status, usage = os.wait4(subprocess.Popen(sys.argv[1:]).pid, 0)
print(time.perf_counter() - began, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024),
      usage.ru_utime + usage.ru_stime)
sys.exit(bool(status))
"""


@dataclass
class Run:
    seconds: float
    peak_bytes: int  # of all its processes together
    printed: dict[str, Any] = field(repr=False)
    processor_seconds: float = 0.0

    @property
    def tokens(self) -> int:
        tokens = self.printed["tokens"]
        return tokens if isinstance(tokens, int) else sum(tokens.values())


def timed(command: list[Any], environment: Mapping[str, str] | None = None) -> Run:
    """From a small process of its own, since a child's peak memory starts at its parent's."""
    os.sync()  # or one run would pay for the writes of the run before
    arguments = [sys.executable, "-S", "-c", _TIMER, *map(str, command)]
    with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as errors:
        process = psutil.Popen(arguments, env={**os.environ, **(environment or {})}, stdout=out, stderr=errors)
        together = 0
        while process.poll() is None:
            with suppress(psutil.Error):
                together = max(together, sum(each.memory_info().rss for each in process.children(recursive=True)))
            time.sleep(0.2)
        out.seek(0)
        errors.seek(0)
        if process.returncode:
            raise SystemExit(f"{' '.join(map(str, command[:6]))} failed:\n{errors.read()[-3000:]}")
        *lines, figures = out.read().splitlines()
    seconds, largest, processor = map(float, figures.split())
    printed = json.loads(next(line for line in reversed(lines) if line.startswith("{")))
    return Run(seconds, max(together, int(largest)), printed, processor)


class Bench:
    """A scratch folder, with a cache and a Prefect database of its own."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.earlier: str | None = None  # a checkout of an earlier release
        self.old: str | None = None  # a folder with tokenizers 0.2x
        os.environ.update(TOKENMILL_HOME=str(folder / "home"), PREFECT_HOME=str(folder / "prefect"))
        os.environ.update(HF_HUB_DISABLE_TELEMETRY="1", HF_UPDATE_DOWNLOAD_COUNTS="0", AWS_EC2_METADATA_DISABLED="true")
        os.environ.pop("PREFECT_API_URL", None)

    def clear(self, *names: str) -> None:
        for name in names:
            shutil.rmtree(self.folder / name, ignore_errors=True)

    def build(
        self,
        source: Any,
        *flags: str,
        keep: tuple[str, ...] = (),
        environment: Mapping[str, str] | None = None,
        under: tuple[str, ...] = (),
        **keys: Any,
    ) -> Run:
        """With a recipe's defaults: shuffled, and 0.5% held out. Cold, unless `keep` names "cache" or "out"."""
        self.clear(*{"cache", "out"} - {*keep})
        source = source if isinstance(source, dict) else {"path": source}
        recipe = {"tokenizer": GPT2, "output": "out", "cache": "cache", "sources": {"text": source}} | keys
        (self.folder / "recipe.yaml").write_text(yaml.safe_dump(recipe))
        return timed(
            [*under, sys.executable, "-P", "-m", "tokenmill", "build", self.folder / "recipe.yaml", "--json", *flags],
            environment,
        )

    def manifest(self) -> dict[str, Any]:
        return json.loads((self.folder / "out/manifest.json").read_text())


@contextmanager
def scratch(parent: str | None) -> Iterator[Bench]:
    with tempfile.TemporaryDirectory(prefix="tokenmill-bench-", dir=parent) as folder:
        yield Bench(Path(folder).resolve())


def in_turns(cases: Mapping[str, Callable[[], Run]], rounds: int) -> dict[str, Run]:
    """Each case's median time and largest peak. Taking turns spreads the machine's moods over all of them."""
    runs: dict[str, list[Run]] = {name: [] for name in cases}
    for _ in range(rounds):
        for name, case in cases.items():
            runs[name].append(case())
            print(f"{time.strftime('%X')}  {name}: {runs[name][-1]}", file=sys.stderr)
    return {
        name: Run(median(run.seconds for run in own), max(run.peak_bytes for run in own), own[0].printed)
        for name, own in runs.items()
    }


def print_table(runs: Mapping[str, Run], against: Mapping[str, str]) -> None:
    """`against` names each case's yardstick. Times are compared per token."""
    print("\n| case | M tokens | seconds | M tokens/s | peak MB | time per token |\n|---|---|---|---|---|---|")
    for name, run in runs.items():
        peer = runs.get(against.get(name, ""))
        ratio = f"{run.seconds / run.tokens / (peer.seconds / peer.tokens):.2f} × {against[name]}" if peer else ""
        figures = f"{run.tokens / 1e6:,.0f} | {run.seconds:.2f} | {run.tokens / run.seconds / 1e6:.1f}"
        print(f"| {name} | {figures} | {run.peak_bytes / 1e6:,.0f} | {ratio} |")


def require_equal(what: str, values: Mapping[str, object]) -> None:
    if len(set(values.values())) > 1:
        raise SystemExit(f"The {what} differ, so the times mean nothing: {dict(values)}")


def as_web_jsonl(files: list[str], folder: Path) -> list[str]:
    """The same text as web corpora come: zstd JSONL, 3,000 characters a row, with an id and nested metadata."""
    import orjson
    import pyarrow as pa
    import pyarrow.parquet as pq

    folder.mkdir(exist_ok=True)
    for file in (Path(file) for file in files if not (folder / f"{Path(file).stem}.jsonl.zst").exists()):
        texts = pq.read_table(file, columns=["text"])[0].to_pylist()
        pieces = (text[start : start + 3000] for text in texts for start in range(0, len(text), 3000))
        rows = filter(str.strip, pieces)
        with pa.CompressedOutputStream(str(folder / f"{file.stem}.jsonl.zst"), "zstd") as sink:
            for number, text in enumerate(rows):
                metadata = {"url": f"https://example.com/{number}", "language": "en", "score": number % 97 / 97}
                sink.write(orjson.dumps({"text": text, "id": f"{file.stem}/{number}", "metadata": metadata}) + b"\n")
    return [str(folder / f"{Path(file).stem}.jsonl.zst") for file in files]
