"""The values of `order_by`, as bytes that sort as the numbers do.

A score is the nearest float64, and then what that float leaves over, in steps of 2^-207 of the gap to the next one.
Together they tell apart any two numbers of 76 digits, the most that Arrow's decimals hold.
"""

import math
from decimal import Decimal
from fractions import Fraction
from typing import Any

import numpy as np
import pyarrow as pa

from tokenmill.sources.arrays import is_text, plain_column, present, stored_numbers, true_rows
from tokenmill.sources.rows import ColumnError
from tokenmill.sources.where import WHOLE_FLOATS, as_typed, floats_of, nanoseconds_in

_REST_BYTES = 26
SCORE = np.dtype(f"S{8 + _REST_BYTES}")
_NO_REST = 1 << (8 * _REST_BYTES - 1)
_SIGN_BIT = np.uint64(1 << 63)


def has_no_score(scores: np.ndarray) -> np.ndarray:
    return scores == b""


def sort_keys(scores: np.ndarray, descending: bool) -> np.ndarray:
    """Return keys that ascend in the wanted order.

    Equal scores have equal keys. Plain numbers, such as lengths, work too.
    """
    if not descending:
        return scores
    if scores.dtype != SCORE:
        return -scores.astype(np.float64)
    return (~np.ascontiguousarray(scores).view(np.uint8)).view(SCORE)


def _of_floats(floats: np.ndarray) -> np.ndarray:
    """Encode each float as a row of bytes that sorts as it does."""
    bits = (floats + 0.0).view(np.uint64)  # -0.0 becomes 0.0
    table = np.zeros((len(floats), SCORE.itemsize), np.uint8)
    table[:, :8] = np.where(bits & _SIGN_BIT, ~bits, bits | _SIGN_BIT).astype(">u8").view(np.uint8).reshape(-1, 8)
    table[:, 8] = 0x80
    table[np.isnan(floats)] = 0
    return table


def exact_scores(floats: np.ndarray) -> np.ndarray:
    return _of_floats(floats).view(SCORE).reshape(-1)


def _of_integers(numbers: np.ndarray) -> np.ndarray:
    floats = numbers.astype(np.float64)
    table = _of_floats(floats)
    if numbers.itemsize == 8:
        high, low = (numbers >> 32).astype(np.float64) * 2.0**32, (numbers & 0xFFFFFFFF).astype(np.float64)
        steps = (high - floats + low) / np.spacing(np.maximum(np.abs(floats), 1)) * 0x8000 + 0x8000
        table[:, 8:10] = steps.astype(">u2").view(np.uint8).reshape(-1, 2)
    return table


def _of_cells(cells: list[Any]) -> np.ndarray:
    floats, _ = floats_of(cells)
    table = _of_floats(floats)
    for index, (cell, near) in enumerate(zip(cells, floats.tolist(), strict=True)):
        if isinstance(cell, float) or not near or not math.isfinite(near):
            continue
        # A small float stands for its shortest spelling, so that 0.1 ties with 0.1 from a file of another format.
        exact, origin = as_typed(cell), as_typed(near) if abs(near) < WHOLE_FLOATS else Decimal(near)
        if exact != origin:
            gaps = (Fraction(exact) - Fraction(origin)) / Fraction(math.ulp(near))
            steps = min(math.floor(gaps * _NO_REST) + _NO_REST, 2 * _NO_REST - 1)
            table[index, 8:] = np.frombuffer(steps.to_bytes(_REST_BYTES), np.uint8)
    return table


def _of_arrow(column: pa.Array, name: str) -> np.ndarray:
    kind = column.type
    if pa.types.is_floating(kind):
        return _of_floats(stored_numbers(column).astype(np.float64))
    if pa.types.is_boolean(kind):
        return _of_integers(true_rows(column))
    if pa.types.is_integer(kind):
        return _of_integers(stored_numbers(column))
    if pa.types.is_temporal(kind) and not pa.types.is_interval(kind):  # in one unit, since files may differ
        steps, step = stored_numbers(column).astype(np.int64), nanoseconds_in(kind)
        if np.abs(steps.astype(np.float64)).max(initial=0) * step < 9e18:
            return _of_integers(steps * step)
        return _of_cells([each * step for each in steps.tolist()])
    if is_text(column) or pa.types.is_decimal(kind) or pa.types.is_null(kind):
        return _of_cells(column.to_pylist())
    if kind in (pa.binary(), pa.large_binary()):
        return _of_cells([each and each.decode(errors="replace") for each in column.to_pylist()])
    raise ColumnError(f'has {kind} values in "{name}", and order_by needs numbers.')


def scores_of(column: Any, name: str) -> np.ndarray:
    if isinstance(column, list):
        table = _of_cells(column)
    else:
        column = plain_column(column)
        table = _of_arrow(column, name)
        table[~present(column)] = 0
    return table.view(SCORE).reshape(-1)
