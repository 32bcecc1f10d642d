"""Say where a bad row is, and stop when the recipe allows no more of them."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from tokenmill.errors import TokenmillError
from tokenmill.recipe.model import Input
from tokenmill.sources.files import count_lines
from tokenmill.sources.units import InputFile, Unit


def describe_places(places: Sequence[tuple[InputFile, int]]) -> list[str]:
    """Rows count from 0, as in `trace`; an editor counts lines from 1. Each file is read at most once."""
    rows: dict[tuple[InputFile, int], int] = {}
    for file in {file for file, place in places if place < 0}:
        starts = sorted({~place for each, place in places if each == file and place < 0})
        with suppress(OSError, TokenmillError):
            rows |= {(file, ~byte): row for byte, row in zip(starts, count_lines(file, starts), strict=True)}

    def describe(file: InputFile, place: int) -> str:
        if (row := rows.get((file, place), place)) < 0:
            return f"{file.name}, byte {~place}"
        return f"{file.name}, line {row + 1} (row {row})" if file.format == "jsonl" else f"{file.name}, row {row}"

    return [describe(file, place) for file, place in places]


def check_bad_rows(
    unit: Unit, newest: Sequence[Sequence[Any]], count: int, given: Input, members: Mapping[int, str] | None = None
) -> None:
    """`count` is how many the source has had, with the `newest`. `members` are those of their part or batch."""
    if not newest or (given.on_bad_row == "skip" and count <= given.max_bad_rows):
        return
    file, place, why = newest[0]
    row = f"{describe_places([(unit.file(file, members or {}), place)])[0]}: {why}"
    if given.on_bad_row == "stop":
        raise TokenmillError(f"{row}. To pass over such rows, set on_bad_row: skip.")
    raise TokenmillError(
        f"more bad rows than max_bad_rows ({given.max_bad_rows:,}). Fix them or raise it. One is {row}."
    )
