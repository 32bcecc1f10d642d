"""A hash of each document's tokens, by which it is known in an earlier build. It needs no row, only the part."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import xxhash

from tokenmill.parts.cache import HASH, OF_TOKENS
from tokenmill.tokenizer.utf8 import text_buffer

#: Above this mean size, copying documents costs more than slicing them one by one.
_COPIED_BYTES = 512


def identities(tokens: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Of documents that lie end to end, BOS and EOS included, in the tokenizer's own dtype."""
    offsets = np.append(0, np.cumsum(lengths, dtype=np.int64)) * tokens.itemsize
    if tokens.nbytes > _COPIED_BYTES * len(lengths):
        edges = offsets.tolist()
        documents = list(map(tokens.view(np.uint8).data.__getitem__, map(slice, edges, edges[1:])))
    else:
        buffers = [None, pa.py_buffer(offsets), pa.py_buffer(tokens)]
        documents = pa.Array.from_buffers(pa.large_binary(), len(lengths), buffers).to_pylist()
    return np.frombuffer(b"".join(map(xxhash.xxh3_128_digest, documents)), HASH)


def text_hashes(texts: pa.LargeBinaryArray) -> np.ndarray:
    data, offsets = text_buffer(texts)
    return identities(data, np.diff(offsets))


@dataclass(frozen=True)
class IdentityColumn:
    name = "identity"
    dtype = HASH
    libraries = ()
    key = "hash" + OF_TOKENS
