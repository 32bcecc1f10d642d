"""Rich's parts, made so that users' text is never read as markup or as a terminal's command."""

from collections.abc import Iterable

from rich import box
from rich.table import Table
from rich.text import Text

from tokenmill.report.text import one_line


def line(text: str, style: str = "") -> Text:
    return Text(one_line(text), style)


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
