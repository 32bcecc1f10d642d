"""Tables with a row for each document, kept on local disk so that memory stays flat."""

import os
from collections.abc import Iterable, Iterator
from tempfile import TemporaryFile
from typing import NamedTuple

import numpy as np

from tokenmill.mixing.records import joined
from tokenmill.storage.home import home

SORT_ROWS = 1 << 20
MERGE_ROWS = 1 << 20


class Stored(NamedTuple):
    offset: int
    count: int  # type: ignore[assignment]
    dtype: np.dtype


class Spill:
    """The file has no name, so nothing is left when the process dies. `/tmp` is often memory, so it is not used."""

    def __init__(self) -> None:
        home().make_folder()
        self.file = TemporaryFile(dir=home().url)  # noqa: SIM115
        self._size = 0

    def put(self, table: np.ndarray) -> Stored:
        stored = Stored(self._size, len(table), table.dtype)
        self._size += self.file.write(np.ascontiguousarray(table).view(np.uint8).data)
        self.file.flush()
        return stored

    def get(self, stored: Stored, start: int = 0, end: int | None = None) -> np.ndarray:
        size, end = stored.dtype.itemsize, stored.count if end is None else min(end, stored.count)
        return np.frombuffer(
            os.pread(self.file.fileno(), (end - start) * size, stored.offset + start * size), stored.dtype
        )

    def close(self) -> None:
        self.file.close()


def sorted_by_key(keyed: Iterable[tuple[np.ndarray, np.ndarray]], spill: Spill) -> Iterator[np.ndarray]:
    """A stable merge sort of (keys, table) pairs, in bounded memory."""
    runs: list[tuple[Stored, Stored]] = []
    held: list[tuple[np.ndarray, np.ndarray]] = []

    def close_run() -> None:
        keys = np.concatenate([each for each, _ in held])
        order = np.argsort(keys, kind="stable")
        runs.append((spill.put(keys[order]), spill.put(joined([table for _, table in held]).take(order))))
        held.clear()

    for pair in keyed:
        held.append(pair)
        if sum(len(keys) for keys, _ in held) >= SORT_ROWS:
            close_run()
    if held:
        close_run()

    step, at = max(MERGE_ROWS // max(len(runs), 1), 1), [0] * len(runs)
    while live := [run for run, (keys, _) in enumerate(runs) if at[run] < keys.count]:
        heads = {run: spill.get(runs[run][0], at[run], at[run] + step) for run in live}
        # Nothing that is still on disk can come before the earliest of the heads' last keys.
        limit, limiting = min((keys[-1], run) for run, keys in heads.items())
        counts = {
            run: int(np.searchsorted(keys, limit, "right" if run <= limiting else "left"))
            for run, keys in heads.items()
        }
        table = joined([spill.get(runs[run][1], at[run], at[run] + count) for run, count in counts.items()])
        yield table.take(np.argsort(np.concatenate([heads[run][:n] for run, n in counts.items()]), kind="stable"))
        for run, count in counts.items():
            at[run] += count
