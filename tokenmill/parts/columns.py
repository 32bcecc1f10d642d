"""Columns: a value for each document of a part, cached beside it and read back by name."""

import json
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa

from tokenmill.digest import cache_key
from tokenmill.parts.cache import OF_TOKENS, Index, PartCache, Receipt
from tokenmill.plan.uses import Uses, changed
from tokenmill.sources.documents import Documents
from tokenmill.sources.reading import Reading
from tokenmill.tables.hashing import HASH
from tokenmill.tokenizer.utf8 import run_hashes, text_buffer


def identities(tokens: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Hash the tokens of documents that lie end to end, BOS and EOS included, in the tokenizer's own dtype."""
    offsets = np.append(0, np.cumsum(lengths, dtype=np.int64)) * tokens.itemsize
    return np.frombuffer(run_hashes(tokens.view(np.uint8), offsets), HASH)


def text_hashes(texts: pa.LargeBinaryArray) -> np.ndarray:
    return np.frombuffer(run_hashes(*text_buffer(texts)), HASH)


@dataclass(frozen=True)
class IdentityColumn:
    name = "identity"
    dtype = HASH
    libraries = ()
    key = "hash" + OF_TOKENS


#: A part's columns by name. Its index always gives "hash", "origin", "place", "length", "file" and "size".
NamedColumns = Mapping[str, np.ndarray]


class Column(ABC):
    """A value for each document, made from the rows by the worker that holds the unit.

    A subclass is a frozen dataclass, which is sent to workers. Its fields and `libraries` make its key.
    """

    name: ClassVar[str]
    dtype: ClassVar[np.dtype[Any]]
    libraries: ClassVar[tuple[str, ...]] = ()  # those whose version may change the values

    @cached_property
    def key(self) -> str:
        return cache_key(self)

    def reading(self, reading: Reading) -> Reading:
        """Add any field of the rows that `values` needs."""
        return reading

    def uses(self) -> Uses | None:
        """Return what the user's code has read to make the values, if the column runs any."""
        return None

    @abstractmethod
    def values(self, documents: Documents) -> np.ndarray: ...


AnyColumn = Column | IdentityColumn


def reading_for(reading: Reading, columns: Sequence[Column]) -> Reading:
    for column in columns:
        reading = column.reading(reading)
    return reading


def named(index: Index) -> dict[str, np.ndarray]:
    return dict(zip(("hash", "origin", "place", "length", "file", "size"), index, strict=True))


def write_column(cache: PartCache, receipt: Receipt, column: Column, values: np.ndarray) -> None:
    cache.write_column(receipt, column.key, values.tobytes())
    if (uses := column.uses()) is not None:
        cache.write_column(receipt, f"uses of {column.key}", json.dumps(uses).encode())


def stored_uses(cache: PartCache, receipt: Receipt, column: AnyColumn) -> Uses:
    """Return what the user's code read to make a column. A record that is gone counts as a change."""
    if not isinstance(column, Column) or column.uses() is None:
        return {}
    return json.loads(cache.column(receipt, f"uses of {column.key}") or '{"working folder": ""}')


def cached_columns(cache: PartCache, receipt: Receipt, columns: Sequence[AnyColumn]) -> dict[str, np.ndarray]:
    """Return the part's index, and those of `columns` that are there and up to date. Raises DamagedPart."""
    found = named(cache.index(receipt))
    for column in columns:
        data = cache.column(receipt, column.key)
        if data is not None and not changed(stored_uses(cache, receipt, column)):
            found[column.name] = np.frombuffer(data, column.dtype)
    return found
