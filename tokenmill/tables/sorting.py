"""Sort more documents than fit in memory."""

from collections.abc import Iterable, Iterator

import numpy as np

from tokenmill.storage.spill import Spill, Stored
from tokenmill.tables.records import joined

SORT_ROWS = 1 << 20
MERGE_ROWS = 1 << 20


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
