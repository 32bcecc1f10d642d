"""The terminal. Names and paths are printed as text, never as markup or control codes."""

import logging
import os
import re
import signal
import sys
import time
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import TYPE_CHECKING, Any, NoReturn

from tokenmill.concurrency import in_background
from tokenmill.errors import TokenmillError
from tokenmill.format.text import printable

if TYPE_CHECKING:
    from rich.console import Console


@cache
def console(stderr: bool = False) -> "Console":
    from rich.console import Console

    return Console(stderr=stderr, markup=False, highlight=False, emoji=False)


def say(text: str, stderr: bool = False) -> None:
    console(stderr=stderr).print(printable(text), soft_wrap=True)


def busy(doing: str) -> AbstractContextManager[object]:
    """Show a spinner, on a terminal alone."""
    return console(stderr=True).status(doing) if sys.stderr.isatty() else nullcontext()


def parse_size(option: str, typed: str, least: int = 0) -> int:
    if match := re.fullmatch(r"(\d{1,15}(?:_\d{3}){0,4}\.?\d*|\.\d+) ?(?:([kmgt])(i?))?b?", typed.strip().lower()):
        unit = (1024 if match[3] else 1000) ** " kmgt".index(match[2] or " ")
        if (number := float(match[1]) * unit) >= least:
            return round(number)
    raise TokenmillError(f'"{typed}" is not a size for {option}. Write it like 500MB, 1.5GB or 1TiB.')


class WarningsToTerminal(logging.Handler):
    """Prints warnings through the console, which keeps them clear of the progress bars."""

    def emit(self, record: logging.LogRecord) -> None:
        say(record.getMessage(), stderr=True)


INTERRUPTED = 130
#: How long an interrupted command has to tidy up. A build may be killed at any moment without harm.
GRACE_SECONDS = 4.0


def leave() -> NoReturn:
    """Exit at once: threads in the middle of a request, or of one huge document, would keep the process alive."""
    os.write(2, b"Stopped.\n")
    os._exit(INTERRUPTED)


def _later(seconds: float, action: Any, *arguments: object) -> None:
    def wait_and_act() -> None:
        time.sleep(seconds)
        action(*arguments)

    in_background(wait_and_act)


def handle_interrupts(with_deadline: bool) -> None:
    def interrupt(*_: object) -> None:
        if with_deadline:
            _later(GRACE_SECONDS, leave)
        raise KeyboardInterrupt

    def interrupt_again(fault: Any) -> None:
        """Raise a lost interrupt again. Python drops one that lands in a finaliser, and imports run many of those."""
        if fault.exc_type is KeyboardInterrupt:
            _later(0.01, os.kill, os.getpid(), signal.SIGINT)
        else:
            sys.__unraisablehook__(fault)

    sys.unraisablehook = interrupt_again
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, interrupt)
