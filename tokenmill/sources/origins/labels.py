"""Class names in `where`. A card lists a column's names; its files hold either those or their numbers."""

from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from tokenmill.errors import suggest
from tokenmill.recipe.where import Comparison
from tokenmill.sources.comparing.patterns import searched
from tokenmill.sources.rows import ColumnError, Reading, Rows
from tokenmill.sources.units import InputFile


def _by_number(comparison: Comparison, names: list[str]) -> Comparison:
    if comparison.searches:  # minus one is no class, and keeps the list from being empty
        return Comparison(comparison.column, "in", (-1, *np.flatnonzero(searched(comparison, names, {})).tolist()))
    numbers: list[Any] = []
    for value in comparison.values:
        if isinstance(value, str) and value not in names:
            raise ColumnError(f'the card has no class "{value}" in "{comparison.column}". {suggest(value, names)}')
        numbers.append(names.index(value) if isinstance(value, str) else value)
    return replace(comparison, values=tuple(numbers))


def by_class_number(file: InputFile, reading: Reading) -> Reading:
    """With each class name in `where` replaced by its number."""
    if not (classes := file.option("classes")):
        return reading
    where = (_by_number(each, classes[each.column]) if each.column in classes else each for each in reading.where)
    return replace(reading, where=tuple(where))


def with_class_numbers(file: InputFile, rows: Rows) -> Rows:
    """With each class name in the rows replaced by its number. Minus one is a card's word for "no label"."""
    if not (classes := file.option("classes")):
        return rows
    values = dict(rows.values)
    for column in classes.keys() & values.keys():
        numbers = {name: number for number, name in enumerate(classes[column])}
        cells = values[column].to_pylist() if isinstance(values[column], pa.Array) else values[column]
        cells = [numbers.get(cell, cell) if isinstance(cell, str) else cell for cell in cells]
        values[column] = [None if cell in (-1, "-1") else cell for cell in cells]
    return replace(rows, values=values)
