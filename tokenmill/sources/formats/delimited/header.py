"""Find a table's header below any title, and never take a row for it."""

import csv
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from tokenmill.sources.rows import DEFAULT_TEXT, ColumnError, Reading, choose_columns

#: The header is sought in this many lines.
HEADER_LINES = 30
DELIMITERS = ",;\t|"
_NUMBER = re.compile(r"\s*[+-]?\d[\d.,:/-]*\s*")
_NAME = re.compile(r'[^{"\t]{0,60}(?<![.!])')


@dataclass(frozen=True)
class Header:
    line: int  # from 0; -1 where the file has none
    delimiter: str
    names: list[str]
    quoted: bool = True  # whether quotes enclose cells, or are text

    @property
    def spaced(self) -> bool:
        """Whether the file is typed as `id, text`. Then that space belongs to the delimiter, not to the text."""
        return len(self.names) > 1 and all(name.startswith(" ") for name in self.names[1:])

    @property
    def named(self) -> int:
        return sum(bool(name.strip()) for name in self.names)

    def reader(self, lines: Iterable[str], strict: bool = True) -> Any:
        quoting: Any = csv.QUOTE_MINIMAL if self.quoted else csv.QUOTE_NONE
        return csv.reader(lines, delimiter=self.delimiter, quoting=quoting, strict=strict, skipinitialspace=self.spaced)


def _rows_down_to(line: int, above: Header, lines: list[str]) -> Iterator[tuple[list[str], bool]]:
    """The records under `above`, to the one that holds the line; and whether each takes several lines."""
    reader = above.reader(lines[above.line + 1 :], strict=False)
    while above.line + (before := reader.line_num) < line:
        yield next(reader), reader.line_num > before + 1


def _is_row_of(above: Header, split: Header, lines: list[str]) -> bool:
    """Whether the split's line reads as a row under an earlier one, which is then no title."""
    if not above.named or lines[above.line].startswith("#") or re.match("sep=", lines[above.line], re.IGNORECASE):
        return False
    *between, (cells, several_lines) = _rows_down_to(split.line, above, lines)
    width, numeric = len(above.names), any(map(_NUMBER.fullmatch, split.names))
    if above.spaced and not (split.spaced or several_lines):  # a sentence with commas
        return False
    if width == 1:  # a column's name is one word, and a title seldom is
        alone = (len(split.names) == 1 or several_lines) and all(len(row) < 2 for row, _ in between)
        if not alone or " " in above.names[0].strip():
            return False
    elif len(cells) != width:
        return numeric and any(len(row) == width for row, _ in between)
    elif any(cell.strip() and not name.strip() for name, cell in zip(above.names[1:], cells[1:], strict=True)):
        return False  # a title padded with empty cells
    filled = [any(map(str.strip, row)) for row, _ in between]
    double_spaced = not "".join(lines[split.line + 1 : split.line + 2] or "x").strip() and not any(filled[::2])
    return numeric or several_lines or double_spaced or not filled or filled[-1]


def _likeliest(splits: list[Header], lines: list[str]) -> Header:
    """The first whose cells read as names, with a row of its own width below. Failing that, an early wide one."""
    filled = [split for split in splits if split.named] or splits
    names = [split for split in filled if all(_NAME.fullmatch(name) for name in split.names)]
    for split in names:
        below = next((row for row in split.reader(lines[split.line + 1 :], strict=False) if any(row)), ())
        if split.named > 1 and len(below) == len(split.names):
            return split
    early = [split for split in names if split.line < filled[0].line + 3] or filled
    return max((split for split in early if split.line < early[0].line + 3), key=lambda split: split.named)


def find_header(lines: list[str], delimiters: str, reading: Reading) -> Header:
    """The first line that names the text column and is no row. Failing that, the likeliest, for the error to list."""
    if hint := re.fullmatch(r"sep=(.)\s*", lines[0], re.IGNORECASE):  # Excel's own
        delimiters = hint[1]
    quoted = reading.quotes != "none"
    splits = [
        Header(index, delimiter, next(Header(0, delimiter, [], quoted).reader([line], strict=False), []), quoted)
        for index, line in enumerate(lines)
        for delimiter in delimiters
    ]
    wanted = {name.strip().casefold() for name in reading.columns or DEFAULT_TEXT}
    naming = [split for split in splits if wanted & {name.strip().casefold() for name in split.names}]
    if not naming:
        return _likeliest(splits, lines)
    found = naming[0]
    if found.named == 1 and len(found.names) > 1:  # a title that happens to be "Text", padded with empty cells
        found = next((split for split in naming if split.named > 1), found)
    # A line is one cell only if no delimiter cuts it.
    cut = {split.line for split in splits if len(split.names) > 1}
    earlier = [split for split in splits if split.line < found.line and (len(split.names) > 1 or split.line not in cut)]
    if not (above := next((split for split in earlier if _is_row_of(split, found, lines)), None)):
        return found
    try:
        choose_columns(reading, above.names, above.names)
    except ColumnError as error:
        doubt = f"Line {found.line + 1} reads as a row; if it is the header, remove the lines above it."
        raise ColumnError(f"{error} {doubt}") from None
    return above
