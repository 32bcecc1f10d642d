"""Find a tokenizer.json, and read the files beside it: the tokens they name, and those `transformers` would add."""

import json
import logging
import os
import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from tokenmill.digest import digest
from tokenmill.errors import BUGS, TokenmillError, TransientError
from tokenmill.recipe.model import TokenizerChoice
from tokenmill.storage.location import Location, home, is_url
from tokenmill.storage.retry import causes, describe, http_status, is_transient

log = logging.getLogger("tokenmill")

FILE = "tokenizer.json"
CONFIG, SPECIAL_MAP, ADDED = "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"
CONVERT = (
    "Write one with transformers: AutoTokenizer.from_pretrained(FOLDER_OR_NAME).save_pretrained('tokenizer'), "
    "and set tokenizer to that folder."
)
_HUB_NAME = re.compile(r"[\w-][\w.-]*(/[\w-][\w.-]*)?")
_TIKTOKEN = re.compile(r"tiktoken[:/].*|.*\.tiktoken|(r|p|cl|o)\d+k_[a-z]+|gpt-?(3\.5|4|5)[\w.-]*", re.IGNORECASE)
_SENTENCEPIECE = re.compile(r"\.(model(\.v\d+)?|spm)$", re.IGNORECASE)


def not_a_tokenizer(name: str) -> TokenmillError:
    if _TIKTOKEN.fullmatch(name):
        return TokenmillError(
            f'"{name}" is a tiktoken encoding, and a build needs a {FILE}. For r50k_base, set tokenizer: '
            "openai-community/gpt2. Convert another with transformers.integrations.tiktoken.convert_tiktoken_to_fast"
            "(ENCODING, 'tokenizer'), and set tokenizer to that folder."
        )
    kind = "is a SentencePiece or tiktoken model, not" if _SENTENCEPIECE.search(name) else "is not"
    return TokenmillError(f"{name} {kind} a {FILE} of the `tokenizers` library. {CONVERT}")


def _downloaded(repo: str, name: str, revision: str | None) -> Any:
    """Return the file's path in the Hub's cache, None if it was never asked for, or a mark that there is none."""
    from huggingface_hub import try_to_load_from_cache

    return try_to_load_from_cache(repo, name, revision=revision)


def _absence_mark(repo: str, commit: str, name: str) -> Location:
    from huggingface_hub.constants import HF_HUB_CACHE

    return home() / f"absent/{digest(HF_HUB_CACHE, repo, commit, name)}"


def _is_offline() -> bool:
    from huggingface_hub.constants import HF_HUB_OFFLINE

    return HF_HUB_OFFLINE


def _cannot_get(repo: str, name: str, error: Exception) -> TokenmillError:
    advice = "Check the name or path, and HF_TOKEN for a gated model. Offline, use the built-in tokenizer: bytes."
    if name not in (FILE, CONFIG):
        advice = "It may name the EOS or add tokens. Run again, or set HF_HUB_OFFLINE=1 to go by what is downloaded."
    elif name == FILE and http_status(error) == 404:
        advice += f" If the model has no {FILE}: {CONVERT}"
    kind = TransientError if is_transient(error) and not _is_offline() else TokenmillError
    return kind(f'cannot get {name} of the tokenizer "{repo}" from the Hub: {describe(error)}. {advice}')


def _hub_file(repo: str, commit: str, name: str) -> bytes | None:
    """Return a file of a model, or None if it has none. The Hub is asked once."""
    absent = _absence_mark(repo, commit, name)
    if isinstance(path := _downloaded(repo, name, commit), str):
        return Location(path).read()
    if path or absent.size() is not None:
        return None
    if _is_offline() and name != CONFIG:
        log.info('%s of the tokenizer "%s" was never downloaded, and the Hub is off.', name, repo)
        return None
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import RepositoryNotFoundError, RevisionNotFoundError

    try:
        return Location(hf_hub_download(repo, name, revision=commit)).read()
    except Exception as error:
        if http_status(error) != 404:
            raise _cannot_get(repo, name, error) from None
        if not any(isinstance(cause, RepositoryNotFoundError | RevisionNotFoundError) for cause in causes(error)):
            with suppress(OSError):  # the client leaves its own mark only on headers that a mirror may drop
                absent.write(b"")
        return None


@dataclass(frozen=True)
class TokenizerFiles:
    location: Location  # of the tokenizer.json
    repo: str | None = None
    eos_is_named: bool = False

    @property
    def revision(self) -> str | None:
        return self.location.parent.name if self.repo else None

    def definition(self) -> bytes:
        try:
            return self.location.read()
        except (TokenmillError, *BUGS):
            raise
        except Exception as error:
            folder = self.location.parent
            if isinstance(error, FileNotFoundError) and folder.is_local and _holds_another_kind(folder):
                raise TokenmillError(f"{folder} holds a tokenizer, but no {FILE}. {CONVERT}") from None
            raise TokenmillError(
                f"cannot read the tokenizer {self.location}: {describe(error)}. Check its path."
            ) from None

    def beside(self, name: str) -> bytes | None:
        """Read a file that lies beside the tokenizer.

        A config describes the tokenizer.json in its folder, and no other file that happens to lie there.
        """
        if self.repo:
            return _hub_file(self.repo, self.location.parent.name, name)
        if not self.location.url.endswith(f"/{FILE}"):  # nor does a signature open another file
            return None
        try:
            return (self.location.parent / name).read_if_present()
        except (TokenmillError, *BUGS):
            raise
        except Exception as error:
            # A bucket that may not be listed refuses a missing file too.
            if self.eos_is_named and http_status(error) in (401, 403):
                return None
            raise TokenmillError(
                f"cannot read {self.location.parent / name}: {describe(error)}. It may name the EOS or add tokens. "
                "Give access to it, or set eos if there is no such file."
            ) from None

    def settings(self, name: str) -> dict[str, Any]:
        try:
            parsed = json.loads(self.beside(name) or b"{}")
            if not isinstance(parsed, dict):
                raise ValueError("it holds no object")
        except ValueError as error:
            raise TokenmillError(
                f"{self.location.parent / name} is not valid JSON: {error}. Fix it, or remove it and set eos."
            ) from None
        return parsed


def _holds_another_kind(folder: Location) -> bool:
    names = folder.children() if os.path.isdir(folder.url) else {}
    return any(_SENTENCEPIECE.search(name) or name.endswith((".tiktoken", "vocab.json", "vocab.txt")) for name in names)


def _from_hub(choice: TokenizerChoice) -> Location:
    """Find a Hub tokenizer's file.

    A tokenizer that has been downloaded is used without a request, so builds work offline and stay the same.
    """
    if isinstance(path := _downloaded(choice.path, FILE, choice.revision), str):
        commit = Location(path).parent.name
        if _downloaded(choice.path, CONFIG, commit) or _absence_mark(choice.path, commit, CONFIG).size() is not None:
            return Location(path)
    from huggingface_hub import hf_hub_download

    try:
        location = Location(hf_hub_download(choice.path, FILE, revision=choice.revision))
    except Exception as error:
        raise _cannot_get(choice.path, FILE, error) from None
    for name in (SPECIAL_MAP, ADDED, CONFIG):  # the config last, so that it stands for a whole download
        _hub_file(choice.path, location.parent.name, name)
    return location


def locate(choice: TokenizerChoice, folder: str) -> TokenizerFiles:
    location, eos_is_named = Location.of(choice.path, folder), not isinstance(choice.eos, bool | None)
    is_file, in_folder = os.path.isfile(location.url), os.path.isfile((location / FILE).url)
    if is_file or location.name.lower().endswith(".json"):
        return TokenizerFiles(location, None, eos_is_named)
    if not in_folder and (_TIKTOKEN.fullmatch(choice.path) or _SENTENCEPIECE.search(location.name)):
        raise not_a_tokenizer(choice.path)
    if in_folder or is_url(choice.path) or not _HUB_NAME.fullmatch(choice.path) or _holds_another_kind(location):
        return TokenizerFiles(location / FILE, None, eos_is_named)
    return TokenizerFiles(_from_hub(choice), choice.path)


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
    """Read a tokenizer's config. A config that lists the added tokens has replaced the two older files."""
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
    """Return the entries that the definition's `added_tokens` lacks, where they change an id or the vocabulary."""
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
    """Return the character by which a byte-level vocabulary spells each byte."""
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
    """Return what base models put between documents, if the config's EOS is rather its chat template's end of turn."""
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
    """Tell whether a text's tokens spell its own bytes, in order, with at most some left out."""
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
