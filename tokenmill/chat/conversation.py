"""A conversation, in the shape that chat templates take, whatever shape its file had."""

import json
from collections.abc import Callable
from typing import Any, NamedTuple

#: Templates differ in which they read, so a message keeps the one that it came with.
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
_SAID = (*REASONING_KEYS, "content")


class NoContent(str):
    """The empty content of a message that had none. Some templates tell the two apart."""


class _Dropped(Exception):
    pass


def _changed(value: Any, change: Callable[[str], str | None]) -> Any:
    if isinstance(value, dict):
        return {key: _changed(inner, change) for key, inner in value.items()}
    if isinstance(value, list):
        return [_changed(inner, change) for inner in value]
    if not isinstance(value, str) or not value:
        return value
    if (text := change(value)) is None:
        raise _Dropped
    return text


def _changed_message(message: dict[str, Any], change: Callable[[str], str | None]) -> dict[str, Any]:
    changed = message | {key: _changed(message[key], change) for key in _SAID if key in message}
    if "tool_calls" in message:
        changed["tool_calls"] = [
            call | {"function": call["function"] | {"arguments": _changed(call["function"]["arguments"], change)}}
            for call in message["tool_calls"]
        ]
    return changed


class Conversation(NamedTuple):
    """Every message has a `role` and a `content`, both strings, and no field is None.

    `tool_calls`, where present, is a list of `{"type": "function", "function": {"name": str, "arguments": dict}}`,
    which is never empty. Nor is `tools`. All text is valid Unicode.
    """

    messages: list[dict[str, Any]]
    tools: list[Any] | None = None
    documents: Any = None  # what a template may ground the replies on

    @property
    def beside(self) -> dict[str, Any]:
        """Return what a template is given besides the messages."""
        return {"tools": self.tools, "documents": self.documents}

    def text(self) -> str:
        """What the messages say, with their reasoning and tool calls, joined by blank lines."""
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

    def with_texts(self, change: Callable[[str], str | None]) -> "Conversation | None":
        """With each content, reasoning and text argument changed, empty ones aside. None if `change` gives one."""
        try:
            messages = [_changed_message(message, change) for message in self.messages]
            return Conversation(messages, self.tools, _changed(self.documents, change))
        except _Dropped:
            return None
