"""A recipe to start from, on real text that every machine with Python has."""

import json
import re
import sysconfig
from collections.abc import Iterable
from pathlib import Path
from pydoc_data.topics import topics

DEFAULT_TOKENIZER = "openai-community/gpt2"

_PACKAGES = ".", "asyncio", "email", "http", "importlib", "logging", "multiprocessing", "unittest"

_RECIPE = """\
# Edit this file, then run: tokenmill build recipe.yaml
tokenizer: {tokenizer}
output: out
validation: 20k             # tokens, or a share such as 1%

sources:
  library:                  # Python's standard library, a definition at a time
    path: data/library.jsonl
    min_length: 16
    max_length: 2500        # documents stay whole, so a long one would skew a small stage
  help:                     # Python's help topics
    path: data/help.jsonl
    max_length: 2500
    max_epochs: 3           # it is small, so it may repeat

stages:
  - name: main
    mix: {{library: 900k, help: 50k}}
  - name: anneal
    tokens: 100k
    mix: {{library: 40%, help: 60%}}
"""


def _write_rows(path: Path, rows: Iterable[dict[str, str]]) -> None:
    if not path.exists():
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def write_demo(folder: Path, tokenizer: str | None) -> Path:
    """Files that are already there are kept, but for the recipe's tokenizer when one is named."""
    (folder / "data").mkdir(parents=True, exist_ok=True)
    library = Path(sysconfig.get_path("stdlib"))
    modules = sorted(module for package in _PACKAGES for module in (library / package).glob("*.py"))
    _write_rows(
        folder / "data/library.jsonl",
        (
            {"module": module.stem, "text": piece}
            for module in modules
            for piece in re.split(r"\n\n+(?=def |class )", module.read_text("utf-8", "replace"))
        ),
    )
    sections = ((topic, piece) for topic, text in topics.items() for piece in text.split("\n\n\n") if piece.strip())
    _write_rows(folder / "data/help.jsonl", ({"topic": topic, "text": piece} for topic, piece in sections))
    recipe, named = folder / "recipe.yaml", json.dumps(tokenizer) if tokenizer else DEFAULT_TOKENIZER
    if not recipe.exists():
        recipe.write_text(_RECIPE.format(tokenizer=named))
    elif tokenizer:
        recipe.write_text(re.sub(r"(?m)^tokenizer: .*", lambda _: f"tokenizer: {named}", recipe.read_text()))
    return recipe
