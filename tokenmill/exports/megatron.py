"""Megatron's indexed dataset: raw tokens in `SPLIT.bin`, and one sequence a document in `SPLIT.idx`."""

import struct

import numpy as np

from tokenmill.exports.target import FileSet, Portion
from tokenmill.format.arrays import ranges
from tokenmill.format.splits import INDEX_BLOCK

NAMES = r"(train|val|test)\.(bin|idx)"
HOLDS_MASKS = UNPACKS = False

# Megatron has no uint32, and int32 has the same bytes for any id below 2**31.
_DTYPE_CODES = {"uint16": 8, "uint32": 4}
# Some of its readers take the dtype from the size of the vocabulary, and not from the index.
_NARROW_BELOW = 65_500


def write(folder: FileSet, portions: list[Portion]) -> None:
    for portion in portions:
        name, documents = portion.split.name, portion.documents
        dtype = (
            "uint16" if (manifest := portion.split.build.manifest)["vocab_size"] < _NARROW_BELOW else manifest["dtype"]
        )
        width = np.dtype(dtype).itemsize
        chunks = (chunk.astype(dtype, copy=False) for chunk in portion.chunks())
        folder.copy(f"{name}.bin", chunks, portion.tokens * width)
        with folder.create(f"{name}.idx") as file:
            file.write(struct.pack("<9sQBQQ", b"MMIDIDX", 1, _DTYPE_CODES[dtype], documents, documents + 1))
            for offsets in portion.offsets():
                file.write(np.diff(offsets).astype("<i4"))
            for offsets in portion.offsets():
                file.write(offsets[:-1] * width)
            for low, high in ranges(0, documents + 1, INDEX_BLOCK):
                file.write(np.arange(low, high, dtype="<i8"))
