"""Locate tokens in rendered text: which special tokens it spells, and which bytes each token stands for."""

import re
from collections.abc import Collection, Iterable
from dataclasses import replace
from functools import lru_cache
from itertools import groupby

import numpy as np
import orjson

from tokenmill.format.documents import arrow_array
from tokenmill.tokenizer import config
from tokenmill.tokenizer.reference import Encoded, Reference, plain_definition
from tokenmill.tokenizer.resolve import Tokenizer, token_ids
from tokenmill.tokenizer.utf8 import binary_array, text_buffer

_ALIASES_FROM = 0x10F000  # for private use


def _any_of(spellings: list[str]) -> str:
    """Return a pattern for the longest of some sorted strings. It is a tree, since a tokenizer may have thousands."""
    branches = [
        re.escape(first) + _any_of([each[1:] for each in group])
        for first, group in groupby(filter(None, spellings), lambda each: each[0])
    ]
    if len(branches) < 2 and not (branches and "" in spellings):
        return "".join(branches)
    return f"(?:{'|'.join(branches)}){'?' * ('' in spellings)}"


class Specials:
    def __init__(self, spellings: Iterable[str]) -> None:
        spellings = sorted({each for each in spellings if each})
        self.pattern = re.compile(_any_of(spellings) or "(?!)")
        self.initials = sorted({each[0] for each in spellings})
        self._aliases = {initial: chr(_ALIASES_FROM + n) for n, initial in enumerate(self.initials)}

    def alias(self, spelling: str) -> str:
        """Return an alias as long as the spelling, so that no place in a text moves."""
        return self._aliases[spelling[0]] + spelling[1:]

    def holds_alias(self, text: str) -> bool:
        return any(each in text for each in self._aliases.values())

    def aliased(self, text: str, but: Collection[int]) -> str:
        """Return the text with an alias for each special token, but those that start at these places."""
        return self.pattern.sub(lambda found: found[0] if found.start() in but else self.alias(found[0]), text)


@lru_cache(2)
def specials_of(tokenizer: Tokenizer) -> Specials:
    return Specials(tokenizer.special_spellings)


class AliasEncoder:
    """Gives a special token for its alias, and text for its spelling. A text is still encoded whole."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        original, plain = orjson.loads(tokenizer.data), plain_definition(tokenizer)
        ids, spellings = token_ids(original), set(tokenizer.special_spellings)
        tokens = [each for each in original.get("added_tokens") or [] if each["content"] in spellings]
        aliases = [
            token | {"id": id_, "content": specials_of(tokenizer).alias(token["content"]), "special": False}
            for id_, token in enumerate(tokens, tokenizer.vocab_size)
        ]
        plain["added_tokens"] = [*(plain.get("added_tokens") or []), *aliases]
        self._reference = Reference(replace(tokenizer, vocab_size=tokenizer.vocab_size + len(aliases)), plain)
        meant = [*range(tokenizer.vocab_size), *(ids[token["content"]] for token in tokens)]
        self._meant = np.array(meant, tokenizer.dtype)

    def encode(self, texts: list[str]) -> Encoded:
        tokens, offsets = self._reference.encode(texts)
        return Encoded(self._meant[tokens], offsets)


alias_encoder = lru_cache(1)(AliasEncoder)


_BYTE = re.compile(r"<0x([0-9A-F]{2})>")


class TokenBytes:
    """The bytes of each token. They spell the text as the tokenizer has normalised it, with any space that it adds."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        definition = orjson.loads(tokenizer.data)
        model, ids = definition["model"], token_ids(definition)
        added = {token["content"] for token in definition.get("added_tokens") or []}
        bytes_of = {ord(character): byte for byte, character in enumerate(config.byte_characters())}
        is_byte_level = config.is_byte_level(definition)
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
        self._only_loses = config.adds_and_changes_nothing(definition, ids)
        self.spells_exactly = self._only_loses and not tokenizer.loses_text
        self.is_special = np.zeros(tokenizer.vocab_size, bool)
        self.is_special[[ids[each] for each in tokenizer.special_spellings]] = True

    def starts(self, tokens: np.ndarray) -> np.ndarray:
        """Return where each token starts in the bytes of them all, with the end last."""
        starts = np.zeros(len(tokens) + 1, np.int64)
        np.cumsum(self._sizes.take(tokens), out=starts[1:])
        return starts

    def spelled(self, tokens: np.ndarray) -> bytes:
        return text_buffer(self._table.take(arrow_array(tokens)))[0].tobytes()

    def of_each_id(self) -> list[bytes]:
        return self._table.to_pylist()

    def respelled(self, tokens: np.ndarray, bounds: list[int], texts: list[bytes]) -> list[int]:
        """Find the texts that their tokens do not spell exactly. `bounds` are in the bytes of all the tokens."""
        if self._only_loses:
            return [n for n, text in enumerate(texts) if bounds[n + 1] - bounds[n] != len(text)]
        spelled = self.spelled(tokens)
        return [n for n, text in enumerate(texts) if spelled[bounds[n] : bounds[n + 1]] != text]


token_bytes_of = lru_cache(1)(TokenBytes)
