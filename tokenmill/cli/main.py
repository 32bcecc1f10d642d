"""The `tokenmill` command, and its `cache` commands."""

import gc
import logging
import os
import sys
import time
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Annotated

import typer

from tokenmill.cli import look, make, start
from tokenmill.cli.console import INTERRUPTED, WarningsToTerminal, console, handle_interrupts, leave, parse_size, say
from tokenmill.cli.train import train_classifier, train_tokenizer
from tokenmill.cli.tune import tune_mix
from tokenmill.concurrency import EXIT_WOULD_WAIT
from tokenmill.errors import TokenmillError
from tokenmill.version import VERSION

if TYPE_CHECKING:
    from tokenmill.parts.prune import CacheEntry


app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
for command in (
    make.demo,
    start.init,
    make.build,
    make.plan,
    train_tokenizer,
    train_classifier,
    tune_mix,
    *look.COMMANDS,
    make.serve,
    make.dashboard,
):
    app.command()(command)
cache_app = typer.Typer(
    help="List or prune the cache of tokenized parts.\n\nExample: tokenmill cache prune --older-than 30d",
    no_args_is_help=True,
)
app.add_typer(cache_app, name="cache")


def _show_version(asked: bool) -> None:
    if asked:
        print(f"tokenmill {VERSION}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Build language-model training data from one recipe."""


def _run() -> int:
    try:
        app(prog_name="tokenmill")
    except SystemExit as done:
        return done.code if isinstance(done.code, int) else bool(done.code)
    except (TokenmillError, OSError) as error:
        say(f"error: {TokenmillError(str(error))}", stderr=True)
        return 1
    return 0


def main() -> None:
    log = logging.getLogger("tokenmill")
    log.addHandler(WarningsToTerminal(logging.WARNING))
    logging.getLogger().addHandler(logging.NullHandler())  # or Python would print the warnings of libraries
    log.propagate = logging.raiseExceptions = False  # Prefect would print each batch of its log that it cannot send
    serving = sys.argv[1:2] == ["serve"]
    os.environ.setdefault("PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL", "CRITICAL")  # its log goes to its server
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # NumPy would start a pool that nothing here uses
    gc.set_threshold(50_000)  # imports and JSON rows make many objects and no garbage
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]  # as stderr does
    handle_interrupts(with_deadline=not serving)  # which has a run of its own to end
    if (code := _run()) == INTERRUPTED:
        sys.stdout.flush()
        leave()
    if EXIT_WOULD_WAIT.is_set():
        sys.stdout.flush()
        os._exit(code)
    gc.freeze()  # or Python would walk every object on its way out, for up to a second
    sys.exit(code)


Cache = Annotated[str | None, typer.Option(metavar="URL", help="Default: the user's cache folder.")]


def _say_totals(heading: str, items: "list[CacheEntry]") -> None:
    from tokenmill.format.text import plural, size

    say(f"{heading}: {size(sum(item.bytes for item in items))}")
    for kind in ("part", "sidecar", "listing", "leftover"):
        if own := [item for item in items if item.kind == kind]:
            first, last = (time.strftime("%Y-%m-%d", time.localtime(item.used)) for item in (own[0], own[-1]))
            when = "from killed runs" if kind == "leftover" else f"last used {first} to {last}"
            say(f"  {plural(len(own), kind)}, {size(sum(item.bytes for item in own))}, {when}")


def _waiting(label: str) -> AbstractContextManager[None]:
    from tokenmill.audit.terminal import shown_on

    return shown_on(console(stderr=True), label, None)


@cache_app.command()
def ls(cache: Cache = None) -> None:
    """Show what the cache holds.

    Example: tokenmill cache ls --cache s3://bucket/cache
    """
    from tokenmill.parts.prune import cache_at, list_cache

    with _waiting("listing the cache"):
        items = list_cache(cache_at(cache))
    _say_totals(str(cache_at(cache)), items)


@cache_app.command()
def prune(
    cache: Cache = None,
    older_than: Annotated[
        str | None, typer.Option(metavar="AGE", help="Remove what is unused for 30d, 12h, ...")
    ] = None,
    max_size: Annotated[
        str | None, typer.Option(metavar="SIZE", help="Remove the least used, down to 50GB, ...")
    ] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only say what would go.")] = False,
) -> None:
    """Clear what killed runs left behind, and parts by age or size. Safe while builds run.

    Example: tokenmill cache prune --older-than 30d --max-size 50GB
    """
    from tokenmill.parts.prune import cache_at, list_cache, parse_age, remove, to_prune

    limits = (
        None if older_than is None else parse_age(older_than),
        None if max_size is None else parse_size("--max-size", max_size),
    )
    with _waiting("pruning the cache"):
        chosen = to_prune(list_cache(cache_at(cache)), *limits)
        if not dry_run:
            remove(chosen)
    _say_totals(f"{'Would remove' if dry_run else 'Removed'} from {cache_at(cache)}", chosen)
