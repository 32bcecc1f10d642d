"""Apply `where` comparisons to a batch's columns, with Arrow's kernels."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tokenmill.recipe.where import Comparison, Value
from tokenmill.sources.rows import ColumnError

_KERNELS = {
    "<": "less",
    "<=": "less_equal",
    ">": "greater",
    ">=": "greater_equal",
    "in": "equal",
    "not in": "equal",
}


def _number(value: Any) -> float:
    if isinstance(value, bool):
        raise ValueError(value)
    return float(value)


def _truth(value: Any) -> bool:
    return {"true": True, "false": False, "1": True, "0": False}[str(value).lower()]


def _word(value: Any) -> bytes:
    return value.encode(errors="surrogatepass")


def typed(column: Any, name: str, like: Value, bad: dict[int, str]) -> pa.Array:
    """A column that can be compared with `like`. Values of another kind become null, and bad rows."""
    if isinstance(column, pa.Array):
        if column.type not in (pa.string(), pa.large_string(), pa.string_view()):
            return column
        if isinstance(like, str):
            return column.cast(pa.large_string())
        column = column.to_pylist()
    convert: Callable[[Any], Any]
    if isinstance(like, bool):
        convert, kind, noun = _truth, pa.bool_(), "true or false"
    elif isinstance(like, str):
        convert, kind, noun = _word, pa.large_binary(), "text"
    else:
        convert, kind, noun = _number, pa.float64(), "a number"
    values = []
    for index, value in enumerate(column):
        try:
            values.append(None if value is None else convert(value))
        except (ValueError, TypeError, KeyError, AttributeError, OverflowError):
            values.append(None)
            bad.setdefault(index, f"its {name}, {repr(value)[:40]}, is not {noun}. Fix the value or the recipe")
    return pa.array(values, kind)


def _literal(value: Value, kind: pa.DataType) -> pa.Scalar:
    """In the column's own type where that matters: as float32, 0.7 is below the float64 0.7."""
    if pa.types.is_timestamp(kind) and isinstance(value, str) and kind.tz:
        return pa.scalar(value).cast(pa.timestamp(kind.unit)).cast(kind)
    if isinstance(value, str) or pa.types.is_floating(kind):
        return pa.scalar(value).cast(kind, safe=isinstance(value, str))
    return pa.scalar(value)


def passes(comparison: Comparison, column: Any, bad: dict[int, str]) -> np.ndarray:
    """Which rows pass. A row with no value passes no comparison."""
    column = typed(column, comparison.column, comparison.values[0], bad)
    if column.null_count == len(column):
        return np.zeros(len(column), bool)
    try:
        result = None
        for value in comparison.values:
            outcome = pc.call_function(_KERNELS[comparison.operator], [column, _literal(value, column.type)])
            result = outcome if result is None else pc.or_(result, outcome)
    except (pa.ArrowNotImplementedError, pa.ArrowInvalid):
        raise ColumnError(
            f'has {column.type} values in "{comparison.column}", which cannot be compared with '
            f"{comparison.values[0]!r}. Change where."
        ) from None
    result = pc.invert(result) if comparison.operator == "not in" else result
    return pc.fill_null(result, False).to_numpy(zero_copy_only=False)


def scores(column: Any, name: str) -> np.ndarray:
    """A column as float64; NaN where a row has no number."""
    column = typed(column, name, 0.0, {})
    try:
        column = column.cast(pa.date64()) if pa.types.is_date32(column.type) else column
        column = column.cast(pa.int64()) if pa.types.is_temporal(column.type) else column
        return column.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
    except (pa.ArrowNotImplementedError, pa.ArrowInvalid):
        raise ColumnError(f'has {column.type} values in "{name}", and order_by needs numbers.') from None
