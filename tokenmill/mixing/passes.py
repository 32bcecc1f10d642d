"""Count how often each document has been served or held out, in bounded memory at any size.

A document is known by three keys: the hash of its tokens, its origin and, where a build has no
origins, its file and row.
"""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from tokenmill.digest import salt
from tokenmill.tables.hashing import found_at, scramble, widened
from tokenmill.tables.records import Spill, SpilledArray, sorted_by_key

#: One record of `served.bin`.
PASSES = np.dtype([("high", "<u8"), ("low", "<u8"), ("passes", "<u4")])
_MOST = np.iinfo(np.uint32).max
#: The low halves of the keys that are no hash of tokens.
ORIGIN, ADDRESS = 0, 1


def file_address(stored_name: str, size: int, name: str) -> int:
    """Hash what stays of a file's name when its folder moves. `name` is longer for an archive's member."""
    return salt(stored_name.rpartition("/")[2], size, name.removeprefix(stored_name))


def addresses(files: np.ndarray, places: np.ndarray) -> np.ndarray:
    return scramble(files + scramble(places.astype(np.uint64), 0), 0)


class DocumentKeys(NamedTuple):
    identities: np.ndarray
    origins: np.ndarray
    addresses: np.ndarray | None


def pass_records(hashes: np.ndarray, passes: np.ndarray | int) -> np.ndarray:
    records = np.empty(len(hashes), PASSES)
    records["high"], records["low"], records["passes"] = hashes["high"], hashes["low"], passes
    return records


def _summed(records: np.ndarray) -> np.ndarray:
    """Sum records that are sorted by their high halves into one for each hash."""
    if (records["high"][1:] != records["high"][:-1]).all():
        return records
    records = records.take(np.lexsort((records["low"], records["high"])))
    high, low = records["high"], records["low"]
    firsts = np.flatnonzero(np.append(True, (high[1:] != high[:-1]) | (low[1:] != low[:-1])))
    return pass_records(
        records.take(firsts), np.add.reduceat(records["passes"].astype(np.int64), firsts).clip(0, _MOST)
    )


class PassCounts:
    def __init__(self, records: Iterable[np.ndarray]) -> None:
        self._spill, scratch = Spill(), Spill()
        self._runs: list[tuple[np.uint64, np.uint64, list[SpilledArray]]] = []  # by their lowest and highest hashes
        for table in sorted_by_key(((each["high"], each) for each in records if len(each)), scratch):
            table = _summed(table)
            columns = [self._spill.put(table[name]) for name in PASSES.names or ()]
            self._runs.append((table["high"][0], table["high"][-1], columns))
        scratch.close()

    def of(self, keys: DocumentKeys) -> np.ndarray:
        """Return each document's passes.

        Each build has counted a document under its tokens, and under either its origin or its address.
        """
        as_read = self._of(widened(keys.origins, ORIGIN))
        if keys.addresses is not None:
            as_read += self._of(widened(keys.addresses, ADDRESS))
        return np.maximum(self._of(keys.identities), as_read)

    def _of(self, hashes: np.ndarray) -> np.ndarray:
        """Look up hashes.

        They are looked up in nearly sorted order. With its index in its low bits, a key needs no `argsort`.
        """
        counts, mask = np.zeros(len(hashes), np.int64), np.uint64((1 << len(hashes).bit_length()) - 1)
        keys = np.sort(hashes["high"] & ~mask | np.arange(len(hashes), dtype=np.uint64))
        order = (keys & mask).view(np.int64)
        ordered = hashes.take(order)
        high, low = np.ascontiguousarray(ordered["high"]), ordered["low"]
        for lowest, highest, columns in self._runs:
            start, end = np.searchsorted(keys, lowest & ~mask), np.searchsorted(keys, highest | mask, "right")
            if start < end:
                highs, lows, passes = map(self._spill.mapped, columns)
                for which, at in found_at((highs, lows), high[start:end], low[start:end]):
                    counts[order[start + which]] += passes[at]
        return counts

    def records(self) -> Iterator[np.ndarray]:
        for _, _, columns in self._runs:
            records = np.empty(columns[0].count, PASSES)
            for name, stored in zip(PASSES.names or (), columns, strict=True):
                records[name] = self._spill.get(stored)
            yield records
