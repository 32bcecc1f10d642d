"""The numbers in a column, whatever holds them."""

import math
from decimal import Decimal, InvalidOperation
from typing import Any

import numpy as np
import pyarrow as pa

#: Below this, a float64 holds every whole number.
WHOLE_FLOATS = 2**53
_NANOSECONDS = {"s": 10**9, "ms": 10**6, "us": 10**3, "ns": 1}


def plain_column(column: pa.Array) -> pa.Array:
    if isinstance(column, pa.ExtensionArray):
        return column.storage
    return column.dictionary_decode() if pa.types.is_dictionary(column.type) else column


def is_text(column: pa.Array) -> bool:
    return column.type in (pa.string(), pa.large_string(), pa.string_view())


def nanoseconds_in(kind: pa.DataType) -> int:
    """In one step of a temporal type."""
    if pa.types.is_date32(kind):
        return 86_400 * 10**9
    return _NANOSECONDS["ms" if pa.types.is_date64(kind) else kind.unit]


def as_typed(number: int | float | Decimal | str) -> int | Decimal:
    """A float counts as its shortest spelling."""
    if isinstance(number, int | Decimal):
        return number
    try:
        return Decimal(str(number).strip())
    except InvalidOperation:  # an exponent of twenty digits
        return Decimal(float(number))


def floats_of(cells: list[Any]) -> tuple[np.ndarray, list[int]]:
    """The nearest floats, NaN where there is none; and the cells that hold something other than a number."""
    floats, others = [], []
    for index, cell in enumerate(cells):
        try:
            floats.append(math.nan if cell is None else float("" if isinstance(cell, bool) else cell))
        except (ValueError, TypeError, OverflowError):
            floats.append(math.nan)
            others.append(index)
    return np.array(floats, np.float64), others
