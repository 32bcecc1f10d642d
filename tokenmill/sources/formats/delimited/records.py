"""The exact reader: a record at a time, with a reason for each bad one. It defines what a file holds."""

import csv
import io
from collections.abc import Callable, Iterator
from typing import IO

from tokenmill.concurrency import check_stop
from tokenmill.sources.formats.delimited.header import Header
from tokenmill.sources.rows import MAX_DOCUMENT_BYTES, TOO_LARGE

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
    """Each record's cells, or why it is bad; and its size. `on_quotes` sees each good one that has a quote."""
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
