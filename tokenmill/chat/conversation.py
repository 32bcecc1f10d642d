"""A conversation, in the shape that chat templates take, whatever shape its file had."""

import json
from collections.abc import Callable
from typing import Any, NamedTuple

import orjson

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
    """A conversation in its one inner shape.

    Every message has a `role` and a `content`, both strings, and no field is None.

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
        """Apply `change` to each content, reasoning and text argument that is not empty. Return None if it does."""
        try:
            messages = [_changed_message(message, change) for message in self.messages]
            return Conversation(messages, self.tools, _changed(self.documents, change))
        except _Dropped:
            return None


ROLE_KEYS = ("role", "from")
_CONTENT_KEYS = ("content", "value", "text")
_CALLING = ("function_call", "tool_call")  # roles whose content is the call
_ROLES = {
    name: role
    for role, names in {
        "system": "system",
        "developer": "developer",
        "user": "user human prompter",
        "assistant": "assistant gpt chatgpt model bot ai bing bard function_call tool_call",
        "tool": "tool observation function function_response tool_response ipython",
    }.items()
    for name in names.split()
}
_PLAIN_ROLES = {name: role for name, role in _ROLES.items() if name not in _CALLING}
_TEXT_PARTS = ("text", "input_text", "output_text")
_PART_KEYS = {"type", "text", "index", "annotations", "cache_control"}
MEDIA_KEYS = ("image", "images", "image_url", "audio", "audios", "video", "videos")
#: Fields by which other trainers choose a message's loss, and the value that leaves it trained.
_TRAINED_WHEN = dict.fromkeys(("weight", "loss_weight", "loss", "loss_mask", "train", "training", "trainable"), 1)
_TRAINED_WHEN |= {"mask": 0, "masked": 0}
_LOSS_KEYS = {*_TRAINED_WHEN, "train_detail", "train_details", "training_detail"}
_KNOWN_KEYS = {*ROLE_KEYS, *_CONTENT_KEYS, *REASONING_KEYS, *MEDIA_KEYS, *_LOSS_KEYS}
_KNOWN_KEYS |= {"tool_calls", "function_call", "tool_call_id", "name"}
#: Within what orjson writes, and what Python's stack holds.
_MAX_LEVELS = 250
_LIKE_A_MESSAGE = '{"role": "user", "content": "..."}'


class BadShape(Exception):
    """Why the row is bad, and the fix."""


def _shown(value: Any) -> str:
    return repr(value[:40] if isinstance(value, str | bytes) else value)[:40]


def is_blank(value: Any) -> bool:
    return value is None or value in ("", [], {}) or value != value  # pandas writes NaN for no value


def _parsed(value: Any, what: str) -> Any:
    """JSON text as its value; anything else as it is."""
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value) if value and not value.isspace() else None
    except RecursionError:
        raise BadShape(f"{what} is nested too deeply. Flatten it") from None
    except ValueError as error:
        if value.lstrip("[{ \n").startswith("'"):
            raise BadShape(f"{what} is spelled as Python prints it, not as JSON. Write it with json.dumps") from None
        reason = getattr(error, "msg", error)
        raise BadShape(f"{what}, {_shown(value)}, is text but not JSON ({reason}). Write it as JSON") from None


def _objects(value: Any, what: str) -> list[dict[str, Any]]:
    """A list of objects, as itself, as JSON text, or as `datasets` may store it: an object of lists."""
    if is_blank(value := _parsed(value, what)):
        return []
    if isinstance(value, dict):
        columns = [each for each in value.values() if each is not None]
        if not all(isinstance(each, list) for each in columns) or len(set(map(len, columns))) != 1:
            return [value]
        names = [name for name, each in value.items() if each is not None]
        return [dict(zip(names, row, strict=True)) for row in zip(*columns, strict=True)]
    if not isinstance(value, list):
        raise BadShape(f"{what}, {_shown(value)}, is not a list. Write it as a list of objects")
    items = [_parsed(item, what) if isinstance(item, str) and item.lstrip()[:1] == "{" else item for item in value]
    for item in items:
        if not isinstance(item, dict):
            raise BadShape(f"{what} holds {_shown(item)}, which is not an object. Give each item its named fields")
    return items


def _part_text(part: Any, what: str) -> str:
    if isinstance(part, str):
        return part
    if not isinstance(part, dict):
        raise BadShape(f"{what} has a part that is not text: {_shown(part)}. Put it in quotes")
    filled = [key for key, value in part.items() if not is_blank(value)]
    kind = str(part.get("type") or "text").lower()
    if kind in ("thinking", "reasoning"):
        raise BadShape(f'{what} has a "{kind}" part. Move its text to the message\'s reasoning_content')
    if kind in ("tool_use", "tool_call", "tool_result"):
        raise BadShape(f'{what} has a "{kind}" part. Write calls as tool_calls, and results under the role tool')
    other = kind if kind not in _TEXT_PARTS else next((key for key in filled if key not in _PART_KEYS), None)
    if other or not isinstance(part.get("text") or "", str):
        raise BadShape(
            f"{what} has a part with {_shown(other or part['text'])}, and only text can be encoded. "
            'Remove it, or write it as {"type": "text", "text": "..."}'
        )
    return part.get("text") or ""


def _content(value: Any, role: str, what: str) -> str:
    if isinstance(value, str):
        return value
    parts = value if isinstance(value, list) else [value]
    are_parts = any(isinstance(part, dict) and _is_part(part) for part in parts)
    if role == "tool" and not are_parts:
        return _as_json(value, what)
    if not are_parts and not isinstance(value, list):
        fix = "Save it as UTF-8" if isinstance(value, bytes) else "Write it as a string"
        raise BadShape(f"{what} has a content that is not text: {_shown(value)}. {fix}")
    return "".join(_part_text(part, what) for part in parts)


def _is_part(value: dict[str, Any]) -> bool:
    """Tell whether a value is a part of a content. A tool's own result may have a `type` too."""
    return str(value.get("type")).lower().removeprefix("input_") in (*_TEXT_PARTS, *MEDIA_KEYS, "file", "document")


def _as_json(value: Any, what: str) -> str:
    try:
        return json.dumps(value, ensure_ascii=False)
    except TypeError as error:
        raise BadShape(f"{what} holds what JSON cannot spell ({error}). Store it as JSON text") from None


def _tool_call(call: dict[str, Any], what: str) -> dict[str, Any]:
    function = _parsed(call.get("function"), f"a function in {what}") or call
    if not isinstance(function, dict) or not isinstance(name := function.get("name"), str) or not name:
        raise BadShape(f'{what} has a tool call with no name. Write it as {{"name": "...", "arguments": {{...}}}}')
    given = [key for key, value in function.items() if value is not None and key not in ("name", "id", "type", "index")]
    key = next((each for each in ("arguments", "parameters", "args", "input") if each in given), None)
    if key is None and given:
        raise BadShape(f"{what} calls {_shown(name)} with {_shown(given[0])}. Put its arguments under arguments")
    arguments = _parsed(function[key], f"the value of arguments in {what}") if key else None
    if not isinstance(arguments, dict | None):
        raise BadShape(f"{what} has arguments that are not an object: {_shown(arguments)}. Name each argument")
    _as_json(arguments, what)
    named = {} if call.get("id") is None else {"id": call["id"]}
    return named | {"type": "function", "function": {"name": name, "arguments": arguments or {}}}


def _taken(fields: dict[str, Any], keys: tuple[str, ...]) -> Any:
    for key in keys:
        if key in fields:
            return fields.pop(key)
    return None


def _message(given: dict[str, Any], what: str) -> dict[str, Any]:
    fields = {
        key.lower() if key.lower() in _KNOWN_KEYS else key: value for key, value in given.items() if value is not None
    }
    if (name := _taken(fields, ROLE_KEYS)) is None:
        keys = ", ".join(map(_shown, list(fields)[:8])) or "none"
        raise BadShape(f"{what} has no role. Its keys: {keys}. Write it as {_LIKE_A_MESSAGE}")
    if (role := _ROLES.get(name := str(name).strip().lower())) is None:
        raise BadShape(f"{what} has the unknown role {_shown(name)}. Rename it to system, user, assistant or tool")
    for key in sorted(fields.keys() & MEDIA_KEYS):
        if not is_blank(fields.pop(key)):
            raise BadShape(f'{what} has "{key}", and only text can be encoded. Remove it')

    content = _taken(fields, _CONTENT_KEYS)
    calls = [fields.pop(key) for key in ("tool_calls", "function_call") if key in fields]
    if name in _CALLING:
        content, calls = None, [*calls, content]
    calls = [_tool_call(call, what) for each in calls for call in _objects(each, f"the tool call of {what}")]
    if calls and role != "assistant":
        raise BadShape(f"{what} has a tool call under the role {role}. Only the assistant's are rendered, so move it")
    if content is None and not calls:
        stray = [key for key, value in fields.items() if key not in _KNOWN_KEYS and isinstance(value, str | list)]
        if stray or role not in ("assistant", "tool"):
            instead = f', but has "{stray[0][:40]}"' if stray else ""
            raise BadShape(f"{what} has no content{instead}. Write it as {_LIKE_A_MESSAGE}")
    for key in REASONING_KEYS:
        if key in fields:
            fields[key] = _content(fields[key], "assistant", f"the {key} of {what}")
    message = {"role": role, "content": NoContent() if content is None else _content(content, role, what)} | fields
    return message | {"tool_calls": calls} if calls else message


def _check_loss_fields(messages: list[dict[str, Any]], train_on: str) -> None:
    """Refuse fields that would change the mask.

    Only `train_on` chooses what is trained, so a message may not ask for anything else.
    """
    replies = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
    trained = set(replies[-1:] if train_on == "last" else replies)
    for index, message in enumerate(messages):
        for key in sorted(message.keys() & _LOSS_KEYS) if len(message) > 2 else ():
            if is_blank(value := message[key]):
                continue
            if key not in _TRAINED_WHEN or value not in (0, 1):
                follows = False
            elif value == _TRAINED_WHEN[key]:
                follows = message["role"] == "assistant" or train_on == "all"
            else:
                follows = index not in trained
            if not follows:
                raise BadShape(
                    f"message {index} has {key}: {_shown(value)}, which train_on: {train_on} would not follow. "
                    "Remove the field, or set train_on to agree with it: assistant, last or all"
                )


def _plain_messages(messages: Any) -> list[dict[str, Any]] | None:
    """Nearly all conversations are a list of usual roles and strings, and need no closer look."""
    try:
        if type(messages) is not list:
            return None
        role, content = ("role", "content") if "role" in messages[0] else ("from", "value")
        plain = [
            {"role": _PLAIN_ROLES[each[role]], "content": each[content]}
            for each in messages
            if type(each[content]) is str and (len(each) == 2 or [*each.values()].count(None) == len(each) - 2)
        ]
    except (LookupError, TypeError):
        return None
    return plain if len(plain) == len(messages) else None


def conversation_of(
    messages: Any, tools: Any = None, train_on: str | None = None, documents: Any = None
) -> Conversation:
    """Turn a row's messages into a conversation.

    Raises BadShape. The result may still hold half a surrogate pair: see `without_surrogates`.
    """
    if type(messages) is str:
        messages = _parsed(messages, "its conversation")
    if (shaped := _plain_messages(messages)) is None:
        given = _objects(messages, "its conversation")
        shaped = [_message(message, f"message {index}") for index, message in enumerate(given)]
        if train_on:
            _check_loss_fields(shaped, train_on)
    return Conversation(shaped, None if tools is None else _objects(tools, "its tools column") or None, documents)


def whole_characters(text: str) -> str:
    """JSON can spell half a surrogate pair, which UTF-8 cannot hold."""
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def _mended(value: Any, level: int = 0) -> Any:
    if level > _MAX_LEVELS:
        raise BadShape(f"its conversation is nested deeper than {_MAX_LEVELS} levels. Flatten it")
    if isinstance(value, dict):
        return {_mended(key): _mended(inner, level + 1) for key, inner in value.items()}
    if isinstance(value, list):
        return [_mended(inner, level + 1) for inner in value]
    return whole_characters(value) if isinstance(value, str) else value


def without_surrogates(conversation: Conversation) -> tuple[Conversation, int]:
    """Replace each half of a surrogate pair with U+FFFD, and return the conversation's size as JSON too."""
    try:
        return conversation, len(orjson.dumps([*conversation], default=repr))
    except orjson.JSONEncodeError:
        whole = _mended([*conversation])
        return Conversation(*whole), len(json.dumps(whole, ensure_ascii=False, default=repr).encode())
