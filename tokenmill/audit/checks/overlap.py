"""Find documents that are in two splits, with a hash of each document's tokens kept on disk."""

from collections.abc import Iterator
from itertools import combinations
from pathlib import Path

import numpy as np

from tokenmill.format.search import runs
from tokenmill.format.splits import Pieces
from tokenmill.storage.pinned.folder import Array

#: Documents whose hashes are in memory at a time.
BUCKET_DOCUMENTS = 1 << 20
_HASHED = np.dtype([("hash", "<u8"), ("document", "<i8")])


def piece_hashes(tokens: Array, pieces: Pieces) -> Array:
    """Sums over (token, place in the document), so that a document's hash is the sum of its pieces'."""
    mixed = runs(pieces.start, pieces.length).view(np.uint64)
    mixed <<= 32
    mixed |= tokens
    for multiplier in (0x9E3779B97F4A7C15, 0xD6E8FEB86659FD93):
        mixed *= np.uint64(multiplier)
        mixed ^= mixed >> 32
    return np.add.reduceat(mixed, np.cumsum(pieces.length) - pieces.length)


class DocumentHashes:
    """One split's hashes, in `buckets` files of `folder`."""

    def __init__(self, folder: Path, split: str, buckets: int) -> None:
        self.split = split
        self._paths = [folder / f"{split}-{bucket}" for bucket in range(buckets)]
        self._finished: list[Array] = []
        # Documents with pieces still to come: their numbers, their sums so far, and the tokens seen.
        self._open: tuple[Array, ...] = (np.empty(0, np.int64), np.empty(0, np.uint64), np.empty(0, np.int64))

    def add(self, tokens: Array, pieces: Pieces, lengths: Array) -> None:
        """Take the tokens of these pieces, whose documents have these lengths."""
        if not len(tokens):
            return
        new = (pieces.document, piece_hashes(tokens, pieces), pieces.length)
        numbers, hashes, counts = (np.concatenate(pair) for pair in zip(self._open, new, strict=True))
        documents, slot = np.unique(numbers, return_inverse=True)
        sums, seen = np.zeros(len(documents), np.uint64), np.zeros(len(documents), np.int64)
        np.add.at(sums, slot, hashes)
        np.add.at(seen, slot, counts)
        slot = slot[-len(lengths) :]
        whole = np.zeros(len(documents), bool)
        whole[slot] = seen[slot] == lengths
        self._open = (documents[~whole], sums[~whole], seen[~whole])
        records = np.empty(whole.sum(), _HASHED)
        records["hash"], records["document"] = sums[whole], documents[whole]
        self._finished.append(records)
        if len(self._finished) >= 1024 or sum(map(len, self._finished)) >= BUCKET_DOCUMENTS:
            self.flush()

    def flush(self) -> None:
        records, self._finished = np.concatenate([np.empty(0, _HASHED), *self._finished]), []
        buckets = (records["hash"] % len(self._paths)).astype(np.int64)
        edges = np.cumsum(np.bincount(buckets, minlength=len(self._paths)))[:-1]
        for path, bucket in zip(self._paths, np.split(records[np.argsort(buckets)], edges), strict=True):
            with path.open("ab") as file:
                file.write(bucket.tobytes())

    def buckets(self) -> Iterator[Array]:
        self.flush()
        return (np.fromfile(path, _HASHED) for path in self._paths)


def overlaps(splits: list[DocumentHashes]) -> Iterator[tuple[str, str, int, tuple[int, int]]]:
    """For each pair of splits that share documents: their names, how many, and one by its number in each."""
    for one, other in combinations(splits, 2):
        shared, examples = 0, []
        for left, right in zip(one.buckets(), other.buckets(), strict=True):
            common, here, there = np.intersect1d(left["hash"], right["hash"], return_indices=True)
            shared += len(common)
            if len(common):
                examples.append((int(left["document"][here[0]]), int(right["document"][there[0]])))
        if shared:
            yield one.split, other.split, shared, min(examples)
