"""Read one build's windows: their ids, which targets are trained, and whose tokens they are."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tokenmill.errors import TokenmillError
from tokenmill.format.search import SortedTable, runs
from tokenmill.loader.stream import ServedTokens
from tokenmill.storage.pinned.folder import Array


@dataclass(frozen=True)
class RowSegments:
    """Where a document or a row begins, by row and then by column."""

    rows: Array
    columns: Array
    sources: Array | None

    def before(self, column: int) -> "RowSegments":
        kept = self.columns < column
        return RowSegments(self.rows[kept], self.columns[kept], None if self.sources is None else self.sources[kept])


@dataclass(frozen=True)
class ReadWindows:
    ids: Array  # [windows, width]
    filled: Array  # each row's tokens before its padding
    trained: Array | None  # a bit for each target before the padding, eight to a byte. None stands for all
    segments: RowSegments | None


def _segments(keys: Array, firsts: Array, length: int) -> tuple[Array, Array, Array]:
    """Cut rows of `length` positions at sorted keys. Gives each segment's row, column, and the key that it is after."""
    low = np.searchsorted(keys, firsts, side="right") - 1
    counts = np.searchsorted(keys, firsts + length) - low
    rows, chosen = np.repeat(np.arange(len(firsts)), counts), runs(low, counts)
    return rows, np.maximum(keys[chosen] - firsts[rows], 0), chosen


def painted(values: Array, begins: Array, shape: tuple[int, int]) -> Array:
    """Each value from where it begins to where the next does, in a flattened array. The first begins at 0."""
    return np.repeat(values, np.diff(begins, append=shape[0] * shape[1])).reshape(shape)


class WindowReader:
    """`sources` are the names that the loader's batches index, if they tell sources."""

    def __init__(
        self, stream: ServedTokens, *, seq_len: int, segments: bool, isolate: bool, sources: Sequence[str], int32: bool
    ) -> None:
        self.stream = stream
        self._seq_len, self._segments, self.isolate = seq_len, segments, isolate
        self._must_fit_int32 = int32 and stream.tokens.dtype.itemsize == 4
        self._masked_edges = np.append(0, stream.masked_documents)
        self._source_numbers = np.array([*map(sources.index, stream.sources)], np.min_scalar_type(len(sources)))
        if stream.places is not None:
            self._places = SortedTable(stream.places, "position" if stream.row_tokens else None)

    def read(self, firsts: Array, width: int) -> ReadWindows:
        ids = self.stream.tokens.gather(firsts, width)
        if self._must_fit_int32 and ids.max(initial=0) >= 2**31:
            raise TokenmillError(f"{self.stream.name} holds the id {ids.max()}, too large for int32=True.")
        filled, segments, trained = np.full(len(firsts), width), None, self._trained(firsts + 1, width - 1)
        if self.stream.places is not None:
            filled, segments = self._documents(firsts, width)
        if segments and self.isolate:  # no token is trained to predict the start of the next document
            trained = np.full((len(firsts), -(-(width - 1) // 8)), 255, np.uint8) if trained is None else trained
            rows, targets = segments.rows[segments.columns > 0], segments.columns[segments.columns > 0] - 1
            np.bitwise_and.at(trained, (rows, targets >> 3), ~(np.uint8(1) << (targets & 7).astype(np.uint8)))
        return ReadWindows(ids, filled, trained, segments and segments.before(self._seq_len))

    def _trained(self, firsts: Array, length: int) -> Array | None:
        bits = None if self.stream.masks is None else self.stream.masks.gather_bits(firsts, length)
        masked = self.stream.masked_documents
        passed = np.searchsorted(masked[:, 1], firsts, side="right")
        if not length or not len(touched := np.flatnonzero(np.searchsorted(masked[:, 0], firsts + length) > passed)):
            return bits
        if bits is None:
            bits = np.full((len(firsts), -(-length // 8)), 255, np.uint8)
        rows, columns, edges = _segments(self._masked_edges, firsts[touched], length)
        outside = painted(edges % 2 == 0, rows * length + columns, (len(touched), length))
        bits[touched] &= np.packbits(outside, axis=1, bitorder="little")
        return bits

    def _documents(self, firsts: Array, length: int) -> tuple[Array, RowSegments | None]:
        stream = self.stream
        entries, pages = self._places.around(firsts, length)
        positions = self._places.keys(entries)
        self._require((positions[1:] > positions[:-1]).all() and positions[0] <= firsts.min())
        filled = np.full(len(firsts), length)
        if stream.row_tokens:
            low, last = np.searchsorted(positions, firsts), np.searchsorted(positions, firsts + length) - 1
            filled = positions[last] + entries["length"][last] - firsts
            self._require((last >= low).all() and (positions[low] == firsts).all() and (filled <= length).all())
        if not self._segments:
            return filled, None
        rows, columns, chosen = _segments(positions, firsts, length)
        if (column := stream.document_sources) is None:
            return filled, RowSegments(rows, columns, None)
        documents = entries["document"][chosen] if stream.row_tokens else self._places.indices(pages, chosen)
        self._require(documents.max() < len(column))
        return filled, RowSegments(rows, columns, self._source_numbers[column.of(documents.astype(np.int64))])

    def _require(self, sound: object) -> None:
        if not sound:
            raise TokenmillError(f"{self.stream.name} has a damaged index. Run `tokenmill verify`.")
