"""The bytes that each token stands for. `tokenizers` 1.x gives no offsets, so they are counted from these."""

import re
from functools import lru_cache

import numpy as np
import orjson
import pyarrow as pa

from tokenmill.tokenizer import config as traits
from tokenmill.tokenizer.resolve import Tokenizer, token_ids
from tokenmill.tokenizer.utf8 import binary_array, text_buffer

_BYTE = re.compile(r"<0x([0-9A-F]{2})>")


class Surfaces:
    """They spell the text as the tokenizer has normalised it, with any space that it adds."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        definition = orjson.loads(tokenizer.data)
        model, ids = definition["model"], token_ids(definition)
        added = {token["content"] for token in definition.get("added_tokens") or []}
        bytes_of = {ord(character): byte for byte, character in enumerate(traits.byte_characters())}
        is_byte_level = traits.is_byte_level(definition)
        prefix, suffix = (model.get(key) or "" for key in ("continuing_subword_prefix", "end_of_word_suffix"))

        def surface(token: str) -> bytes:
            if token in added:
                return token.encode()
            token = token.removeprefix(prefix).removesuffix(suffix) or token
            if is_byte_level:
                return token.translate(bytes_of).encode("latin-1", "replace")
            if model.get("byte_fallback") and (byte := _BYTE.fullmatch(token)):
                return bytes.fromhex(byte[1])
            return token.replace("▁", " ").encode()

        table = [b""] * tokenizer.vocab_size
        for token, id_ in ids.items():
            table[id_] = surface(token)
        self._table = binary_array(table)
        self._sizes = np.fromiter(map(len, table), np.int32, len(table))
        self._only_loses = traits.adds_and_changes_nothing(definition, ids)
        self.is_special = np.zeros(tokenizer.vocab_size, bool)
        self.is_special[[ids[each] for each in tokenizer.special_spellings]] = True

    def starts(self, tokens: np.ndarray) -> np.ndarray:
        """Where each token starts in the bytes of them all, with the end last."""
        starts = np.zeros(len(tokens) + 1, np.int64)
        np.cumsum(self._sizes.take(tokens), out=starts[1:])
        return starts

    def respelled(self, tokens: np.ndarray, bounds: list[int], texts: list[bytes]) -> list[int]:
        """The texts that their tokens do not spell exactly. `bounds` are in the bytes of all the tokens."""
        if self._only_loses:
            return [n for n, text in enumerate(texts) if bounds[n + 1] - bounds[n] != len(text)]
        buffers = [None, pa.py_buffer(np.ascontiguousarray(tokens))]  # `pa.array` would import pandas
        indices = pa.Array.from_buffers(pa.from_numpy_dtype(tokens.dtype), len(tokens), buffers)
        spelled = text_buffer(self._table.take(indices))[0].tobytes()
        return [n for n, text in enumerate(texts) if spelled[bounds[n] : bounds[n + 1]] != text]


surfaces_of = lru_cache(1)(Surfaces)
