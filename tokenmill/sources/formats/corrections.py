"""Where a release took wrong rows from a file."""

from collections.abc import Iterator

from tokenmill.recipe.where import Comparison, SpelledNumber, number_in
from tokenmill.sources.reading import Reading
from tokenmill.sources.units import InputFile

#: The formats whose numbers have no type of their own.
_UNTYPED = ("jsonl", "json", "csv", "tsv")


def _comparison_corrections(comparison: Comparison, typed_columns: bool) -> Iterator[str]:
    """A comparison with a small whole number was right in any column, and one with a short fraction in JSON."""
    whole = 2**24 if typed_columns else 2**53  # a column may be of float32
    for value in comparison.values:
        if isinstance(value, bool) or (type(value) is str and (not typed_columns or number_in(value) is None)):
            continue
        if comparison.operator == "not in":
            yield "NaN is no value"
        if isinstance(value, SpelledNumber):  # the key could not tell it from the same word in quotes
            yield f"{comparison.column} {comparison.operator} the number {value}"
        elif isinstance(value, str) or abs(value) >= whole or (typed_columns and isinstance(value, float)):
            yield "exact numbers"


def row_corrections(file: InputFile, reading: Reading) -> list[str]:
    found = [
        name
        for each in reading.where
        if not each.searches
        for name in _comparison_corrections(each, file.format not in _UNTYPED)
    ]
    if file.format in ("csv", "tsv"):
        found.append("header and quotes")
    if file.format == "json":
        found.append("several objects on a line")
    return found
