"""JSON Lines: the lines that start within the unit.

Lines are parsed one by one. Arrow's JSON reader guesses types, accepts several objects on a line, and cannot
name a bad row or go on after one.
"""

import codecs
import io
import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from typing import IO, Any

import numpy as np
import orjson
import pyarrow as pa

from tokenmill.sources.files import open_stream
from tokenmill.sources.formats.records import MAX_NESTING, TOO_DEEP, Fields, is_too_deep
from tokenmill.sources.rows import MAX_DOCUMENT_BYTES, TOO_LARGE, Reading, Rows, undecodable
from tokenmill.sources.units import InputFile

#: Less than other formats' batches, since parsed objects take many times their text.
BLOCK_BYTES = 1 << 20
#: JSON may spell one byte of text with six.
MAX_LINE_BYTES = 2 * MAX_DOCUMENT_BYTES


@contextmanager
def _open(file: InputFile, reading: Reading, wanted: list[tuple[int, int]] | None) -> Iterator[IO[bytes]]:
    with open_stream(file, wanted) as stream:
        if reading.encoding == "utf-8":
            yield stream
        else:
            yield io.BufferedReader(pa.transcoding_input_stream(pa.PythonFile(stream, "r"), reading.encoding, "utf-8"))


def _blocks(stream: IO[bytes], position: int, end: int | None) -> Iterator[tuple[int, bytes]]:
    """Whole lines, with the byte at which each block starts."""
    while end is None or position < end:
        block = stream.read(BLOCK_BYTES if end is None else min(BLOCK_BYTES, end - position))
        if not block:
            return
        if not block.endswith(b"\n"):
            block += (rest := stream.readline(MAX_LINE_BYTES))
            if len(rest) == MAX_LINE_BYTES:
                line_start = position + block.rfind(b"\n", 0, -1) + 1
                raise OverflowError(f"the line at byte {line_start}: {TOO_LARGE}")
        yield position, block
        position += len(block)


def _parse_with_care(line: bytes) -> dict[str, Any] | str:
    """A record, or why the line is not one. Python's parser takes the NaN and lone surrogates that orjson won't."""
    try:
        record = json.loads(line.removeprefix(codecs.BOM_UTF8).decode())
    except UnicodeDecodeError:
        return undecodable("utf-8")
    except RecursionError:
        return TOO_DEEP
    except ValueError as error:
        if b"\0" in line[:4]:
            return undecodable("utf-8")
        hint = "; for a JSON array, set format: json" if line.lstrip().startswith(b"[") else ""
        hint = "; its lines end with CR alone, so save it with LF" if b"}\r{" in line else hint
        return f"it is not one JSON object ({getattr(error, 'msg', error)}){hint}. Fix or remove the line"
    if not isinstance(record, dict):
        return 'it is not a JSON object. Write each line as {"text": "..."}, or set format: json for an array'
    return TOO_DEEP if is_too_deep(record) else record


def _parse(
    block: bytes, with_care: bool = False
) -> tuple[np.ndarray, np.ndarray, list[dict[str, Any]], dict[int, str]]:
    """Each record's line and byte within the block; the records; and the bad ones. Blank lines are passed over."""
    lines = block.removesuffix(b"\n").split(b"\n")
    sizes = np.fromiter(map(len, lines), np.int64, len(lines)) + 1
    numbers, starts = np.arange(len(lines)), np.cumsum(sizes) - sizes
    with suppress(orjson.JSONDecodeError):
        records = [] if with_care else list(map(orjson.loads, lines))
        long = np.flatnonzero(sizes > 2 * MAX_NESTING).tolist()
        if set(map(type, records)) == {dict} and not any(is_too_deep(records[index]) for index in long):
            return numbers, starts, records, {}
    filled = [index for index, line in enumerate(lines) if line.removeprefix(codecs.BOM_UTF8).strip()]
    parsed = [_parse_with_care(lines[index]) for index in filled]
    bad = {index: why for index, why in enumerate(parsed) if isinstance(why, str)}
    return numbers[filled], starts[filled], [{} if isinstance(each, str) else each for each in parsed], bad


@lru_cache(maxsize=256)
def _fields(file: InputFile, reading: Reading) -> Fields:
    with _open(file, reading, []) as stream:
        heads = (_parse(block)[2] for _, block in _blocks(stream, 0, None))
        return Fields(next(filter(any, heads), []), reading)


def read(file: InputFile, start: int, end: int | None, reading: Reading) -> Iterator[Rows]:
    fields = _fields(file, reading) if start else None
    wanted = None if end is None else [(max(start - 1, 0), end + BLOCK_BYTES)]
    with _open(file, reading, wanted) as stream:
        position, line = 0, 0
        if start:
            position = stream.seek(start - 1)
            while end is not None and position < end and (skipped := stream.readline(BLOCK_BYTES)):
                position += len(skipped)
                if skipped.endswith(b"\n"):
                    break
        for at, block in _blocks(stream, position, BLOCK_BYTES if end == 0 else end):
            numbers, starts, records, bad = _parse(block)
            places = ~(at + starts) if start else line + numbers
            line += int(np.count_nonzero(np.frombuffer(block, np.uint8) == ord("\n")))  # several times `count`'s speed
            if len(records) - 1 in bad and _is_cut_short(block):
                raise EOFError("its last line stops in the middle of an object")
            if fields is None and any(records):
                fields = Fields(records, reading)
            rows = fields.rows(records, places, bad) if fields else Rows(places, [[None] * len(places)], bad=bad)
            if fields and any(type(v) is float and abs(v) >= 2.0**63 for each in rows.values.values() for v in each):
                rows = fields.rows(_parse(block, with_care=True)[2], places, bad)  # orjson rounds past 64 bits
            yield rows


def _is_cut_short(block: bytes) -> bool:
    last = block.rpartition(b"\n")[2].strip()
    return last.startswith(b"{") and not last.endswith(b"}") and b"\0" not in last
