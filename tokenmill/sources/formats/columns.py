"""Pick the needed columns out of Arrow data, nested fields included."""

from collections.abc import Collection, Iterable, Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tokenmill.sources.arrays import TEXT_TYPES, is_list, item_counts, present, stored_numbers
from tokenmill.sources.reading import Reading
from tokenmill.sources.rows import BATCH_BYTES, BATCH_ROWS, Rows, beside_columns, beside_names, choose_columns
from tokenmill.sources.where import check_searchable

#: About what Python takes for a struct or a list, apart from its text.
OBJECT_BYTES = 64

Path = tuple[str, ...]


def _leaves(
    fields: Iterable[pa.Field], whole: Collection[str], prefix: Path = ()
) -> Iterator[tuple[Path, pa.DataType]]:
    """Yield the path and type of each leaf column. The structs that `whole` names, in lower case, are not opened."""
    for field in fields:
        if pa.types.is_struct(field.type) and ".".join((*prefix, field.name)).lower() not in whole:
            yield from _leaves(field.type, whole, (*prefix, field.name))
        else:
            yield (
                (*prefix, field.name),
                field.type.value_type if pa.types.is_dictionary(field.type) else field.type,
            )


class Columns:
    def __init__(self, schema: pa.Schema, reading: Reading) -> None:
        whole = [*reading.columns, *beside_names(reading).values()] if reading.templated else []
        leaves = list(_leaves(schema, set(map(str.lower, whole))))
        self._paths = {".".join(path): path for path, _ in leaves}
        text_names = [".".join(path) for path, kind in leaves if kind in TEXT_TYPES or kind == pa.null()]
        self._texts, self._values = choose_columns(reading, [".".join(path) for path, _ in leaves], text_names)
        self._beside = beside_columns(reading, self._paths)
        self.names = list(dict.fromkeys([*self._texts, *self._values.values(), *self._beside.values()]))
        kinds = {".".join(path): kind for path, kind in leaves}
        for each in reading.where:
            if each.searches and not (reading.messages and self._values[each.column] in self._texts):
                check_searchable(each, kinds[self._values[each.column]])
        self.dictionaries = {field.name for field in schema if pa.types.is_dictionary(field.type)}

    def _column(self, batch: pa.RecordBatch, name: str) -> pa.Array:
        top, *inner = self._paths[name]
        return pc.struct_field(batch.column(top), inner) if inner else batch.column(top)

    def rows(self, batch: pa.RecordBatch, first_row: int) -> Iterator[Rows]:
        """Yield rows in slices of bounded size: a dictionary column may stand for far more text than it holds."""
        texts = [self._column(batch, name) for name in self._texts]
        values = {wanted: self._column(batch, name) for wanted, name in self._values.items()}
        beside = {wanted: self._column(batch, name) for wanted, name in self._beside.items()}
        for start, end in _slices([*texts, *values.values(), *beside.values()], batch.num_rows):
            yield Rows(
                np.arange(first_row + start, first_row + end),
                [_plain(text[start:end]) for text in texts],
                {wanted: _plain(column[start:end]) for wanted, column in values.items()},
                beside={wanted: column[start:end] for wanted, column in beside.items()},
            )


def _slices(columns: list[pa.Array], rows: int) -> Iterator[tuple[int, int]]:
    """Cut a batch by its rows' own sizes: their average says nothing where long rows come together."""
    for first in range(0, rows, BATCH_ROWS):
        count = min(BATCH_ROWS, rows - first)
        ends = np.cumsum(sum((_row_bytes(column.slice(first, count)) for column in columns), np.zeros(count, int)))
        start = 0
        while start < count:
            end = int(np.searchsorted(ends, (ends[start - 1] if start else 0) + 2 * BATCH_BYTES, "right"))
            yield first + start, first + (start := max(end, start + 1))


def _row_bytes(column: pa.Array) -> np.ndarray | int:
    if not len(column):
        return 0
    if isinstance(column, pa.ExtensionArray):
        return _row_bytes(column.storage)
    if pa.types.is_struct(column.type):
        return sum(map(_row_bytes, column.flatten()), OBJECT_BYTES)
    if is_list(column.type):
        items = column.flatten()
        ends = np.concatenate([[0], np.cumsum(np.broadcast_to(_row_bytes(items), len(items)) + 8)])
        return np.diff(ends[np.cumsum(item_counts(column))], prepend=0).astype(int) + OBJECT_BYTES
    if pa.types.is_dictionary(column.type):
        if column.type.value_type not in TEXT_TYPES:
            return 0
        lengths = pc.binary_length(column.dictionary.cast(pa.large_binary())).take(column.indices)
        return np.where(present(lengths), stored_numbers(lengths), 0)
    if column.type not in TEXT_TYPES:
        return 0
    if column.type in (pa.string_view(), pa.binary_view()):  # sixteen bytes a row, of which the length comes first
        return np.frombuffer(column.buffers()[1], np.int32, 4 * len(column), 16 * column.offset)[::4].clip(0)
    width = np.dtype(np.int32 if column.type in (pa.string(), pa.binary()) else np.int64)
    return np.diff(np.frombuffer(column.buffers()[1], width, len(column) + 1, width.itemsize * column.offset))


def widest_entry(column: pa.Array) -> int:
    """Return the bytes of the widest entry in the dictionaries of a column and its fields."""
    if pa.types.is_struct(column.type):
        return sum(widest_entry(column.field(index)) for index in range(column.type.num_fields))
    return int(np.max(_row_bytes(column.dictionary), initial=0)) if pa.types.is_dictionary(column.type) else 0


def _plain(column: pa.Array) -> pa.Array:
    return column.dictionary_decode() if pa.types.is_dictionary(column.type) else column
