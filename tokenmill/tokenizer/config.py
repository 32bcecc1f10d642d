"""What the files beside a tokenizer.json say: the tokens they name, and those that `transformers` would add."""

import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import Any

from tokenmill.errors import TokenmillError
from tokenmill.tokenizer.locate import ADDED, CONFIG, FILE, SPECIAL_MAP, TokenizerFiles

_ROLES = [f"{role}_token" for role in ("bos", "eos", "unk", "sep", "pad", "cls", "mask")]
_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


@dataclass(frozen=True)
class TokenizerConfig:
    settings: dict[str, Any] = field(default_factory=dict)
    #: As in a tokenizer.json, but that the id is None where no file gives one.
    tokens: list[dict[str, Any]] = field(default_factory=list)

    def named(self, role: str) -> str | None:
        return _content(self.settings.get(f"{role}_token"))

    def by_role(self) -> dict[str, str]:
        """Return the special tokens under the names by which a chat template knows them, such as `eos_token`."""
        extra = self.settings.get("extra_special_tokens")
        given = {key: token for key, token in self.settings.items() if key.endswith("_token")}
        given |= extra if isinstance(extra, dict) else {}
        return {key: content for key, token in given.items() if (content := _content(token))}


def _content(token: Any) -> str | None:
    content = token.get("content") if isinstance(token, dict) else token
    return content if content and isinstance(content, str) else None


def _entry(id_: int | None, token: Any, special: bool) -> dict[str, Any]:
    given = token if isinstance(token, dict) else {}
    special = special or bool(given.get("special"))
    flags = {flag: bool(given.get(flag, flag == "normalized" and not special)) for flag in _FLAGS}
    return {"id": id_, "content": _content(token), **flags, "special": special}


def _named_tokens(settings: dict[str, Any]) -> Iterator[Any]:
    yield from map(settings.get, _ROLES)
    yield from (token for key, token in settings.items() if key.endswith("_token"))
    extra = settings.get("extra_special_tokens") or settings.get("additional_special_tokens") or []
    yield from extra.values() if isinstance(extra, dict) else extra


def read_config(files: TokenizerFiles) -> TokenizerConfig:
    """A config that lists the added tokens has replaced the two older files."""
    settings = files.settings(CONFIG)
    is_recent = "added_tokens_decoder" in settings
    if not (is_recent and settings.get("eos_token")):
        settings = files.settings(SPECIAL_MAP) | {key: value for key, value in settings.items() if value is not None}
    try:
        if is_recent:
            listed = [(int(id_), token) for id_, token in settings.get("added_tokens_decoder", {}).items()]
        else:
            listed = [(int(id_), token) for token, id_ in files.settings(ADDED).items()]
        named = [token for token in _named_tokens(settings) if _content(token)]
    except (ValueError, TypeError, AttributeError):
        raise TokenmillError(
            f"{files.location.parent / (CONFIG if is_recent else ADDED)} does not list tokens and their ids. "
            "Save the tokenizer again."
        ) from None
    special = set(map(_content, named))
    listed.sort(key=lambda each: each[0])
    tokens = [_entry(id_, token, _content(token) in special) for id_, token in listed if _content(token)]
    return TokenizerConfig(settings, tokens + [_entry(None, token, True) for token in named])


def missing_tokens(
    config: TokenizerConfig, definition: dict[str, Any], ids: dict[str, int], vocab_size: int
) -> list[dict[str, Any]]:
    """The entries that the definition's `added_tokens` lacks, where they change an id or the vocabulary."""
    known, missing = {token["content"] for token in definition.get("added_tokens") or []}, []
    for token in config.tokens:
        content = token["content"]
        if content in known or (content in ids and token["special"]):  # what spells a special stays text anyway
            continue
        known.add(content)
        if content in ids:
            missing.append(token | {"id": ids[content]})
            continue
        if token["id"] not in (None, vocab_size):
            raise TokenmillError(
                f'the token "{content}" is not in {FILE}, and {CONFIG} or {ADDED} gives it the id {token["id"]}, '
                f"though the next free one is {vocab_size}. Save the tokenizer again, or move {FILE} away from them."
            )
        missing.append(token | {"id": vocab_size})
        vocab_size += 1
    return missing


_SEPARATORS = ("<|endoftext|>", "<|end_of_text|>", "<eos>", "</s>", "<|eos|>")
END_OF_TURN = re.compile(r"im_end|eot|turn|<\|end\|>", re.IGNORECASE)
_UTF8_BYTES = [byte for byte in range(0xF5) if byte not in (0xC0, 0xC1)]


def byte_characters() -> list[str]:
    """The character by which a byte-level vocabulary spells each byte."""
    printable = {*range(33, 127), *range(161, 173), *range(174, 256)}
    others = [byte for byte in range(256) if byte not in printable]
    return [chr(byte if byte in printable else 256 + others.index(byte)) for byte in range(256)]


def _steps(component: dict[str, Any] | None) -> list[dict[str, Any]]:
    if not component or component.get("type") != "Sequence":
        return [component] if component else []
    inner = component.get("processors") or component.get("pretokenizers") or component.get("normalizers") or []
    return [step for each in inner for step in _steps(each)]


def template_bos(definition: dict[str, Any], config: TokenizerConfig, ids: dict[str, int]) -> str | None:
    for step in _steps(definition.get("post_processor")):
        if step.get("type") in ("BertProcessing", "RobertaProcessing"):
            return step["cls"][0]
        if first := (step.get("single") or [{}])[0].get("SpecialToken"):
            return next((token for token in step["special_tokens"][first["id"]]["tokens"] if token in ids), None)
    bos = config.named("bos")
    return bos if config.settings.get("add_bos_token") and bos in ids else None


def base_separator(files: TokenizerFiles, config: TokenizerConfig, specials: Collection[str]) -> str | None:
    """What base models put between documents, if the config's EOS is rather its chat template's end of turn."""
    eos, separator = config.named("eos"), next((token for token in _SEPARATORS if token in specials), None)
    if not eos or not separator or eos in _SEPARATORS:
        return None
    if END_OF_TURN.search(eos):
        return separator
    template = str(config.settings.get("chat_template") or "")
    template = template or (files.beside("chat_template.jinja") or b"").decode(errors="replace")
    return separator if eos in template or "eos_token" in template else None


def is_byte_level(definition: dict[str, Any]) -> bool:
    steps = _steps(definition.get("pre_tokenizer")) + _steps(definition.get("normalizer"))
    return any(step.get("type") == "ByteLevel" for step in steps)


def _has_every_byte(definition: dict[str, Any], ids: dict[str, int]) -> bool:
    if is_byte_level(definition):
        characters = byte_characters()
        return all(characters[byte] in ids for byte in _UTF8_BYTES)
    return bool(definition["model"].get("byte_fallback")) and all(f"<0x{byte:02X}>" in ids for byte in _UTF8_BYTES)


def unknown_id(definition: dict[str, Any], ids: dict[str, int]) -> int | None:
    model = definition["model"]
    return model.get("unk_id") if isinstance(model["vocab"], list) else ids.get(model.get("unk_token"))


def loses_text(definition: dict[str, Any], ids: dict[str, int]) -> bool:
    """Tell whether the tokenizer skips text. Only BPE skips what it cannot spell. The other models refuse it."""
    is_bpe = "merges" in definition["model"]
    return is_bpe and unknown_id(definition, ids) is None and not _has_every_byte(definition, ids)


def adds_and_changes_nothing(definition: dict[str, Any], ids: dict[str, int]) -> bool:
    """Whether a text's tokens spell its own bytes, in order, with at most some left out."""
    steps, model = _steps(definition.get("pre_tokenizer")), definition["model"]
    return (
        not definition.get("normalizer")
        and [step.get("type") for step in steps].count("ByteLevel") == 1
        and all(step.get("type") in ("ByteLevel", "Split", "Digits") for step in steps)
        and not any(step.get("add_prefix_space", step["type"] == "ByteLevel") for step in steps)
        and "merges" in model
        and unknown_id(definition, ids) is None
        and not any(model.get(key) for key in ("byte_fallback", "continuing_subword_prefix", "end_of_word_suffix"))
    )
