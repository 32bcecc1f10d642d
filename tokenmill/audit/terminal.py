"""Show users' text in a terminal, never as markup or commands, with a document's trained tokens marked."""

import re
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from itertools import groupby, pairwise
from os.path import commonprefix
from typing import TYPE_CHECKING

from rich import box
from rich.console import Console, Group, RenderableType
from rich.padding import Padding
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn
from rich.table import Table
from rich.text import Text

from tokenmill.concurrency import setting, ticking
from tokenmill.format.text import one_line, printable

if TYPE_CHECKING:
    from tokenmill.storage.pinned import Array


def line(text: str, style: str = "") -> Text:
    return Text(one_line(text), style)


def indented(renderable: RenderableType) -> Padding:
    return Padding(renderable, (0, 0, 0, 2), expand=False)


def quotation(text: str, *, marked: bool = False) -> Padding:
    """Render a document's text, behind a margin that it cannot leave. Colour only repeats what the marks say."""
    shown = Text(printable(text))
    if marked:
        shown.highlight_regex(TRAINED, "green")
    return Padding(shown, (0, 0, 1, 4), expand=False)


def table(headers: list[str], rows: Iterable[Iterable[str]], *, numbers: Iterable[str] = ()) -> Table:
    """Make a table whose `numbers` columns are set right. Cells fold, since a cut figure would mislead."""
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
    """Show a progress bar. With no total, the bar only pulses."""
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


OPEN, CLOSE = "⟦", "⟧"
TRAINED = re.compile(f"{OPEN}[^{OPEN}{CLOSE}]*{CLOSE}")
LEGEND = f"{OPEN} and {CLOSE} enclose the trained tokens."
#: What a brief text keeps: so many stretches, and of each its ends, where a wrong mask would show.
BRIEF_STRETCHES, BRIEF_HEAD, BRIEF_TAIL = 9, 200, 100
_HEADER = re.compile(r"(<\|[^\s<>]{1,40}\|>|<\w+_of_turn>|\[/?[A-Z_]{2,20}\])")

_MOST_BEHIND = 8  # stretches; a character has at most four bytes
_SPELLED = str.maketrans({mark: mark.encode("unicode_escape").decode() for mark in (OPEN, CLOSE)})

Decode = Callable[[list[list[int]]], list[str]]


@dataclass(frozen=True)
class Stretch:
    """Tokens `start` to `end` of a document, which are all trained or all not."""

    start: int
    end: int
    trained: bool
    text: str


def stretches(ids: "Array", mask: "Array", decode: Decode, cuts: Iterable[int] = ()) -> list[Stretch]:
    """Cut a document wherever its mask changes, and at `cuts`."""
    changes = (mask[1:] != mask[:-1]).nonzero()[0] + 1
    edges = sorted({0, len(ids), *changes.tolist(), *cuts})
    texts = _texts(ids, edges, decode)
    return [Stretch(*span, bool(mask[span[0]]), text) for span, text in zip(pairwise(edges), texts, strict=True)]


def _texts(ids: "Array", edges: list[int], decode: Decode) -> list[str]:
    """Decode each stretch behind what precedes it: a decoder may drop a first token's space, and tokens may share a
    character. That character goes to the stretch that ends it.
    """
    alone = decode([ids[start:end].tolist() for start, end in pairwise(edges)])
    spans, whole = [], 0  # the last edge that splits no character
    for index in range(1, len(alone)):
        context = edges[max(whole, index - _MOST_BEHIND)]
        spans += [(context, edges[index]), (context, edges[index + 1])]
        whole = whole if alone[index - 1].endswith("\N{REPLACEMENT CHARACTER}") else index
    texts, decoded = alone[:1], iter(decode([ids[start:end].tolist() for start, end in spans]))
    for before, both in zip(decoded, decoded, strict=True):
        shared = len(commonprefix([before, both]))  # noqa: RUF071
        unfinished = len(before) - shared
        for index in range(len(texts) - 1, max(len(texts) - _MOST_BEHIND, 0) - 1, -1):
            kept = max(len(texts[index]) - unfinished, 0)
            texts[index], unfinished = texts[index][:kept], unfinished - (len(texts[index]) - kept)
        texts.append(both[shared:])
    return texts


def _shortened(text: str) -> str:
    """Shorten each message in a stretch by itself, so that no turn's header is cut out."""
    pieces = _HEADER.split(text, BRIEF_STRETCHES)
    return "".join(
        each if len(each) <= BRIEF_HEAD + BRIEF_TAIL + 3 else f"{each[:BRIEF_HEAD]} … {each[-BRIEF_TAIL:]}"
        for each in pieces
    )


def with_marks(parts: Sequence[Stretch], *, brief: bool) -> str:
    """Join the parts, with marks round the trained ones.

    A mark in the text itself is spelled out, as a control character is.
    """
    joined = [(trained, "".join(p.text for p in run)) for trained, run in groupby(parts, lambda p: p.trained)]
    shown = []
    for trained, text in joined:
        text = (_shortened(text) if brief else text).translate(_SPELLED)
        shown.append(OPEN + text + CLOSE if trained else text)
    if brief and len(shown) > BRIEF_STRETCHES:
        # Whole exchanges go: the gap lies between the end of a reply and what follows a later one.
        replies = [index for index, (trained, _) in enumerate(joined) if trained]
        if len(replies) > 4:
            shown[replies[1] + 1 : replies[-3] + 1] = [f"\n… {len(replies) - 4:,} more exchanges …\n"]
    return "".join(shown)


def marked(ids: "Array", mask: "Array", decode: Decode) -> str:
    """Render a whole document in brief, BOS and EOS included. `decode` takes several lists of ids at once."""
    return with_marks(stretches(ids, mask, decode), brief=True)
