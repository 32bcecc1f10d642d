"""Read CSV and TSV, as spreadsheets save them. Every cell is text, spelled as typed.

Arrow reads on past a misplaced quote, so it gets only blocks whose quotes are all in place.
"""

import codecs
import csv
import io
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from itertools import islice
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.csv

from tokenmill.caller import set_for_now
from tokenmill.concurrency import with_spare_cores
from tokenmill.format.documents import arrow_array
from tokenmill.inputs.files import open_stream
from tokenmill.inputs.units import InputFile
from tokenmill.sources.formats.csv_records import (
    DELIMITERS,
    HEADER_LINES,
    Header,
    QuoteCheck,
    QuotingSign,
    RecordLines,
    find_header,
    records,
)
from tokenmill.sources.reading import Reading
from tokenmill.sources.rows import (
    MAX_DOCUMENT_BYTES,
    REPEATED_HEADER,
    ColumnError,
    Rows,
    batched,
    beside_columns,
    choose_columns,
    match_column,
    undecodable,
)
from tokenmill.tokenizer.utf8 import text_buffer

BLOCK_BYTES = 1 << 20
_QUOTE, _CR, _LF = b'"\r\n'


class ResumedStream(io.RawIOBase):
    """The bytes that were read ahead, and then the rest of their stream."""

    def __init__(self, held: bytes, stream: IO[bytes]) -> None:
        self._held, self._stream = io.BytesIO(held), stream

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        return self._held.readinto(buffer) or self._stream.readinto(buffer)  # type: ignore[attr-defined]


def _whole_records(data: np.ndarray, header: Header, trusts_quotes: Callable[[], bool]) -> tuple[int, int]:
    """Count the bytes and lines of the records that end within the data. Both are 0 if they have anything unusual."""
    line_ends = ends = np.flatnonzero(data == _LF)
    quotes = np.flatnonzero(data == _QUOTE) if header.quoted else line_ends[:0]
    if len(quotes):
        ends = line_ends[np.searchsorted(quotes, line_ends) & 1 == 0]
    if not len(ends):
        return 0, 0
    data, quotes = data[: ends[-1] + 1], quotes[quotes < ends[-1]]
    beside = np.concatenate([data[quotes[0::2] - 1], data[quotes[1::2] + 1]])  # before the first byte is the last
    may_be_beside = np.zeros(256, bool)
    may_be_beside[[_QUOTE, _CR, _LF, ord(header.delimiter)]] = True
    if not may_be_beside[beside].all() or (data[np.flatnonzero(data == _CR) + 1] != _LF).any():
        return 0, 0
    if len(quotes) and not trusts_quotes():
        return 0, 0
    return len(data), int(np.searchsorted(line_ends, len(data)))


class RecordBlocks:
    """Yields blocks of whole records, each with the lines before it.

    What is `held` at the end is for the exact reader.
    """

    def __init__(self, held: bytes, stream: IO[bytes], header: Header, trusts_quotes: Callable[[], bool]) -> None:
        self.held, self.lines = held, header.line + 1
        self._stream, self._header, self._trusts_quotes = stream, header, trusts_quotes

    def __iter__(self) -> Iterator[tuple[int, pa.Buffer]]:
        while True:
            block = pa.allocate_buffer(len(self.held) + BLOCK_BYTES)
            view, size = memoryview(block).cast("B"), len(self.held)
            view[:size] = self.held
            size += self._stream.readinto(view[size:])  # type: ignore[attr-defined]
            whole, lines = _whole_records(np.frombuffer(view[:size], np.uint8), self._header, self._trusts_quotes)
            self.held = bytes(view[whole:size])
            if not whole:
                return
            yield self.lines, block.slice(0, whole)
            self.lines += lines


def parse_block(block: pa.Buffer, header: Header, needed: Collection[int]) -> dict[int, pa.Array] | None:
    """Return the needed columns, unless a row does not fit the header or is not UTF-8."""
    if block[:3].to_pybytes() == codecs.BOM_UTF8:  # Arrow would drop it
        return None
    names = {at: str(at) for at in needed}
    try:
        table = pyarrow.csv.read_csv(
            pa.BufferReader(block),
            pyarrow.csv.ReadOptions(
                use_threads=False, block_size=len(block) + 1, column_names=list(map(str, range(len(header.names))))
            ),
            pyarrow.csv.ParseOptions(
                delimiter=header.delimiter, quote_char='"' if header.quoted else False, newlines_in_values=True
            ),
            pyarrow.csv.ConvertOptions(
                column_types=dict.fromkeys(names.values(), pa.large_string()),
                include_columns=list(names.values()),
                strings_can_be_null=False,
            ),
        )
    except pa.ArrowInvalid:
        return None
    batches = table.combine_chunks().to_batches()
    return {at: batches[0].column(name) for at, name in names.items()} if batches else None


#: The header is sought in no more than this.
HEAD_BYTES = 1 << 20
#: In a smaller file, Arrow's fixed cost is the larger.
ARROW_BYTES = 1 << 15
_BOM = "\ufeff"
_ESCAPED = re.compile("[\udc80-\udcff]")


def _value(cell: str) -> str | None:
    return cell.removeprefix(_BOM).strip() or None


def _as_name(cell: str) -> str:
    return cell.strip(_BOM + '" ').casefold()  # after a byte-order mark, quotes are read as text


class _TableColumns:
    """Makes rows of the needed columns, by either reader."""

    def __init__(self, header: Header, reading: Reading) -> None:
        texts, values = choose_columns(reading, header.names, header.names)
        beside = beside_columns(reading, header.names)
        needed = (*texts, *values.values(), *beside.values())
        at = {name: header.names.index(str(match_column(name, header.names))) for name in needed}
        self._beside = {wanted: at[name] for wanted, name in beside.items()}
        self._texts, self._values = [at[name] for name in texts], {wanted: at[name] for wanted, name in values.items()}
        self._header, self._encoding, self.needed = header, reading.encoding, list(at.values())
        self._name = header.names[self._texts[0]].strip()
        self._name_bytes = len(self._name.encode()) + 8  # with a byte-order mark, quotes and spaces

    def _repeated_headers(self, rows: list[list[str]]) -> dict[int, str]:
        """Find the headers that `cat` leaves where one file meets the next."""
        names, at, longest = list(map(_as_name, self._header.names)), self._texts[0], self._name_bytes
        return {
            index: ""
            for index, cells in enumerate(rows)
            if len(cells[at]) <= longest
            and _as_name(cells[at]) == names[at]
            and len(cells[at].encode()) <= longest
            and list(map(_as_name, cells[: len(names)])) == names
        }

    def _rows(self, found: Sequence[list[str] | str]) -> Rows:
        bad, blank = {n: why for n, why in enumerate(found) if isinstance(why, str)}, [""] * len(self._header.names)
        rows = [blank if isinstance(cells, str) else cells for cells in found]
        columns = {at: [cells[at] for cells in rows] for at in self.needed}
        for column in columns.values():
            if _ESCAPED.search("".join(column)):
                bad |= {n: undecodable(self._encoding) for n, cell in enumerate(column) if _ESCAPED.search(cell)}
        values = {wanted: list(map(_value, columns[at])) for wanted, at in self._values.items()}
        noted = {REPEATED_HEADER: repeats} if (repeats := self._repeated_headers(rows)) else {}
        texts, beside = [columns[at] for at in self._texts], {name: columns[at] for name, at in self._beside.items()}
        return Rows(np.arange(len(rows)), texts, values, bad, noted, typed=True, beside=beside)

    def exactly(self, lines: RecordLines, check: QuoteCheck | None = None) -> Iterator[Rows]:
        return (self._rows(found) for _, found in batched(records(lines, self._header, check)))

    def _may_repeat_header(self, texts: pa.Array) -> bool:
        short = texts.filter(arrow_array(np.diff(text_buffer(texts)[1]) <= self._name_bytes))
        return _as_name(self._name) in map(_as_name, short.unique().to_pylist())

    def of_block(self, numbered: tuple[int, pa.Buffer]) -> list[Rows]:
        before, block = numbered
        columns = parse_block(block, self._header, self.needed)
        if columns is None or self._may_repeat_header(columns[self._texts[0]]):
            return list(self.exactly(RecordLines(io.BytesIO(block), "utf-8", self._header.delimiter, before)))
        values = {wanted: list(map(_value, columns[at].to_pylist())) for wanted, at in self._values.items()}
        texts, beside = [columns[at] for at in self._texts], {name: columns[at] for name, at in self._beside.items()}
        return [Rows(np.arange(len(texts[0])), texts, values, typed=True, beside=beside)]


def _header(file: InputFile, head: list[str], reading: Reading) -> Header:
    delimiter = file.option("delimiter")
    if names := file.option("names"):
        return Header(-1, delimiter, names, reading.quotes != "none")
    usual = "".join(dict.fromkeys(("\t" if file.format == "tsv" else ",") + DELIMITERS))
    header = find_header(head, delimiter or usual, reading)
    if _ESCAPED.search(head[header.line]) or "\0" in head[header.line]:
        raise ColumnError(f"has a header that cannot be read: {undecodable(reading.encoding)}.")
    return header


def _batches(file: InputFile, stream: IO[bytes], reading: Reading) -> Iterator[Rows]:
    held = stream.read(HEAD_BYTES)
    text = codecs.getincrementaldecoder(reading.codec)("surrogateescape").decode(held, len(held) < HEAD_BYTES)
    if len(held) < HEAD_BYTES and not text.strip():
        return
    head = list(islice(io.StringIO(text, newline=""), HEADER_LINES))
    header = _header(file, head, reading)
    columns = _TableColumns(header, reading)
    quoted_header = header.line >= 0 and any(cell.startswith('"') for cell in head[header.line].split(header.delimiter))
    in_doubt = header.delimiter in "\t|" and not reading.quotes and not quoted_header
    check = QuoteCheck(file, reading, header, columns.needed) if in_doubt else None

    above = "".join(head[: header.line + 1]).encode(errors="surrogateescape") if reading.encoding == "utf-8" else None
    plain = header.delimiter.isascii() and header.delimiter not in '"\r\n\0' and not header.spaced
    if above is not None and above[-1:] in b"\n" and plain and len(held) >= ARROW_BYTES:
        below = held.removeprefix(codecs.BOM_UTF8)[len(above) :]
        blocks = RecordBlocks(below, stream, header, lambda: not check or check.sign == QuotingSign.NEEDED)
        for batches in with_spare_cores(columns.of_block, blocks):
            yield from batches
        lines = RecordLines(
            io.BufferedReader(ResumedStream(blocks.held, stream)), "utf-8", header.delimiter, blocks.lines
        )
    else:
        lines = RecordLines(io.BufferedReader(ResumedStream(held, stream)), reading.codec, header.delimiter)
        lines.skip(header.line + 1)
    yield from columns.exactly(lines, check)


def read(file: InputFile, start: int, end: int | None, reading: Reading) -> Iterator[Rows]:
    set_for_now(csv.field_size_limit, max(csv.field_size_limit(), MAX_DOCUMENT_BYTES), csv.field_size_limit())
    with open_stream(file, [] if end == 0 else None) as stream:
        row = 0
        for rows in _batches(file, stream, reading):
            yield replace(rows, places=rows.places + row)
            row += len(rows.places)
