"""Parquet: only the needed columns, of the row groups that start within the unit."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import lru_cache, partial
from threading import Lock

import pyarrow as pa
import pyarrow.parquet as pq

from tokenmill.sources.files import open_stream, unpacked_copy
from tokenmill.sources.formats.columns import Columns
from tokenmill.sources.origins.stored import Ranges, open_bytes
from tokenmill.sources.rows import BATCH_BYTES, BATCH_ROWS, Reading, Rows
from tokenmill.sources.units import InputFile
from tokenmill.storage.location import Location

FIRST_BATCH_ROWS = 8


class _Footer:
    """Fetched once, however many of the file's units ask at the same time."""

    def __init__(self, file: InputFile) -> None:
        self._file, self._lock, self._metadata = file, Lock(), None

    def get(self) -> pq.FileMetaData:
        with self._lock:
            if self._metadata is None:
                with open_bytes(self._file) as stored:
                    metadata = pq.ParquetFile(stored).metadata
                starts = (_extent(metadata.row_group(n).column(0))[0] for n in range(metadata.num_row_groups))
                if not all(0 <= start < self._file.size for start in starts):  # no unit would claim it
                    raise pa.ArrowInvalid("a row group lies outside the file")
                self._metadata = metadata
        return self._metadata


_footer = lru_cache(maxsize=64)(_Footer)


def _extent(chunk: pq.ColumnChunkMetaData) -> tuple[int, int]:
    start = min(chunk.data_page_offset, chunk.dictionary_page_offset or chunk.data_page_offset)
    return start, start + chunk.total_compressed_size


def _is_wrapped(file: InputFile) -> bool:
    """`a.parquet.gzip` is more often pandas's name for a plain file with gzip pages."""
    if not file.compression:
        return False
    with open_bytes(file) as stored:
        return stored.read(4) != b"PAR1"


def read(file: InputFile, start: int, end: int | None, reading: Reading) -> Iterator[Rows]:
    if not _is_wrapped(file):
        local = Location(file.url).is_local
        opener = partial(open_bytes, file)
        yield from _read(
            _footer(file).get(), (lambda _: nullcontext(file.url)) if local else opener, start, end, reading
        )
    elif end != 0:
        with open_stream(file) as stream, unpacked_copy(stream) as copy:
            yield from _read(pq.ParquetFile(copy).metadata, lambda _: nullcontext(copy), start, end, reading)


def _read(
    metadata: pq.FileMetaData,
    opener: Callable[[Ranges], AbstractContextManager[object]],
    start: int,
    end: int | None,
    reading: Reading,
) -> Iterator[Rows]:
    columns = Columns(metadata.schema.to_arrow_schema(), reading)
    leaves = [index for index in range(metadata.num_columns) if metadata.schema.column(index).path in columns.names]
    first_rows, wanted, row = {}, [], 0
    for index in range(metadata.num_row_groups):
        group = metadata.row_group(index)
        if group.num_rows and (end is None or start <= _extent(group.column(0))[0] < end):
            first_rows[index] = row
            wanted += [_extent(group.column(leaf)) for leaf in leaves]
        row += group.num_rows
    if not first_rows:
        return
    with opener(wanted) as stored:
        options = {"buffer_size": 1 << 20, "pre_buffer": False, "page_checksum_verification": True}
        with pq.ParquetFile(stored, metadata=metadata, **options) as parquet:
            yield from _batches(parquet, first_rows, columns)


def _batches(parquet: pq.ParquetFile, first_rows: dict[int, int], columns: Columns) -> Iterator[Rows]:
    """The batch size follows the rows seen so far: the footer does not say how far a dictionary unpacks."""
    size = FIRST_BATCH_ROWS
    for group, row in first_rows.items():
        expected = row + parquet.metadata.row_group(group).num_rows
        for batch in parquet.iter_batches(size, [group], columns.names, use_threads=False):
            size = max(min(BATCH_BYTES * batch.num_rows // (batch.nbytes + 1), 8 * size, BATCH_ROWS), 1)
            parquet.reader.set_batch_size(size)
            yield from columns.rows(batch, row)
            row += batch.num_rows
        if row != expected:
            raise pa.ArrowInvalid(f"row group {group} holds fewer rows than the footer says")


def row_count(file: InputFile) -> int:
    if not _is_wrapped(file):
        return _footer(file).get().num_rows
    with open_stream(file) as stream, unpacked_copy(stream) as copy:
        return pq.ParquetFile(copy).metadata.num_rows
