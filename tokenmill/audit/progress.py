"""A bar on a terminal's stderr, for the commands' slow steps. Python's callers see none."""

import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from functools import partial

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

from tokenmill.concurrency import setting, ticking
from tokenmill.format.text import one_line

QUIET_SECONDS = 1.0
#: A command sets it.
TERMINAL: ContextVar[Console | None] = ContextVar("terminal", default=None)
_ADVANCE: ContextVar[Callable[[int], None] | None] = ContextVar("advance", default=None)


def advance(amount: int) -> None:
    if move := _ADVANCE.get():
        move(amount)


def working(label: str, total: int) -> AbstractContextManager[None]:
    """Show how much of `total` has been told to `advance`. Inside another bar, this one stays hidden."""
    return shown_on(TERMINAL.get(), label, total)


@contextmanager
def shown_on(console: Console | None, label: str, total: int | None) -> Iterator[None]:
    """With no total, the bar only pulses."""
    if console is None or not console.is_terminal:
        with setting(_ADVANCE, None):
            yield
        return
    columns = TextColumn("{task.description}", markup=False), BarColumn(), TaskProgressColumn(), TimeRemainingColumn()
    bar = Progress(*columns, console=console, auto_refresh=False, transient=True, redirect_stdout=False)
    task, began = bar.add_task(one_line(label), total=total), time.monotonic()

    def draw() -> None:
        if time.monotonic() - began >= QUIET_SECONDS:
            bar.start()
            bar.refresh()

    try:
        with setting(TERMINAL, None), setting(_ADVANCE, partial(bar.advance, task)), ticking(0.1, draw):
            yield
    finally:
        bar.live.stop()
