"""Apply `where` comparisons to a batch's columns. Numbers and times compare exactly."""

import datetime
import math
from collections.abc import Callable
from contextlib import suppress
from decimal import Decimal
from fractions import Fraction
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tokenmill.recipe.where import Comparison, Number, SpelledNumber, Value, number_in
from tokenmill.sources.arrays import present, stored_numbers, true_rows
from tokenmill.sources.comparing.numbers import WHOLE_FLOATS, as_typed, floats_of, is_text, nanoseconds_in, plain_column
from tokenmill.sources.comparing.patterns import searched
from tokenmill.sources.rows import ColumnError
from tokenmill.tokenizer.utf8 import binary_array

_KERNELS = {"<": "less", "<=": "less_equal", ">": "greater", ">=": "greater_equal"}
#: The signs of (a row's value - the recipe's) with which the row passes.
_SIGNS = {"<": np.less, "<=": np.less_equal, ">": np.greater, ">=": np.greater_equal}
_TRUTHS = {"true": True, "false": False, "1": True, "0": False}

#: The rows that have a value, and what tells the rows that meet one of the recipe's values.
Test = tuple[np.ndarray, Callable[[Any], np.ndarray]]


def _sign(left: Any, right: Any) -> int:
    return int(left > right) - int(left < right)


def _number(value: Value) -> Number:
    if isinstance(value, SpelledNumber):
        return value.number
    if isinstance(value, bool):
        raise ValueError(value)
    if isinstance(value, str):
        return float(value) if (number := number_in(value)) is None else number
    return value


def _whole_signs(numbers: np.ndarray, exact: Fraction | Decimal | int) -> np.ndarray:
    """NumPy compares with a Python integer of any size exactly."""
    if math.isinf(exact):
        return np.full(len(numbers), _sign(0, exact), np.int8)
    return (numbers > math.floor(exact)).view(np.int8) - (numbers < math.ceil(exact)).view(np.int8)


def _float_signs(numbers: np.ndarray, value: Number) -> np.ndarray:
    """A fraction stands for the column's nearest value: as float32, 0.7 is below the float64 0.7."""
    with np.errstate(over="ignore"):
        near = numbers.dtype.type(float(value))
    signs = (numbers > near).view(np.int8) - (numbers < near).view(np.int8)
    if isinstance(value, int) or not near or np.isinf(near):
        signs[numbers == near] = _sign(float(near), value)
    return signs


def _instant(text: Value, kind: pa.DataType) -> Fraction:
    """In the column's unit. With no offset of its own, a time is in UTC."""
    if not isinstance(text, str) or pa.types.is_duration(kind):
        raise ValueError(text)
    if pa.types.is_time(kind):
        since = datetime.datetime.combine(datetime.date.min, datetime.time.fromisoformat(text)) - datetime.datetime.min
        return Fraction(since // datetime.timedelta.resolution * 1000, nanoseconds_in(kind))
    spelled = binary_array([text.encode()]).view(pa.large_string())
    for unit in ("s", "us", "ns"):  # the finest reaches only from 1677 to 2262
        for zone in (None, "UTC") if getattr(kind, "tz", None) else (None,):
            with suppress(pa.ArrowInvalid):
                parsed = spelled.cast(pa.timestamp(unit, zone))
                return Fraction(int(stored_numbers(parsed)[0]) * nanoseconds_in(parsed.type), nanoseconds_in(kind))
    raise ValueError(text)


def _arrow_test(column: pa.Array, operator: str) -> Test:
    kind, valued, meets = column.type, present(column), _SIGNS.get(operator, np.equal)
    if pa.types.is_integer(kind):
        return valued, lambda value: meets(_whole_signs(stored_numbers(column), as_typed(_number(value))), 0)
    if pa.types.is_floating(kind):
        numbers = stored_numbers(column)
        return valued & ~np.isnan(numbers), lambda value: meets(_float_signs(numbers, _number(value)), 0)
    if pa.types.is_temporal(kind):
        return valued, lambda value: meets(_whole_signs(stored_numbers(column), _instant(value, kind)), 0)
    if pa.types.is_decimal(kind):
        decimals = np.array([each or 0 for each in column.to_pylist()], object)
        return valued, lambda value: meets(decimals, np.array(as_typed(_number(value)), object))
    if pa.types.is_boolean(kind):

        def truths(value: Value) -> np.ndarray:
            return meets(true_rows(column), value if isinstance(value, bool) else _TRUTHS[value.lower()])  # type: ignore[union-attr]

        return valued, truths
    words = column.cast(pa.large_binary())

    def test(value: str) -> np.ndarray:
        if isinstance(value, SpelledNumber) and operator in _SIGNS:
            raise ValueError(value)
        word = binary_array([value.encode(errors="surrogatepass")])[0]
        return true_rows(pc.call_function(_KERNELS.get(operator, "equal"), [words, word]))

    return valued, test


def _complain(bad: dict[int, str], index: int, name: str, value: Any, noun: str) -> None:
    bad.setdefault(index, f"its {name}, {repr(value)[:40]}, is not {noun}. Fix the value or the recipe")


def _number_test(cells: list[Any], comparison: Comparison, typed: bool, bad: dict[int, str]) -> Test:
    floats, others = floats_of(cells)
    valued, meets = ~np.isnan(floats), _SIGNS.get(comparison.operator, np.equal)
    may_be_words = comparison.operator not in _SIGNS and any(isinstance(each, str) for each in comparison.values)
    words = {index: cells[index] for index in others if may_be_words and isinstance(cells[index], str)}
    valued[list(words)] = True
    for index in others:
        if index not in words:
            _complain(bad, index, comparison.column, cells[index], "a number")

    def test(value: Value) -> np.ndarray:
        number = _number(value)
        signs, near = _float_signs(floats, number), float(number)
        # Floats tell all but the values that round to the same one.
        if typed or isinstance(number, Decimal) or abs(near) >= WHOLE_FLOATS:
            for index in np.flatnonzero(floats == near).tolist():
                if not isinstance(cells[index], float):
                    signs[index] = _sign(as_typed(cells[index]), as_typed(number))
        met = meets(signs, 0)
        met[list(words)] = [word == value for word in words.values()]
        return met

    return valued, test


def _python_test(cells: list[Any], comparison: Comparison, typed: bool, bad: dict[int, str]) -> Test:
    """Values of another kind than the comparison's make bad rows."""
    like = comparison.values[0]
    if type(like) not in (bool, str):
        return _number_test(cells, comparison, typed, bad)
    converted: list[Any]
    if isinstance(like, bool):
        converted = [_TRUTHS.get(str(cell).lower()) for cell in cells]
    else:
        converted = [cell.encode(errors="surrogatepass") if isinstance(cell, str) else None for cell in cells]
    valued = np.array([each is not None for each in converted], bool)
    for index in np.flatnonzero(~valued).tolist():
        if cells[index] is not None and cells[index] == cells[index]:  # pandas writes NaN for no value
            _complain(bad, index, comparison.column, cells[index], "true or false" if type(like) is bool else "text")
    if isinstance(like, bool):
        return valued, lambda value: _SIGNS.get(comparison.operator, np.equal)(np.array(converted, bool), value)
    return valued, _arrow_test(binary_array([each or b"" for each in converted]), comparison.operator)[1]


def passes(comparison: Comparison, column: Any, bad: dict[int, str], typed: bool = False) -> np.ndarray:
    """Which rows pass. A row with no value, or NaN, passes no comparison. `typed` is that of `Rows`."""
    if isinstance(column, pa.Array):
        column = plain_column(column)
    if comparison.searches:
        return searched(comparison, column, bad)
    if isinstance(column, pa.Array):
        if column.null_count == len(column):
            return np.zeros(len(column), bool)
        if is_text(column) and type(comparison.values[0]) is not str:
            column = column.to_pylist()
    if isinstance(column, list):
        valued, test = _python_test(column, comparison, typed, bad)
        met = np.logical_or.reduce([test(value) for value in comparison.values])
    else:
        try:
            valued, test = _arrow_test(column, comparison.operator)
            met = np.logical_or.reduce([test(value) for value in comparison.values])
        except (pa.ArrowNotImplementedError, ValueError, TypeError, KeyError, AttributeError, ArithmeticError):
            raise ColumnError(
                f'has {column.type} values in "{comparison.column}", which cannot be compared with '
                f"{comparison.values[0]!r}. Change where."
            ) from None
    return valued & (~met if comparison.operator == "not in" else met)
