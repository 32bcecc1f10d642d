"""Find a recipe's tokenizer and its special ids, from its JSON alone."""

import hashlib
import json
import re
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import orjson

from tokenmill.errors import TokenmillError, redact, suggest
from tokenmill.recipe.model import TokenizerChoice
from tokenmill.tokenizer.config import (
    END_OF_TURN,
    TokenizerConfig,
    base_separator,
    byte_characters,
    locate,
    loses_text,
    missing_tokens,
    not_a_tokenizer,
    read_config,
    template_bos,
    unknown_id,
)

BYTES = "bytes"
_NOT_TOKENS = ("auto", "default", "bos", "eos")
_PLAUSIBLE_EOS = re.compile(r"[\W_]*(eos|eot(_id)?|end[\W_▁]?of[\W_▁]?\w+|(im_)?end|sep)[\W_]*|</s>", re.IGNORECASE)


@dataclass(frozen=True)
class Tokenizer:
    name: str
    revision: str | None
    data: bytes = field(repr=False)  # tokenizer.json
    sha256: str
    eos: int
    bos: int | None
    vocab_size: int  # the largest id, plus one
    normalizes: bool
    ends_turns: bool = False  # nobody chose the EOS, and it is a chat template's end of turn
    own_eos: bool = False  # it is the one that the config names
    unknown: int | None = None  # the id of the token for what it cannot spell
    loses_text: bool = False  # whether it skips what it cannot spell
    special_spellings: tuple[str, ...] = field(default=(), repr=False)  # the build's BOS and EOS among them, if added
    markers: tuple[int, ...] = ()  # added tokens that the recipe makes special, so that no text spells them

    @property
    def key_values(self) -> tuple[Any, ...]:
        return self.sha256, self.eos, self.bos, *self.markers

    @property
    def libraries(self) -> tuple[str, ...]:
        """Versions of `tokenizers` normalise a few rare characters differently."""
        return ("tokenizers",) if self.normalizes else ()

    @property
    def dtype(self) -> str:
        """The narrowest that holds every id."""
        return "uint16" if self.vocab_size <= 1 << 16 else "uint32"

    @property
    def specials(self) -> int:
        """How many tokens each document gains."""
        return 1 if self.bos is None else 2


def bytes_tokenizer() -> bytes:
    """Make the `bytes` tokenizer.json, in which ids 0 to 255 are the UTF-8 bytes and 256 is the EOS."""
    vocab = {character: byte for byte, character in enumerate(byte_characters())}
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": True}
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    return json.dumps(
        {
            "version": "1.0",
            "added_tokens": [{"id": 256, "content": "<|endoftext|>", **flags, "special": True}],
            "pre_tokenizer": byte_level,
            "decoder": byte_level,
            "model": {"type": "BPE", "vocab": vocab, "merges": []},
        }
    ).encode()


def token_ids(definition: dict[str, Any]) -> dict[str, int]:
    """Return each token's id as `tokenizers` does: an added token that the model lacks takes the next free one."""
    vocab = definition["model"]["vocab"]
    ids = dict(vocab) if isinstance(vocab, dict) else {piece[0]: index for index, piece in enumerate(vocab)}
    for added in definition.get("added_tokens") or []:
        ids.setdefault(added["content"], added["id"])
    return ids


def _special_id(key: str, token: int | str, ids: dict[str, int], specials: list[str]) -> int:
    if str(token).isdecimal() and int(token) in ids.values():
        return int(token)
    if token not in ids or (token in _NOT_TOKENS and token not in specials):
        if token in ids:
            raise TokenmillError(
                f'{key}: {token} would be the word "{token}". For the tokenizer\'s own, set {key}: true; '
                f"or name a token. For that word, set {key}: {ids[str(token)]}."
            )
        hint = suggest(str(token), specials[:20]) if specials else "Name one of its tokens, or an id."
        raise TokenmillError(f'the tokenizer has no token "{token}" for {key}. {hint}')
    return ids[str(token)]


def _only_plausible_eos(name: str, definition: dict[str, Any], ids: dict[str, int], specials: list[str]) -> str:
    added = [token["content"] for token in definition.get("added_tokens") or []]
    known = [token for token in ("<|endoftext|>", "</s>", "<eos>", "<|eos|>") if token in ids]
    candidates = list(dict.fromkeys([token for token in added if _PLAUSIBLE_EOS.fullmatch(token)] + known))
    if len(candidates) == 1:
        return candidates[0]
    listed = ", ".join((candidates or specials)[:20]) or "none"
    example = json.dumps((candidates or specials or ["<|eos|>"])[0])
    raise TokenmillError(
        f"cannot tell which token of {name} is the EOS. Candidates: {listed}. "
        f"Name it, as in tokenizer: {{path: {name}, eos: {example}}}."
    )


def _parsed(data: bytes, name: str) -> tuple[dict[str, Any], dict[str, int], int]:
    """Parse a tokenizer.json into its definition, its ids and the size of its vocabulary."""
    try:
        definition = orjson.loads(data)
        ids = token_ids(definition)
        return definition, ids, max(max(ids.values()) + 1, len(definition["model"]["vocab"]))
    except (ValueError, KeyError, TypeError):
        raise not_a_tokenizer(name) from None


def _chosen_bos(choice: TokenizerChoice, own: str | None) -> int | str | None:
    if choice.bos is True and own is None:
        raise TokenmillError('bos is true, but the tokenizer names no BOS. Name one, as in bos: "<s>", or remove bos.')
    return own if choice.bos is True else None if choice.bos is False else choice.bos


class TextUses(NamedTuple):
    """What a recipe's documents are, which decides the EOS and the BOS that it gets by default."""

    plain: bool = True  # some are whole texts, as base models read them
    untemplated: bool = True  # some go through no chat template, which would write the BOS itself


def resolve_tokenizer(
    choice: TokenizerChoice, folder: str, data: bytes | None = None, uses: TextUses | None = None
) -> Tokenizer:
    """Load a tokenizer and choose its EOS and BOS.

    `data` stands in for the file when a build is made again, and then `choice` must name the EOS.
    """
    if choice.eos is False:
        raise TokenmillError("eos cannot be turned off: it ends every document. Remove eos, or name a token.")
    name, files, uses = redact(choice.path), None, uses or TextUses()
    if data is None and choice.path.lower() == BYTES:
        data = bytes_tokenizer()
    elif data is None:
        files = locate(choice, folder)
        data = files.definition()
    definition, ids, vocab_size = _parsed(data, str(files.location) if files else name)
    config = read_config(files) if files else TokenizerConfig()
    if missing := missing_tokens(config, definition, ids, vocab_size):
        data = orjson.dumps(definition | {"added_tokens": [*(definition.get("added_tokens") or []), *missing]})
        definition, ids, vocab_size = _parsed(data, name)

    added = definition.get("added_tokens") or []
    specials = [token["content"] for token in added if token.get("special")]
    eos = choice.eos
    if eos is None or eos is True:
        own = config.named("eos") or _only_plausible_eos(name, definition, ids, specials)
        separator = base_separator(files, config, specials) if files and uses.plain and eos is None else None
        eos = separator or own
    expected_bos = template_bos(definition, config, ids)
    bos = (
        expected_bos
        if choice.bos is None and uses.untemplated
        else _chosen_bos(choice, expected_bos or config.named("bos"))
    )
    ends = _special_id("eos", eos, ids, specials), None if bos is None else _special_id("bos", bos, ids, specials)
    return Tokenizer(
        name=name,
        revision=files.revision if files else choice.revision,
        data=data,
        sha256=hashlib.sha256(data).hexdigest(),
        eos=ends[0],
        bos=ends[1],
        vocab_size=vocab_size,
        normalizes=bool(definition.get("normalizer")),
        ends_turns=choice.eos is None and bool(END_OF_TURN.search(str(eos))),
        own_eos=ends[0] == ids.get(config.named("eos") or "", ends[0] if files and choice.eos is None else None),
        unknown=unknown_id(definition, ids),
        loses_text=loses_text(definition, ids),
        special_spellings=tuple(token["content"] for token in added if token.get("special") or token["id"] in ends),
    )


def is_accelerated(encoder: str) -> bool:
    """Tell by an encoder's name, as a receipt or a manifest records it, whether gigatoken was used."""
    return encoder.startswith("gigatoken")
