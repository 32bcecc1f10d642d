"""The commands `init` and `demo`, which write a first recipe."""

import json
import re
import shlex
import sysconfig
from collections.abc import Iterable
from pathlib import Path
from pydoc_data.topics import topics
from typing import Annotated

import typer

from tokenmill.cli.console import console, say
from tokenmill.errors import redact
from tokenmill.format.text import one_line

Inputs = Annotated[
    list[str], typer.Argument(metavar="PATH_OR_HUB_NAME...", help="Files, folders, globs, URLs or Hub datasets.")
]
Tokenizer = Annotated[
    str | None,
    typer.Option(metavar="NAME", help="A path, a Hub name, or `bytes`. Default: GPT-2's, or SmolLM2's for chat."),
]


def init(
    inputs: Inputs,
    to: Annotated[str, typer.Option(metavar="FILE", help="It must not exist yet.")] = "recipe.yaml",
    tokenizer: Tokenizer = None,
) -> None:
    """Look at your data, and write a recipe that builds it.

    Example: tokenmill init data/ chats.jsonl roneneldan/TinyStories --to mix.yaml
    """
    from rich.text import Text

    from tokenmill.api import run
    from tokenmill.init.start import write_recipe

    with console(stderr=True).status("") as status:
        text = write_recipe(
            inputs,
            to,
            tokenizer,
            lambda recipe, options: run(recipe, options, direct=True),
            lambda doing: status.update(Text(one_line(doing))),
        )
    say(redact(text))
    say(f"Wrote {to}. Next: tokenmill build {shlex.quote(to)}")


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
    """Write the demo's data and recipe.

    Files that are already there are kept, but for the recipe's tokenizer when one is named.
    """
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
