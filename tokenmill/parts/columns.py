"""Columns: a value for each document of a part, cached beside it and read back by name."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Executor, Future
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa
import xxhash

from tokenmill.concurrency import result_of
from tokenmill.digest import cache_key
from tokenmill.parts.cache import INDEX_BYTES, OF_TOKENS, DamagedPart, Index, PartCache, Receipt
from tokenmill.parts.job import Part
from tokenmill.sources.documents import Documents
from tokenmill.sources.rows import Reading
from tokenmill.tables.hashing import HASH
from tokenmill.tokenizer.utf8 import text_buffer

#: Above this mean size, copying documents costs more than slicing them one by one.
_COPIED_BYTES = 512


def identities(tokens: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Of documents that lie end to end, BOS and EOS included, in the tokenizer's own dtype."""
    offsets = np.append(0, np.cumsum(lengths, dtype=np.int64)) * tokens.itemsize
    if tokens.nbytes > _COPIED_BYTES * len(lengths):
        edges = offsets.tolist()
        documents = list(map(tokens.view(np.uint8).data.__getitem__, map(slice, edges, edges[1:])))
    else:
        buffers = [None, pa.py_buffer(offsets), pa.py_buffer(tokens)]
        documents = pa.Array.from_buffers(pa.large_binary(), len(lengths), buffers).to_pylist()
    return np.frombuffer(b"".join(map(xxhash.xxh3_128_digest, documents)), HASH)


def text_hashes(texts: pa.LargeBinaryArray) -> np.ndarray:
    data, offsets = text_buffer(texts)
    return identities(data, np.diff(offsets))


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


#: From a remote cache, each source may have this much on its way.
AHEAD_BYTES = 4 << 20
AHEAD_PARTS = 16


def columns_in_turn(
    cache: PartCache, parts: Sequence[Part], columns: Sequence[AnyColumn], lookups: Executor
) -> Iterator[NamedColumns]:
    """Raises DamagedPart when an index or a column has gone."""

    def read(part: Part) -> NamedColumns:
        found = cached_columns(cache, part.receipt, columns)
        if any(column.name not in found for column in columns):
            raise DamagedPart(part.receipt.key)
        return found

    width = INDEX_BYTES + sum(column.dtype.itemsize for column in columns)
    coming: dict[int, Future[NamedColumns]] = {}
    for number, part in enumerate(parts):
        size = 0
        for later, each in enumerate(
            () if cache.root.is_local else parts[number + 1 : number + AHEAD_PARTS], number + 1
        ):
            if (size := size + width * each.receipt.documents) > AHEAD_BYTES:
                break
            if later not in coming:
                coming[later] = lookups.submit(read, each)
        yield result_of(coming.pop(number)) if number in coming else read(part)
