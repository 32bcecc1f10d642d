"""Read windows, and put them together as batches on the host, with the ids as narrow as they are stored."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tokenmill.errors import TokenmillError
from tokenmill.format.arrays import SortedTable, runs
from tokenmill.loader.stream import ServedTokens
from tokenmill.storage.pinned import Array


@dataclass(frozen=True)
class RowSegments:
    """The places where a document or a row begins, by row and then by column."""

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
    """Repeat each value from where it begins to where the next does, in a flattened array. The first begins at 0."""
    return np.repeat(values, np.diff(begins, append=shape[0] * shape[1])).reshape(shape)


class WindowReader:
    """Reads windows of one stream. `sources` are the names that the loader's batches index, if they tell sources."""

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


IGNORE = -100  # the target that torch's cross entropy skips
NO_MEMBER = -1  # in place of a row's build: the row is padding


@dataclass(frozen=True)
class HostBatch:
    #: "ids" [rows, seq_len + 1]; "ignored" [rows, seq_len], where y is padding or not trained; with boundaries,
    #: "position_ids" [rows, seq_len] and "cu_seqlens"; with isolate, "lengths"; with sources, "source" [rows, seq_len].
    #: One copy takes them all to a device.
    arrays: dict[str, Array]
    max_seqlen: int = 0


Batch = tuple[Any, ...]
#: For each build in a group of batches: its rows there, and what they hold.
_Shares = list[tuple[Array, ReadWindows]]


def finish(arrays: dict[str, Any], max_seqlen: int, widen: Callable[[Any], Any], fill: Any) -> Batch:
    """Make (x, y) or (x, y, info) of NumPy arrays or of tensors.

    `widen` must return new memory, and `fill(array, mask, value)` works in place.
    """
    x, y = widen(arrays["ids"][:, :-1]), widen(arrays["ids"][:, 1:])
    if "ignored" in arrays:
        fill(y, arrays["ignored"], IGNORE)
    info = {}
    if "cu_seqlens" in arrays:
        info = {"position_ids": widen(arrays["position_ids"]), "cu_seqlens": arrays["cu_seqlens"]}
        info["max_seqlen"] = max_seqlen
    if "lengths" in arrays:
        info["lengths"] = arrays["lengths"]
    if "source" in arrays:
        info["source"] = widen(arrays["source"])
    return (x, y, info) if info else (x, y)


class BatchReader:
    """Reads whole batches. `widths` tells, for each reader, how many tokens the windows at some starts have."""

    def __init__(
        self,
        readers: Sequence[WindowReader],
        widths: Sequence[Callable[[Array], Array]],
        *,
        seq_len: int,
        boundaries: bool,
        sources: bool,
    ) -> None:
        self._readers, self._widths, self._seq_len = readers, widths, seq_len
        self._boundaries, self._sources = boundaries, sources
        self._dtype = np.result_type(*(reader.stream.tokens.dtype for reader in readers))

    def _shares(self, members: Array, starts: Array) -> Iterator[tuple[Array, ReadWindows]]:
        for member, reader in enumerate(self._readers):
            rows = np.flatnonzero(members == member)
            widths = self._widths[member](starts[rows])
            for width in np.unique(widths[widths > (reader.stream.row_tokens is None)]).tolist():
                yield rows[widths == width], reader.read(starts[rows[widths == width]], width)

    def read(self, members: Array, starts: Array) -> list[HostBatch]:
        """Read the batches of these windows. Both arrays are [batches, batch_size]."""
        shares = list(self._shares(members.reshape(-1), starts.reshape(-1)))
        filled = np.zeros(starts.size, np.int32)
        for rows, windows in shares:
            filled[rows] = windows.filled
        group = {"ids": self._ids(shares, starts.size)}
        if (ignored := self._ignored(shares, filled)) is not None:
            group["ignored"] = ignored
        if self._boundaries or self._sources:
            begins, sources = self._segments(shares, filled)
        if self._sources:
            group["source"] = painted(sources, begins, (starts.size, self._seq_len))
        if self._readers[0].isolate:
            group["lengths"] = np.minimum(filled, self._seq_len)
        size = starts.shape[1]
        batches = [
            {name: each[row : row + size] for name, each in group.items()} for row in range(0, starts.size, size)
        ]
        if not self._boundaries:
            return list(map(HostBatch, batches))
        short = np.flatnonzero((filled > 0) & (filled < self._seq_len))
        begins = np.sort(np.append(begins, short * self._seq_len + filled[short]))  # padding is a segment of its own
        tokens = size * self._seq_len
        by_batch = np.split(begins % tokens, np.searchsorted(begins, np.arange(1, len(batches)) * tokens))
        return [_with_boundaries(arrays, own) for arrays, own in zip(batches, by_batch, strict=True)]

    def _ids(self, shares: _Shares, count: int) -> Array:
        shape = count, self._seq_len + 1
        if shares and shares[0][1].ids.shape == shape:
            return shares[0][1].ids
        ids = np.empty(shape, self._dtype)
        if sum(windows.ids.size for _, windows in shares) < ids.size:
            ids.fill(self._readers[0].stream.padding_id)
        for rows, windows in shares:
            ids[rows, : windows.ids.shape[1]] = windows.ids
        return ids

    def _ignored(self, shares: _Shares, filled: Array) -> Array | None:
        masked = [(rows, windows.trained) for rows, windows in shares if windows.trained is not None]
        padded = np.flatnonzero(filled <= self._seq_len)
        if not masked and not len(padded):
            return None
        size = -(-self._seq_len // 8)
        bits = np.zeros((len(filled), size), np.uint8)
        for rows, trained in masked:
            bits[rows, : trained.shape[1]] = ~trained
        targets = filled[padded, None] - 1 - np.arange(0, 8 * size, 8, dtype=np.int32)  # from each byte's first on
        bits[padded] |= np.uint8(255) << targets.clip(0, 8).astype(np.uint8)
        return np.unpackbits(bits, axis=1, count=self._seq_len, bitorder="little").view(bool)

    def _segments(self, shares: _Shares, filled: Array) -> tuple[Array, Array]:
        """Return where in the flattened group each row and each document begins, and its source."""
        begins = [np.flatnonzero(filled == 0) * self._seq_len]
        sources = [np.zeros(len(begins[0]), np.uint8)]
        for rows, windows in shares:
            assert windows.segments is not None
            begins.append(rows[windows.segments.rows] * self._seq_len + windows.segments.columns)
            if windows.segments.sources is not None:
                sources.append(windows.segments.sources)
        order = np.argsort(joined := np.concatenate(begins), kind="stable")
        return joined[order], np.concatenate(sources)[order if self._sources else []]


def _with_boundaries(arrays: dict[str, Array], begins: Array) -> HostBatch:
    rows, width = arrays["ids"].shape
    edges = np.append(begins, rows * (width - 1)).astype(np.int32)
    lengths = np.diff(edges)
    positions = np.arange(edges[-1], dtype=np.int32) - np.repeat(edges[:-1], lengths)
    return HostBatch(arrays | {"position_ids": positions.reshape(rows, -1), "cu_seqlens": edges}, int(lengths.max()))
