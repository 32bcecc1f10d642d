"""Find a tokenizer's special tokens in text, and encode text in which only some of them are meant as such."""

import re
from collections.abc import Collection, Iterable
from dataclasses import replace
from functools import lru_cache
from itertools import groupby

import numpy as np
import orjson

from tokenmill.tokenizer.reference import Encoded, Reference, plain_definition
from tokenmill.tokenizer.resolve import Tokenizer, token_ids

_ALIASES_FROM = 0x10F000  # for private use


def _any_of(spellings: list[str]) -> str:
    """Of sorted strings, the longest that matches. As a tree, since a tokenizer may have thousands."""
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
        """As long as the spelling, so that no place in a text moves."""
        return self._aliases[spelling[0]] + spelling[1:]

    def holds_alias(self, text: str) -> bool:
        return any(each in text for each in self._aliases.values())

    def aliased(self, text: str, but: Collection[int]) -> str:
        """With an alias for each special token, but those that start at these places."""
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
