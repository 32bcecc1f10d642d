"""Each document's source, from the first column of `SPLIT.docs.parquet`, with NumPy alone.

A training machine need not have pyarrow, and no other file of a build says this. Only what the builder writes is
read: a dictionary page and data pages of either version, under Snappy, with no nulls. The numbers that index a
struct below are the field ids of the Parquet format's Thrift definition.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from tokenmill.errors import TokenmillError
from tokenmill.format.arrays import each_file
from tokenmill.format.files import BuildFiles
from tokenmill.storage.pinned.folder import Array

_SNAPPY, _DATA_PAGE, _DICTIONARY_PAGE, _RLE_DICTIONARY = 1, 0, 2, 8
_SCATTERED = 1 << 62  # as a spread: nothing near a column is worth caching


class _Bytes:
    def __init__(self, data: bytes) -> None:
        self._data, self._at = data, 0

    def __bool__(self) -> bool:
        return self._at < len(self._data)

    def take(self, size: int) -> bytes:
        self._at += size
        if size < 0 or self._at > len(self._data):
            raise ValueError("it ends too soon")
        return self._data[self._at - size : self._at]

    def number(self, size: int = 1) -> int:
        return int.from_bytes(self.take(size), "little")

    def varint(self) -> int:
        value = shift = 0
        while (byte := self.number()) & 128:
            value, shift = value | (byte & 127) << shift, shift + 7
        return value | byte << shift

    def thrift(self, kind: int = 12) -> Any:
        """A value in Thrift's compact protocol. A struct is a dict by field id."""
        if kind in (4, 5, 6):
            return (zigzag := self.varint()) >> 1 ^ -(zigzag & 1)
        if kind in (3, 7, 8):
            return self.take(self.varint() if kind == 8 else 8 if kind == 7 else 1)
        if kind == 9:
            size, inner = divmod(self.number(), 16)
            return [self.thrift(inner) for _ in range(self.varint() if size == 15 else size)]
        if kind != 12:
            raise ValueError(f"it holds Thrift's type {kind}")
        fields, id = {}, 0
        while head := self.number():
            id = id + (head >> 4) if head >> 4 else self.thrift(4)
            fields[id] = head & 15 == 1 if head & 15 in (1, 2) else self.thrift(head & 15)
        return fields


def _unsnappy(data: _Bytes) -> _Bytes:
    size, made = data.varint(), bytearray()
    while data:
        high, kind = divmod(data.number(), 4)
        if kind == 0:
            made += data.take(1 + (high if high < 60 else data.number(high - 59)))
            continue
        if kind == 1:
            length, back = 4 + (high & 7), (high >> 3) * 256 + data.number()
        else:
            length, back = 1 + high, data.number(2 if kind == 2 else 4)
        if not 0 < back <= len(made):
            raise ValueError("a page copies from before its start")
        made += (made[len(made) - back : len(made) - back + length] * -(-length // back))[:length]
    if len(made) != size:
        raise ValueError("a page has the wrong size")
    return _Bytes(bytes(made))


def _values(header: dict[int, Any], page: _Bytes) -> tuple[int, int, _Bytes]:
    """A data page's count of rows, its encoding, and what follows its definition levels."""
    if header[1] == _DATA_PAGE:
        page = _unsnappy(page)
        page.take(page.number(4))
        return header[5][1], header[5][2], page
    second = header[8]
    page.take(second[5] + second[6])
    return second[1], second[4], _unsnappy(page) if second.get(7, True) else page


def _indices(page: _Bytes, count: int) -> Array:
    """A data page's indices into the dictionary: runs of one value, and runs of values packed `width` bits each."""
    width, packed, values, lengths, have = page.number(), [], [], [], 0
    while have < count:
        size, is_packed = divmod(page.varint(), 2)
        packed.append(page.take(size * width * is_packed))
        values.append(-1 if is_packed else page.number(-(-width // 8)))
        lengths.append(min(8 * size if is_packed else size, count - have))
        have += lengths[-1]
    indices = np.repeat(np.array(values, np.int32), lengths)
    wanted = np.flatnonzero(indices < 0)
    bits = np.unpackbits(np.frombuffer(b"".join(packed), np.uint8), count=len(wanted) * width, bitorder="little")
    indices[wanted] = sum(bits[bit::width].astype(np.int32) << bit for bit in range(width))
    return indices


class DocumentSources:
    """A row group is read when first needed, and then kept, at a byte a document."""

    def __init__(self, build: BuildFiles, split: str, names: Sequence[str]) -> None:
        self._file = file = build.file(f"{split}.docs.parquet")
        self._numbers = {name.encode(errors="backslashreplace"): number for number, name in enumerate(names)}
        self._dtype = np.min_scalar_type(len(names))
        self._groups: dict[int, Array] = {}
        with self._reading():
            end = file.size - 8
            groups = self._read(end - self._read(end, file.size).number(4), end).thrift()[4]
            self._edges = np.cumsum([0, *(group[3] for group in groups)])
            columns = [group[1][0][3] for group in groups]
            if any((column[3], column[4]) != ([b"source"], _SNAPPY) for column in columns):
                raise ValueError("it has other columns or another codec")
            if len(self) != build.split(split)["documents"]:
                raise ValueError("it does not have a row for each document")
            self._spans = [(column[11], column[11] + column[7]) for column in columns]

    def __len__(self) -> int:
        return int(self._edges[-1])

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except (ValueError, LookupError, TypeError, OverflowError, RecursionError) as error:
            raise TokenmillError(
                f"{self._file.url} is not as tokenmill writes it ({error}). Run `tokenmill verify`."
            ) from None

    def _read(self, start: int, end: int) -> _Bytes:
        if not 0 <= start < end <= self._file.size:
            raise ValueError("it points outside itself")
        return _Bytes(self._file.gather(np.array([start]), end - start, _SCATTERED).tobytes())

    def _decode(self, group: int) -> Array:
        column, dictionary, pages = self._read(*self._spans[group]), [], []
        left = self._edges[group + 1] - self._edges[group]
        while left:
            header = column.thrift()
            kind, page = header[1], _Bytes(column.take(header[3]))
            if kind == _DICTIONARY_PAGE:
                page = _unsnappy(page)
                dictionary = [self._numbers[page.take(page.number(4))] for _ in range(header[7][1])]
                continue
            count, encoding, page = _values(header, page)
            if encoding != _RLE_DICTIONARY or not 0 < count <= left:
                raise ValueError("it has another kind of page")
            pages.append(np.array(dictionary, self._dtype)[_indices(page, count)])
            left -= count
        return np.concatenate(pages)

    def _load(self, groups: list[int]) -> None:
        unread = [group for group in groups if group not in self._groups]
        with self._reading():
            self._groups.update(zip(unread, each_file(self._decode, unread, [self._file]), strict=True))

    def of(self, documents: Array) -> Array:
        """Each one's source, as an index into the names."""
        groups = np.searchsorted(self._edges, documents, side="right") - 1
        by_group, found = np.argsort(groups), np.empty(len(documents), self._dtype)
        present, firsts = np.unique(groups[by_group], return_index=True)
        self._load(present.tolist())
        for group, chosen in zip(present.tolist(), np.split(by_group, firsts)[1:], strict=True):
            found[chosen] = self._groups[group][documents[chosen] - self._edges[group]]
        return found

    def in_memory(self) -> "DocumentSources":
        """It no longer depends on the file."""
        self._load(list(range(len(self._spans))))
        return self
