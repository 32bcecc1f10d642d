"""Sets of whole numbers, held as int64 arrays of [start, end) rows, in order and apart."""

import operator
from collections.abc import Iterable
from typing import Any

import numpy as np

from tokenmill.errors import TokenmillError
from tokenmill.storage.pinned import Array

#: Past the end of any run, and far enough from the end of int64.
FAR = 1 << 62
MOST_LISTED = 10_000_000


def merged(pairs: Any = ()) -> Array:
    """Return the union of any ranges."""
    rows = np.asarray(pairs, np.int64).reshape(-1, 2)
    rows = rows[rows[:, 0] < rows[:, 1]]
    starts, ends = np.sort(rows[:, 0]), np.sort(rows[:, 1])
    gaps = np.flatnonzero(starts[1:] > ends[:-1])
    return np.column_stack([np.append(starts[:1], starts[gaps + 1]), np.append(ends[gaps], ends[-1:])])


def holds(ranges: Array, numbers: Any) -> Array:
    return np.searchsorted(ranges.reshape(-1), numbers, side="right") % 2 == 1


def listed(name: str, given: Any) -> Array:
    """Parse an option that is a range, or a collection of numbers and ranges. A range of any length takes one row."""
    if given is None:
        return merged()
    if isinstance(given, str | bytes) or not isinstance(given, Iterable):
        raise TokenmillError(f"{name} takes a list or a range, such as [47] or range(136, 152), not {given!r}.")
    edges: list[int] = []
    for item in [given] if isinstance(given, range) else given:
        for run in _runs(name, item):
            if run.start < 0:
                raise TokenmillError(f"{name} holds {run.start}. They are counted from 0.")
            edges += min(run.start, FAR), min(run.stop, FAR)
        if len(edges) > 2 * MOST_LISTED:
            raise _too_many(name)
    return merged(edges)


def _runs(name: str, item: Any) -> Iterable[range]:
    if isinstance(item, range) and item.step == 1:
        return [item]
    if isinstance(item, range):
        if item[MOST_LISTED:]:
            raise _too_many(name)
        return (range(number, number + 1) for number in item)
    if isinstance(item, bool | np.bool_) or not hasattr(item, "__index__") or np.ndim(item):
        raise TokenmillError(f"{name} holds {item!r}, which is neither an integer nor a range.")
    return [range(number := operator.index(item), number + 1)]


def _too_many(name: str) -> TokenmillError:
    return TokenmillError(f"{name} lists more than {MOST_LISTED:,} numbers. Give neighbours as a range.")
