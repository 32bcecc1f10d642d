"""`contains` and `matches` in `where`. Arrow's RE2 takes linear time, whatever the pattern."""

from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tokenmill.errors import TokenmillError
from tokenmill.recipe.where import Comparison
from tokenmill.sources.arrays import TEXT_TYPES, is_list, present, python_values, true_rows
from tokenmill.sources.rows import ColumnError
from tokenmill.tokenizer.utf8 import binary_array


def _pattern(comparison: Comparison, whole: bool = False) -> str:
    """RE2 finds a plain word several times as fast as Arrow's own search does."""
    (text,) = map(str, comparison.values)
    if comparison.operator.endswith("matches"):
        return text
    literal = "".join(each if each.isalnum() else f"\\x{{{ord(each):x}}}" for each in text)
    return rf"\A{literal}\z" if whole else literal


def _found(texts: pa.Array, pattern: str) -> np.ndarray:
    """As strings, so that a dot is a character and not a byte."""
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
    """Which rows pass. A list contains what equals one of its items, and matches if one of them does."""
    if isinstance(column, pa.Array) and column.type in TEXT_TYPES:
        valued, met = present(column), _found(column, _pattern(comparison))
    else:
        valued, met = _in_cells(column if isinstance(column, list) else python_values(column), comparison, bad)
    return valued & (~met if comparison.operator.startswith("not") else met)
