"""The `tokenmill` command."""

import gc
import logging
import os
import sys
from typing import Annotated

import typer

from tokenmill.cli import cache, look, make
from tokenmill.cli import start as init
from tokenmill.cli.console import INTERRUPTED, WarningsToTerminal, handle_interrupts, leave, say
from tokenmill.cli.train_tokenizer import train_tokenizer
from tokenmill.errors import TokenmillError
from tokenmill.version import VERSION

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
for command in (
    make.demo,
    init.init,
    make.build,
    make.plan,
    train_tokenizer,
    *look.COMMANDS,
    make.serve,
    make.dashboard,
):
    app.command()(command)
app.add_typer(cache.app, name="cache")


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
    log.propagate = logging.raiseExceptions = False  # Prefect would print each batch of its log that it cannot send
    serving = sys.argv[1:2] == ["serve"]
    if not serving:  # Prefect's log goes to its server; the terminal has ours
        os.environ.setdefault("PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL", "CRITICAL")
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # NumPy would start a pool that nothing here uses
    gc.set_threshold(50_000)  # imports and JSON rows make many objects and no garbage
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]  # as stderr does
    handle_interrupts(with_deadline=not serving)  # which has a run of its own to end
    if (code := _run()) == INTERRUPTED:
        sys.stdout.flush()
        leave()
    gc.freeze()  # or Python would walk every object on its way out, for up to a second
    sys.exit(code)
