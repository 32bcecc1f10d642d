"""CSV and TSV, as spreadsheets save them. Every cell is text, spelled as typed."""

import csv
import io
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, islice

from tokenmill.recipe.where import unequal
from tokenmill.sources.files import open_stream
from tokenmill.sources.rows import (
    DEFAULT_TEXT,
    MAX_DOCUMENT_BYTES,
    REPEATED_HEADER,
    TOO_LARGE,
    ColumnError,
    Reading,
    Rows,
    batched,
    choose_columns,
    match_column,
    undecodable,
)
from tokenmill.sources.units import InputFile

#: The header is sought in this many lines, below any title.
HEADER_LINES = 30
_BOM = "\ufeff"
_DELIMITERS = ",;\t|"
_ESCAPED = re.compile("[\udc80-\udcff]")


@dataclass(frozen=True)
class _Header:
    line: int
    delimiter: str
    names: list[str]

    @property
    def spaced(self) -> bool:
        """Whether the file is typed as `id, text`. Then that space belongs to the delimiter, not to the text."""
        return len(self.names) > 1 and all(name.startswith(" ") for name in self.names[1:])

    @property
    def named(self) -> int:
        return sum(bool(name.strip()) for name in self.names)


def _find_header(lines: list[str], first_choice: str, reading: Reading) -> _Header:
    """The first line that names the text column. Failing that, the widest, for the error to list."""
    delimiters = dict.fromkeys(first_choice + _DELIMITERS)
    if hint := re.fullmatch(r"sep=(.)\s*", lines[0], re.IGNORECASE):  # Excel's own
        delimiters = {hint[1]: None}
    splits = [
        _Header(index, delimiter, next(csv.reader([line[: 1 << 20]], delimiter=delimiter), []))
        for index, line in enumerate(lines)
        for delimiter in delimiters
    ]
    wanted = {name.strip().casefold() for name in reading.text or DEFAULT_TEXT}
    naming = [split for split in splits if wanted & {name.strip().casefold() for name in split.names}]
    if not naming:
        return max(splits[: 3 * len(delimiters)], key=lambda split: split.named)
    first = naming[0]
    if first.named == 1 and len(first.names) > 1:  # a title that happens to be "Text", padded with empty cells
        return next((split for split in naming if split.named > 1), first)
    return first


class _Lines:
    """Keeps the last line, and refuses one that would not fit in memory."""

    def __init__(self, text: io.TextIOWrapper) -> None:
        self._text, self.last = text, ""

    def __iter__(self) -> Iterator[str]:
        while line := self._text.readline(2 * MAX_DOCUMENT_BYTES):
            if len(line) == 2 * MAX_DOCUMENT_BYTES:
                raise OverflowError(f"a line is too long: {TOO_LARGE}")
            self.last = line
            yield line


def _records(lines: Iterator[str], header: _Header, source: _Lines) -> Iterator[tuple[list[str] | str, int]]:
    """Each record's cells, or why it is bad."""
    reader = csv.reader(lines, delimiter=header.delimiter, strict=True, skipinitialspace=header.spaced)
    width = len(header.names)
    while True:
        line = header.line + reader.line_num + 2
        try:
            cells = next(reader, None)
        except csv.Error as error:
            if "field limit" in str(error):
                raise OverflowError(f"line {line}: {TOO_LARGE}") from None
            why = "a quoted cell is not closed properly. Put the cell in quotes and double the quotes inside it"
            if "end of data" in str(error) or header.line + reader.line_num + 1 > line:
                raise ValueError(f"line {line}: {why}") from None  # the rows that it swallowed cannot be told apart
            yield f"on line {line}, {why}", 0
            continue
        if cells is None:
            return
        if not cells or (len(cells) == 1 < width and cells[0].isspace()):
            continue
        if not any(cells):
            yield [""] * width, 0
        elif len(cells) < width and not source.last.endswith(("\n", "\r")) and next(lines, None) is None:
            raise EOFError(f"line {line} stops after {len(cells)} of {width} cells")
        elif len(cells) < width or any(cells[width:]):
            fix = f"Put quotes round a cell that holds {header.delimiter!r} or a line break"
            yield f"line {line} has {len(cells)} cells where the header has {width}. {fix}", 0
        else:
            yield cells, sum(map(len, cells))


def _value(cell: str) -> str | None:
    return cell.removeprefix(_BOM).strip() or None


def _repeated_headers(rows: list[list[str]], header: _Header, column: int) -> dict[int, str]:
    """The rows that `cat` leaves where one file meets the next, each with the `where` that drops it."""

    def plain(cell: str) -> str:
        return cell.strip(_BOM + '" ').casefold()  # after a byte-order mark, quotes are read as text

    names, name = list(map(plain, header.names)), header.names[column].strip()
    return {
        index: unequal(name, _value(cells[column]) or "")
        for index, cells in enumerate(rows)
        if len(cells[column]) < len(name) + 8
        and plain(cells[column]) == names[column]
        and list(map(plain, cells[: len(names)])) == names
    }


def read(file: InputFile, start: int, end: int | None, reading: Reading) -> Iterator[Rows]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_DOCUMENT_BYTES))
    with open_stream(file, [] if end == 0 else None) as stream:
        source = _Lines(io.TextIOWrapper(stream, reading.codec, errors="surrogateescape", newline=""))
        lines = iter(source)
        head = list(islice(lines, HEADER_LINES))
        if not "".join(head).strip():
            return
        header = _find_header(head, "\t" if file.format == "tsv" else ",", reading)
        if _ESCAPED.search(head[header.line]) or "\0" in head[header.line]:
            raise ColumnError(f"has a header that cannot be read: {undecodable(reading.encoding)}.")
        texts, values = choose_columns(reading, header.names, header.names)
        at = {name: header.names.index(str(match_column(name, header.names))) for name in (*texts, *values.values())}
        blank = [""] * len(header.names)
        for places, records in batched(_records(chain(head[header.line + 1 :], lines), header, source)):
            bad = {index: why for index, why in enumerate(records) if isinstance(why, str)}
            rows = [blank if isinstance(cells, str) else cells for cells in records]
            columns = {name: [cells[index] for cells in rows] for name, index in at.items()}
            for column in columns.values():
                if _ESCAPED.search("".join(column)):
                    bad |= {i: undecodable(reading.encoding) for i, cell in enumerate(column) if _ESCAPED.search(cell)}
            cells = {wanted: [_value(cell) for cell in columns[name]] for wanted, name in values.items()}
            repeats = _repeated_headers(rows, header, at[texts[0]])
            noted = {REPEATED_HEADER: repeats} if repeats else {}
            yield Rows(places, [columns[name] for name in texts], cells, bad, noted, typed=True)
