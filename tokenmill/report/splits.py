"""From token positions to documents and back, in a plain or a packed split."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from tokenmill.loader.arrays import StoredArray
from tokenmill.loader.files import BuildFiles
from tokenmill.loader.folder import Array
from tokenmill.manifest import PIECE

#: Entries of an index that are in memory at a time.
INDEX_BLOCK = 1 << 16


def ranges(start: int, end: int, step: int) -> Iterator[tuple[int, int]]:
    return ((low, min(low + step, end)) for low in range(start, end, step))


def take(array: StoredArray, indices: Array) -> Array:
    """`array[indices]`, with one read for each block that they touch."""
    result = np.empty(len(indices), array.dtype)
    blocks = indices // INDEX_BLOCK
    for block in np.unique(blocks):
        chosen = blocks == block
        wanted = indices[chosen]
        low = wanted.min()
        result[chosen] = array.read(low, wanted.max() + 1)[wanted - low]
    return result


def runs(starts: Array, lengths: Array) -> Array:
    """`arange(start, start + length)` for each pair, end to end."""
    result = np.repeat(starts - (np.cumsum(lengths) - lengths), lengths)
    result += np.arange(len(result))
    return result


@dataclass(frozen=True)
class Pieces:
    """Columns of int64: `length` tokens at `position` are those of `document` from its token `start` on."""

    position: Array
    document: Array
    start: Array
    length: Array

    @staticmethod
    def of(records: Array) -> "Pieces":
        return Pieces(*(records[name].astype(np.int64) for name, _ in PIECE))

    def within(self, start: int, end: int) -> "Pieces":
        low = np.maximum(self.position, start)
        length = np.minimum(self.position + self.length, end) - low
        kept = length > 0
        return Pieces(low[kept], self.document[kept], (self.start + low - self.position)[kept], length[kept])


class SplitReader:
    """A split's tokens and indices. In a plain split, each document is one piece."""

    def __init__(self, build: BuildFiles, split: str) -> None:
        self.build = build
        self.name = build.split_name(split)
        self.record = build.split(split)
        self.packed = build.manifest["packing"] is not None
        self.offsets = build.array(f"{self.name}.offsets.bin", "<u8")
        if self.packed:
            self.pieces = build.array(f"{self.name}.pieces.bin", PIECE)
            self.piece_order = build.array(f"{self.name}.piece_order.bin", "<u8")
        self._tokens: StoredArray | None = None

    @property
    def tokens(self) -> StoredArray:
        """Opened on first use, so that the indices can be checked when a shard is missing."""
        if self._tokens is None:
            self._tokens = self.build.tokens(self.name)
        return self._tokens

    def offset(self, document: int) -> int:
        return int(self.offsets.read(document, document + 1)[0])

    def lengths(self, documents: Array) -> Array:
        return (take(self.offsets, documents + 1) - take(self.offsets, documents)).astype(np.int64)

    def _position(self, piece: int) -> int:
        return int(self.pieces.read(piece, piece + 1)["position"][0]) if self.packed else self.offset(piece)

    def pieces_at(self, start: int, end: int) -> Pieces:
        """What lies at token positions `start` to `end`. The gaps between the pieces are padding."""
        every = range(len(self.pieces) if self.packed else self.record["documents"])
        first = max(bisect_right(every, start, key=self._position) - 1, 0)
        last = bisect_left(every, end, first, min(first + end - start + 1, len(every)), key=self._position)
        return (Pieces.of(self.pieces.read(first, last)) if self.packed else self._whole(first, last)).within(
            start, end
        )

    def _whole(self, first: int, last: int) -> Pieces:
        offsets = self.offsets.read(first, last + 1).astype(np.int64)
        return Pieces(
            offsets[:-1], np.arange(first, last), np.zeros(last - first, np.int64), np.diff(offsets)
        )

    def ordered_pieces(self, low: int, high: int) -> Pieces:
        """Entries `low` to `high` of a packed split's pieces, in the order of their documents."""
        return Pieces.of(take(self.pieces, self.piece_order.read(low, high).astype(np.int64)))

    def first_piece(self, document: int) -> int:
        """Where a document starts in that order."""
        every = range(len(self.pieces))
        return bisect_left(every, document, document, key=lambda i: self.ordered_pieces(i, i + 1).document[0])

    def gather(self, pieces: Pieces) -> Array:
        """The tokens of these pieces, end to end."""
        starts, ends = pieces.position, pieces.position + pieces.length
        low, high = int(starts.min()), int(ends.max())
        if high - low <= 4 * pieces.length.sum():
            return self.tokens.read(low, high)[runs(starts - low, pieces.length)]
        return np.concatenate([self.tokens.read(*edges) for edges in zip(starts, ends, strict=True)])

    def document(self, document: int) -> Array:
        """A document's tokens, with its BOS and EOS."""
        if self.packed:
            return self.gather(
                self.ordered_pieces(self.first_piece(document), self.first_piece(document + 1))
            )
        return self.tokens.read(self.offset(document), self.offset(document + 1))

    def position_of(self, document: int) -> int:
        """Where a document's first token lies."""
        if not self.packed:
            return self.offset(document)
        first = self.first_piece(document)
        return int(self.ordered_pieces(first, first + 1).position[0])
