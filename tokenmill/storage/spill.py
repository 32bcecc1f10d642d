"""Tables with a row for each document, kept on local disk so that memory stays flat."""

import os
import weakref
from tempfile import TemporaryFile
from typing import NamedTuple

import numpy as np

from tokenmill.storage.location import home


class SpilledArray(NamedTuple):
    offset: int
    count: int  # type: ignore[assignment]
    dtype: np.dtype

    def rows(self, start: int, end: int) -> "SpilledArray":
        return SpilledArray(self.offset + start * self.dtype.itemsize, end - start, self.dtype)


class Spill:
    """The file has no name, so nothing is left when the process dies. `/tmp` is often memory, so it is not used."""

    def __init__(self) -> None:
        home().make_folder()
        self.file = TemporaryFile(dir=home().url)  # noqa: SIM115
        self._size = 0
        weakref.finalize(self, self.file.close)  # a layout is a value, and nobody closes it

    def put(self, table: np.ndarray) -> SpilledArray:
        stored = SpilledArray(self._size, len(table), table.dtype)
        self._size += self.file.write(np.ascontiguousarray(table).view(np.uint8).data)
        self.file.flush()
        return stored

    def get(self, stored: SpilledArray, start: int = 0, end: int | None = None) -> np.ndarray:
        size, end = stored.dtype.itemsize, stored.count if end is None else min(end, stored.count)
        return np.frombuffer(
            os.pread(self.file.fileno(), (end - start) * size, stored.offset + start * size), stored.dtype
        )

    def mapped(self, stored: SpilledArray) -> np.ndarray:
        """Map it for one question only, so that its pages do not stay resident."""
        return np.memmap(self.file, stored.dtype, "r", stored.offset, stored.count)

    def get_joined(self, tables: list[SpilledArray]) -> np.ndarray:
        joined = np.empty(sum(each.count for each in tables), tables[0].dtype)
        free = joined.view(np.uint8)
        for each in tables:
            os.preadv(self.file.fileno(), [free[: (size := each.count * each.dtype.itemsize)].data], each.offset)
            free = free[size:]
        return joined

    def close(self) -> None:
        self.file.close()
