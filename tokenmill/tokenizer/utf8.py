"""Texts as one buffer of valid UTF-8, and its characters beyond ASCII, without making strings."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

#: Above this mean size, copying runs of bytes costs more than slicing them one by one.
_COPIED_BYTES = 512


def binary_array(values: Sequence[bytes]) -> pa.LargeBinaryArray:
    offsets = np.zeros(len(values) + 1, np.int64)
    np.cumsum(np.fromiter(map(len, values), np.int64, len(values)), out=offsets[1:])
    return as_binary(np.frombuffer(b"".join(values), np.uint8), offsets)


def text_buffer(texts: pa.LargeBinaryArray) -> tuple[np.ndarray, np.ndarray]:
    """Return all the texts' bytes, and the offsets into them, from 0. Nothing is copied but the offsets."""
    if not len(texts) or texts.buffers()[2] is None:
        return np.empty(0, np.uint8), np.zeros(len(texts) + 1, np.int64)
    offsets = np.frombuffer(texts.buffers()[1], np.int64, len(texts) + 1, 8 * texts.offset)
    return np.frombuffer(texts.buffers()[2], np.uint8)[offsets[0] : offsets[-1]], offsets - offsets[0]


def as_binary(items: np.ndarray, offsets: np.ndarray) -> pa.LargeBinaryArray:
    """View the runs of bytes or tokens between the offsets as Arrow's byte strings."""
    buffers = [None, pa.py_buffer(offsets.astype(np.int64) * items.itemsize), pa.py_buffer(items)]
    return pa.Array.from_buffers(pa.large_binary(), len(offsets) - 1, buffers)


def framed(tokens: np.ndarray, offsets: np.ndarray, bos: int | None, eos: int) -> np.ndarray:
    """Put the BOS and EOS round each document. Arrow's join copies whole documents, as `np.insert` would not."""
    before, after = binary_array(
        [np.array(ids, tokens.dtype).tobytes() for ids in ([] if bos is None else [bos], [eos])]
    )
    return text_buffer(pc.binary_join_element_wise(before, after, as_binary(tokens, offsets)))[0].view(tokens.dtype)


def strings(texts: pa.LargeBinaryArray) -> list[str]:
    return texts.view(pa.large_string()).to_pylist()


def run_hashes(data: np.ndarray, offsets: np.ndarray) -> bytes:
    """Return 16 bytes of hash for each run of bytes between the offsets."""
    if len(data) > _COPIED_BYTES * (len(offsets) - 1):
        edges = offsets.tolist()
        runs = map(data.data.__getitem__, map(slice, edges, edges[1:]))
    else:
        runs = as_binary(data, offsets).to_pylist()
    return b"".join(map(xxhash.xxh3_128_digest, runs))


def code_points(data: np.ndarray, lowest_lead: int = 0xC0) -> tuple[np.ndarray, np.ndarray]:
    """Return the position and code point of each character whose first byte is `lowest_lead` or above."""
    at = np.flatnonzero(data >= lowest_lead)
    lead = data[at]
    points = (lead & 0x1F).astype(np.int32) << 6 | data[at + 1] & 0x3F
    for size, first, bits in ((3, 0xE0, 0x1FFFF), (4, 0xF0, 0x1FFFFF)):
        longer = np.flatnonzero(lead >= first)
        points[longer] = (points[longer] << 6 | data[at[longer] + size - 1] & 0x3F) & bits
    return at, points


#: They do not cut a word in two.
APOSTROPHES = "'’‘ʼ`´"
#: Thai and Lao, Myanmar, and Khmer: alphabets that put no space between words.
UNSPACED_ALPHABETS = ((0x0E00, 0x0EFF), (0x1000, 0x109F), (0x1780, 0x17FF))
#: Those; kana and Bopomofo; Han and Yi.
UNSPACED = (
    *UNSPACED_ALPHABETS,
    *((0x3005, 0x3007), (0x3041, 0x312F), (0x31A0, 0x31FF), (0x3400, 0xA48F)),
    *((0xF900, 0xFAFF), (0xFF66, 0xFF9F), (0x20000, 0x3FFFF)),
)
