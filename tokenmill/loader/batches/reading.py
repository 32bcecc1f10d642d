"""Put windows together as batches on the host, with the ids still as narrow as they are stored."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tokenmill.loader.batches.rows import ReadWindows, WindowReader, painted
from tokenmill.storage.pinned.folder import Array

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
    """`widths` tells, for each reader, how many tokens the windows at some starts have."""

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
        """The batches of these windows. Both arrays are [batches, batch_size]."""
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
        """Where in the flattened group each row and each document begins, and its source."""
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
