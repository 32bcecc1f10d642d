"""Read messages in the shapes that people ship: OpenAI's, Anthropic's, ShareGPT's and their relatives."""

import json
import re
from collections.abc import Iterator
from typing import Any

from tokenmill.chat.conversation import REASONING_KEYS, BadShape, MessageStyle, NoContent, PartlyTrained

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
_REASONING_PARTS = ("thinking", "reasoning")
_CALL_PARTS = ("tool_use", "tool_call", "function_call")
_RESULT_PARTS = ("tool_result", "tool_response")
_PART_KEYS = {
    "type",
    "index",
    "annotations",
    "citations",
    "cache_control",
    "signature",
    *_CONTENT_KEYS,
    *_REASONING_PARTS,
}
MEDIA_KEYS = ("image", "images", "image_url", "audio", "audios", "video", "videos")
#: Fields by which other trainers choose a message's loss, and the value that leaves it trained.
_TRAINED_WHEN = dict.fromkeys(("weight", "loss_weight", "loss", "loss_mask", "train", "training", "trainable"), 1)
_TRAINED_WHEN |= {"mask": 0, "masked": 0}
_LIKE_A_FLAG = re.compile("loss|weight|train|mask|learn|supervis|ignore", re.IGNORECASE)
_FLAG_WORDS = {"1": 1, "1.0": 1, "true": 1, "yes": 1, "0": 0, "0.0": 0, "false": 0, "no": 0}
#: Where a message carries its flag, until its conversation is assembled.
TRAINED = "tokenmill trained"
_KNOWN_KEYS = {*ROLE_KEYS, *_CONTENT_KEYS, *REASONING_KEYS, *MEDIA_KEYS}
_KNOWN_KEYS |= {"tool_calls", "function_call", "tool_call_id", "name"}
_LIKE_A_MESSAGE = '{"role": "user", "content": "..."}'


class UnknownFlag(Exception):
    """A message has a field that may choose what is trained, and only the user can say whether it does."""


def shown(value: Any) -> str:
    return repr(value[:40] if isinstance(value, str | bytes) else value)[:40]


def is_role(name: Any) -> bool:
    return str(name).strip().lower() in _ROLES


def is_blank(value: Any) -> bool:
    return value is None or value in ("", [], {}) or value != value  # pandas writes NaN for no value


def parsed(value: Any, what: str) -> Any:
    """Parse a string as JSON, and return anything else as it is."""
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
        raise BadShape(f"{what}, {shown(value)}, is text but not JSON ({reason}). Write it as JSON") from None


def objects(value: Any, what: str) -> list[dict[str, Any]]:
    """Parse a list of objects, as itself, as JSON text, or as `datasets` may store it: an object of lists."""
    if is_blank(value := parsed(value, what)):
        return []
    if isinstance(value, dict):
        columns = [each for each in value.values() if each is not None]
        if not all(isinstance(each, list) for each in columns) or len(set(map(len, columns))) != 1:
            return [value]
        names = [name for name, each in value.items() if each is not None]
        return [dict(zip(names, row, strict=True)) for row in zip(*columns, strict=True)]
    if not isinstance(value, list):
        raise BadShape(f"{what}, {shown(value)}, is not a list. Write it as a list of objects")
    items = [parsed(item, what) if isinstance(item, str) and item.lstrip()[:1] == "{" else item for item in value]
    for item in items:
        if not isinstance(item, dict):
            raise BadShape(f"{what} holds {shown(item)}, which is not an object. Give each item its named fields")
    return items


def _flag(fields: dict[str, Any], style: MessageStyle, what: str) -> bool | None:
    """Take the flags out of a message or a part. Return whether they ask for training, or None if it has none."""
    asked = []
    for key in [key for key, value in fields.items() if not is_blank(value)]:
        word = _FLAG_WORDS.get(str(fields[key]).strip().lower())
        is_named = key.lower() == (style.train_flag or "").lower()
        if is_named or key.lower() in _TRAINED_WHEN:
            if word is None and style.train_on:
                raise BadShape(f"{what} has {key}: {shown(fields[key])}, and a mask has no degrees. Write 1 or 0")
            asked.append(word == _TRAINED_WHEN.get(key.lower(), 1))
            del fields[key]
        elif style.train_on and _LIKE_A_FLAG.search(key) and (word is not None or not isinstance(fields[key], str)):
            if isinstance(fields[key], list | dict):
                raise BadShape(f"{what} has {key}, which is not followed. Give the content parts, each with a flag")
            if not style.train_flag:
                raise UnknownFlag(key)
    return all(asked) if asked else None


def _kind(part: Any) -> str:
    return str(part.get("type") or "text").lower() if isinstance(part, dict) else "text"


def _part_text(part: Any, what: str, kinds: tuple[str, ...] = _TEXT_PARTS) -> str:
    if isinstance(part, str):
        return part
    if not isinstance(part, dict):
        raise BadShape(f"{what} has a part that is not text: {shown(part)}. Put it in quotes")
    filled = {key.lower(): value for key, value in part.items() if not is_blank(value)}
    other = _kind(part) if _kind(part) not in kinds else next((key for key in filled if key not in _PART_KEYS), None)
    text = _taken(filled, (*_REASONING_PARTS, *_CONTENT_KEYS)) or ""
    if other or not isinstance(text, str):
        raise BadShape(
            f"{what} has a part with {shown(other or text)}, and only text can be encoded. "
            'Remove it, or write it as {"type": "text", "text": "..."}'
        )
    return text


def content_of(value: Any, role: str, what: str) -> str:
    if isinstance(value, str):
        return value
    parts = value if isinstance(value, list) else [value]
    are_parts = any(isinstance(part, dict) and _is_part(part) for part in parts)
    if role == "tool" and not are_parts:
        return _as_json(value, what)
    if not are_parts and not isinstance(value, list):
        fix = "Save it as UTF-8" if isinstance(value, bytes) else "Write it as a string"
        raise BadShape(f"{what} has a content that is not text: {shown(value)}. {fix}")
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
    function = parsed(call.get("function"), f"a function in {what}") or call
    if not isinstance(function, dict) or not isinstance(name := function.get("name"), str) or not name:
        raise BadShape(f'{what} has a tool call with no name. Write it as {{"name": "...", "arguments": {{...}}}}')
    given = [key for key, value in function.items() if value is not None and key not in ("name", "id", "type", "index")]
    key = next((each for each in ("arguments", "parameters", "args", "input") if each in given), None)
    if key is None and given:
        raise BadShape(f"{what} calls {shown(name)} with {shown(given[0])}. Put its arguments under arguments")
    arguments = parsed(function[key], f"the value of arguments in {what}") if key else None
    if not isinstance(arguments, dict | None):
        raise BadShape(f"{what} has arguments that are not an object: {shown(arguments)}. Name each argument")
    _as_json(arguments, what)
    named = {} if call.get("id") is None else {"id": call["id"]}
    return named | {"type": "function", "function": {"name": name, "arguments": arguments or {}}}


def _taken(fields: dict[str, Any], keys: tuple[str, ...]) -> Any:
    for key in keys:
        if key in fields:
            return fields.pop(key)
    return None


def _result(part: dict[str, Any], what: str) -> dict[str, Any]:
    fields = {key: value for key, value in part.items() if value is not None}
    call, content = _taken(fields, ("tool_use_id", "tool_call_id", "id")), _taken(fields, _CONTENT_KEYS)
    message = {"role": "tool", "content": "" if content is None else content_of(content, "tool", what)}
    return message | ({"name": fields["name"]} if "name" in fields else {}) | ({"tool_call_id": call} if call else {})


def _take_apart(
    parts: list[Any], fields: dict[str, Any], style: MessageStyle, what: str
) -> tuple[str | None, list[Any]]:
    """Return a content's text and its tools' results. Its calls, reasoning and flag go to the message's `fields`."""
    texts, results, others = [], [], set()
    for given in parts:
        part = dict(given) if isinstance(given, dict) else given
        flag = _flag(part, style, f"a part of {what}") if isinstance(part, dict) else None
        trained = fields.get(TRAINED, True) if flag is None else flag
        if _kind(part) in _RESULT_PARTS:
            results.append(_result(part, what))
        elif _kind(part) in _CALL_PARTS:
            call = next((part[key] for key in _CONTENT_KEYS if part.get(key)), part)
            fields["tool_calls"] = [*objects(fields.get("tool_calls"), what), *objects(call, what)]
            others.add(trained)
        elif _kind(part) in _REASONING_PARTS:
            thought = _part_text(part, what, _REASONING_PARTS)
            fields["reasoning_content"] = fields.get("reasoning_content", "") + thought
            others.add(trained)
        else:
            texts.append((_part_text(part, what), trained))
    flags = others | {trained for text, trained in texts if text}
    if flags and flags != {fields.get(TRAINED, True)}:
        fields[TRAINED] = True in flags
    if len(flags) > 1:
        if False in others:
            raise BadShape(f"{what} is trained, but for a call or its reasoning. Give that a message of its own")
        return PartlyTrained.of(texts), results
    return "".join(text for text, _ in texts) if texts or not parts else None, results


def _messages(given: dict[str, Any], style: MessageStyle, what: str) -> Iterator[dict[str, Any]]:
    """Yield a message, after one for each tool's result that it holds."""
    fields = {
        key.lower() if key.lower() in _KNOWN_KEYS else key: value for key, value in given.items() if value is not None
    }
    if (name := _taken(fields, ROLE_KEYS)) is None:
        keys = ", ".join(map(shown, list(fields)[:8])) or "none"
        raise BadShape(f"{what} has no role. Its keys: {keys}. Write it as {_LIKE_A_MESSAGE}")
    name = str(name).strip().lower()
    name = dict(style.roles).get(name, name)
    if (role := _ROLES.get(name)) is None:
        raise BadShape(
            f"{what} has the unknown role {shown(name)}. Say whether it is system, user, assistant or tool, "
            f"as in roles: {{{name[:40]}: tool}}"
        )
    for key in sorted(fields.keys() & MEDIA_KEYS):
        if not is_blank(fields.pop(key)):
            raise BadShape(f'{what} has "{key}", and only text can be encoded. Remove it')
    if (flag := _flag(fields, style, what)) is not None:
        fields[TRAINED] = flag

    content, results = _taken(fields, _CONTENT_KEYS), list[Any]()
    are_results = isinstance(content, list) and any(_kind(part) in _RESULT_PARTS for part in content)
    if isinstance(content, list) and name not in _CALLING and (role != "tool" or are_results):
        content, results = _take_apart(content, fields, style, what)
    yield from results
    calls = [fields.pop(key) for key in ("tool_calls", "function_call") if key in fields]
    if name in _CALLING:
        content, calls = None, [*calls, content]
    calls = [_tool_call(call, what) for each in calls for call in objects(each, f"the tool call of {what}")]
    if calls and role != "assistant":
        raise BadShape(f"{what} has a tool call under the role {role}. Only the assistant's are rendered, so move it")
    if content is None and not calls:
        if results:
            return
        stray = [key for key, value in fields.items() if key not in _KNOWN_KEYS and isinstance(value, str | list)]
        if stray or role not in ("assistant", "tool"):
            instead = f', but has "{stray[0][:40]}"' if stray else ""
            raise BadShape(f"{what} has no content{instead}. Write it as {_LIKE_A_MESSAGE}")
    for key in REASONING_KEYS:
        if key in fields:
            fields[key] = content_of(fields[key], "assistant", f"the {key} of {what}")
    message = {"role": role, "content": NoContent() if content is None else content_of(content, role, what)} | fields
    yield message | {"tool_calls": calls} if calls else message


def _plain_messages(messages: Any) -> list[dict[str, Any]] | None:
    """Read the usual conversation quickly: a list of known roles and strings. Return None for any other."""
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


def messages_of(cell: Any, style: MessageStyle) -> list[dict[str, Any]]:
    """Return the messages in a cell. Raises BadShape and UnknownFlag."""
    if type(cell) is str:
        cell = parsed(cell, "its conversation")
    if not style.roles and (plain := _plain_messages(cell)) is not None:
        return plain
    given = enumerate(objects(cell, "its conversation"))
    return [message for index, each in given for message in _messages(each, style, f"message {index}")]


def tools_of(cell: Any) -> list[Any] | None:
    """Return the tools on offer. Anthropic's shape becomes OpenAI's, which templates read."""
    tools = []
    for tool in objects(cell, "its tools column"):
        if "input_schema" in tool:
            function = {"parameters" if key == "input_schema" else key: value for key, value in tool.items()}
            tool = {"type": "function", "function": function}
        tools.append(tool)
    return tools or None
