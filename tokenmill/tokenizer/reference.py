"""The `tokenizers` library, which is the authority on every id. Both its 1.x and 0.2x interfaces work."""

from collections.abc import Sequence
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import orjson
import tokenizers

from tokenmill.caller import set_for_now
from tokenmill.errors import TokenmillError
from tokenmill.format.codec import make_plain
from tokenmill.tokenizer.resolve import Tokenizer, token_ids


class Encoded(NamedTuple):
    """The ids of some texts, without BOS or EOS."""

    tokens: np.ndarray
    offsets: np.ndarray  # int64, documents + 1 of them, from 0

    def document(self, index: int) -> np.ndarray:
        return self.tokens[self.offsets[index] : self.offsets[index + 1]]

    @staticmethod
    def of(documents: Sequence[np.ndarray], dtype: str) -> "Encoded":
        offsets = np.cumsum([0, *map(len, documents)])
        return Encoded(np.concatenate([np.empty(0, dtype), *documents], dtype=dtype, casting="unsafe"), offsets)


def plain_definition(tokenizer: Tokenizer, parse_specials: bool = False) -> dict[str, Any]:
    """Return the tokenizer's definition for encoding plain text.

    With `parse_specials`, the added tokens are found in text just as the library would find them.
    """
    definition = orjson.loads(tokenizer.data)
    if not parse_specials:
        return make_plain(definition, (tokenizer.eos, tokenizer.bos, *tokenizer.markers))
    added = [token | {"special": False} for token in definition.pop("added_tokens", None) or []]
    return make_plain(definition, ()) | {"added_tokens": added}


class Reference:
    name = f"tokenizers {tokenizers.__version__}"
    is_slow = tokenizers.__version__.startswith("0.")

    def __init__(self, tokenizer: Tokenizer, definition: dict[str, Any]) -> None:
        self._dtype = tokenizer.dtype
        try:
            loaded: Any = tokenizers.Tokenizer.from_str(orjson.dumps(definition).decode())
            self._compiled = hasattr(loaded, "compile")
            self._library = loaded.compile() if self._compiled else loaded
        except Exception as error:  # the library raises bare Exception
            raise TokenmillError(f"{self.name} cannot load the tokenizer {tokenizer.name}: {error}") from None
        if not self._compiled:
            self._library.encode_special_tokens = True
        ids = token_ids(definition)
        for token in definition.get("added_tokens") or []:
            found = self._library.token_to_id(token["content"])  # 1.x knows a normalised token by another spelling
            if found != ids[token["content"]] and not (found is None and token["normalized"]):
                raise TokenmillError(
                    f"{tokenizer.name} gives {token['content']!r} the id {ids[token['content']]}, but {self.name} "
                    f"loads it as {found}. Save the tokenizer again."
                )

    def encode(self, texts: list[str]) -> Encoded:
        if self._compiled:
            library: Any = tokenizers
            if (threads := library.get_max_threads()) != 1:  # our own threads fill the cores
                set_for_now(library.set_max_threads, 1, threads)
            encodings = self._library.encode_batch(
                texts, add_special_tokens=False, encode_special_tokens=True, padding=None, truncation=None
            )
            return Encoded.of([np.from_dlpack(encoding.ids_dlpack) for encoding in encodings], self._dtype)
        ids = [encoding.ids for encoding in self._library.encode_batch_fast(texts, add_special_tokens=False)]
        offsets = np.cumsum([0, *map(len, ids)])
        return Encoded(np.fromiter(chain.from_iterable(ids), self._dtype, offsets[-1]), offsets)


def decode_few(tokenizer: Tokenizer, documents: list[list[int]]) -> list[str]:
    """Decode with the tokenizer's decoder over these ids alone, which loads in a tenth of the time."""
    definition = orjson.loads(tokenizer.data)
    wanted = {id_: number for number, id_ in enumerate(dict.fromkeys(chain.from_iterable(documents)))}
    vocab = {token: wanted[id_] for token, id_ in token_ids(definition).items() if id_ in wanted} | {"": len(wanted)}
    model = {"type": "WordLevel", "vocab": vocab, "unk_token": ""}
    small = {"version": "1.0", "added_tokens": [], "decoder": definition.get("decoder"), "model": model}
    library: Any = tokenizers.Tokenizer.from_str(orjson.dumps(small).decode())
    library = library.compile() if hasattr(library, "compile") else library
    return [library.decode([wanted[id_] for id_ in ids]) for ids in documents]
