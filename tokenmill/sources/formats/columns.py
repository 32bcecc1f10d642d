"""Pick the needed columns out of Arrow data, nested fields included."""

from collections.abc import Iterable, Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tokenmill.sources.rows import BATCH_BYTES, BATCH_ROWS, Reading, Rows, choose_columns

_TEXT_TYPES = {
    pa.string(),
    pa.large_string(),
    pa.string_view(),
    pa.binary(),
    pa.large_binary(),
    pa.binary_view(),
}

Path = tuple[str, ...]


def _leaves(fields: Iterable[pa.Field], prefix: Path = ()) -> Iterator[tuple[Path, pa.DataType]]:
    for field in fields:
        if pa.types.is_struct(field.type):
            yield from _leaves(field.type, (*prefix, field.name))
        else:
            yield (
                (*prefix, field.name),
                field.type.value_type if pa.types.is_dictionary(field.type) else field.type,
            )


class Columns:
    def __init__(self, schema: pa.Schema, reading: Reading) -> None:
        leaves = list(_leaves(schema))
        self._paths = {".".join(path): path for path, _ in leaves}
        text_names = [".".join(path) for path, kind in leaves if kind in _TEXT_TYPES or kind == pa.null()]
        self._texts, self._values = choose_columns(reading, [".".join(path) for path, _ in leaves], text_names)
        self.names = list(dict.fromkeys([*self._texts, *self._values.values()]))

    def _column(self, batch: pa.RecordBatch, name: str) -> pa.Array:
        top, *inner = self._paths[name]
        return pc.struct_field(batch.column(top), inner) if inner else batch.column(top)

    def rows(self, batch: pa.RecordBatch, first_row: int) -> Iterator[Rows]:
        """In slices of bounded size: a dictionary column may stand for far more text than it holds."""
        texts = [self._column(batch, name) for name in self._texts]
        values = {wanted: self._column(batch, name) for wanted, name in self._values.items()}
        widest = sum(map(_bytes_per_row, texts))
        step = min(max(int(2 * BATCH_BYTES / widest), 1), BATCH_ROWS)
        for start in range(0, batch.num_rows, step):
            places = np.arange(first_row + start, first_row + min(start + step, batch.num_rows))
            yield Rows(
                places,
                [_plain(text.slice(start, step)) for text in texts],
                {wanted: _plain(column.slice(start, step)) for wanted, column in values.items()},
            )


def _bytes_per_row(column: pa.Array) -> float:
    if pa.types.is_dictionary(column.type):
        return pc.max(pc.binary_length(column.dictionary.cast(pa.large_binary()))).as_py() or 1
    return column.nbytes / max(len(column), 1) + 1


def _plain(column: pa.Array) -> pa.Array:
    return column.dictionary_decode() if pa.types.is_dictionary(column.type) else column
