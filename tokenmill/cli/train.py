"""The commands that train a tokenizer and a classifier."""

import shlex
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Annotated

import typer

from tokenmill.cli.console import console, parse_size, say
from tokenmill.cli.make import AllowCode, RecipePath, Settings
from tokenmill.concurrency import ticking
from tokenmill.errors import TokenmillError, redact
from tokenmill.format.text import one_line, percent, size

if TYPE_CHECKING:
    from tokenmill.train_tokenizer.sample import Tell
    from tokenmill.train_tokenizer.train import TrainedVocabulary

LOG_SECONDS = 10.0
SPECIALS_SHOWN = 12

Specials = Annotated[
    list[str] | None, typer.Option("--special", metavar="TOKEN", help="A special token beside the EOS. Repeatable.")
]


def _entries(typed: str) -> int:
    from tokenmill.recipe.amounts import parse_count

    try:
        return parse_count(typed)
    except ValueError:
        raise TokenmillError(f'--vocab-size takes a whole number such as 16384, not "{typed}".') from None


@contextmanager
def _showing_steps() -> Iterator["Tell"]:
    """Show a spinner on a terminal. A log gets a line for each step, and more while one lasts."""
    from rich.text import Text

    terminal, step, amount, began = console(stderr=True), "", "", 0.0

    def line() -> str:
        return f"{one_line(step)}{amount} ({time.monotonic() - began:.0f} s)"

    def tell(doing: str, done: int, goal: int | None) -> None:
        nonlocal step, amount, began
        if doing != step:
            step, began = doing, time.monotonic()
            if not terminal.is_terminal:
                say(one_line(doing), stderr=True)
        amount = f": {size(done)} of about {size(goal)}" if goal else ""

    if terminal.is_terminal:
        with terminal.status("") as status, ticking(0.2, lambda: status.update(Text(line()))):
            yield tell
    else:
        with ticking(LOG_SECONDS, lambda: say(line(), stderr=True)):
            yield tell


def _report(trained: "TrainedVocabulary") -> None:
    from tokenmill.audit.terminal import show, table

    headers = ["source", "trained on", "share", "unseen text", "bytes per token"]
    total = sum(each.trained_bytes for each in trained.sources.values())
    rows = [
        [name, size(used), percent(used, total), size(unseen), f"{unseen / tokens:.2f}" if tokens else "-"]
        for name, (used, unseen, tokens) in trained.sources.items()
    ]
    show(table(headers, rows, numbers=headers[1:]))
    if not all(each.unseen_tokens for each in trained.sources.values()):
        say("A source with no unseen text is too small to spare any, or only repeats itself.")
    if trained.limited_by:
        say(f'To keep the mix, the sample stops where source "{one_line(trained.limited_by)}" runs out.')
    for warning in trained.warnings:
        say(f"warning: {warning}")


def train_tokenizer(
    recipe: RecipePath,
    vocab_size: Annotated[str, typer.Option(metavar="N", help="All its entries: bytes and special tokens too.")],
    to: Annotated[str, typer.Option(metavar="DIR", help="The folder to write, which a recipe can then name.")],
    sample: Annotated[str, typer.Option(metavar="SIZE", help="The most text to train on.")] = "500MB",
    special: Specials = None,
    settings: Settings = None,
    allow_code: AllowCode = False,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace another tokenizer in DIR.")] = False,
) -> None:
    """Train a byte-level BPE on a sample of a recipe's text. The recipe's own tokenizer is not opened.

    Example: tokenmill train-tokenizer mix.yaml --vocab-size 16384 --to tokenizer --special '<|user|>'
    """
    from tokenmill.plan.plan import Options
    from tokenmill.recipe.yaml_text import parse_settings
    from tokenmill.sources.chats import spelled
    from tokenmill.storage.location import Location
    from tokenmill.train_tokenizer.train import VocabularyRequest, train_vocabulary

    request = VocabularyRequest(
        _entries(vocab_size), Location.of(to), parse_size("--sample", sample, 1), special or (), overwrite
    )
    options = Options(allow_code=allow_code, overrides=parse_settings(settings or ()))
    with _showing_steps() as tell:
        trained = train_vocabulary(recipe, request, options, tell)
    _report(trained)
    ids = [f"{one_line(token)} is {id_}" for token, id_ in trained.specials.items()]
    shown = ", ".join(ids[:SPECIALS_SHOWN]) + (", ..." if ids[SPECIALS_SHOWN:] else "")
    done = f"Wrote {redact(to)}" if trained.is_new else f"{redact(to)} already holds this tokenizer"
    say(f"{done}: {request.vocab_size:,} entries. The EOS {shown}.")
    if trained.path is None:
        say(f"Next: tokenmill build {shlex.quote(redact(recipe))}")
    else:
        say(f"Next: in the recipe, set tokenizer: {spelled(trained.path)}")


def train_classifier(
    good: Annotated[
        list[str], typer.Option(metavar="PATH", help="Examples to keep, as `init` takes them. Repeatable.")
    ],
    bad: Annotated[list[str], typer.Option(metavar="PATH", help="Examples to drop, or the raw data. Repeatable.")],
    to: Annotated[str, typer.Option(metavar="MODEL", help="The file to write, which a score can then name.")],
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace that file.")] = False,
) -> None:
    """Train a fastText model that scores documents, with the labels good and bad.

    Example: tokenmill train-classifier --good textbooks/ --bad crawl/ --to quality.bin
    """
    from tokenmill.audit.terminal import show, table
    from tokenmill.sources.chats import spelled
    from tokenmill.storage.location import Location
    from tokenmill.train_classifier import train_classifier

    with _showing_steps() as tell:
        results = train_classifier(good, bad, Location.of(to), overwrite, lambda doing: tell(doing, 0, None))
    headers = ["label", "trained on", "unseen", "right"]
    rows = (
        [label, f"{each.trained:,}", f"{each.unseen:,}", percent(each.right, each.unseen)]
        for label, each in results.items()
    )
    show(table(headers, rows, numbers=headers[1:]))
    right, unseen = (sum(getattr(each, name) for each in results.values()) for name in ("right", "unseen"))
    say(
        f"Wrote {redact(to)}. Its accuracy is {percent(right, unseen)} on {unseen:,} examples that it did not train on."
    )
    say(f"Next: on a source, set score: {{model: {spelled(redact(to))}, label: good}} and keep: top 20%")
