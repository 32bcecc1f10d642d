"""What a column is, and how a part's columns are read back by name."""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import numpy as np

from tokenmill.parts.cache import Index, PartCache, Receipt
from tokenmill.parts.columns.identity import IdentityColumn
from tokenmill.sources.documents import Documents
from tokenmill.sources.rows import Reading

#: A part's columns by name. Its index always gives "hash", "place", "length" and "file".
NamedColumns = Mapping[str, np.ndarray]


class Column(Protocol):
    """A value for each document, made from the rows by the worker that holds the unit. It is sent to workers."""

    @property
    def name(self) -> str: ...

    @property
    def dtype(self) -> np.dtype[Any]: ...

    @property
    def key(self) -> str:
        """Covers everything that changes the values, but for the part itself."""

    def reading(self, reading: Reading) -> Reading:
        """With any field of the rows that `values` needs."""

    def values(self, documents: Documents) -> np.ndarray: ...


AnyColumn = Column | IdentityColumn


def named(index: Index) -> dict[str, np.ndarray]:
    return {"hash": index.hashes, "place": index.places, "length": index.lengths, "file": index.files}


def cached_columns(cache: PartCache, receipt: Receipt, columns: Sequence[AnyColumn]) -> dict[str, np.ndarray]:
    """The part's index, and those of `columns` that are there. Raises DamagedPart."""
    found = named(cache.index(receipt))
    for column in columns:
        if (data := cache.column(receipt, column.key)) is not None:
            found[column.name] = np.frombuffer(data, column.dtype)
    return found
