"""Columns: a value for each document of a part, cached beside it and read back by name."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa

from tokenmill.digest import cache_key
from tokenmill.parts.cache import OF_TOKENS, Index, PartCache, Receipt
from tokenmill.sources.documents import Documents
from tokenmill.sources.rows import Reading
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


#: A part's columns by name. Its index always gives "hash", "origin", "place", "length" and "file".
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

    @abstractmethod
    def values(self, documents: Documents) -> np.ndarray: ...


AnyColumn = Column | IdentityColumn


def named(index: Index) -> dict[str, np.ndarray]:
    return dict(zip(("hash", "origin", "place", "length", "file"), index, strict=True))


def cached_columns(cache: PartCache, receipt: Receipt, columns: Sequence[AnyColumn]) -> dict[str, np.ndarray]:
    """The part's index, and those of `columns` that are there. Raises DamagedPart."""
    found = named(cache.index(receipt))
    for column in columns:
        if (data := cache.column(receipt, column.key)) is not None:
            found[column.name] = np.frombuffer(data, column.dtype)
    return found
