"""Read `SPLIT.docs.parquet` a row group at a time."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from tokenmill.errors import TokenmillError
from tokenmill.format.files import BuildFiles
from tokenmill.format.splits import INDEX_BLOCK
from tokenmill.storage.pinned import PinnedFile


class _Seekable(io.RawIOBase):
    def __init__(self, file: PinnedFile) -> None:
        self._file, self._position = file, 0

    def readable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = (0, self._position, self._file.size)[whence] + offset
        return self._position

    def read(self, size: int = -1) -> bytes:
        start = min(self._position, self._file.size)
        self._position = self._file.size if size < 0 else min(start + size, self._file.size)
        return self._file.read(start, self._position).tobytes()


class Provenance:
    def __init__(self, build: BuildFiles, split: str, columns: list[str] | None = None) -> None:
        self._columns, self._last = columns, (-1, pa.Table.from_arrays([]))
        self._file = build.file(f"{split}.docs.parquet")
        with self._reading():
            self._parquet = pq.ParquetFile(_Seekable(self._file), pre_buffer=False)
        metadata = self._parquet.metadata
        self._edges = np.cumsum([0, *(metadata.row_group(i).num_rows for i in range(metadata.num_row_groups))])

    def __len__(self) -> int:
        return int(self._edges[-1])

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except (pa.ArrowException, OSError) as error:
            raise TokenmillError(f"{self._file.url} is damaged ({error}). Run `tokenmill verify`.") from None

    def _group(self, group: int) -> pa.Table:
        if (last := self._last)[0] != group:
            with self._reading():
                self._last = last = group, self._parquet.read_row_group(group, self._columns, use_threads=False)
        return last[1]

    def origins(self, documents: list[int]) -> dict[int, dict[str, Any]]:
        """Look up the source, file, row and byte of each of a few documents."""
        wanted = np.unique(np.array(documents, np.int64))
        groups = np.searchsorted(self._edges, wanted, side="right") - 1
        found: dict[int, dict[str, Any]] = {}
        for group in np.unique(groups).tolist():
            chosen = wanted[groups == group]
            rows = self._group(group).take(chosen - self._edges[group]).to_pylist()
            found.update(zip(chosen.tolist(), rows, strict=True))
        return found

    def batches(self, start: int, end: int) -> Iterator[pa.RecordBatch]:
        """Yield the rows of documents `start` to `end`."""
        while start < end:
            group = int(np.searchsorted(self._edges, start, side="right")) - 1
            table = self._group(group).slice(start - self._edges[group], end - start)
            yield from table.to_batches(INDEX_BLOCK)
            start += len(table)
