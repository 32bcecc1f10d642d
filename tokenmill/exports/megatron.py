"""Megatron's indexed dataset: raw tokens in `SPLIT.bin`, and one sequence a document in `SPLIT.idx`."""

import struct

import numpy as np

from tokenmill.exports.portions import Portion
from tokenmill.exports.target import FileSet
from tokenmill.format.splits import INDEX_BLOCK, ranges

NAMES = r"(train|val|test)\.(bin|idx)"
HOLDS_MASKS = UNPACKS = False

# Megatron has no uint32, and int32 has the same bytes for any id below 2**31.
_DTYPE_CODES = {"uint16": 8, "uint32": 4}


def write(folder: FileSet, portions: list[Portion]) -> None:
    for portion in portions:
        name, dtype, documents = portion.split.name, portion.split.build.manifest["dtype"], portion.documents
        width = np.dtype(dtype).itemsize
        folder.copy(f"{name}.bin", portion.chunks(), portion.tokens * width)
        with folder.create(f"{name}.idx") as file:
            file.write(struct.pack("<9sQBQQ", b"MMIDIDX", 1, _DTYPE_CODES[dtype], documents, documents + 1))
            for offsets in portion.offsets():
                file.write(np.diff(offsets).astype("<i4"))
            for offsets in portion.offsets():
                file.write(offsets[:-1] * width)
            for low, high in ranges(0, documents + 1, INDEX_BLOCK):
                file.write(np.arange(low, high, dtype="<i8"))
