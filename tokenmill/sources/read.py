"""Read a unit as batches of documents, and say which file is at fault when that fails."""

import lzma
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager
from importlib import import_module

import pyarrow as pa

from tokenmill.concurrency import Stopped, Threads, check_stop, ordered_map
from tokenmill.errors import TokenmillError, TransientError
from tokenmill.sources.documents import Documents, documents_of
from tokenmill.sources.files import check_unchanged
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


def _file_documents(unit: Unit, index: int, reading: Reading) -> Iterator[Documents]:
    file = unit.files[index]
    with _blamed_on(file, reading):
        for rows in _rows(file, unit.start, unit.end, reading):
            check_stop()
            yield documents_of(rows, index, reading)
        check_unchanged(file)


def _group_documents(unit: Unit, reading: Reading) -> Iterator[Documents]:
    """Remote small files are fetched side by side. Only their first batches are held: one may unpack to anything."""
    if Location(unit.files[0].url).is_local:
        for index in range(len(unit.files)):
            yield from _file_documents(unit, index, reading)
        return

    def begin(index: int) -> tuple[list[Documents], Iterator[Documents]]:
        batches = _file_documents(unit, index, reading)
        return [batch for _, batch in zip(range(2), batches, strict=False)], batches

    with Threads(SMALL_FILES_AT_ONCE) as threads:
        for first, rest in ordered_map(threads, begin, range(len(unit.files)), SMALL_FILES_AT_ONCE):
            yield from first
            yield from rest


def read_unit(unit: Unit, reading: Reading) -> Generator[Documents, None, None]:
    """The unit's documents in file order. Where one batch ends and the next begins is not fixed."""
    if len(unit.files) == 1:
        yield from _file_documents(unit, 0, reading)
        return
    held: list[Documents] = []
    size = count = 0
    for batch in _group_documents(unit, reading):
        held.append(batch)
        size, count = size + batch.text_bytes, count + len(batch) + 1
        if size >= BATCH_BYTES or count >= BATCH_ROWS:
            yield Documents.joined(held)
            held, size, count = [], 0, 0
    if held:
        yield Documents.joined(held)


def check_columns(file: InputFile, reading: Reading) -> None:
    """Raise ColumnError if the file's head lacks a column. Other faults are left for the build to meet."""
    try:
        with _blamed_on(file, reading), closing(_rows(file, 0, 0, reading)) as batches:  # type: ignore[type-var]
            next(batches, None)
    except ColumnError:
        raise
    except TokenmillError:
        pass
