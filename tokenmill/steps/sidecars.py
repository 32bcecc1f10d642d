"""A value for each document of a part, cached beside it. Making one reads the input again, but never encodes."""

from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import groupby

import numpy as np

from tokenmill.concurrency import Threads, ordered_map
from tokenmill.digest import digest
from tokenmill.errors import TokenmillError, TransientError
from tokenmill.parts.tokenize import Slice, unit_slices
from tokenmill.sources.documents import Documents
from tokenmill.steps.batches import map_batches
from tokenmill.steps.stream import Entry, Stream


@dataclass(frozen=True)
class Kind:
    key: str  # covers everything that changes the values
    dtype: str
    values: Callable[[Documents], np.ndarray]
    score: str | None = None  # a column that `values` needs


class Sidecars:
    def __init__(self, stream: Stream, kind: Kind, threads: Threads) -> None:
        self._stream, self._kind, self._threads = stream, kind, threads
        self._ready = 0  # how many of the stream's entries have one

    def _key(self, entry: Entry) -> str:
        return digest(entry.part.receipt.key, entry.part.receipt.index_checksum, self._kind.key)

    def _make(self, entries: Sequence[Entry]) -> None:
        """For consecutive parts of one unit."""
        job, kind = entries[0].job, self._kind
        missing = {entry.part.number: entry for entry in entries if job.cache.sidecar(self._key(entry)) is None}
        if not missing:
            return

        def evaluate(piece: Slice) -> tuple[Slice, np.ndarray]:
            return piece, kind.values(piece.documents).astype(kind.dtype)

        pieces = (p for p in unit_slices(job.unit, replace(job.reading, score=kind.score)) if p.part in missing)
        held = []
        with closing(map_batches(job.threads, evaluate, pieces)) as evaluated:
            for piece, values in evaluated:
                held.append(values)
                if piece.ends_part:
                    entry, values, held = missing.pop(piece.part), np.concatenate(held), []
                    if len(values) != entry.part.receipt.documents:
                        break
                    job.cache.write_sidecar(self._key(entry), values.tobytes())
                    if not missing:
                        return
        raise TokenmillError(
            f"{job.unit.files[0].name} no longer has the rows that were tokenized. Run the build again."
        )

    def of(self, number: int) -> np.ndarray:
        """For the stream's `number`-th part. Those of all its parts so far are made together, side by side."""
        entries = self._stream.entries
        try:
            if number >= self._ready:
                units = [list(parts) for _, parts in groupby(entries[self._ready :], lambda entry: entry.unit)]
                list(ordered_map(self._threads, self._make, units, 64))
                self._ready = len(entries)
            for _ in range(3):
                if (data := entries[number].job.cache.sidecar(self._key(entries[number]))) is not None:
                    return np.frombuffer(data, self._kind.dtype)
                self._make([entries[number]])  # it was pruned
        except TokenmillError as error:
            raise type(error)(f'source "{self._stream.name}": {error}') from None
        raise TransientError(f"files keep vanishing from {entries[number].job.cache.root}. Run the build again.")
