"""Text to ids and back with a build's tokenizer, on `tokenizers` 1.x and 0.2x."""

import json
import re
from collections.abc import Collection, Sequence
from functools import cached_property, lru_cache
from typing import Any

import numpy as np

from tokenmill.errors import TokenmillError
from tokenmill.storage.pinned import Array

_SURROGATE = re.compile("[\ud800-\udfff]")


def make_plain(
    definition: dict[str, Any], special_ids: Collection[int | None], hide_specials: bool = True
) -> dict[str, Any]:
    """Change a parsed tokenizer.json so that nothing adds, cuts or randomises tokens, and no text spells a special.

    The builder encodes with this too. For decoding, the specials must keep their names.
    """
    definition.update(truncation=None, padding=None, post_processor=None)
    model, added = definition["model"], definition.get("added_tokens") or []
    if "dropout" in model:
        model["dropout"] = None
    for token in added:
        token["special"] = token.get("special") or token["id"] in special_ids
        # Normalised, `<s>` would be known as `▁<s>`. No special is sought in text, so no id moves.
        token["normalized"] = token.get("normalized", False) and not token["special"]
    for token in added if hide_specials else ():
        # A Unigram model holds its specials as ordinary pieces too, and would find `</s>` in a document.
        is_piece = isinstance(model["vocab"], list) and token["id"] < len(model["vocab"])
        if token["special"] and is_piece and token["id"] != model.get("unk_id"):
            token["content"] = model["vocab"][token["id"]][0] = f"\U0010ffff\ufffe{token['id']}\U0010ffff"
    return definition


@lru_cache(maxsize=2)  # a program that traces many steps opens the same build for each
def _load(tokenizer_json: bytes, special_ids: frozenset[int | None], hide_specials: bool) -> Any:
    try:
        from tokenizers import Tokenizer
    except ImportError:
        raise TokenmillError("encoding and decoding text needs: pip install tokenizers") from None
    try:
        definition = make_plain(json.loads(tokenizer_json), special_ids, hide_specials)
        tokenizer: Any = Tokenizer.from_str(json.dumps(definition))
        return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer
    except Exception as error:  # tokenizers raises the bare base class
        raise TokenmillError(f"tokenizer.json cannot be loaded: {error}") from None


class TextCodec:
    """Encodes as the builder does. `special_ids` are the build's BOS and EOS."""

    def __init__(self, tokenizer_json: bytes, special_ids: Collection[int | None] = ()) -> None:
        self._json, self._special_ids = tokenizer_json, frozenset(special_ids)

    def __reduce__(self) -> tuple[Any, ...]:
        # A 0.2x tokenizer loses encode_special_tokens on its way to a worker.
        return TextCodec, (self._json, self._special_ids)

    @cached_property
    def _encoder(self) -> Any:
        return _load(self._json, self._special_ids, hide_specials=True)

    @cached_property
    def _decoder(self) -> Any:
        return _load(self._json, self._special_ids, hide_specials=False)

    def encode(self, text: str) -> list[int]:
        """Return the ids of `text`, with no BOS or EOS."""
        options = {"add_special_tokens": False, "encode_special_tokens": True}
        if hasattr(self._encoder, "no_padding"):  # 0.2x takes it as a setting
            self._encoder.encode_special_tokens = options.pop("encode_special_tokens")
        return list(self._encoder.encode(_SURROGATE.sub("\ufffd", text), **options).ids)

    def decode(self, ids: Sequence[int] | Array) -> str:
        """Return the text of `ids`, with special tokens spelled out."""
        return self._decoder.decode(np.asarray(ids, np.int64).tolist(), skip_special_tokens=False)
