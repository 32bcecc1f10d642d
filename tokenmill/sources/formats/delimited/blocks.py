"""Cut UTF-8 into blocks of whole records for Arrow, which parses them outside Python's lock.

Arrow reads on past a misplaced quote, so it gets only blocks whose quotes are all in place.
"""

import codecs
import io
from collections.abc import Callable, Collection, Iterator
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.csv

from tokenmill.sources.formats.delimited.header import Header

BLOCK_BYTES = 1 << 20
_QUOTE, _CR, _LF = b'"\r\n'


class Resumed(io.RawIOBase):
    """The bytes that were read ahead, and then the rest of their stream."""

    def __init__(self, held: bytes, stream: IO[bytes]) -> None:
        self._held, self._stream = io.BytesIO(held), stream

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        return self._held.readinto(buffer) or self._stream.readinto(buffer)  # type: ignore[attr-defined]


def _whole_records(data: np.ndarray, header: Header, trusts_quotes: Callable[[], bool]) -> tuple[int, int]:
    """The bytes and the lines of the records that end within the data. None, if they have anything unusual."""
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
    """Each block with the count of lines before it. What is `held` at the end is for the exact reader."""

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
    """The needed columns, unless a row does not fit the header or is not UTF-8."""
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
