"""A conversation, in the one shape that chat templates take."""

import json
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import orjson

#: Templates differ in which they read, so a message keeps the one that it came with.
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
_SAID = (*REASONING_KEYS, "content")
#: Within what orjson writes, and what Python's stack holds.
_MAX_LEVELS = 250
_JSON_STRING = re.compile(r'"(?:[^"\\]|\\.)*+"')


class NoContent(str):
    """The empty content of a message that had none. Some templates tell the two apart."""


class PartlyTrained(str):
    """The content of a reply whose parts have flags of their own."""

    parts: list[tuple[str, bool]]

    @staticmethod
    def of(parts: list[tuple[str, bool]]) -> "PartlyTrained":
        content = PartlyTrained("".join(text for text, _ in parts))
        content.parts = parts
        return content


class MessageStyle(NamedTuple):
    """What a recipe says about a source's messages."""

    roles: tuple[tuple[str, str], ...] = ()
    train_on: str | None = None  # None where nothing is trained, as in an evaluation set
    train_flag: str | None = None


class BadShape(Exception):
    """Why the row is bad, and the fix."""


class _Dropped(Exception):
    pass


def _changed(value: Any, change: Callable[[str], str | None]) -> Any:
    if isinstance(value, dict):
        return {key: _changed(inner, change) for key, inner in value.items()}
    if isinstance(value, list):
        return [_changed(inner, change) for inner in value]
    if isinstance(value, PartlyTrained):
        return PartlyTrained.of([(_changed(text, change), trained) for text, trained in value.parts])
    if not isinstance(value, str) or not value:
        return value
    if (text := change(value)) is None:
        raise _Dropped
    return text


def _in_json(text: str, change: Callable[[str], str]) -> str:
    """Change a text or, if it is JSON, each string in it: an escape would hide what follows it."""

    def literal(found: re.Match[str]) -> str:
        new = _in_json(old := json.loads(found[0]), change)
        return found[0] if new == old else json.dumps(new, ensure_ascii=False)

    with suppress(ValueError, RecursionError):
        if text.lstrip()[:1] in '{["' and json.loads(text):
            return _JSON_STRING.sub(literal, text)
    return change(text)


def _with_keys_changed(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, list):
        return [_with_keys_changed(inner, change) for inner in value]
    if not isinstance(value, dict):
        return _changed(value, lambda text: _in_json(text, change))
    changed: dict[str, Any] = {}
    for key, inner in value.items():
        new = _changed(key, change)
        changed[f"{new} {len(changed)}" if new in changed else new] = _with_keys_changed(inner, change)
    return changed


def _changed_message(message: dict[str, Any], change: Callable[[str], str | None]) -> dict[str, Any]:
    changed = message | {key: _changed(message[key], change) for key in _SAID if key in message}
    if "tool_calls" in message:
        changed["tool_calls"] = [
            call | {"function": call["function"] | {"arguments": _changed(call["function"]["arguments"], change)}}
            for call in message["tool_calls"]
        ]
    return changed


class Conversation(NamedTuple):
    """A conversation in its one inner shape.

    Every message has a `role` and a `content`, both strings, and no field is None.

    `tool_calls`, where present, is a list of `{"type": "function", "function": {"name": str, "arguments": dict}}`,
    which is never empty. Nor is `tools`. All text is valid Unicode.
    """

    messages: list[dict[str, Any]]
    tools: list[Any] | None = None
    documents: Any = None  # what a template may ground the replies on
    untrained: tuple[int, ...] = ()  # the replies that are only context

    @property
    def beside(self) -> dict[str, Any]:
        """Return what a template is given besides the messages."""
        return {"tools": self.tools, "documents": self.documents}

    def text(self) -> str:
        """Return what the messages say, with their reasoning and tool calls, joined by blank lines."""
        said: list[Any] = (
            [] if self.documents is None else [json.dumps(self.documents, ensure_ascii=False, default=str)]
        )
        for message in self.messages:
            if len(message) == 2:
                said.append(message["content"])
                continue
            said += map(message.get, _SAID)
            for call in message.get("tool_calls", ()):
                function = call["function"]
                said.append(f"{function['name']} {json.dumps(function['arguments'], ensure_ascii=False)}")
        return "\n\n".join(filter(None, said))

    def sides(self) -> tuple[str, str]:
        """Return what is asked, without the system prompt, and what is replied."""
        asked = [each for each in self.messages if each["role"] not in ("system", "developer", "assistant")]
        replied = [each for each in self.messages if each["role"] == "assistant"]
        return Conversation(asked, documents=self.documents).text(), Conversation(replied).text()

    def trained_replies(self, train_on: str) -> list[int]:
        """Return the messages that the model is to learn. An empty reply is only context."""
        replies = [index for index, each in enumerate(self.messages) if each["role"] == "assistant"]
        return [
            index
            for index in (replies[-1:] if train_on == "last" else replies)
            if index not in self.untrained
            and (self.messages[index]["content"].strip() or "tool_calls" in self.messages[index])
        ]

    def with_all_strings(self, change: Callable[[str], str]) -> "Conversation":
        """Apply `change` to every string that a template may write: names, tools and keys too."""
        return Conversation(*_with_keys_changed([*self], change))

    def with_texts(self, change: Callable[[str], str | None]) -> "Conversation | None":
        """Apply `change` to each content, reasoning and text argument that is not empty. Return None if it does."""
        try:
            messages = [_changed_message(message, change) for message in self.messages]
            return self._replace(messages=messages, documents=_changed(self.documents, change))
        except _Dropped:
            return None


def whole_characters(text: str) -> str:
    """Replace each half of a surrogate pair, which JSON can spell and UTF-8 cannot hold."""
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def _mended(value: Any, level: int = 0) -> Any:
    if level > _MAX_LEVELS:
        raise BadShape(f"its conversation is nested deeper than {_MAX_LEVELS} levels. Flatten it")
    if isinstance(value, dict):
        return {_mended(key): _mended(inner, level + 1) for key, inner in value.items()}
    if isinstance(value, list):
        return [_mended(inner, level + 1) for inner in value]
    return _changed(value, whole_characters)


def without_surrogates(conversation: Conversation) -> tuple[Conversation, int]:
    """Replace each half of a surrogate pair with U+FFFD, and return the conversation's size as JSON too."""
    try:
        return conversation, len(orjson.dumps([*conversation], default=repr))
    except orjson.JSONEncodeError:
        whole = _mended([*conversation])
        return Conversation(*whole), len(json.dumps(whole, ensure_ascii=False, default=repr).encode())
