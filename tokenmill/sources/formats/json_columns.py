"""Parse a block of JSON Lines with Arrow, outside Python's lock, where that is sure to give what Python's parser would.

Arrow checks a value in full only if the schema has its field: it takes `nan` or `nul` under any other key. So the
schema holds every key that the rows have shown, and any other key, like any doubt, sends the block to the exact reader.
"""

from collections.abc import Iterable
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.json

from tokenmill.sources.arrays import present, stored_numbers
from tokenmill.sources.comparing.numbers import WHOLE_FLOATS

#: Every field costs some bytes in every row, whether the row has it or not.
MAX_FIELDS = 200
MAX_LEVELS = 16
_SCALARS = {str: pa.large_string(), int: pa.int64(), float: pa.float64(), bool: pa.bool_()}

#: A type of scalar; a dict of shapes; a list of one shape; or None where there were only nulls.
Shape = Any


class Irregular(Exception):
    """No one schema fits the rows."""


def shape_of(values: Iterable[Any], known: Shape = None, level: int = 0) -> Shape:
    """What fits these values, and all that `known` fits."""
    filled = [value for value in values if value is not None]
    kinds = set(map(type, filled))
    if known is not None:
        kinds.add(known if isinstance(known, type) else type(known))
    if kinds == {int, float} or (kinds == {int} and any(abs(value) >= 2**63 for value in filled)):
        return float
    if len(kinds) > 1 or level > MAX_LEVELS:
        raise Irregular
    if kinds == {list}:
        return [shape_of((item for value in filled for item in value), known and known[0], level + 1)]
    if kinds == {dict}:
        keys = dict.fromkeys([*(known or ()), *(key for value in filled for key in value)])
        if len(keys) > MAX_FIELDS:
            raise Irregular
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
            raise Irregular
        return pa.struct([(key, _arrow_type(inner)) for key, inner in shape.items()])
    if isinstance(shape, list):
        return pa.list_(_arrow_type(shape[0]))
    return _SCALARS[shape or str]


def _has_floats(shape: Shape) -> bool:
    inner = shape.values() if isinstance(shape, dict) else shape if isinstance(shape, list) else ()
    return shape is float or any(map(_has_floats, inner))


def _is_finite(column: pa.Array, shape: Shape) -> bool:
    """Arrow reads as infinite some numbers that Python refuses."""
    if shape is float:
        return bool(np.isfinite(stored_numbers(column)[present(column)]).all())
    if isinstance(shape, list):
        return _is_finite(column.values, shape[0])
    return all(_is_finite(column.field(key), inner) for key, inner in shape.items() if _has_floats(inner))


def is_exact(column: pa.Array) -> bool:
    """Whether a float column cannot have rounded a whole number."""
    return column.type != pa.float64() or bool((np.abs(stored_numbers(column)[present(column)]) < WHOLE_FLOATS).all())


def object_lines(block: pa.Buffer) -> tuple[int, np.ndarray, np.ndarray, np.ndarray] | None:
    """The count of line ends; and the number, start and end of each line that is not empty, if all are in braces.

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
            raise Irregular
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
