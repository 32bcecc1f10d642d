"""Text to ids and back with a build's tokenizer, on `tokenizers` 1.x and 0.2x."""

import json
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from tokenmill.errors import TokenmillError
from tokenmill.loader.folder import Array

_SURROGATE = re.compile("[\ud800-\udfff]")


class TextCodec:
    """Encodes as the builder does: special-token text stays text, and nothing is cut, padded or added."""

    def __init__(self, tokenizer_json: bytes) -> None:
        self._json = tokenizer_json
        try:
            from tokenizers import Tokenizer
        except ImportError:
            raise TokenmillError("encoding and decoding text needs: pip install tokenizers") from None
        try:
            settings = json.loads(tokenizer_json)
            settings.update(truncation=None, padding=None)
            if settings["model"].get("dropout"):
                settings["model"]["dropout"] = None
            tokenizer = Tokenizer.from_str(json.dumps(settings))
            if hasattr(tokenizer, "compile"):
                self._tokenizer, self._options = tokenizer.compile(), {"encode_special_tokens": True}
            else:
                tokenizer.encode_special_tokens = True  # type: ignore[attr-defined]
                self._tokenizer, self._options = tokenizer, {}  # type: ignore[assignment]
        except Exception as error:  # tokenizers raises the bare base class
            raise TokenmillError(f"tokenizer.json cannot be loaded: {error}") from None

    def __reduce__(self) -> tuple[Any, ...]:
        return TextCodec, (self._json,)  # a 0.2x tokenizer loses encode_special_tokens on its way to a worker

    def encode(self, text: str) -> list[int]:
        """The ids of `text`, with no BOS or EOS."""
        text = _SURROGATE.sub("\ufffd", text)
        options = {"add_special_tokens": False, **self._options}
        return list(self._tokenizer.encode(text, **options).ids)  # type: ignore[arg-type]

    def decode(self, ids: Sequence[int] | Array) -> str:
        """The text of `ids`, with special tokens spelled out."""
        return self._tokenizer.decode(np.asarray(ids, np.int64).tolist(), skip_special_tokens=False)
