"""Recognise conversations in a file's columns, and assemble each row's conversation from its cells."""

import json
import math
import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import yaml

from tokenmill.chat.conversation import BadShape, Conversation, PartlyTrained, without_surrogates
from tokenmill.chat.messages import (
    ROLE_KEYS,
    TRAINED,
    UnknownFlag,
    content_of,
    is_blank,
    is_role,
    messages_of,
    parsed,
    shown,
    tools_of,
)
from tokenmill.sources.arrays import python_values, true_rows
from tokenmill.sources.reading import Reading
from tokenmill.sources.rows import (
    MAX_DOCUMENT_BYTES,
    OTHER_KEY,
    TOO_LARGE,
    TOOLS,
    ColumnError,
    Rows,
    listed,
    undecodable,
)
from tokenmill.tokenizer.utf8 import binary_array

_YAML_WORDS = ("null", "none", "true", "false", "yes", "no", "on", "off", ".inf", ".nan")
OWN_SOURCE = "Give conversations a source of their own, with messages"
USUAL_CHATS = ("messages", "conversations", "conversation")
_PAIRS = (
    ("prompt", "completion"),
    ("prompt", "response"),
    ("question", "answer"),
    ("question", "response"),
    ("instruction", "response"),
    ("instruction", "output"),
    ("problem", "solution"),
    ("query", "response"),
    ("query", "answer"),
    ("input", "output"),
    ("inputs", "targets"),
)


def spelled(text: str) -> str:
    """Spell a text as a YAML value, wherever it stands."""
    if re.fullmatch(r"[A-Za-z_./][\w./*-]*", text, re.ASCII) and text.lower() not in _YAML_WORDS:
        return text
    return yaml.safe_dump(text, default_style='"', allow_unicode=True, width=math.inf).strip()


def is_conversation(cell: Any) -> bool:
    """Tell whether a cell is meant as a conversation. It may still make a bad row."""
    with suppress(ValueError, RecursionError):
        if isinstance(cell, str) and cell.lstrip().startswith(("[", "{")):
            if cell.lstrip("[{ ").startswith(tuple(f"'{key}':" for key in (*ROLE_KEYS, "content"))):
                return True  # as Python prints one
            cell = json.loads(cell)
        if isinstance(cell, dict) and any(key.lower() in ROLE_KEYS and is_role(value) for key, value in cell.items()):
            cell = [cell]  # a single message
        if isinstance(cell, list) and cell:
            first = json.loads(cell[0]) if isinstance(cell[0], str) else cell[0]
            keys = {key.lower() for key in first} if isinstance(first, dict) else set()
            return not keys.isdisjoint(ROLE_KEYS) and not keys.isdisjoint(("content", "value", "text"))
    return False


def conversation_columns(head: Mapping[str, list[Any]]) -> list[str]:
    """List the columns that hold conversations, the likeliest first."""
    found = []
    for name, cells in head.items():
        filled = [cell for cell in cells if not is_blank(cell)]
        outer, _, inner = name.rpartition(".")
        are_roles = all(isinstance(cell, list) or is_role(cell) for cell in filled)
        is_struct = outer and inner.lower() in ROLE_KEYS and are_roles  # Arrow gives each of its fields by itself
        if filled and (is_struct or 2 * sum(map(is_conversation, filled)) > len(filled)):
            found.append(outer if is_struct else name)
    return sorted(dict.fromkeys(found), key=lambda name: name.lower() not in USUAL_CHATS)


def text_columns(head: Mapping[str, list[Any]]) -> dict[str, int]:
    """Return the columns of text, with the characters that each holds."""
    sizes = {}
    for name, cells in head.items():
        texts = [cell for cell in cells if isinstance(cell, str) and cell.strip()]
        if 2 * len(texts) > sum(not is_blank(cell) for cell in cells):
            sizes[name] = sum(map(len, texts))
    return sizes


def exchange_columns(names: Collection[str]) -> tuple[str, str] | None:
    own = {name.strip().lower(): name for name in names}
    return next(((own[left], own[right]) for left, right in _PAIRS if left in own and right in own), None)


def chat_fault(head: Mapping[str, list[Any]], reading: Reading) -> str | None:
    """Word the fault of a recipe that looks for text where there are conversations. It follows a file's name."""
    if not (found := conversation_columns(head)):
        return None
    if {name.lower() for name in found} == {"prompt", "completion"}:
        return f"holds messages in {listed(found)}. Set prompt: prompt and completion: completion"
    lack = f'has no column "{reading.messages[0]}", and ' if reading.messages else ""
    fix = "Change the source's line to" if reading.messages or reading.text else "Add this line to the source"
    return f"{lack}holds conversations, in {listed(found)}. {fix}: messages: {spelled(found[0])}"


def exchange_hint(head: Mapping[str, list[Any]]) -> str:
    if not (pair := exchange_columns(text_columns(head))):
        return ""
    return f" To train on the replies alone, set user: {spelled(pair[0])} and assistant: {spelled(pair[1])}."


class ChatRows(NamedTuple):
    conversations: list[Conversation]  # with no message where the row is empty or has a fault
    texts: pa.LargeBinaryArray
    faults: dict[int, str]  # bad rows, unless `where` drops them
    repaired: set[int]
    unread: dict[int, str]  # a column beside the row's messages that has something for the model, and is not read


def _cells(column: Any, encoding: str) -> list[Any]:
    return column if isinstance(column, list) else python_values(column, encoding)


def _text(cell: Any, column: str) -> str:
    """Return a cell as text. A number is spelled as it would be in CSV."""
    if is_blank(cell):
        return ""
    return str(cell) if type(cell) in (int, float) else content_of(cell, "user", f'its column "{column}"')


def _turns(cell: Any, role: str, column: str, reading: Reading) -> list[dict[str, Any]]:
    """Return the messages in a cell, or one of this role for a cell of text."""
    if is_conversation(cell):
        return messages_of(cell, reading.style)
    return [] if is_blank(cell) and role == "user" else [{"role": role, "content": _text(cell, column)}]


def _history(cell: Any, reading: Reading) -> list[dict[str, Any]]:
    """Return earlier turns, from messages or from pairs of a prompt and its reply."""
    if is_blank(cell := parsed(cell, "its history")):
        return []
    if not isinstance(cell, list) or not isinstance(cell[0], list):
        return messages_of(cell, reading.style)
    if any(not isinstance(pair, list) or len(pair) != 2 for pair in cell):
        raise BadShape(f'its history, {shown(cell)}, is not a list of pairs. Write it as [["prompt", "reply"]]')
    roles = ("user", "assistant")
    return [
        {"role": role, "content": _text(text, "history")}
        for pair in cell
        for role, text in zip(roles, pair, strict=True)
    ]


def _own_turns(row: dict[str, Any], reading: Reading) -> tuple[list[dict[str, Any]], int]:
    """Return a row's messages, and how many of them its last column gave."""
    if reading.assistant:
        asked = "\n\n".join(text for name in reading.user if (text := _text(row[name], name)).strip())
        reply = _text(row[reading.assistant], reading.assistant)
        return [{"role": "user", "content": asked}, {"role": "assistant", "content": reply}] * bool(asked or reply), 1
    *firsts, last = reading.messages
    if not firsts:
        return (messages := messages_of(row[last], reading.style)), len(messages)
    earlier = [message for name in firsts for message in _turns(row[name], "user", name, reading)]
    later = _turns(row[last], "assistant", last, reading)
    # The chosen side of a pair often repeats the prompt, perhaps after a system prompt.
    skipped = int(bool(later) and later[0]["role"] == "system" and later[:1] != earlier[:1])
    if earlier and later[skipped : skipped + len(earlier)] == earlier:
        return later, len(later) - skipped - len(earlier)
    return earlier + later, len(later)


def _untrained(messages: list[dict[str, Any]], completion: int, train_on: str | None) -> tuple[int, ...]:
    """Take the flags out of the messages, and return the replies that are not to be trained."""
    untrained = []
    for index, message in enumerate(messages):
        flag, is_reply = message.pop(TRAINED, None), message["role"] == "assistant"
        is_partly = isinstance(message["content"], PartlyTrained)
        if train_on == "all" and is_reply and (flag is False or is_partly):
            raise BadShape(f"message {index} has a flag that train_on: all would not follow. Set train_on: assistant")
        if train_on not in ("all", None) and not is_reply and flag:
            raise BadShape(
                f"message {index} is no reply, and has a flag to be trained. Remove it, or set train_on: all"
            )
        if is_reply and (flag is False or (train_on == "completion" and index < len(messages) - completion)):
            untrained.append(index)
    return tuple(untrained)


def _assembled(row: dict[str, Any], beside: dict[str, Any], reading: Reading) -> Conversation:
    """Assemble one row's conversation. What is read of the columns `beside` it is taken out of them."""
    if any(isinstance(cell, bytes) for cell in row.values()):
        raise BadShape(undecodable(reading.encoding))
    messages, completion = _own_turns(row, reading)
    history = row[reading.history] if reading.history else beside.pop("history", None)
    if messages and history is not None:
        at = int(messages[0]["role"] in ("system", "developer"))
        messages[at:at] = _history(history, reading)
    if reading.system and not is_blank(row[reading.system]):
        beside["system"] = row[reading.system]
    for name in [name for name in beside if name.startswith("system")]:
        if _add_system(messages, _text(beside[name], name)):
            del beside[name]
    tools = beside.pop(TOOLS, None) or beside.pop("functions", None)
    untrained = _untrained(messages, completion, reading.style.train_on)
    return Conversation(messages, None if tools is None else tools_of(tools), beside.pop("documents", None), untrained)


def _add_system(messages: list[dict[str, Any]], prompt: str) -> bool:
    """Put a column's system prompt first. Return False if the messages have another."""
    if not messages or not prompt.strip():
        return True
    if messages[0]["role"] in ("system", "developer"):
        return prompt.strip() in messages[0]["content"]
    messages.insert(0, {"role": "system", "content": prompt})
    return True


def chat_rows(rows: Rows, reading: Reading) -> ChatRows:
    names, columns = reading.columns, [_cells(column, reading.encoding) for column in rows.texts]
    others = {name: _cells(column, reading.encoding) for name, column in rows.beside.items()}
    unread: dict[int, str] = {}
    conversations, texts, repaired = [], [], set()
    faults = {
        index: f'it has no "{names[0]}", but has "{key}". Rename that, or give such rows a source of their own'
        for index, key in rows.noted.get(OTHER_KEY, {}).items()
    }
    for index, cells in enumerate(zip(*columns, strict=True)):
        try:
            beside = {name: column[index] for name, column in others.items() if not is_blank(column[index])}
            given = _assembled(dict(zip(names, cells, strict=True)), beside, reading)
            if beside:
                unread[index] = next(iter(beside))
            conversation, size = without_surrogates(given)
            if size > MAX_DOCUMENT_BYTES:
                raise BadShape(TOO_LARGE)
            if conversation is not given and conversation != given:
                repaired.add(index)
        except BadShape as fault:
            conversation, faults[index] = Conversation([]), str(fault)
        except UnknownFlag as flag:
            raise ColumnError(
                f'has messages with the field "{flag}", which may choose what is trained. If a true value means '
                f"trained, set train_flag: {spelled(str(flag))}. If the field means nothing, set train_flag: weight."
            ) from None
        conversations.append(conversation)
        texts.append(conversation.text().encode())
    return ChatRows(conversations, binary_array(texts), faults, repaired, unread)


def listed_exchanges(columns: list[pa.LargeBinaryArray]) -> dict[int, str]:
    """Find the rows whose prompt and completion are both messages as JSON text, which would be trained on as JSON."""
    suspects = np.logical_and.reduce([true_rows(pc.starts_with(column, "[")) for column in columns])
    return {
        index: f"its prompt and completion are messages, and other rows' are text. {OWN_SOURCE}"
        for index in np.flatnonzero(suspects).tolist()
        if all(is_conversation(column[index].as_py().decode()) for column in columns)
    }


def exchanges(prompts: pa.LargeBinaryArray, completions: pa.LargeBinaryArray) -> list[Conversation]:
    asked, answered = (each.view(pa.large_string()).to_pylist() for each in (prompts, completions))
    return [
        Conversation([{"role": "user", "content": prompt or ""}, {"role": "assistant", "content": completion or ""}])
        for prompt, completion in zip(asked, answered, strict=True)
    ]
