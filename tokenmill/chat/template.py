"""Find a recipe's chat template, and the special tokens that it may name. Nothing here runs it."""

import hashlib
import json
from dataclasses import dataclass, field
from typing import Any

import orjson

from tokenmill.errors import BUGS, TokenmillError, redact
from tokenmill.recipe.model import TokenizerChoice
from tokenmill.storage.location import Location
from tokenmill.storage.retry import describe
from tokenmill.tokenizer.config import CONFIG, TokenizerFiles, locate, read_config
from tokenmill.tokenizer.resolve import BYTES, Tokenizer, token_ids

MAX_TEMPLATE_BYTES = 256 << 10

_OWN, _OWN_FOR_TOOLS, _OLDER = "chat_template.jinja", "additional_chat_templates/tool_use.jinja", "chat_template.json"
_NAME_A_FILE = "Name a Jinja file, as in tokenizer: {path: ..., chat_template: chat.jinja}."


class NoTemplate(TokenmillError):
    pass


@dataclass(frozen=True)
class ChatTemplate:
    name: str = field(compare=False)
    text: str = field(repr=False, compare=False)
    sha256: str
    variables: dict[str, str] = field(hash=False)  # such as eos_token


def stored_template(name: str, text: str, variables: dict[str, str]) -> ChatTemplate:
    if len(data := text.encode(errors="replace")) > MAX_TEMPLATE_BYTES:
        raise TokenmillError(f"the chat template {name} is larger than {MAX_TEMPLATE_BYTES >> 10} KiB. {_NAME_A_FILE}")
    sha256, variables = hashlib.sha256(data).hexdigest(), dict(sorted(variables.items()))
    return ChatTemplate(name, data.decode(), sha256, variables)


def _decoded(data: bytes, name: str) -> str:
    try:
        return data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
    except UnicodeError:
        raise TokenmillError(f"the chat template {name} is not UTF-8 text. Save it as UTF-8.") from None


def _one_of(templates: Any, name: str) -> str | None:
    """Join named templates into one.

    `transformers` takes `tool_use` for a conversation with tools. One text that does the same can be stored.
    """
    if isinstance(templates, list):
        templates = {each.get("name"): each.get("template") for each in templates if isinstance(each, dict)}
    if not templates or isinstance(templates, str):
        return templates or None
    if not isinstance(templates, dict) or not isinstance(default := templates.get("default"), str):
        raise TokenmillError(f"{name} has chat templates, but none named default. {_NAME_A_FILE}")
    if not isinstance(for_tools := templates.get("tool_use"), str):
        return default
    for_tools, default = (each.removesuffix("\n").removesuffix("\r") for each in (for_tools, default))
    return "{% if tools is not none %}\n" + for_tools + "{%+ else %}\n" + default + "{%+ endif %}"


def _own(files: TokenizerFiles, name: str) -> str | None:
    if (own := files.beside(_OWN)) is None:
        listed = files.settings(CONFIG).get("chat_template") or files.settings(_OLDER).get("chat_template")
        return _one_of(listed, name)
    for_tools = files.beside(_OWN_FOR_TOOLS)
    return _one_of({"default": _decoded(own, name), "tool_use": for_tools and _decoded(for_tools, name)}, name)


def _from_file(typed: str, folder: str) -> str | None:
    if "{{" in typed or "{%" in typed:
        raise TokenmillError(f"chat_template holds a template's text. Save that to a file. {_NAME_A_FILE}")
    location = Location.of(typed, folder)
    try:
        if (location.size() or 0) > 16 * MAX_TEMPLATE_BYTES:
            raise TokenmillError(f"{location} is too large to be a chat template. {_NAME_A_FILE}")
        text = _decoded(location.read(), str(location))
    except (TokenmillError, *BUGS):
        raise
    except Exception as error:
        raise TokenmillError(f"cannot read the chat template {location}: {describe(error)}. Check its path.") from None
    if not location.name.lower().endswith(".json"):
        return text
    try:
        return _one_of(json.loads(text)["chat_template"], str(location))
    except (ValueError, KeyError, TypeError):
        raise TokenmillError(f'{location} is not JSON with a "chat_template" key. {_NAME_A_FILE}') from None


def _variables(files: TokenizerFiles | None, tokenizer: Tokenizer) -> dict[str, str]:
    """Return the config's tokens, as at inference. The build's own stand in where it names no EOS or BOS."""
    named = read_config(files).by_role() if files else {}
    ends = {"eos_token": tokenizer.eos, "bos_token": tokenizer.bos}
    if lacking := {name: id_ for name, id_ in ends.items() if name not in named and id_ is not None}:
        spellings = {id_: token for token, id_ in token_ids(orjson.loads(tokenizer.data)).items()}
        named |= {name: spellings[id_] for name, id_ in lacking.items()}
    return named


def resolve_template(choice: TokenizerChoice, folder: str, tokenizer: Tokenizer) -> ChatTemplate:
    files = None if choice.path.lower() == BYTES else locate(choice, folder)
    name = redact(choice.chat_template or tokenizer.name)
    text = _from_file(choice.chat_template, folder) if choice.chat_template else files and _own(files, name)
    if not text:
        raise NoTemplate(
            f"{name} has no chat template, which a source of messages needs. Use a chat model's tokenizer, or name a "
            f"Jinja file, as in tokenizer: {{path: {tokenizer.name}, chat_template: chat.jinja}}."
        )
    return stored_template(name, text, _variables(files, tokenizer))
