"""A MinHash signature of each text's word 5-grams. Two agree in about the share of slots that is their similarity."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from tokenmill.chat.conversation import Conversation
from tokenmill.tokenizer.utf8 import binary_array, text_buffer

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


def conversation_signatures(conversations: Sequence[Conversation]) -> np.ndarray:
    """Sign prompts and replies apart. Two conversations agree in a slot only where both sides do."""
    sides = signatures_of(binary_array([side.encode() for each in conversations for side in each.sides()]))
    signatures = sides[::2].copy()
    signatures["slots"] += sides["slots"][1::2] * np.uint16(0x9E37)
    return signatures
