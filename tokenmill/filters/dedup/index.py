"""Index the signatures that have been claimed, in bounded memory at any size."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from numpy import uint64

from tokenmill.concurrency import check_stop
from tokenmill.filters.compiled import kernel, signed
from tokenmill.filters.dedup.signatures import SLOTS
from tokenmill.format.arrays import runs
from tokenmill.tables.records import Spill, SpilledArray

#: An entry is a band's key, and below it the number of a document. Sorted, a key's documents are in the order of claim.
NUMBER_BITS = 26
NUMBER = (1 << NUMBER_BITS) - 1
#: A key proposes only the first documents that had it. Those of one template share keys, and would all be compared.
BUCKET = 8
NO_MATCH = np.iinfo(np.int64).max


@kernel
def band_keys(slots: np.ndarray, width: int) -> np.ndarray:
    """Return a key for each `width` slots of each document, with room for a number below it."""
    keys = np.empty((len(slots), slots.shape[1] // width), uint64)
    for document in range(len(slots)):
        for band in range(keys.shape[1]):
            key = uint64(band + 1) << uint64(16)
            for slot in range(band * width, (band + 1) * width):
                key = (key ^ key >> uint64(32) ^ uint64(slots[document, slot])) * uint64(0x9E3779B97F4A7C15)
            keys[document, band] = key & ~uint64(NUMBER)
    return keys


@kernel
def _bits(entry: uint64, words: int) -> tuple[uint64, uint64]:
    """Pick two bits of one word by the top of the key, so that sorted entries walk the filter in order."""
    key, last = entry >> uint64(NUMBER_BITS), uint64(63)
    word = (entry >> uint64(32)) * uint64(words) >> uint64(32)
    return word, uint64(1) << (key & last) | uint64(1) << (key >> uint64(6) & last)


@kernel
def mark(filter_words: np.ndarray, entries: np.ndarray) -> None:
    for entry in entries:
        word, bits = _bits(entry, len(filter_words))
        filter_words[word] |= bits


@kernel
def marked(filter_words: np.ndarray, entries: np.ndarray) -> np.ndarray:
    found = np.empty(len(entries), np.bool_)
    for at in range(len(entries)):
        word, bits = _bits(entries[at], len(filter_words))
        found[at] = filter_words[word] & bits == bits
    return found


@kernel
def _agreeing(some: np.ndarray, one: int, others: np.ndarray, other: int) -> int:
    count = 0
    for slot in range(some.shape[1]):
        count += some[one, slot] == others[other, slot]
    return count


@kernel
def confirm(
    slots: np.ndarray, claimed: np.ndarray, first: int, pairs: np.ndarray, needed: int, earliest: np.ndarray
) -> None:
    """Compare the signatures of candidate pairs.

    A pair is the number of a claimed document, and below it a row of `slots`. `claimed` is numbered from `first`.
    """
    for pair in pairs:
        number, row = pair >> NUMBER_BITS, pair & NUMBER
        if number < earliest[row] and _agreeing(slots, row, claimed, number - first) >= needed:
            earliest[row] = number


@kernel
def match_within(
    slots: np.ndarray, keys: np.ndarray, room: np.ndarray, first: int, needed: int, earliest: np.ndarray
) -> None:
    """Compare those with no match yet to the new ones before them, which are numbered from `first`.

    `room` is what each key's bucket has left after the documents that were claimed earlier.
    """
    size = 4
    while size < 3 * keys.size:
        size *= 2
    table, rows = np.empty(size, uint64), np.empty(len(slots), np.int64)
    for at in range(size):
        table[at] = 0
    new = 0
    for row in range(len(slots)):
        if earliest[row] != NO_MATCH:
            continue
        for claiming in (False, True):
            for band in range(keys.shape[1]):
                key, left = keys[row, band], signed(room[row, band])
                at = signed(key >> uint64(NUMBER_BITS)) & size - 1
                while left and table[at]:
                    if table[at] & ~uint64(NUMBER) == key:
                        left, other = left - 1, signed(table[at] & uint64(NUMBER)) - 1
                        if (
                            not claiming
                            and first + other < earliest[row]
                            and _agreeing(slots, row, slots, rows[other]) >= needed
                        ):
                            earliest[row] = first + other
                    at = at + 1 & size - 1
                if claiming and left:
                    table[at] = key | uint64(new + 1)
            if earliest[row] != NO_MATCH:
                break
        else:
            rows[new], new = row, new + 1


#: The most entries that a run keeps in memory, and that are mapped or merged at a time.
WINDOW = 1 << 19
#: Turns away 99% of new keys at a million documents, and half at ten million.
FILTER_WORDS = 1 << 22
_NUMBER = np.uint64(NUMBER)


@dataclass(frozen=True)
class BucketRun:
    first: int  # the document that its entries' numbers count from
    size: int
    #: The entries, or a file of their own, which goes when the run is merged.
    entries: np.ndarray | Spill
    fences: np.ndarray  # the first key of each window but the first

    def window(self, number: int) -> np.ndarray:
        """Map a window to its last bucket's end, for one question, so that its pages do not stay resident."""
        start, end = number * WINDOW, min((number + 1) * WINDOW + BUCKET, self.size)
        if isinstance(self.entries, np.ndarray):
            return self.entries[start:end]
        return np.asarray(np.memmap(self.entries.file, np.uint64, "r", 8 * start, end - start))

    def between(self, low: np.uint64 | None, high: np.uint64 | None) -> np.ndarray:
        start, end = 0 if low is None else self._place(low), self.size if high is None else self._place(high)
        if isinstance(self.entries, np.ndarray):
            return self.entries[start:end]
        return self.entries.get(SpilledArray(0, self.size, np.dtype(np.uint64)), start, end)

    def _place(self, key: np.uint64) -> int:
        number = int(np.searchsorted(self.fences, key))
        return number * WINDOW + int(np.searchsorted(self.window(number), key))

    def windows_of(self, asked: np.ndarray) -> Iterator[tuple[np.ndarray, slice]]:
        """Yield each window that some of the sorted entries fall in, and which those are."""
        edges = np.concatenate([[0], np.searchsorted(asked, self.fences | _NUMBER, "right"), [len(asked)]])
        for number in np.flatnonzero(np.diff(edges)).tolist():
            yield self.window(number), slice(edges[number], edges[number + 1])


def _trimmed(entries: np.ndarray) -> np.ndarray:
    keep = np.ones(len(entries), bool)
    keep[BUCKET:] = entries[BUCKET:] ^ entries[:-BUCKET] > _NUMBER
    return entries if keep.all() else entries[keep]


def _merged(older_first: list[BucketRun]) -> BucketRun:
    first, total = older_first[0].first, sum(run.size for run in older_first)

    def piece(low: np.uint64 | None, high: np.uint64 | None) -> np.ndarray:
        entries = np.concatenate([run.between(low, high) + np.uint64(run.first - first) for run in older_first])
        entries.sort()
        return _trimmed(entries)

    if total <= WINDOW:
        return _in_memory(first, piece(None, None))
    # Keys are hashes, so equal ranges of them hold about equal numbers.
    count = -(-total // WINDOW)
    edges = [np.uint64((number << 64) // count & ~NUMBER) for number in range(1, count)]
    file, size, fences = Spill(), 0, []
    for low, high in zip([None, *edges], [*edges, None], strict=True):
        check_stop()
        entries = piece(low, high)
        fences.append(entries[-size % WINDOW :: WINDOW] & ~_NUMBER)
        size += file.put(entries).count
    return BucketRun(first, size, file, np.concatenate(fences)[1:])


def _in_memory(first: int, entries: np.ndarray) -> BucketRun:
    return BucketRun(first, len(entries), entries, entries[WINDOW::WINDOW] & ~_NUMBER)


class Buckets:
    def __init__(self) -> None:
        self._runs: list[BucketRun] = []  # the oldest first
        self._filter = np.zeros(FILTER_WORDS, np.uint64)

    def add(self, keys: np.ndarray, first: int) -> None:
        """Add a row of keys for each document, numbered from `first`."""
        entries = np.sort(keys | np.arange(len(keys), dtype=np.uint64)[:, None], axis=None)
        mark(self._filter, entries)
        merging = [_in_memory(first, _trimmed(entries))]
        while (
            self._runs
            and self._runs[-1].size <= 2 * sum(run.size for run in merging)
            and first + len(keys) - self._runs[-1].first <= NUMBER
        ):
            merging.insert(0, self._runs.pop())
        self._runs.append(_merged(merging) if len(merging) > 1 else merging[0])

    def propose(self, keys: np.ndarray, room: np.ndarray) -> np.ndarray:
        """Find candidate pairs, sorted.

        Each holds a document's number above a row of `keys`, and uses up its key's `room`.
        """
        flat, left = keys.reshape(-1), room.reshape(-1)
        places = np.flatnonzero(marked(self._filter, flat) & (left > 0))
        asked = np.sort(flat[places] | places.view(np.uint64))
        asked_keys, places = asked & ~_NUMBER, (asked & _NUMBER).view(np.int64)
        pairs = [np.empty(0, np.int64)]
        for run in self._runs if len(asked) else ():
            for window, some in run.windows_of(asked):
                starts = np.searchsorted(window, asked_keys[some])
                hits = np.flatnonzero(window.take(starts, mode="clip") & ~_NUMBER == asked_keys[some])
                if not len(hits):
                    continue
                starts, place = starts[hits], places[some][hits]
                counts = np.minimum(np.searchsorted(window, asked[some][hits] | _NUMBER, "right") - starts, left[place])
                left[place] -= counts.astype(left.dtype)
                numbers = (window[runs(starts, counts)] & _NUMBER).view(np.int64) + run.first
                pairs.append(numbers << NUMBER_BITS | np.repeat(place // keys.shape[1], counts))
        return np.sort(np.concatenate(pairs))


#: Documents are looked up, and their signatures go to disk, this many at a time.
BLOCK = 1 << 14
#: Bands are as wide as leaves this chance of proposing a pair at the very threshold. Above it the chance soars.
PROPOSED = 0.94


def _band_width(similarity: float) -> int:
    return max(width for width in range(1, SLOTS + 1) if (1 - similarity**width) ** (SLOTS // width) <= 1 - PROPOSED)


def _blocks(signatures: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    for start in range(0, len(signatures), BLOCK):
        check_stop()
        yield start, np.array(signatures["slots"][start : start + BLOCK], order="C")  # one type for numba


class NearIndex:
    def __init__(self, spill: Spill, similarity: float) -> None:
        self._spill, self._similarity = spill, similarity
        self._width, self._needed = _band_width(similarity), math.ceil(similarity * SLOTS)
        self._buckets = Buckets()
        self._on_disk: list[SpilledArray] = []
        self._latest = np.empty((BLOCK, SLOTS), np.uint16)
        self._count = 0

    def __len__(self) -> int:
        return self._count

    def add(self, signatures: np.ndarray) -> None:
        """Claim them, numbered on from `len(self)`."""
        for _, slots in _blocks(signatures):
            self._claim(slots, band_keys(slots, self._width))

    def matches(self, signatures: np.ndarray) -> np.ndarray:
        """Return for each signature the earliest that it matches, or -1. Nothing is claimed.

        A match is a claimed signature's number, or `len(self) + i` for the i-th of these, which is itself new.
        The verdicts are those of asking for one at a time, and adding each new one.
        """
        found = np.full(len(signatures), NO_MATCH)
        # It holds the new ones of the blocks so far.
        ahead = NearIndex(Spill(), self._similarity) if len(signatures) > BLOCK else None
        for start, slots in _blocks(signatures):
            keys, earliest = band_keys(slots, self._width), found[start : start + BLOCK]
            room = np.full(keys.shape, BUCKET, np.uint8)
            self._search(slots, keys, room, 0, earliest)
            if ahead:
                ahead._search(slots, keys, room, len(self), earliest)
            match_within(slots, keys, room, len(self) + len(ahead or ()), self._needed, earliest)
            if ahead is not None and start + BLOCK < len(signatures) and (new := earliest == NO_MATCH).any():
                ahead._claim(slots[new], keys[new])
        new = found == NO_MATCH
        among_these = ~new & (found >= len(self))
        found[among_these] = len(self) + np.flatnonzero(new)[found[among_these] - len(self)]
        found[new] = -1
        return found

    def _claim(self, slots: np.ndarray, keys: np.ndarray) -> None:
        self._buckets.add(keys, self._count)
        while len(slots):
            filled = self._count % BLOCK
            some, slots = slots[: BLOCK - filled], slots[BLOCK - filled :]
            self._latest[filled : filled + len(some)] = some
            self._count += len(some)
            if not self._count % BLOCK:
                self._on_disk.append(self._spill.put(self._latest.reshape(-1)))

    def _block(self, number: int) -> np.ndarray:
        if number == len(self._on_disk):
            return self._latest
        # Copy on write, though nothing writes: numba would compile again for a read-only array.
        return np.asarray(np.memmap(self._spill.file, np.uint16, "c", self._on_disk[number].offset, (BLOCK, SLOTS)))

    def _search(self, slots: np.ndarray, keys: np.ndarray, room: np.ndarray, first: int, earliest: np.ndarray) -> None:
        """Lower `earliest` to each confirmed match, as if this index's documents were numbered from `first`."""
        pairs = self._buckets.propose(keys, room)
        blocks = (pairs >> NUMBER_BITS) // BLOCK
        pairs += first << NUMBER_BITS
        for start, end in pairwise([*np.flatnonzero(np.diff(blocks, prepend=-1)).tolist(), len(pairs)]):
            number = int(blocks[start])
            confirm(slots, self._block(number), first + number * BLOCK, pairs[start:end], self._needed, earliest)
