"""The command that writes a first recipe."""

import shlex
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
    from tokenmill.drafting.start import write_recipe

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
