"""Read a split's tokens, masks and indices.

`SPLIT.mask.bin` has a bit for each stored token, by position in the split, across shards. Padding is 0.

    trained = np.unpackbits(np.fromfile("train.mask.bin", np.uint8), count=tokens, bitorder="little")
"""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from copy import copy
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from tokenmill.errors import TokenmillError
from tokenmill.format.arrays import StoredArray, runs
from tokenmill.format.files import BuildFiles, checked_chunks
from tokenmill.format.manifest import PIECE, Shard
from tokenmill.storage.pinned import Array

MASK_SUFFIX = ".mask.bin"


class Masks:
    def __init__(self, build: BuildFiles, split: str) -> None:
        name = build.split_name(split) + MASK_SUFFIX
        self._bytes, self._tokens = build.array(name, np.uint8), build.split(split)["tokens"]
        if len(self._bytes) != -(-self._tokens // 8):
            raise TokenmillError(
                f"{build.url}/{name} has {len(self._bytes):,} bytes, which is not a bit for each of "
                f"{self._tokens:,} tokens. Copy the build again, or rebuild it."
            )

    def _check(self, start: int, end: int) -> None:
        if not 0 <= start <= end <= self._tokens:
            raise IndexError(f"the range {start} to {end} is outside 0 to {self._tokens}")

    def read(self, start: int, end: int) -> Array:
        """Return whether each token from `start` to `end` is trained."""
        start, end = int(start), int(end)
        self._check(start, end)
        bits = np.unpackbits(self._bytes.read(start // 8, -(-end // 8)), bitorder="little")
        return bits[start % 8 :][: end - start].view(bool)

    def gather(self, starts: Array, length: int) -> Array:
        """Read `length` positions from each start, as the rows of a new array."""
        return np.unpackbits(self.gather_bits(starts, length), axis=1, count=length, bitorder="little").view(bool)

    def gather_bits(self, starts: Array, length: int) -> Array:
        """Return rows of the mask, still eight to a byte. The bits of a row's last byte past `length` mean nothing."""
        starts, size = np.asarray(starts, np.int64), -(-length // 8)
        if not len(starts) or not length:
            return np.zeros((len(starts), size), np.uint8)
        self._check(int(starts.min()), int(starts.max()) + length)
        firsts, shifts = starts >> 3, (starts & 7).astype(np.uint8)[:, None]
        if not shifts.any():
            return self._bytes.gather(firsts, size)
        last = firsts + size == len(self._bytes)  # these rows have no byte after them to shift in
        rows = np.zeros((len(starts), size + 1), np.uint8)
        rows[~last] = self._bytes.gather(firsts[~last], size + 1)
        rows[last, :size] = self._bytes.gather(firsts[last], size)
        return (rows[:, :-1] >> shifts) | (rows[:, 1:] << 1 << 7 - shifts)

    def in_memory(self) -> "Masks":
        """Return a copy in RAM, which no longer depends on the file."""
        held = copy(self)
        held._bytes = self._bytes.in_memory()
        return held


def masks_of(build: BuildFiles, split: str) -> Masks | None:
    """Return a split's masks, or None where every token but the padding is trained."""
    return Masks(build, split) if "trained" in build.split(split) else None


#: Entries of an index that are in memory at a time.
INDEX_BLOCK = 1 << 16
TOKEN_BLOCK = 1 << 20


def take(array: StoredArray, indices: Array) -> Array:
    """Return `array[indices]`, with one read for each block that they touch."""
    result = np.empty(len(indices), array.dtype)
    blocks = indices // INDEX_BLOCK
    for block in np.unique(blocks):
        chosen = blocks == block
        wanted = indices[chosen]
        low = wanted.min()
        result[chosen] = array.read(low, wanted.max() + 1)[wanted - low]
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

    def __getitem__(self, chosen: slice) -> "Pieces":
        return Pieces(self.position[chosen], self.document[chosen], self.start[chosen], self.length[chosen])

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

    @cached_property
    def tokens(self) -> StoredArray:
        """Opened on first use, so that the indices can be checked when a shard is missing."""
        return self.build.tokens(self.name)

    @cached_property
    def masks(self) -> Masks | None:
        return masks_of(self.build, self.name)

    def offset(self, document: int) -> int:
        return int(self.offsets.read(document, document + 1)[0])

    def lengths(self, documents: Array) -> Array:
        return (take(self.offsets, documents + 1) - take(self.offsets, documents)).astype(np.int64)

    def _position(self, piece: int) -> int:
        return int(self.pieces.read(piece, piece + 1)["position"][0]) if self.packed else self.offset(piece)

    def pieces_at(self, start: int, end: int) -> Pieces:
        """Return the pieces at token positions `start` to `end`. The gaps between them are padding."""
        every = range(len(self.pieces) if self.packed else self.record["documents"])
        first = max(bisect_right(every, start, key=self._position) - 1, 0)
        last = bisect_left(every, end, first, min(first + end - start + 1, len(every)), key=self._position)
        return (Pieces.of(self.pieces.read(first, last)) if self.packed else self._whole(first, last)).within(
            start, end
        )

    def _whole(self, first: int, last: int) -> Pieces:
        offsets = self.offsets.read(first, last + 1).astype(np.int64)
        return Pieces(offsets[:-1], np.arange(first, last), np.zeros(last - first, np.int64), np.diff(offsets))

    def pieces_of(self, documents: Sequence[int]) -> Pieces:
        """Return where a few documents lie."""
        numbers = np.array(documents, np.int64)
        if not self.packed:
            return Pieces(take(self.offsets, numbers).astype(np.int64), numbers, 0 * numbers, self.lengths(numbers))
        firsts = self._first_entries(numbers)
        return self._ordered(runs(firsts, self._first_entries(numbers + 1) - firsts))

    def ordered_pieces(self, low: int, high: int) -> Pieces:
        """Return entries `low` to `high` of a packed split's pieces, in the order of their documents."""
        return Pieces.of(take(self.pieces, self.piece_order.read(low, high).astype(np.int64)))

    def entries_between(self, first: int, end: int) -> tuple[int, int]:
        """Return the range of those entries that holds documents `first` to `end`."""
        low, high = self._first_entries(np.array([first, end])).tolist()
        return low, high

    def _ordered(self, entries: Array) -> Pieces:
        return Pieces.of(take(self.pieces, take(self.piece_order, entries).astype(np.int64)))

    def _first_entries(self, documents: Array) -> Array:
        """Find where each document starts in that order, by one binary search for them all."""
        low, high = documents.copy(), documents + len(self.pieces) - self.record["documents"]
        while (unsettled := np.flatnonzero(low < high)).size:
            middle = (low[unsettled] + high[unsettled]) // 2
            before = self._ordered(middle).document < documents[unsettled]
            low[unsettled[before]], high[unsettled[~before]] = middle[before] + 1, middle[~before]
        return low

    def positions(self, documents: Sequence[int]) -> list[int]:
        """Return where each document's first token lies."""
        numbers = np.array(documents, np.int64)
        return (
            self._ordered(self._first_entries(numbers)).position if self.packed else take(self.offsets, numbers)
        ).tolist()

    def gather(self, pieces: Pieces, masks: Masks | None = None) -> Array:
        """Read these pieces' tokens, or their `masks`, end to end.

        It costs a read for each block in which any starts.
        """
        result = np.empty(pieces.length.sum(), bool if masks else self.tokens.dtype)
        targets, blocks = np.cumsum(pieces.length) - pieces.length, pieces.position // TOKEN_BLOCK
        for block in np.unique(blocks):
            chosen = blocks == block
            starts, lengths = pieces.position[chosen], pieces.length[chosen]
            held = (masks or self.tokens).read(starts.min(), (starts + lengths).max())
            result[runs(targets[chosen], lengths)] = held[runs(starts - starts.min(), lengths)]
        return result

    def documents(self, documents: Sequence[int], masks: Masks | None = None) -> list[Array]:
        """Read the tokens of a few documents, or their `masks`, with their BOS and EOS."""
        lengths = self.lengths(np.array(documents, np.int64))
        return np.split(self.gather(self.pieces_of(documents), masks), np.cumsum(lengths))[:-1]


class DocumentSources:
    """The source of each document, as an index into `names`. It is read when first needed, at a byte a document."""

    def __init__(self, build: BuildFiles, split: str, names: Sequence[str]) -> None:
        self._names, self._stored = list(names), build.split(split).get("sources")
        self._documents = build.split(split)["documents"]
        self._file = build.file(f"{split}.docs.parquet" if self._stored is None else f"{split}.sources.bin")

    def __len__(self) -> int:
        return self._documents

    def _from_provenance(self) -> Array:
        """Read a build of release 0.1, which has no table of sources."""
        try:
            import pyarrow as pa
            import pyarrow.parquet as pq
        except ImportError:
            raise TokenmillError(f"the sources in {self._file.url} need pyarrow: pip install pyarrow") from None
        stored = pa.BufferReader(pa.py_buffer(self._file.read(0, self._file.size)))
        column = pq.ParquetFile(stored, read_dictionary=["source"]).read(["source"])["source"]
        named = (self._indices(chunk.dictionary.to_pylist(), np.from_dlpack(chunk.indices)) for chunk in column.chunks)
        return np.concatenate([self._indices([], np.empty(0, int)), *named])

    def _indices(self, names: list[str], numbers: Array) -> Array:
        return np.array(list(map(self._names.index, names)), np.min_scalar_type(len(self._names)))[numbers]

    @cached_property
    def _all(self) -> Array:
        try:
            if self._stored is None:
                found = self._from_provenance()
            else:
                found = self._indices(self._stored, self._file.read(0, self._file.size).view("<u2"))
            if len(found) != self._documents:
                raise ValueError("it does not have a row for each document")
        except (ValueError, LookupError, OSError) as error:
            raise TokenmillError(
                f"{self._file.url} is not as tokenmill writes it ({error}). Run `tokenmill verify`."
            ) from None
        return found

    def of(self, documents: Array) -> Array:
        return self._all[documents]

    def in_memory(self) -> "DocumentSources":
        self.of(np.empty(0, int))
        return self


def shard_chunks(build: BuildFiles, shard: Shard) -> Iterator[Array]:
    """Yield a shard's tokens. Damage shows only at the last chunk, so read them all before trusting any."""
    dtype = "<u2" if build.manifest["dtype"] == "uint16" else "<u4"
    return (chunk.view(dtype) for chunk in checked_chunks(build, shard["file"], shard["sha256"]))
