"""Read windows into batches on the host, with the ids still as narrow as they are stored."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from tokenmill.errors import TokenmillError
from tokenmill.format.search import SortedTable, runs
from tokenmill.loader.stream import ServedTokens
from tokenmill.storage.pinned.folder import Array

IGNORE = -100  # the target that torch's cross entropy skips
NO_WINDOW = -1  # in place of a start: the row is padding


@dataclass(frozen=True)
class HostBatch:
    #: "ids" [rows, seq_len + 1]; "ignored" [rows, seq_len], where y is padding; with boundaries,
    #: "position_ids" [rows, seq_len] and "cu_seqlens". One copy takes them all to a device.
    arrays: dict[str, Array]
    max_seqlen: int = 0


Batch = tuple[Any, ...]


def finish(arrays: dict[str, Any], max_seqlen: int, widen: Callable[[Any], Any], fill: Any) -> Batch:
    """Make (x, y) or (x, y, info) of NumPy arrays or of tensors.

    `widen` must return new memory, and `fill(array, mask, value)` works in place.
    """
    x, y = widen(arrays["ids"][:, :-1]), widen(arrays["ids"][:, 1:])
    if "ignored" in arrays:
        fill(y, arrays["ignored"], IGNORE)
    if "cu_seqlens" not in arrays:
        return x, y
    info = {"position_ids": widen(arrays["position_ids"]), "cu_seqlens": arrays["cu_seqlens"]}
    return x, y, info | {"max_seqlen": max_seqlen}


class BatchReader:
    def __init__(self, stream: ServedTokens, *, seq_len: int, width: int, boundaries: bool, int32: bool) -> None:
        self._stream = stream
        self._seq_len, self._width = seq_len, width
        self._boundaries = boundaries
        self._must_fit_int32 = int32 and stream.tokens.dtype.itemsize == 4
        if stream.places is not None:
            self._places = SortedTable(stream.places, "position" if stream.row_tokens else None)

    def read(self, starts: Array) -> list[HostBatch]:
        """The batches whose windows start at `starts`, which is [batches, batch_size]."""
        batch_size, seq_len = starts.shape[1], self._seq_len
        real = np.flatnonzero(starts != NO_WINDOW)
        firsts = starts.reshape(-1)[real]
        ids = self._stream.tokens.gather(firsts, self._width)
        if self._must_fit_int32 and ids.max(initial=0) >= 2**31:
            raise TokenmillError(f"{self._stream.name} holds the id {ids.max()}, too large for int32=True.")
        filled = np.zeros(starts.size, np.int64)  # each row's real tokens
        filled[real] = self._width
        begins = None  # where in each row a document begins
        if self._boundaries:
            begins = np.zeros((starts.size, seq_len), bool)
        if self._stream.places is not None and len(real):
            self._place_documents(firsts, real, filled, begins)
        if ids.shape != (starts.size, seq_len + 1):
            padded = np.full((starts.size, seq_len + 1), self._stream.padding_id, ids.dtype)
            padded[real, : self._width] = ids
            ids = padded
        return [
            self._batch(ids[rows], filled[rows], None if begins is None else begins[rows])
            for rows in (slice(row, row + batch_size) for row in range(0, starts.size, batch_size))
        ]

    def _place_documents(self, firsts: Array, rows: Array, filled: Array, begins: Array | None) -> None:
        length = min(self._width, self._seq_len)
        entries = self._places.around(firsts, length)
        positions = self._places.keys(entries)
        low, high = np.searchsorted(positions, firsts), np.searchsorted(positions, firsts + length)
        sound = (positions[1:] > positions[:-1]).all()
        if self._stream.row_tokens:
            filled[rows] = positions[high - 1] + entries["length"][high - 1] - firsts
            sound &= (high > low).all() and (positions[low] == firsts).all() and (filled <= length).all()
        if not sound:
            raise TokenmillError(f"{self._stream.name} has a damaged index. Run `tokenmill verify`.")
        if begins is not None:
            counts = high - low
            columns = positions[runs(low, counts)] - np.repeat(firsts, counts)
            begins[np.repeat(rows, counts), columns] = True

    def _batch(self, ids: Array, filled: Array, begins: Array | None) -> HostBatch:
        arrays, seq_len = {"ids": ids}, self._seq_len
        if filled.min() <= seq_len:
            arrays["ignored"] = np.arange(1, seq_len + 1, dtype=np.int32) >= filled[:, None].astype(np.int32)
        if begins is None:
            return HostBatch(arrays)
        begins[:, 0] = True
        padded = np.flatnonzero(filled < seq_len)
        begins[padded, filled[padded]] = True  # padding is a segment of its own
        edges = np.append(np.flatnonzero(begins), begins.size).astype(np.int32)
        lengths = np.diff(edges)
        positions = np.arange(begins.size, dtype=np.int32) - np.repeat(edges[:-1], lengths)
        arrays |= {"position_ids": positions.reshape(begins.shape), "cu_seqlens": edges}
        return HostBatch(arrays, int(lengths.max()))
