"""Parse blocks of JSON lines: with Arrow where they fit one schema, and else a line at a time.

Arrow checks a value in full only if the schema has its field: it takes `nan` or `nul` under any other key. So the
schema holds every key that the rows have shown, and any other key, like any doubt, sends the block to the exact reader.

The exact reader takes the lines one by one, and defines the result. Arrow cannot name a bad row or go on after one,
so it is given the blocks in which it finds nothing to doubt.
"""

import codecs
import json
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import orjson
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json

from tokenmill.recipe.where import SpelledNumber
from tokenmill.sources.arrays import present, stored_numbers
from tokenmill.sources.formats.records import MAX_NESTING, TOO_DEEP, Fields, Path, is_too_deep
from tokenmill.sources.reading import Reading
from tokenmill.sources.rows import OTHER_KEY, ColumnError, Rows, undecodable
from tokenmill.sources.where import WHOLE_FLOATS
from tokenmill.tokenizer.utf8 import binary_array, text_buffer

#: Every field costs some bytes in every row, whether the row has it or not.
MAX_FIELDS = 200
MAX_LEVELS = 16
_SCALARS = {str: pa.large_string(), int: pa.int64(), float: pa.float64(), bool: pa.bool_()}

#: A type of scalar; a dict of shapes; a list of one shape; or None where there were only nulls.
Shape = Any


class IrregularRows(Exception):
    """The rows fit no single schema."""


def shape_of(values: Iterable[Any], known: Shape = None, level: int = 0) -> Shape:
    """Return the shape that fits these values, and all that `known` fits."""
    filled = [value for value in values if value is not None]
    kinds = set(map(type, filled))
    if known is not None:
        kinds.add(known if isinstance(known, type) else type(known))
    if kinds == {int, float} or (kinds == {int} and any(abs(value) >= 2**63 for value in filled)):
        return float
    if len(kinds) > 1 or level > MAX_LEVELS:
        raise IrregularRows
    if kinds == {list}:
        return [shape_of((item for value in filled for item in value), known and known[0], level + 1)]
    if kinds == {dict}:
        keys = dict.fromkeys([*(known or ()), *(key for value in filled for key in value)])
        if len(keys) > MAX_FIELDS:
            raise IrregularRows
        return {
            key: shape_of((value[key] for value in filled if key in value), (known or {}).get(key), level + 1)
            for key in keys
        }
    return kinds.pop() if kinds else None


def _field_count(shape: Shape) -> int:
    inner = shape.values() if isinstance(shape, dict) else shape if isinstance(shape, list) else ()
    return 1 + sum(map(_field_count, inner))


def _arrow_type(shape: Shape) -> pa.DataType:
    if isinstance(shape, dict):
        if not all(key.isprintable() for key in shape):
            raise IrregularRows
        return pa.struct([(key, _arrow_type(inner)) for key, inner in shape.items()])
    if isinstance(shape, list):
        return pa.list_(_arrow_type(shape[0]))
    return _SCALARS[shape or str]


def _has_floats(shape: Shape) -> bool:
    inner = shape.values() if isinstance(shape, dict) else shape if isinstance(shape, list) else ()
    return shape is float or any(map(_has_floats, inner))


def _is_finite(column: pa.Array, shape: Shape) -> bool:
    """Tell whether all of a column's floats are finite. Arrow reads as infinite some numbers that Python refuses."""
    if shape is float:
        return bool(np.isfinite(stored_numbers(column)[present(column)]).all())
    if isinstance(shape, list):
        return _is_finite(column.values, shape[0])
    return all(_is_finite(column.field(key), inner) for key, inner in shape.items() if _has_floats(inner))


def is_exact(column: pa.Array) -> bool:
    """Tell whether a float column cannot have rounded a whole number."""
    return column.type != pa.float64() or bool((np.abs(stored_numbers(column)[present(column)]) < WHOLE_FLOATS).all())


def object_lines(block: pa.Buffer) -> tuple[int, np.ndarray, np.ndarray, np.ndarray] | None:
    """Count the line ends, and find each line's number, start and end.

    Return None unless all that are not empty are in braces.

    No JSON value holds `}`, a line end and `{`. So if such lines give as many rows, each of them is one row.
    """
    data = np.frombuffer(block, np.uint8)
    ends = np.flatnonzero(data == ord("\n"))
    count = len(ends)
    if data[-1] != ord("\n"):
        ends = np.append(ends, len(data))
    starts = np.concatenate([[0], ends[:-1] + 1])
    ends -= data[ends - 1] == ord("\r")
    numbers = np.flatnonzero(ends > starts)
    if len(numbers) < len(ends):
        starts, ends = starts[numbers], ends[numbers]
    if len(numbers) and (data[starts] == ord("{")).all() and (data[ends - 1] == ord("}")).all():
        return count, numbers, starts, ends
    return None


class TableParser:
    def __init__(self, shape: dict[str, Shape]) -> None:
        if _field_count(shape) > MAX_FIELDS:
            raise IrregularRows
        self.shape = shape
        self._floating = {key: inner for key, inner in shape.items() if _has_floats(inner)}
        schema = pa.schema(_arrow_type(shape).fields)
        self._options = pyarrow.json.ParseOptions(schema, newlines_in_values=False, unexpected_field_behavior="error")

    def parse(self, block: pa.Buffer, rows: int) -> pa.RecordBatch | None:
        whole = pyarrow.json.ReadOptions(use_threads=False, block_size=len(block) + 1)
        try:
            table = pyarrow.json.read_json(pa.BufferReader(block), whole, self._options)
        except pa.ArrowInvalid:
            return None
        if table.num_rows != rows:
            return None
        (batch,) = table.combine_chunks().to_batches()
        return batch if all(_is_finite(batch.column(key), inner) for key, inner in self._floating.items()) else None


#: Below the first, Arrow's fixed cost is the larger. Above the second, its index of the block takes too much memory.
ARROW_BYTES = range(1 << 15, 8 << 20)
SAMPLE_LINES = 16
#: How many more blocks Arrow may decline than it takes, before it is no longer asked.
PATIENCE = 6
_SPACE = re.compile(r"[ \t\r]*")


@dataclass(frozen=True)
class ParsedBlock:
    rows: Rows  # whose places are lines within the block
    starts: np.ndarray  # each row's byte within the block
    line_ends: int


def _parse_with_care(line: bytes) -> dict[str, Any] | str:
    """Return a record, or why the line is not one.

    Python's parser takes the NaN and lone surrogates that orjson won't.
    """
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


def _parse(block: bytes, with_care: bool = False) -> tuple[np.ndarray, np.ndarray, list[Any], dict[int, str]]:
    """Return each record's line and byte within the block; the records; and the bad ones.

    Blank lines are passed over.
    """
    lines = block.removesuffix(b"\n").split(b"\n")
    sizes = np.fromiter(map(len, lines), np.int64, len(lines)) + 1
    numbers, starts = np.arange(len(lines)), np.cumsum(sizes) - sizes
    with suppress(orjson.JSONDecodeError):
        records = [] if with_care else list(map(orjson.loads, lines))
        long = np.flatnonzero(sizes > 2 * MAX_NESTING).tolist()
        nested = (index for index in long if lines[index].count(b"{") + lines[index].count(b"[") > MAX_NESTING)
        if set(map(type, records)) == {dict} and not any(is_too_deep(records[index]) for index in nested):
            return numbers, starts, records, {}
    filled = [index for index, line in enumerate(lines) if line.removeprefix(codecs.BOM_UTF8).strip()]
    parsed = [_parse_with_care(lines[index]) for index in filled]
    bad = {index: why for index, why in enumerate(parsed) if isinstance(why, str)}
    return numbers[filled], starts[filled], [{} if isinstance(each, str) else each for each in parsed], bad


def _may_round(block: bytes) -> bool:
    """Tell whether a block may hold a whole number past 64 bits, which orjson would round in a call's arguments."""
    return pc.match_substring_regex(binary_array([block]), r"[:,\[]\s*-?[0-9]{19}").true_count > 0


def _is_cut_short(block: bytes) -> bool:
    last = block.rpartition(b"\n")[2].strip()
    return last.startswith(b"{") and not last.endswith(b"}") and b"\0" not in last


def _one_object_a_line(line: bytes) -> bytes:
    """Give a line each to objects that follow one another on a line. Any other line stays as it is."""
    decoder, pieces = json.JSONDecoder(), []
    with suppress(ValueError, RecursionError):
        text, at = line.removeprefix(codecs.BOM_UTF8).decode(), 0
        while (at := _SPACE.match(text, at).end()) < len(text) and text[at] == "{":  # type: ignore[union-attr]
            start, at = at, decoder.raw_decode(text, at)[1]
            pieces.append(text[start:at])
        if at == len(text):
            return "\n".join(pieces).encode()
    return line


def _kind_at(shape: Shape, path: Path) -> Shape:
    """Return the shape at a path.

    Raises Irregular unless the path is the only one spelled so, in any letter case or with dots in its keys.
    """
    for index, step in enumerate(path):
        if not isinstance(shape, dict) or step not in shape:
            raise IrregularRows
        rest = ".".join(path[index:]).lower()
        if any(key != step and f"{rest}.".startswith(f"{key.lower()}.") for key in shape) or "." in step:
            raise IrregularRows
        shape = shape[step]
    return shape or str


def _table_parser(shape: Shape, fields: Fields, reading: Reading) -> TableParser:
    """Make Arrow's parser for this shape, or raise IrregularRows.

    A value of the wrong kind makes a bad row, which only the exact reader can word.
    """
    if any(_kind_at(shape, path) is not str for path in fields.texts):
        raise IrregularRows
    needs = [(each.column, type(each.values[0])) for each in reading.where]
    needs += [(column, float) for column in reading.fields]
    for column, like in needs + ([(reading.score, float)] if reading.score else []):
        fitting = (int, float) if like in (int, float, SpelledNumber) else (like,)
        if _kind_at(shape, fields.values[column]) not in (str, *fitting):
            raise IrregularRows
    return TableParser(shape)


def _column(batch: pa.RecordBatch, path: Path) -> pa.Array:
    return pc.struct_field(batch.column(path[0]), list(path[1:])) if path[1:] else batch.column(path[0])


class BlockParser:
    """Parses the blocks of one file.

    For one file. Once it has `fields`, several threads may call it: what it learns then changes only its speed.
    """

    def __init__(
        self, reading: Reading, fields: Fields | None = None, shape: Shape = None, several_a_line: bool = False
    ) -> None:
        self._reading, self._several_a_line = reading, several_a_line
        self.fields, self.shape = fields, shape
        self._arrow: TableParser | None = None
        self._credit = 0 if reading.needs_objects else PATIENCE
        if fields and shape:
            self._learn([], fields)

    def _learn(self, records: list[Any], fields: Fields) -> None:
        try:
            self.shape = shape_of(records, self.shape)
            self._arrow = _table_parser(self.shape, fields, self._reading)
        except IrregularRows:
            self._credit = 0

    def parse(self, block: pa.Buffer) -> ParsedBlock:
        worth_trying = self._credit > 0 and len(block) in ARROW_BYTES
        if worth_trying and (parsed := self._by_arrow(block)):
            self._credit += 1
            return parsed
        parsed, records = self._exactly(block.to_pybytes())
        if worth_trying and self.fields:
            self._credit -= 1
            self._learn(records, self.fields)
        return parsed

    def _exactly(self, block: bytes) -> tuple[ParsedBlock, list[Any]]:
        exact = self._reading.templated and _may_round(block)
        numbers, starts, records, bad = _parse(block, exact)
        if bad and self._several_a_line:
            lines = block.split(b"\n")
            for number in numbers[list(bad)].tolist():
                lines[number] = _one_object_a_line(lines[number])
            numbers, starts, records, bad = _parse(block := b"\n".join(lines), exact)
        if len(records) - 1 in bad and _is_cut_short(block):
            raise EOFError("its last line stops in the middle of an object")
        if self.fields is None and any(records):
            self.fields = Fields(records, self._reading)
        if self.fields is None:
            rows = Rows(numbers, [[None] * len(numbers)], bad=bad)
        else:
            rows = self.fields.rows(records, numbers, bad)
            if any(type(value) is float and abs(value) >= 2**63 for each in rows.values.values() for value in each):
                rows = self.fields.rows(_parse(block, with_care=True)[2], numbers, bad)  # orjson rounds past 64 bits
        line_ends = int(np.count_nonzero(np.frombuffer(block, np.uint8) == ord("\n")))  # several times `count`'s speed
        return ParsedBlock(rows, starts, line_ends), records

    def _by_arrow(self, block: pa.Buffer) -> ParsedBlock | None:
        if not (lines := object_lines(block)):
            return None
        line_ends, numbers, starts, ends = lines

        def records_at(indices: np.ndarray) -> list[Any]:
            view = memoryview(block).cast("B")
            edges = zip(starts[indices].tolist(), ends[indices].tolist(), strict=True)
            return _parse(b"\n".join(view[start:end] for start, end in edges))[2]

        if (fields := self.fields) is None:
            # If Arrow then takes the block, no row of it has a key that these lack.
            sample = records_at(np.arange(0, len(numbers), len(numbers) // SAMPLE_LINES + 1))
            try:
                fields = Fields(sample, self._reading)
            except ColumnError:
                return None
            self._learn(sample, fields)
        if self._arrow is None or (batch := self._arrow.parse(block, len(numbers))) is None:
            return None
        texts = [_column(batch, path).view(pa.large_binary()) for path in fields.texts]
        values = {name: _column(batch, path) for name, path in fields.values.items()}
        if not all(map(is_exact, values.values())):
            return None
        self.fields, other_keys = fields, {}
        filled = np.logical_or.reduce([present(each) & (np.diff(text_buffer(each)[1]) > 0) for each in texts])
        if len(empty := np.flatnonzero(~filled)):
            keys = map(fields.other_key, records_at(empty))
            other_keys = {index: key for index, key in zip(empty.tolist(), keys, strict=True) if key}
        strings = [each.view(pa.large_string()) for each in texts]  # `encoding` applies to binary columns
        rows = Rows(numbers, strings, values, noted={OTHER_KEY: other_keys} if other_keys else {})
        return ParsedBlock(rows, starts, line_ends)
