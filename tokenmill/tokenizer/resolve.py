"""Find a recipe's tokenizer and its special ids, from its JSON alone."""

import hashlib
import json
import os
import re
from dataclasses import dataclass, field
from typing import Any

import orjson

from tokenmill.errors import TokenmillError, redact, suggest
from tokenmill.recipe.model import TokenizerChoice
from tokenmill.storage.location import Location, is_url
from tokenmill.storage.retry import describe, http_status

BYTES = "bytes"
FILE = "tokenizer.json"
_CONFIGS = ("tokenizer_config.json", "special_tokens_map.json")
_HUB_NAME = re.compile(r"[\w-][\w.-]*(/[\w-][\w.-]*)?")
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

    @property
    def dtype(self) -> str:
        """The narrowest that holds every id."""
        return "uint16" if self.vocab_size <= 1 << 16 else "uint32"

    @property
    def specials(self) -> int:
        """How many tokens each document gains."""
        return 1 if self.bos is None else 2


def bytes_tokenizer() -> bytes:
    """Ids 0 to 255 are the UTF-8 bytes and 256 is the EOS, as an ordinary byte-level tokenizer.json."""
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    others = [byte for byte in range(256) if byte not in printable]
    vocab = {chr(byte if byte in printable else 256 + others.index(byte)): byte for byte in range(256)}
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


def _in_hub_cache(choice: TokenizerChoice) -> Location | None:
    """By the cache's documented layout: importing the client to ask takes as long as an unchanged build."""
    from huggingface_hub.constants import HF_HUB_CACHE

    repo = Location.of(HF_HUB_CACHE) / f"models--{choice.path.replace('/', '--')}"
    revision = choice.revision or "main"
    commit = ((repo / f"refs/{revision}").read_if_present() or revision.encode()).decode().strip()
    config_known = any(
        (repo / f"{kind}/{commit}/{_CONFIGS[0]}").size() is not None for kind in ("snapshots", ".no_exist")
    )
    location = repo / f"snapshots/{commit}/{FILE}"
    return location if config_known and location.size() else None


def _download(choice: TokenizerChoice) -> Location:
    from huggingface_hub import hf_hub_download

    name = FILE
    try:
        location = Location(hf_hub_download(choice.path, name, revision=choice.revision))
        hf_hub_download(choice.path, name := _CONFIGS[0], revision=location.parent.name)
    except Exception as error:
        if name == FILE or http_status(error) not in (404, None):
            raise TokenmillError(
                f'cannot get {name} of the tokenizer "{choice.path}" from the Hub: {describe(error)}. Check '
                "the name or path, and HF_TOKEN for a gated model. Offline, use the built-in tokenizer: bytes."
            ) from None
    return location


def _from_hub(choice: TokenizerChoice) -> tuple[Location, str]:
    """A tokenizer that has been downloaded is used without a request, so builds work offline and stay the same."""
    location = _in_hub_cache(choice) or _download(choice)
    return location, location.parent.name


def _locate(choice: TokenizerChoice, folder: str) -> tuple[Location, str | None]:
    location = Location.of(choice.path, folder)
    named_file = location.name.lower().endswith(".json")
    if is_url(choice.path) or named_file or not _HUB_NAME.fullmatch(choice.path):
        return location if named_file or os.path.isfile(location.url) else location / FILE, None
    if location.is_local and os.path.isfile((location / FILE).url):
        return location / FILE, None
    return (location, None) if os.path.isfile(location.url) else _from_hub(choice)


def _configured_eos(beside: Location) -> str | None:
    """A config describes the tokenizer.json in its folder, and no other file that happens to lie there."""
    for name in _CONFIGS if beside.name == FILE and not beside.is_http else ():
        try:
            token = json.loads((beside.parent / name).read_if_present() or b"{}").get("eos_token")
        except ValueError as error:
            raise TokenmillError(f"{beside.parent / name} is not valid JSON: {error}. Fix it, or set eos.") from None
        if token:
            return token["content"] if isinstance(token, dict) else token
    return None


def token_ids(definition: dict[str, Any]) -> dict[str, int]:
    """Each token's id as `tokenizers` assigns it: an added token that the model lacks takes the next free one."""
    vocab = definition["model"]["vocab"]
    ids = dict(vocab) if isinstance(vocab, dict) else {piece[0]: index for index, piece in enumerate(vocab)}
    for added in definition.get("added_tokens") or []:
        ids.setdefault(added["content"], added["id"])
    return ids


def _special_id(key: str, token: int | str, ids: dict[str, int], specials: list[str]) -> int:
    if str(token).isdecimal() and int(token) in ids.values():
        return int(token)
    if token not in ids:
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


def resolve_tokenizer(choice: TokenizerChoice, folder: str, data: bytes | None = None) -> Tokenizer:
    """`data` stands in for the file when a build is made again, and then `choice` must name the EOS."""
    name, location, revision = redact(choice.path), None, choice.revision
    if data is None and choice.path.lower() == BYTES:
        data = bytes_tokenizer()
    elif data is None:
        location, revision = _locate(choice, folder)
        try:
            data = location.read()
        except TokenmillError:
            raise
        except Exception as error:
            raise TokenmillError(f"cannot read the tokenizer {location}: {describe(error)}. Check its path.") from None
    try:
        definition = orjson.loads(data)
        ids = token_ids(definition)
        vocab_size = max(max(ids.values()) + 1, len(definition["model"]["vocab"]))
    except (ValueError, KeyError, TypeError):
        raise TokenmillError(f"{location or name} is not a tokenizer.json of the `tokenizers` library.") from None
    specials = [token["content"] for token in definition.get("added_tokens") or [] if token.get("special")]
    eos = choice.eos
    if eos is None:
        eos = (location and _configured_eos(location)) or _only_plausible_eos(name, definition, ids, specials)
    return Tokenizer(
        name=name,
        revision=revision,
        data=data,
        sha256=hashlib.sha256(data).hexdigest(),
        eos=_special_id("eos", eos, ids, specials),
        bos=None if choice.bos is None or choice.bos is False else _special_id("bos", choice.bos, ids, specials),
        vocab_size=vocab_size,
        normalizes=bool(definition.get("normalizer")),
    )


def is_accelerated(encoder: str) -> bool:
    """Of an encoder's name, as a receipt or a manifest records it."""
    return not encoder.startswith("tokenizers")
