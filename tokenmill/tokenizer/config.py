"""What the files beside a tokenizer.json say: the tokens they name, and those that `transformers` would add."""

from collections.abc import Iterator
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
        """Under the names by which a chat template knows them, such as `eos_token`."""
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
