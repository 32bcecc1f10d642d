"""The terminal. Names and paths are printed as text, never as markup or control codes."""

import logging
import sys
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import TYPE_CHECKING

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
    """A spinner, on a terminal alone."""
    return console(stderr=True).status(doing) if sys.stderr.isatty() else nullcontext()


class WarningsToTerminal(logging.Handler):
    """Through the console, which keeps them clear of the progress bars."""

    def emit(self, record: logging.LogRecord) -> None:
        say(record.getMessage(), stderr=True)
