"""Evaluate a source's `where` on a batch of rows.

Arrow's kernels compare and search the texts. Numbers are compared here: Arrow would widen a float32, so that its 0.7
fails `>= 0.7`, and refuses an integer above 2^53 beside a fraction. Cells of JSON and CSV may also be of mixed types.
"""

import datetime
import math
from collections.abc import Callable
from contextlib import suppress
from decimal import Decimal, InvalidOperation
from fractions import Fraction
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tokenmill.errors import TokenmillError
from tokenmill.recipe.where import Comparison, Number, SpelledNumber, Value, number_in
from tokenmill.sources.arrays import (
    TEXT_TYPES,
    is_list,
    is_text,
    plain_column,
    present,
    python_values,
    stored_numbers,
    true_rows,
)
from tokenmill.sources.rows import ColumnError
from tokenmill.tokenizer.utf8 import binary_array

#: Below this, a float64 holds every whole number.
WHOLE_FLOATS = 2**53
_NANOSECONDS = {"s": 10**9, "ms": 10**6, "us": 10**3, "ns": 1}


def nanoseconds_in(kind: pa.DataType) -> int:
    """Return the nanoseconds in one step of a temporal type."""
    if pa.types.is_date32(kind):
        return 86_400 * 10**9
    return _NANOSECONDS["ms" if pa.types.is_date64(kind) else kind.unit]


def as_typed(number: int | float | Decimal | str) -> int | Decimal:
    """Convert a number exactly. A float counts as its shortest spelling."""
    if isinstance(number, int | Decimal):
        return number
    try:
        return Decimal(str(number).strip())
    except InvalidOperation:  # an exponent of twenty digits
        return Decimal(float(number))


def floats_of(cells: list[Any]) -> tuple[np.ndarray, list[int]]:
    """Convert cells to floats, with NaN where there is none, and list those that hold something other than a number."""
    floats, others = [], []
    for index, cell in enumerate(cells):
        try:
            floats.append(math.nan if cell is None else float("" if isinstance(cell, bool) else cell))
        except (ValueError, TypeError, OverflowError):
            floats.append(math.nan)
            others.append(index)
    return np.array(floats, np.float64), others


def _pattern(comparison: Comparison, whole: bool = False) -> str:
    """Write a search as a pattern. RE2 finds a plain word several times as fast as Arrow's own search does."""
    (text,) = map(str, comparison.values)
    if comparison.operator.endswith("matches"):
        return text
    literal = "".join(each if each.isalnum() else f"\\x{{{ord(each):x}}}" for each in text)
    return rf"\A{literal}\z" if whole else literal


def _found(texts: pa.Array, pattern: str) -> np.ndarray:
    """Search the texts as strings, so that a dot is a character and not a byte."""
    return true_rows(pc.match_substring_regex(texts.cast(pa.large_binary()).view(pa.large_string()), pattern))


def check_pattern(comparison: Comparison) -> None:
    try:
        _found(binary_array([b""]), _pattern(comparison))
    except (pa.ArrowInvalid, UnicodeError) as error:
        why = str(error).removeprefix("Invalid regular expression: ")
        raise TokenmillError(
            f'where: the pattern "{comparison.values[0]}" is not valid: {why}. Patterns are RE2, which has no '
            "look-around and no back-references. To find the text as it is typed, use contains."
        ) from None


def check_searchable(comparison: Comparison, kind: pa.DataType) -> None:
    items = kind.value_type if is_list(kind) else kind
    items = items.value_type if pa.types.is_dictionary(items) else getattr(items, "storage_type", items)
    if items not in TEXT_TYPES and items != pa.null() and not (is_list(kind) and pa.types.is_integer(items)):
        raise ColumnError(
            f'has {kind} values in "{comparison.column}", and {comparison.operator} needs text, or a list of texts. '
            "Compare it with ==, in, < or >."
        )


def _item(value: Any) -> bytes | None:
    return str(value).encode(errors="replace") if type(value) in (str, int) else None


def _in_cells(cells: list[Any], comparison: Comparison, bad: dict[int, str]) -> tuple[np.ndarray, np.ndarray]:
    valued, met = np.zeros(len(cells), bool), np.zeros(len(cells), bool)
    texts: dict[int, list[Any]] = {}
    lists: dict[int, list[Any]] = {}
    for index, cell in enumerate(cells):
        if isinstance(cell, str):
            texts[index] = [_item(cell)]
        elif isinstance(cell, list) and None not in (items := [_item(each) for each in cell if each is not None]):
            lists[index] = items
        elif cell is not None and cell == cell:  # pandas writes NaN for no value
            why = f"its {comparison.column}, {repr(cell)[:40]}, is not text or a list of texts"
            bad.setdefault(index, f"{why}. Fix the value or the recipe")
    for rows, whole in ((texts, False), (lists, True)):
        valued[list(rows)] = True
        owners = np.repeat(np.array(list(rows), int), np.array(list(map(len, rows.values())), int))
        met[owners[_found(binary_array(list(chain.from_iterable(rows.values()))), _pattern(comparison, whole))]] = True
    return valued, met


def searched(comparison: Comparison, column: Any, bad: dict[int, str]) -> np.ndarray:
    """Tell which rows pass a search. A list contains what equals one of its items, and matches if one of them does."""
    if isinstance(column, pa.Array) and column.type in TEXT_TYPES:
        valued, met = present(column), _found(column, _pattern(comparison))
    else:
        valued, met = _in_cells(column if isinstance(column, list) else python_values(column), comparison, bad)
    return valued & (~met if comparison.operator.startswith("not") else met)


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
    """Compare integers with an exact value. NumPy does that exactly for a Python integer of any size."""
    if math.isinf(exact):
        return np.full(len(numbers), _sign(0, exact), np.int8)
    return (numbers > math.floor(exact)).view(np.int8) - (numbers < math.ceil(exact)).view(np.int8)


def _float_signs(numbers: np.ndarray, value: Number) -> np.ndarray:
    """Compare floats with a value, rounded to the column's type first: as float32, 0.7 is below the float64 0.7."""
    with np.errstate(over="ignore"):
        near = numbers.dtype.type(float(value))
    signs = (numbers > near).view(np.int8) - (numbers < near).view(np.int8)
    if isinstance(value, int) or not near or np.isinf(near):
        signs[numbers == near] = _sign(float(near), value)
    return signs


def _instant(text: Value, kind: pa.DataType) -> Fraction:
    """Parse a time in the column's unit. With no offset of its own, a time is in UTC."""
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
    """Prepare a comparison of Python's values. One of another kind than the comparison's makes a bad row."""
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
    """Tell which rows pass. A row with no value, or NaN, passes no comparison. `typed` is that of `Rows`."""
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
