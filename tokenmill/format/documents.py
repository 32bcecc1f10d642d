"""Read long stretches of whole documents from a split, however it is packed."""

import numpy as np
import pyarrow as pa

from tokenmill.format.splits import Masks, SplitReader
from tokenmill.storage.pinned import Array


def arrow_array(values: Array, valid: Array | None = None) -> pa.Array:
    """Wrap numbers or bools, with nulls where they are not `valid`. `pa.array` would import pandas, slowly."""
    data = np.packbits(values, bitorder="little") if values.dtype == bool else np.ascontiguousarray(values)
    buffers = [None if valid is None else arrow_array(valid).buffers()[1], pa.py_buffer(data)]
    return pa.Array.from_buffers(pa.from_numpy_dtype(values.dtype), len(values), buffers)


def copy_runs(values: Array, starts: Array, lengths: Array) -> Array:
    """Return `values[start : start + length]` for each pair, end to end. Arrow copies each run at once."""
    if not (total := int(lengths.sum())):
        return values[:0]
    views = pa.LargeListViewArray.from_arrays(
        arrow_array(starts.astype(np.int64)), arrow_array(lengths.astype(np.int64)), arrow_array(values)
    )
    joined = views.flatten()
    return np.frombuffer(joined.buffers()[1], values.dtype, total, joined.offset * values.itemsize)


def documents_between(split: SplitReader, first: int, end: int, masks: Masks | None = None) -> Array:
    """Return the tokens of documents `first` to `end`, or their `masks` as bytes, end to end."""

    def read(start: int, stop: int) -> Array:
        return masks.read(start, stop).view(np.uint8) if masks else split.tokens.read(start, stop)

    if not split.packed or first == end:
        return read(split.offset(first), split.offset(end))
    pieces = split.ordered_pieces(*split.entries_between(first, end))
    low, high = pieces.position.min(), (pieces.position + pieces.length).max()
    return copy_runs(read(low, high), pieces.position - low, pieces.length)
