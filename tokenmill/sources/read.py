"""Read a unit as batches of documents."""

from collections.abc import Generator, Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from importlib import import_module
from itertools import accumulate, chain, groupby, islice
from typing import Any, NamedTuple, cast

import numpy as np
import pyarrow as pa

from tokenmill.concurrency import Threads, check_stop, ordered_map
from tokenmill.errors import TokenmillError, suggest
from tokenmill.inputs.archives import members
from tokenmill.inputs.files import MisnamedFile
from tokenmill.inputs.folders import path_values
from tokenmill.inputs.stored import check_unchanged
from tokenmill.inputs.units import ARCHIVES, InputFile, Unit
from tokenmill.recipe.where import Comparison
from tokenmill.sources.arrays import python_values
from tokenmill.sources.chats import chat_fault, exchange_hint
from tokenmill.sources.documents import BAD_ROWS_LISTED, Documents, Tally, documents_of
from tokenmill.sources.faults import FileColumnError, blamed_on
from tokenmill.sources.reading import Reading
from tokenmill.sources.rows import BATCH_BYTES, BATCH_ROWS, ColumnError, Rows
from tokenmill.sources.where import check_pattern, searched
from tokenmill.storage.location import Location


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
    """Return the reading with each class name in `where` replaced by its number."""
    if not (classes := file.option("classes")):
        return reading
    where = (_by_number(each, classes[each.column]) if each.column in classes else each for each in reading.where)
    return replace(reading, where=tuple(where))


def with_class_numbers(file: InputFile, rows: Rows) -> Rows:
    """Return the rows with each class name in the rows replaced by its number.

    Minus one is a card's word for "no label".
    """
    if not (classes := file.option("classes")):
        return rows
    values = dict(rows.values)
    for column in classes.keys() & values.keys():
        numbers = {name: number for number, name in enumerate(classes[column])}
        cells = values[column].to_pylist() if isinstance(values[column], pa.Array) else values[column]
        cells = [numbers.get(cell, cell) if isinstance(cell, str) else cell for cell in cells]
        values[column] = [None if cell in (-1, "-1") else cell for cell in cells]
    return replace(rows, values=values)


_MODULES = {"json": "json_array", "csv": "delimited", "tsv": "delimited", "datasets": "streamed"}
SMALL_FILES_AT_ONCE = 16
HEAD_ROWS = 1000


class PlainRows(NamedTuple):
    """Rows that are only strings, which can be converted with other files' rows."""

    file: int
    rows: Rows


def _with_path_values(reader: Any, file: InputFile, start: int, end: int | None, reading: Reading) -> Iterator[Rows]:
    """Let a file's path stand in for the columns that it lacks."""
    batches = reader.read(file, start, end, reading)
    constants = path_values(file, reading.values)
    try:
        first = list(islice(batches, 1))
    except ColumnError:
        pass
    else:
        yield from chain(first, batches)
        return
    where = tuple(each for each in reading.where if each.column not in constants)
    fields = tuple(each for each in reading.fields if each not in constants)
    own = replace(reading, where=where, fields=fields, score=None if reading.score in constants else reading.score)
    for rows in reader.read(file, start, end, own):
        if rows.values or not own.values:  # rows with no field at all have no values
            count = len(rows.places)
            added = {name: [value] * count for name, value in constants.items()}
            rows = replace(rows, values=rows.values | added)
        yield rows


def rows_of(file: InputFile, start: int, end: int | None, reading: Reading) -> Generator[Rows, None, None]:
    """Yield a file's rows as its format's reader gives them.

    Those of an archive are its members' rows, one member after another.
    """
    if file.format in ARCHIVES:
        for _, member in members(file, head_only=end == 0):
            if member:
                with blamed_on(member, reading):
                    yield from rows_of(member, 0, end, reading)
                if end == 0:
                    return
        return
    reader = import_module(f"tokenmill.sources.formats.{_MODULES.get(file.format, file.format)}")
    if reading.values and path_values(file, reading.values):
        yield from _with_path_values(reader, file, start, end, reading)
    else:
        yield from reader.read(file, start, end, reading)


def _batches(
    file: InputFile, number: int, unit: Unit, reading: Reading, plain_too: bool = False
) -> Iterator[Documents | PlainRows]:
    """Yield a file's documents in batches.

    Without `plain_too`, rows that are only strings are left for the caller to convert.
    """
    with blamed_on(file, reading):
        reading = by_class_number(file, reading)
        for rows in rows_of(file, unit.start, unit.end, reading):
            check_stop()
            plain = not (rows.values or rows.noted or rows.own or rows.texts[1:]) and isinstance(rows.texts[0], list)
            if plain and not (plain_too or reading.is_chat or reading.as_items or reading.shape):
                yield PlainRows(number, rows)
            else:
                yield documents_of(with_class_numbers(file, rows), np.full(len(rows.places), number), reading)


def _file_batches(unit: Unit, index: int, reading: Reading, plain_too: bool) -> Iterator[Documents | PlainRows]:
    with _with_chat_hints(file := unit.files[index], reading):
        yield from _batches(file, index, unit, reading, plain_too)
    with blamed_on(file, reading):
        check_unchanged(file)


def _group_batches(unit: Unit, reading: Reading) -> Iterator[Documents | PlainRows]:
    """Yield the batches of a unit of small files.

    Remote files are fetched side by side. Only their first batches are held: one may unpack to anything.
    """

    def begin(index: int) -> Iterator[Documents | PlainRows]:
        batches = _file_batches(unit, index, reading, plain_too=False)
        return chain(list(islice(batches, 2)), batches)

    if Location(unit.files[0].url).is_local:
        yield from chain.from_iterable(map(begin, range(len(unit.files))))
        return
    with Threads(SMALL_FILES_AT_ONCE) as threads:
        yield from chain.from_iterable(ordered_map(threads, begin, range(len(unit.files)), SMALL_FILES_AT_ONCE))


def _together(batches: list[Any], reading: Reading) -> Documents:
    """Convert small files' rows as one batch, since a batch's fixed cost is several times that of reading one."""
    converted: list[Documents] = []
    for done, run in groupby(batches, lambda batch: isinstance(batch, Documents)):
        if done:
            converted += run
            continue
        files, rows = zip(*run, strict=True)
        counts = [len(each.places) for each in rows]
        bad = {
            at + n: why for at, each in zip(accumulate([0, *counts]), rows, strict=False) for n, why in each.bad.items()
        }
        merged = Rows(
            np.concatenate([each.places for each in rows]), [[t for each in rows for t in each.texts[0]]], bad=bad
        )
        converted.append(documents_of(merged, np.repeat(files, counts), reading))
    return Documents.joined(converted)


def _merged(batches: Iterable[Documents | PlainRows], reading: Reading) -> Iterator[Documents]:
    held: list[Documents | PlainRows] = []
    size = count = 0
    for batch in batches:
        held.append(batch)
        if isinstance(batch, Documents):
            size, count = size + batch.text_bytes, count + len(batch) + 1
        else:
            size += sum(len(text) for text in batch.rows.texts[0] if isinstance(text, str | bytes))
            count += len(batch.rows.places)
        if size >= BATCH_BYTES or count >= BATCH_ROWS:
            yield _together(held, reading)
            held, size, count = [], 0, 0
    if held:
        yield _together(held, reading)


def _archive_documents(unit: Unit, reading: Reading) -> Iterator[Documents]:
    (archive,) = unit.files
    names: dict[int, str] = {}  # of the members whose rows are held

    def batches() -> Iterator[Documents | PlainRows]:
        unlisted = BAD_ROWS_LISTED
        for number, (path, member) in enumerate(members(archive, head_only=False)):
            if member:
                for batch in _batches(member, number, unit, reading):
                    names[number] = path
                    yield batch
            elif (unlisted := unlisted - 1) >= 0:
                yield replace(Documents.none(), tally=Tally(left_out=[f"{archive.name}/{path}"]))

    with blamed_on(archive, reading):
        for documents in _merged(batches(), reading):
            yield replace(documents, members=names.copy())
            names.clear()
        check_unchanged(archive)


def head_of(file: InputFile, reading: Reading) -> dict[str, list[Any]]:
    """Return every column of the first rows. Of `reading`, only how the file is written counts."""
    survey = Reading(encoding=reading.encoding, quotes=reading.quotes, field=reading.field, every_column=True)
    with blamed_on(file, survey), closing(rows_of(file, 0, None, survey)) as batches:
        values = next((rows.values for rows in islice(batches, 4) if rows.values), {})
        heads = {name: column[:HEAD_ROWS] for name, column in values.items()}
        return {name: each if isinstance(each, list) else python_values(each) for name, each in heads.items()}


@contextmanager
def _with_chat_hints(file: InputFile, reading: Reading) -> Iterator[None]:
    """Add a hint to a missing column's error, where the file holds conversations in place of text."""
    try:
        yield
    except FileColumnError as error:
        head = {}
        with suppress(TokenmillError):
            head = head_of(file, reading) if error.lacks_text and not reading.prompt else {}
        if fault := chat_fault(head, reading):
            raise FileColumnError(f"{file.name} {fault}") from None
        raise FileColumnError(f"{error}{exchange_hint(head)}") from None


def read_unit(unit: Unit, reading: Reading) -> Generator[Documents, None, None]:
    """Yield the unit's documents in file order. Where one batch ends and the next begins is not fixed."""
    if unit.files[0].format in ARCHIVES:
        with _with_chat_hints(unit.files[0], reading):
            yield from _archive_documents(unit, reading)
    elif len(unit.files) == 1:
        yield from cast(Iterator[Documents], _file_batches(unit, 0, reading, plain_too=True))
    else:
        yield from _merged(_group_batches(unit, reading), reading)


def check_columns(file: InputFile, reading: Reading) -> None:
    """Raise if the file's head lacks a column, or is another kind of file, or a pattern is bad. Other faults wait."""
    for comparison in reading.where:
        if comparison.searches:
            check_pattern(comparison)
    try:
        with (
            _with_chat_hints(file, reading),
            blamed_on(file, reading),
            closing(rows_of(file, 0, 0, by_class_number(file, reading))) as batches,
        ):
            next(batches, None)
    except (ColumnError, MisnamedFile):
        raise
    except TokenmillError:
        pass
