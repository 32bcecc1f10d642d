"""Read a unit as batches of documents, and say which file is at fault when that fails."""

import lzma
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager
from importlib import import_module
from itertools import accumulate, chain, groupby, islice
from typing import Any, cast

import numpy as np
import pyarrow as pa

from tokenmill.concurrency import Stopped, Threads, check_stop, ordered_map
from tokenmill.errors import TokenmillError, TransientError
from tokenmill.sources.documents import Documents, documents_of
from tokenmill.sources.origins.stored import check_unchanged
from tokenmill.sources.rows import BATCH_BYTES, BATCH_ROWS, ColumnError, Reading, Rows, undecodable
from tokenmill.sources.units import InputFile, Unit
from tokenmill.storage.location import Location
from tokenmill.storage.retry import describe, http_status, is_transient

_MODULES = {"json": "json_array", "csv": "delimited", "tsv": "delimited", "datasets": "streamed"}
SMALL_FILES_AT_ONCE = 16


def _rows(file: InputFile, start: int, end: int | None, reading: Reading) -> Iterator[Rows]:
    reader = import_module(f"tokenmill.sources.formats.{_MODULES.get(file.format, file.format)}")
    return reader.read(file, start, end, reading)


@contextmanager
def _blamed_on(file: InputFile, reading: Reading) -> Iterator[None]:
    try:
        yield
    except ColumnError as error:
        hint = " To read each file whole, as one document, set format: text." if file.format == "json" else ""
        raise ColumnError(f"{file.name} {error}{hint}") from None
    except (TokenmillError, Stopped):
        raise
    except OverflowError as error:
        raise TokenmillError(f"{file.name}: {error}.") from None
    except UnicodeError:
        raise TokenmillError(f"{file.name}: {undecodable(reading.encoding)}.") from None
    except Exception as error:
        if is_transient(error):
            raise TransientError(f"reading {file.name}: {describe(error)}. Run the build again.") from None
        if http_status(error) in (401, 403) or isinstance(error, PermissionError):
            raise TokenmillError(
                f"{file.name}: access denied ({describe(error)}). Check the file's permissions, and the "
                "credentials in the environment (HF_TOKEN, AWS_ACCESS_KEY_ID)."
            ) from None
        if not http_status(error) and not isinstance(
            error, OSError | EOFError | ValueError | lzma.LZMAError | pa.ArrowException
        ):
            raise
        check_unchanged(file)
        raise TokenmillError(
            f"{file.name} is truncated, damaged or not {file.format}: {describe(error)}. "
            "Get the file again, leave it out, or set format."
        ) from None


def _file_batches(unit: Unit, index: int, reading: Reading, plain_too: bool) -> Iterator[Documents | tuple[int, Rows]]:
    """Without `plain_too`, rows that are only strings are left for the caller to convert with other files' rows."""
    file = unit.files[index]
    with _blamed_on(file, reading):
        for rows in _rows(file, unit.start, unit.end, reading):
            check_stop()
            plain = not rows.values and len(rows.texts) == 1 and isinstance(rows.texts[0], list)
            yield (
                (index, rows)
                if plain and not plain_too
                else documents_of(rows, np.full(len(rows.places), index), reading)
            )
        check_unchanged(file)


def _group_batches(unit: Unit, reading: Reading) -> Iterator[Documents | tuple[int, Rows]]:
    """Remote files are fetched side by side. Only their first batches are held: one may unpack to anything."""

    def begin(index: int) -> Iterator[Documents | tuple[int, Rows]]:
        batches = _file_batches(unit, index, reading, plain_too=False)
        return chain(list(islice(batches, 2)), batches)

    if Location(unit.files[0].url).is_local:
        yield from chain.from_iterable(map(begin, range(len(unit.files))))
        return
    with Threads(SMALL_FILES_AT_ONCE) as threads:
        yield from chain.from_iterable(ordered_map(threads, begin, range(len(unit.files)), SMALL_FILES_AT_ONCE))


def _together(batches: list[Any], reading: Reading) -> Documents:
    """Converting a batch has a fixed cost that is several times that of reading a small file."""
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


def read_unit(unit: Unit, reading: Reading) -> Generator[Documents, None, None]:
    """The unit's documents in file order. Where one batch ends and the next begins is not fixed."""
    if len(unit.files) == 1:
        yield from cast(Iterator[Documents], _file_batches(unit, 0, reading, plain_too=True))
        return
    held: list[Documents | tuple[int, Rows]] = []
    size = count = 0
    for batch in _group_batches(unit, reading):
        held.append(batch)
        if isinstance(batch, Documents):
            size, count = size + batch.text_bytes, count + len(batch) + 1
        else:
            size += sum(len(text) for text in batch[1].texts[0] if isinstance(text, str | bytes))
            count += len(batch[1].places)
        if size >= BATCH_BYTES or count >= BATCH_ROWS:
            yield _together(held, reading)
            held, size, count = [], 0, 0
    if held:
        yield _together(held, reading)


def check_columns(file: InputFile, reading: Reading) -> None:
    """Raise ColumnError if the file's head lacks a column. Other faults are left for the build to meet."""
    try:
        with _blamed_on(file, reading), closing(_rows(file, 0, 0, reading)) as batches:  # type: ignore[type-var]
            next(batches, None)
    except ColumnError:
        raise
    except TokenmillError:
        pass
