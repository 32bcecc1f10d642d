"""Parquet: only the needed columns, of the row groups that start within the unit."""

import io
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import lru_cache, partial
from threading import Lock
from typing import IO, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from tokenmill.inputs.files import HEAD_BYTES, OpenMember, open_stream, stored_head, unpacked_copy
from tokenmill.inputs.stored import Ranges, open_bytes
from tokenmill.inputs.units import InputFile
from tokenmill.sources.formats.columns import Columns, widest_entry
from tokenmill.sources.reading import Reading
from tokenmill.sources.rows import BATCH_BYTES, BATCH_ROWS, Rows
from tokenmill.storage.location import Location

MAGIC = b"PAR1"
FIRST_STEP_ROWS = 8
#: Arrow decodes a count of rows, whatever their size. So rows that may be of any length are decoded in small steps,
#: of about this many bytes going by their row group's average, and of no more rows than this.
STEP_BYTES = 512 << 10
STEP_ROWS = 128
#: Where a row group has more rows than this and its pages are small, a look at its dictionaries allows long steps.
MANY_ROWS = 1 << 14
SMALL_PAGES_BYTES = 64 << 20


class _Footer:
    """A Parquet file's footer, fetched once however many of its units ask at the same time."""

    def __init__(self, file: InputFile) -> None:
        self._file, self._lock, self._metadata = file, Lock(), None

    def get(self) -> pq.FileMetaData:
        with self._lock:
            if self._metadata is None:
                with open_bytes(self._file) as stored:
                    metadata = _metadata(self._file, stored)
                    size = stored.seek(0, io.SEEK_END)  # a server may not have told it
                starts = (_extent(metadata.row_group(n).column(0))[0] for n in range(metadata.num_row_groups))
                if not all(0 <= start < size for start in starts):  # no unit would claim it
                    raise pa.ArrowInvalid("a row group lies outside the file")
                self._metadata = metadata
        return self._metadata


_footer = lru_cache(maxsize=64)(_Footer)


def _metadata(file: InputFile, stored: IO[bytes]) -> pq.FileMetaData:
    if file.size <= HEAD_BYTES:
        stored_head(file, stored)
    metadata = pq.ParquetFile(stored).metadata
    if _follows_another_file(metadata, stored):
        raise pa.ArrowInvalid("it is several Parquet files joined, of which only one footer can be found")
    return metadata


def _follows_another_file(metadata: pq.FileMetaData, stored: IO[bytes]) -> bool:
    """Detect files that `cat` has joined.

    The last one's footer can fit the first one's pages, and then nothing fails.
    """
    last = metadata.row_group(metadata.num_row_groups - 1) if metadata.num_row_groups else None
    end = max((_extent(last.column(n))[1] for n in range(last.num_columns)), default=0) if last else 0
    spare = stored.seek(0, io.SEEK_END) - 8 - metadata.serialized_size - end  # indexes, or else the earlier files
    if spare <= max(end // 4, len(MAGIC)):
        return False
    start = stored.seek(max(spare - (1 << 20), 0))
    return 2 * MAGIC in stored.read(spare + 2 * len(MAGIC) - start)


def _extent(chunk: pq.ColumnChunkMetaData) -> tuple[int, int]:
    start = min(chunk.data_page_offset, chunk.dictionary_page_offset or chunk.data_page_offset)
    return start, start + chunk.total_compressed_size


def _is_wrapped(file: InputFile) -> bool:
    """Tell whether the whole file is compressed.

    `a.parquet.gzip` is more often pandas's name for a plain file with gzip pages.
    """
    if not file.compression:
        return False
    with file.open() if isinstance(file, OpenMember) else open_bytes(file) as stored:
        return stored.read(len(MAGIC)) != MAGIC


def read(file: InputFile, start: int, end: int | None, reading: Reading) -> Iterator[Rows]:
    if _is_wrapped(file):
        if end != 0:
            with open_stream(file) as stream, unpacked_copy(stream, MAGIC) as copy:
                yield from _read(_metadata(file, copy), lambda _: nullcontext(copy), start, end, reading)
    elif isinstance(file, OpenMember):
        if end != 0 or file.size <= BATCH_BYTES:  # its footer may lie behind all of it
            yield from _read(_metadata(file, file.open()), lambda _: nullcontext(file.open()), start, end, reading)
    else:
        local = Location(file.url).is_local
        opener = partial(open_bytes, file)
        yield from _read(
            _footer(file).get(), (lambda _: nullcontext(file.url)) if local else opener, start, end, reading
        )


def _first_rows(metadata: pq.FileMetaData, start: int, end: int | None) -> dict[int, int]:
    """Return the first row of each row group that starts within the range."""
    first_rows, row = {}, 0
    for index in range(metadata.num_row_groups):
        group = metadata.row_group(index)
        if group.num_rows and (end is None or start <= _extent(group.column(0))[0] < end):
            first_rows[index] = row
        row += group.num_rows
    return first_rows


class RowGroupExtent(NamedTuple):
    first_row: int
    size: int
    text_bytes: int  # of the columns that are read, uncompressed


def _leaves(metadata: pq.FileMetaData, columns: Columns) -> list[int]:
    within = tuple(f"{name}." for name in columns.names)
    return [n for n in range(metadata.num_columns) if f"{metadata.schema.column(n).path}.".startswith(within)]


def row_groups_extent(file: InputFile, start: int, end: int | None, reading: Reading) -> RowGroupExtent | None:
    """Measure the row groups of a range. Return None if the footer lies inside a codec."""
    if _is_wrapped(file):
        return None
    metadata = _footer(file).get()
    first_rows = _first_rows(metadata, start, end)
    leaves = _leaves(
        metadata, Columns(metadata.schema.to_arrow_schema(), replace(reading, where=(), score=None, fields=()))
    )
    groups = [metadata.row_group(index) for index in first_rows]
    size = sum(group.column(n).total_compressed_size for group in groups for n in range(group.num_columns))
    text_bytes = sum(group.column(leaf).total_uncompressed_size for group in groups for leaf in leaves)
    return RowGroupExtent(min(first_rows.values(), default=0), size, text_bytes)


def _read(
    metadata: pq.FileMetaData,
    opener: Callable[[Ranges], AbstractContextManager[object]],
    start: int,
    end: int | None,
    reading: Reading,
) -> Iterator[Rows]:
    columns = Columns(metadata.schema.to_arrow_schema(), reading)
    leaves = _leaves(metadata, columns)
    in_lists = any(metadata.schema.column(leaf).max_repetition_level for leaf in leaves)
    first_rows = _first_rows(metadata, start, end)
    wanted = [_extent(metadata.row_group(group).column(leaf)) for group in first_rows for leaf in leaves]
    if not first_rows:
        return
    with opener(wanted) as stored:
        options = {"buffer_size": 1 << 20, "pre_buffer": False, "page_checksum_verification": True}
        opened = partial(pq.ParquetFile, stored, metadata=metadata, **options)
        with opened() as parquet:
            step = FIRST_STEP_ROWS
            for group, row in first_rows.items():
                expected = row + metadata.row_group(group).num_rows
                most = _longest_step(opened, metadata.row_group(group), group, leaves, columns.dictionaries, in_lists)
                for batch in _batches(parquet, group, columns.names, min(step, most), most):
                    yield from columns.rows(batch, row)
                    row, step = row + batch.num_rows, _step_after(batch)
                if row != expected:
                    raise pa.ArrowInvalid(f"row group {group} holds fewer rows than the footer says")


def _longest_step(
    opened: Callable[..., pq.ParquetFile],
    group: pq.RowGroupMetaData,
    index: int,
    leaves: list[int],
    packed: set[str],
    in_lists: bool,
) -> int:
    """Find how many rows are safe to decode at once. The footer does not say how far a dictionary unpacks."""
    chunks = [group.column(leaf) for leaf in leaves]
    size = sum(chunk.total_uncompressed_size for chunk in chunks)
    if packed and all(c.path_in_schema in packed for c in chunks if c.physical_type == "BYTE_ARRAY"):
        # These come as dictionaries, which unpack nothing, and of which every step makes a copy.
        return min(max(SMALL_PAGES_BYTES * group.num_rows // (size + 1), 1), BATCH_ROWS)
    by_prefix = any("DELTA_BYTE_ARRAY" in chunk.encodings for chunk in chunks)  # each row may repeat the last
    if group.num_rows <= MANY_ROWS or size > SMALL_PAGES_BYTES or by_prefix or in_lists:
        return min(max(STEP_BYTES * group.num_rows // (size + 1), 1), STEP_ROWS)
    widest = 1
    if names := [c.path_in_schema for c in chunks if c.physical_type == "BYTE_ARRAY" and _has_dictionary(c)]:
        first = next(opened(read_dictionary=names).iter_batches(1, [index], names, use_threads=False), None)
        widest += sum(map(widest_entry, first.columns if first else []))
    return min(max(SMALL_PAGES_BYTES // widest, 1), BATCH_ROWS)


def _has_dictionary(chunk: pq.ColumnChunkMetaData) -> bool:
    return any(encoding.endswith("DICTIONARY") for encoding in chunk.encodings)


def _step_after(batch: pa.RecordBatch) -> int:
    size = sum(each.get_total_buffer_size() for each in batch.columns if not isinstance(each, pa.DictionaryArray))
    return max(min(BATCH_BYTES * batch.num_rows // (size + 1), 8 * batch.num_rows), 1)


def _batches(parquet: pq.ParquetFile, group: int, names: list[str], first: int, most: int) -> Iterator[pa.RecordBatch]:
    """Yield a row group in batches.

    Their rows follow the sizes seen so far, up to `most`, and small ones are joined.
    """
    held: list[pa.RecordBatch] = []
    size = count = 0
    for batch in parquet.iter_batches(first, [group], names, use_threads=False):
        if batch.num_rows < most or batch.get_total_buffer_size() > BATCH_BYTES:
            parquet.reader.set_batch_size(min(_step_after(batch), most))
        held.append(batch)
        size, count = size + batch.get_total_buffer_size(), count + batch.num_rows
        if size >= 0.9 * BATCH_BYTES or count >= 0.9 * BATCH_ROWS:
            yield pa.concat_batches(held) if len(held) > 1 else batch
            held, size, count = [], 0, 0
    if held:
        yield pa.concat_batches(held) if len(held) > 1 else held[0]


def row_count(file: InputFile) -> int:
    if not _is_wrapped(file):
        return _footer(file).get().num_rows
    with open_stream(file) as stream, unpacked_copy(stream, MAGIC) as copy:
        return pq.ParquetFile(copy).metadata.num_rows
