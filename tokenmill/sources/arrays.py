"""Between Arrow and NumPy, through their buffers. `pa.array`, `pa.scalar` and `to_numpy` import pandas, slowly."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa


def binary_array(values: Sequence[bytes]) -> pa.LargeBinaryArray:
    offsets = np.zeros(len(values) + 1, np.int64)
    np.cumsum(np.fromiter(map(len, values), np.int64, len(values)), out=offsets[1:])
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(b"".join(values))]
    return pa.Array.from_buffers(pa.large_binary(), len(values), buffers)


def mask_array(flags: np.ndarray) -> pa.BooleanArray:
    return pa.Array.from_buffers(pa.bool_(), len(flags), [None, pa.py_buffer(np.packbits(flags, bitorder="little"))])


def _bits(array: pa.Array, buffer: int) -> np.ndarray:
    packed = np.frombuffer(array.buffers()[buffer], np.uint8)
    return np.unpackbits(packed, count=array.offset + len(array), bitorder="little")[array.offset :].view(bool)


def present(array: pa.Array) -> np.ndarray:
    """Which rows are not null."""
    return _bits(array, 0) if 0 < array.null_count < len(array) else np.full(len(array), not array.null_count)


def true_rows(array: pa.BooleanArray) -> np.ndarray:
    return _bits(array, 1) & present(array) if len(array) else np.empty(0, bool)


def stored_numbers(array: pa.Array) -> np.ndarray:
    """Of an integer, floating or temporal column. Under a null there may be anything."""
    letter = "f" if pa.types.is_floating(array.type) else "u" if pa.types.is_unsigned_integer(array.type) else "i"
    width = array.type.byte_width
    return np.frombuffer(array.buffers()[1] or b"", f"{letter}{width}", len(array), array.offset * width)


def index_array(indices: np.ndarray) -> pa.Array:
    return pa.Array.from_buffers(
        pa.int64(), len(indices), [None, pa.py_buffer(np.ascontiguousarray(indices, np.int64))]
    )
