"""Read CSV a record at a time, below any title, with a reason for each bad one. This defines what a file holds."""

import csv
import io
import re
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property
from typing import IO, Any

from tokenmill.concurrency import check_stop
from tokenmill.inputs.files import open_stream
from tokenmill.inputs.units import InputFile
from tokenmill.sources.reading import Reading
from tokenmill.sources.rows import DEFAULT_TEXT, MAX_DOCUMENT_BYTES, TOO_LARGE, ColumnError, choose_columns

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
    """Yield the records under `above`, to the one that holds the line; and whether each takes several lines."""
    reader = above.reader(lines[above.line + 1 :], strict=False)
    while above.line + (before := reader.line_num) < line:
        yield next(reader), reader.line_num > before + 1


def _is_row_of(above: Header, split: Header, lines: list[str]) -> bool:
    """Tell whether the split's line reads as a row under an earlier one, which is then no title."""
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
    """Choose the likeliest header.

    It is the first whose cells read as names, with a row of its own width below, or else an early wide one.
    """
    filled = [split for split in splits if split.named] or splits
    names = [split for split in filled if all(_NAME.fullmatch(name) for name in split.names)]
    for split in names:
        below = next((row for row in split.reader(lines[split.line + 1 :], strict=False) if any(row)), ())
        if split.named > 1 and len(below) == len(split.names):
            return split
    early = [split for split in names if split.line < filled[0].line + 3] or filled
    return max((split for split in early if split.line < early[0].line + 3), key=lambda split: split.named)


def find_header(lines: list[str], delimiters: str, reading: Reading) -> Header:
    """Find the first line that names the text column and is no row.

    Failing that, the likeliest, for the error to list.
    """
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


MAX_RECORD_CHARACTERS = 2 * MAX_DOCUMENT_BYTES
#: A cell takes some sixty bytes, however short it is.
MAX_DELIMITERS = 8 << 20
_WIDE = 1 << 20


class RecordLines:
    """Keeps the lines of the record being read, and refuses one that would not fit in memory."""

    def __init__(self, stream: IO[bytes], codec: str, delimiter: str, count: int = 0) -> None:
        self._text = io.TextIOWrapper(stream, codec, errors="surrogateescape", newline="")
        self._delimiter, self.count = delimiter, count  # of the lines before this record
        self.held: list[str] = []
        self.size = self._delimiters = 0

    def begin_record(self) -> None:
        self.count += len(self.held)
        self.held, self.size, self._delimiters = [], 0, 0

    def __iter__(self) -> Iterator[str]:
        while line := self._text.readline(MAX_RECORD_CHARACTERS):
            self.size += len(line)
            if self.size > _WIDE:
                self._delimiters += line.count(self._delimiter)
                if self.size >= MAX_RECORD_CHARACTERS or len(self.held) > MAX_DELIMITERS:
                    raise OverflowError(f"line {self.count + 1} is too long: {TOO_LARGE}")
                if self._delimiters > MAX_DELIMITERS:
                    raise OverflowError(
                        f"line {self.count + 1} is above the limit of {MAX_DELIMITERS:,} {self._delimiter!r} in a row"
                    )
            self.held.append(line)
            yield line

    def skip(self, count: int) -> None:
        for _ in range(count):
            next(iter(self), None)
            self.begin_record()


def cells_as_typed(line: str, header: Header) -> list[str]:
    return line.rstrip("\r\n").split(header.delimiter)


def records(
    lines: RecordLines, header: Header, on_quotes: Callable[[list[str], RecordLines], None] | None = None
) -> Iterator[tuple[list[str] | str, int]]:
    """Yield each record's cells, or why it is bad; and its size. `on_quotes` sees each good one that has a quote."""
    reader, width = header.reader(lines), len(header.names)
    while True:
        lines.begin_record()
        line = lines.count + 1
        try:
            cells = next(reader, None)
        except csv.Error as error:
            if "field limit" in str(error):
                raise OverflowError(f"line {line}: {TOO_LARGE}") from None
            why = (
                "a quoted cell is not closed properly. Put the cell in quotes and double the quotes inside it, "
                "or set quotes: none if quotes are only text in this file"
            )
            if "end of data" in str(error) or len(lines.held) > 1:
                raise ValueError(f"line {line}: {why}") from None  # the rows that it swallowed cannot be told apart
            yield f"on line {line}, {why}", lines.size
            continue
        if cells is None:
            return
        if not cells or (len(cells) == 1 < width and cells[0].isspace()):
            check_stop()
            continue
        if on_quotes and '"' in lines.held[0]:
            on_quotes(cells, lines)
        if not any(cells):
            yield [""] * width, lines.size
        elif len(cells) < width and not lines.held[-1].endswith(("\n", "\r")):
            raise EOFError(f"line {line} stops after {len(cells)} of {width} cells")
        elif len(cells) < width or any(cells[width:]):
            fix = f"Put quotes round a cell that holds {header.delimiter!r} or a line break"
            if not header.quoted:
                fix += ", and remove quotes: none"
            elif len(cells_as_typed(lines.held[0], header)) == width:
                fix += ", or set quotes: none if quotes are only text in this file"
            yield f"line {line} has {len(cells)} cells where the header has {width}. {fix}", lines.size
        else:
            yield cells, lines.size


#: How far into a file a sign of its writer's habit is sought.
SOUGHT_CHARACTERS = 16 << 20


class QuotingSign(IntEnum):
    NONE = 0
    DOUBLED = 1  # a cell in quotes, with those inside it doubled
    NEEDED = 2  # with its quotes as text, the record would not fit the header


def _sign(cells: list[str], lines: list[str], header: Header) -> QuotingSign:
    first, last = cells_as_typed(lines[0], header), cells_as_typed(lines[-1], header)
    width = len(header.names)
    if any(len(each) < width or any(each[width:]) for each in (first, last)):
        return QuotingSign.NEEDED if len(cells) == width else QuotingSign.NONE
    doubled = len(lines) == 1 and any(cell.startswith('"') and '""' in cell for cell in first)
    return QuotingSign.DOUBLED if doubled else QuotingSign.NONE


class QuoteCheck:
    def __init__(self, file: InputFile, reading: Reading, header: Header, needed: Collection[int]) -> None:
        self._file, self._reading, self._header, self._needed = file, reading, header, needed

    @cached_property
    def sign(self) -> QuotingSign:
        """The strongest in the file's head. It is sought only once a quote is met."""
        header, signs, size = self._header, {QuotingSign.NONE}, 0
        with open_stream(self._file, []) as stream, suppress(ValueError, EOFError):  # the reading itself reports it
            lines = RecordLines(stream, self._reading.codec, header.delimiter)
            lines.skip(header.line + 1)
            for _, more in records(lines, header, lambda cells, at: signs.add(_sign(cells, at.held, header))):
                if QuotingSign.NEEDED in signs or (size := size + more) > SOUGHT_CHARACTERS:
                    break
        return max(signs)

    def __call__(self, cells: list[str], lines: RecordLines) -> None:
        header, typed = self._header, cells_as_typed(lines.held[0], self._header)
        if _sign(cells, lines.held, header) or len(cells) < len(header.names):
            return
        if (count := len(lines.held)) > 1:
            if self.sign == QuotingSign.NEEDED:
                return
            doubt = f"lines {lines.count + 1} to {lines.count + count} are one row or several"
        elif len(typed) < len(cells) or all(typed[at].strip() == cells[at].strip() for at in self._needed) or self.sign:
            return
        else:
            doubt = f"the quotes on line {lines.count + 1} are part of the text or are not"
        raise ColumnError(
            f"can be read in two ways: {doubt}. Set quotes: none if each line is a row as typed, "
            "or quotes: csv if quotes enclose cells, as spreadsheets write them."
        )
