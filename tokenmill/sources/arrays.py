"""Convert between Arrow and NumPy through their buffers: `pa.array` and `to_numpy` would import pandas, slowly."""

from contextlib import suppress
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import pyarrow as pa


def plain_column(column: pa.Array) -> pa.Array:
    if isinstance(column, pa.ExtensionArray):
        return column.storage
    return column.dictionary_decode() if pa.types.is_dictionary(column.type) else column


def is_text(column: pa.Array) -> bool:
    return column.type in (pa.string(), pa.large_string(), pa.string_view())


TEXT_TYPES = {pa.string(), pa.large_string(), pa.string_view(), pa.binary(), pa.large_binary(), pa.binary_view()}


def _bits(array: pa.Array, buffer: int) -> np.ndarray:
    packed = np.frombuffer(array.buffers()[buffer], np.uint8)
    return np.unpackbits(packed, count=array.offset + len(array), bitorder="little")[array.offset :].view(bool)


def present(array: pa.Array) -> np.ndarray:
    """Tell which rows are not null."""
    return _bits(array, 0) if 0 < array.null_count < len(array) else np.full(len(array), not array.null_count)


def true_rows(array: pa.BooleanArray) -> np.ndarray:
    return _bits(array, 1) & present(array) if len(array) else np.empty(0, bool)


def stored_numbers(array: pa.Array) -> np.ndarray:
    """Return the values of an integer, floating or temporal column. Under a null there may be anything."""
    letter = "f" if pa.types.is_floating(array.type) else "u" if pa.types.is_unsigned_integer(array.type) else "i"
    width = array.type.byte_width
    return np.frombuffer(array.buffers()[1] or b"", f"{letter}{width}", len(array), array.offset * width)


def is_list(kind: pa.DataType) -> bool:
    return isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType) and not pa.types.is_map(kind)


def item_counts(lists: pa.Array) -> np.ndarray:
    counts = lists.value_lengths() if hasattr(lists, "value_lengths") else None
    return np.where(present(lists), lists.type.list_size if counts is None else stored_numbers(counts), 0)


def _text_if_valid(value: bytes | None, encoding: str) -> str | bytes | None:
    try:
        return value if value is None else value.decode(encoding)
    except UnicodeError:
        return value


def python_values(column: pa.Array, encoding: str = "utf-8") -> list[Any]:
    """Return a column's values as JSON would give them, without the fields of a struct that are null in a row.

    `encoding` is that of binary values. Those that are not valid in it, and strings that are not, come as bytes.
    """
    if (column := plain_column(column)).null_count == len(column):
        return [None] * len(column)
    if pa.types.is_struct(column.type):
        rows: list[Any] = [{} if each else None for each in present(column).tolist()]
        for field, inner in zip(column.type, column.flatten(), strict=True):
            name, values = field.name, python_values(inner, encoding)
            for index in np.flatnonzero(present(inner)).tolist():
                rows[index][name] = values[index]
        return rows
    if is_list(column.type):
        items, edges = python_values(column.flatten(), encoding), accumulate(item_counts(column).tolist(), initial=0)
        spans = zip(present(column).tolist(), pairwise(edges), strict=True)
        return [items[start:end] if valued else None for valued, (start, end) in spans]
    if column.type in TEXT_TYPES:
        with suppress(UnicodeError):
            if is_text(column):
                return column.to_pylist()
        encoding = "utf-8" if is_text(column) else encoding
        return [_text_if_valid(each, encoding) for each in column.cast(pa.large_binary()).to_pylist()]
    return column.to_pylist(maps_as_pydicts="lossy")
