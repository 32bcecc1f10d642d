"""A MinHash signature of each text's word 5-grams. Two agree in about the share of slots that is their similarity."""

import numpy as np
import pyarrow as pa

from tokenmill.tokenizer.utf8 import text_buffer

SLOTS = 128
#: With 8 bits a slot, the pages of one template would crowd into the same few bands.
SIGNATURE = np.dtype([("slots", "<u2", SLOTS)])


def signatures_of(texts: pa.LargeBinaryArray) -> np.ndarray:
    from tokenmill.filters.dedup import signing  # numba loads slowly, and a cached column needs none

    data, offsets = text_buffer(texts)
    data = data.view()
    data.flags.writeable = False  # or numba would compile once for each kind of buffer
    signatures = np.empty(len(texts), SIGNATURE)
    signing.sign(data, offsets, signing.table_for(signing.characters_in(data)), signatures["slots"])
    return signatures
