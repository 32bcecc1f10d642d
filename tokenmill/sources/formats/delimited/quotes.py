"""Between tabs or bars, some writers enclose cells in quotes and others write quotes as text. Stop where both fit."""

from collections.abc import Collection
from contextlib import suppress
from enum import IntEnum
from functools import cached_property

from tokenmill.sources.files import open_stream
from tokenmill.sources.formats.delimited.header import Header
from tokenmill.sources.formats.delimited.records import RecordLines, cells_as_typed, records
from tokenmill.sources.rows import ColumnError, Reading
from tokenmill.sources.units import InputFile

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
