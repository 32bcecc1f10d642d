"""Find the three special tokens of fill-in-the-middle in a tokenizer."""

import re
from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

import orjson

from tokenmill.errors import TokenmillError
from tokenmill.recipe.model import Fim
from tokenmill.tokenizer.resolve import Tokenizer, token_ids

#: DeepSeek's `hole` stands before the suffix, and its `end` before the middle.
_USUAL = {
    "prefix": r"fim.?(prefix|begin)|PRE",
    "suffix": r"fim.?(suffix|hole)|SUF",
    "middle": r"fim.?(middle|end)|MID",
}
_PIECES = ("a", " b", "c\n", "  d", ".", " ", "E")


class Markers(NamedTuple):
    prefix: int
    suffix: int
    middle: int


def find_markers(fim: Fim, tokenizer: Tokenizer) -> Markers:
    definition = orjson.loads(tokenizer.data)
    ids, added = token_ids(definition), [token["content"] for token in definition.get("added_tokens") or []]
    found = []
    for key, usual in _USUAL.items():
        if named := getattr(fim, key):
            spellings = [named] if named in added else []
        else:
            spellings = [each for each in added if re.fullmatch(rf"▁?[<\[][|｜]?({usual})[|｜]?[>\]]", each)]
        if len(spellings) != 1:
            lack = f'no special token "{named}"' if named else f"no one usual marker for the {key}"
            raise TokenmillError(
                f"fim needs three special tokens, and {tokenizer.name} has {lack}. Name them, as in fim: {{rate: "
                f"{fim.rate}, prefix: TOKEN, suffix: TOKEN, middle: TOKEN}}. Or take a tokenizer that has them, which "
                "train-tokenizer makes with --special '<|fim_prefix|>' --special '<|fim_suffix|>' --special "
                "'<|fim_middle|>'."
            )
        found.append(ids[spellings[0]])
    if len({*found} - {tokenizer.eos, tokenizer.bos}) < len(found):
        raise TokenmillError("fim needs three different tokens, of which none is the EOS or the BOS. Name others.")
    return Markers(*found)


def with_special(tokenizer: Tokenizer, ids: Iterable[int]) -> Tokenizer:
    """Make these added tokens special, where the tokenizer itself would find them in any text."""
    wanted, added = set(ids), orjson.loads(tokenizer.data)["added_tokens"]
    plain = {each["id"]: each["content"] for each in added if each["id"] in wanted and not each["special"]}
    return replace(tokenizer, markers=tuple(plain), special_spellings=(*tokenizer.special_spellings, *plain.values()))


def check_pieces_join(tokenizer: Tokenizer) -> None:
    from tokenmill.format.codec import TextCodec

    codec = TextCodec(tokenizer.data, (tokenizer.eos, tokenizer.bos))
    if codec.decode([id_ for piece in _PIECES for id_ in codec.encode(piece)]) != "".join(_PIECES):
        raise TokenmillError(
            f"fim cuts a text in three, and {tokenizer.name} adds or changes characters, so the pieces would not join "
            "up again. Take a byte-level tokenizer, or remove fim."
        )
