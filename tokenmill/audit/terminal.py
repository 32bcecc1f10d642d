"""Rich's parts, made so that users' text is never read as markup or as a terminal's command."""

import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from functools import partial

from rich import box
from rich.console import Console, Group, RenderableType
from rich.padding import Padding
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn
from rich.table import Table
from rich.text import Text

from tokenmill.concurrency import setting, ticking
from tokenmill.format.text import one_line, printable


def line(text: str, style: str = "") -> Text:
    return Text(one_line(text), style)


def indented(renderable: RenderableType) -> Padding:
    return Padding(renderable, (0, 0, 0, 2), expand=False)


def quotation(text: str, *, marked: bool = False) -> Padding:
    """A document's text, behind a margin that it cannot leave. Colour only repeats what the marks say."""
    shown = Text(printable(text))
    if marked:
        from tokenmill.audit.marks import TRAINED  # it imports NumPy, which an up-to-date build never needs

        shown.highlight_regex(TRAINED, "green")
    return Padding(shown, (0, 0, 1, 4), expand=False)


def table(headers: list[str], rows: Iterable[Iterable[str]], *, numbers: Iterable[str] = ()) -> Table:
    """A table whose `numbers` columns are set right. Cells fold, since a cut figure would mislead."""
    result = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    right = set(numbers)
    for header in headers:
        result.add_column(line(header), justify="right" if header in right else "left", overflow="fold")
    for row in rows:
        result.add_row(*map(line, row))
    return result


def labelled(rows: Iterable[tuple[str, str]]) -> Table:
    result = Table.grid(padding=(0, 2))
    result.add_column(style="dim", overflow="fold")
    result.add_column(overflow="fold")
    for row in rows:
        result.add_row(*map(line, row))
    return result


def message(lines: Iterable[str], remarks: Iterable[str], label: str = "warning") -> Group:
    return Group(*map(line, lines), *(line(f"{label}: {remark}", "yellow") for remark in remarks))


def show(renderable: RenderableType) -> None:
    """Print to stdout. A pipe gets unbroken lines, so that a path in them can be searched for."""
    console = Console(highlight=False)
    if console.is_terminal:
        console.print(renderable)
        return
    console.width = 100_000
    with console.capture() as captured:
        console.print(renderable)
    text = "".join(each.rstrip(" ") + "\n" for each in captured.get().split("\n")[:-1])
    console.file.write(text.encode(console.encoding, "backslashreplace").decode(console.encoding))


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
