"""JSON Lines: the lines that start within the unit, cut into blocks that are parsed side by side."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import lru_cache
from itertools import groupby
from typing import Any

import pyarrow as pa

from tokenmill.concurrency import with_spare_cores
from tokenmill.inputs.files import open_stream
from tokenmill.inputs.units import InputFile
from tokenmill.sources.formats.json_blocks import BlockParser, ParsedBlock
from tokenmill.sources.formats.records import Fields
from tokenmill.sources.reading import Reading
from tokenmill.sources.rows import MAX_DOCUMENT_BYTES, TOO_LARGE, ColumnError, Rows

#: The first block, and every one of rows that become Python's objects, which take many times their text.
BLOCK_BYTES = 1 << 20
#: JSON may spell one byte of text with six.
MAX_LINE_BYTES = 2 * MAX_DOCUMENT_BYTES
_ROOM_FOR_A_LINE = 1 << 17

Block = tuple[int, pa.Buffer]  # the byte at which it starts, and whole lines


@contextmanager
def _open(file: InputFile, reading: Reading, wanted: list[tuple[int, int]] | None) -> Iterator[io.BufferedReader]:
    with open_stream(file, wanted) as stream:
        if reading.encoding == "utf-8":
            yield stream
        else:
            yield io.BufferedReader(pa.transcoding_input_stream(pa.PythonFile(stream, "r"), reading.encoding, "utf-8"))


def _blocks(stream: io.BufferedReader, position: int, end: int | None, reading: Reading) -> Iterator[Block]:
    """Read straight into Arrow's memory, which is reused from block to block."""
    wanted = BLOCK_BYTES
    while end is None or position < end:
        block = pa.allocate_buffer(wanted + _ROOM_FOR_A_LINE)
        view = memoryview(block).cast("B")
        if not (size := stream.readinto(view[: wanted if end is None else min(wanted, end - position)])):
            return
        rest = b"" if view[size - 1] == ord("\n") else stream.readline(MAX_LINE_BYTES)
        if len(rest) == MAX_LINE_BYTES:
            line_start = position + bytes(view[:size]).rfind(b"\n") + 1
            raise OverflowError(f"the line at byte {line_start}: {TOO_LARGE}")
        if size + len(rest) > len(view):
            head, block = view[:size], pa.allocate_buffer(size + len(rest))
            view = memoryview(block).cast("B")
            view[:size] = head
        view[size : size + len(rest)] = rest
        size, rest = size + len(rest), b""
        yield position, block.slice(0, size)
        position, wanted = position + size, BLOCK_BYTES if reading.needs_objects else 4 * BLOCK_BYTES


def _parsed(blocks: Iterator[Block], parser: BlockParser) -> Iterator[tuple[int, ParsedBlock]]:
    def parse(block: Block) -> tuple[int, ParsedBlock]:
        return block[0], parser.parse(block[1])

    while parser.fields is None and (block := next(blocks, None)):
        yield parse(block)
    for very_long, run in groupby(blocks, lambda block: len(block[1]) > 8 * BLOCK_BYTES):
        mapped: Any = map if very_long else with_spare_cores  # reading ahead holds several blocks
        yield from mapped(parse, run)


@lru_cache(maxsize=256)
def _head(file: InputFile, reading: Reading) -> tuple[Fields, Any]:
    """Read the fields and the shape of the file's first rows."""
    parser = BlockParser(reading)
    with _open(file, reading, []) as stream:
        blocks = _blocks(stream, 0, None, reading)
        while parser.fields is None and (block := next(blocks, None)):
            parser.parse(block[1])
    return parser.fields or Fields([], reading), parser.shape


def read(file: InputFile, start: int, end: int | None, reading: Reading) -> Iterator[Rows]:
    if reading.field:
        raise ColumnError(f'is read as a row a line. For the rows under "{reading.field}", set format: json.')
    fields, shape = _head(file, reading) if start else (None, None)
    parser = BlockParser(reading, fields, shape, several_a_line=file.format == "json")
    wanted = None if end is None else [(max(start - 1, 0), end + BLOCK_BYTES)]
    with _open(file, reading, wanted) as stream:
        position, line = 0, 0
        if start:
            position = stream.seek(start - 1)
            while end is not None and position < end and (skipped := stream.readline(BLOCK_BYTES)):
                position += len(skipped)
                if skipped.endswith(b"\n"):
                    break
        for at, parsed in _parsed(_blocks(stream, position, BLOCK_BYTES if end == 0 else end, reading), parser):
            yield replace(parsed.rows, places=~(at + parsed.starts) if start else line + parsed.rows.places)
            line += parsed.line_ends
