"""Recognise conversations in a file's columns, and read a batch's cells as conversations."""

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

from tokenmill.chat.conversation import ROLE_KEYS, BadShape, Conversation, conversation_of, is_blank, without_surrogates
from tokenmill.sources.arrays import python_values, true_rows
from tokenmill.sources.rows import (
    LISTED_EXCHANGE,
    MAX_DOCUMENT_BYTES,
    OTHER_KEY,
    TOO_LARGE,
    TOOLS,
    Reading,
    Rows,
    listed,
    undecodable,
)
from tokenmill.tokenizer.utf8 import binary_array

_YAML_WORDS = ("null", "none", "true", "false", "yes", "no", "on", "off", ".inf", ".nan")
_USUAL = ("messages", "conversations", "conversation")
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
    """Whether it is meant as one. It may still make a bad row."""
    with suppress(ValueError, RecursionError):
        if isinstance(cell, str) and cell.lstrip().startswith("["):
            if cell.lstrip("[{ ").startswith(tuple(f"'{key}':" for key in (*ROLE_KEYS, "content"))):
                return True  # as Python prints one
            cell = json.loads(cell)
        if isinstance(cell, list) and cell:
            first = json.loads(cell[0]) if isinstance(cell[0], str) else cell[0]
            keys = {key.lower() for key in first} if isinstance(first, dict) else set()
            return not keys.isdisjoint(ROLE_KEYS) and not keys.isdisjoint(("content", "value", "text"))
    return False


def conversation_columns(head: Mapping[str, list[Any]]) -> list[str]:
    """The likeliest first."""
    found = []
    for name, cells in head.items():
        filled = [cell for cell in cells if not is_blank(cell)]
        outer, _, inner = name.rpartition(".")
        as_lists = outer and inner.lower() in ROLE_KEYS and all(isinstance(cell, list) for cell in filled)
        if filled and (as_lists or 2 * sum(map(is_conversation, filled)) > len(filled)):
            found.append(outer if as_lists else name)
    return sorted(found, key=lambda name: name.lower() not in _USUAL)


def split_conversations(names: Collection[str]) -> bool:
    """Tell whether columns of messages hold only the halves of each conversation."""
    lowered = set(map(str.lower, names))
    return lowered >= {"prompt", "completion"} and lowered.isdisjoint(_USUAL)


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
    """What to say, after a file's name, to a recipe that looks for text where there are conversations."""
    if not (found := conversation_columns(head)):
        return None
    if split_conversations(found):
        return f"has no text, and messages in both prompt and completion. {LISTED_EXCHANGE}."
    lack = f'has no column "{reading.messages}", and ' if reading.messages else ""
    fix = "Change the source's line to" if reading.messages or reading.text else "Add this line to the source"
    return f"{lack}holds conversations, in {listed(found)}. {fix}: messages: {spelled(found[0])}"


def exchange_hint(head: Mapping[str, list[Any]]) -> str:
    if not (pair := exchange_columns(text_columns(head))):
        return ""
    return f" To train on the replies alone, set prompt: {spelled(pair[0])} and completion: {spelled(pair[1])}."


class ChatRows(NamedTuple):
    conversations: list[Conversation]  # with no message where the row is empty or has a fault
    texts: pa.LargeBinaryArray
    faults: dict[int, str]  # bad rows, unless `where` drops them
    repaired: set[int]
    unread: dict[int, str]  # a column beside the row's messages that has something for the model, and is not read


def _cells(column: Any, encoding: str) -> list[Any]:
    return column if isinstance(column, list) else python_values(column, encoding)


def chat_rows(rows: Rows, reading: Reading) -> ChatRows:
    cells = _cells(rows.texts[0], reading.encoding)
    beside = {name: _cells(column, reading.encoding) for name, column in rows.beside.items()}
    unread: dict[int, str] = {}
    conversations, texts, repaired = [], [], set()
    faults = {
        index: f'it has no "{reading.messages}", but has "{key}". Rename that, or give such rows a source of their own'
        for index, key in rows.noted.get(OTHER_KEY, {}).items()
    }
    for index, cell in enumerate(cells):
        try:
            if isinstance(cell, bytes):
                raise BadShape(undecodable(reading.encoding))
            own = {name: column[index] for name, column in beside.items() if not is_blank(column[index])}
            tools = own.pop(TOOLS, None) or own.pop("functions", None)
            given = conversation_of(cell, tools, reading.train_on, own.pop("documents", None))
            for name, value in own.items():
                if name.startswith("system") and (prompted := _with_system(given, value)):
                    given = prompted
                else:
                    unread.setdefault(index, name)
            conversation, size = without_surrogates(given)
            if size > MAX_DOCUMENT_BYTES:
                raise BadShape(TOO_LARGE)
            if conversation is not given and conversation != given:
                repaired.add(index)
        except BadShape as fault:
            conversation, faults[index] = Conversation([]), str(fault)
        conversations.append(conversation)
        texts.append(conversation.text().encode())
    return ChatRows(conversations, binary_array(texts), faults, repaired, unread)


def _with_system(conversation: Conversation, prompt: Any) -> Conversation | None:
    """Put a column's system prompt first. Return None if it is no text, or the messages have another."""
    messages = conversation.messages
    if not isinstance(prompt, str):
        return None
    if not messages or not prompt.strip():
        return conversation
    if messages[0]["role"] in ("system", "developer"):
        return conversation if prompt.strip() in messages[0]["content"] else None
    return conversation._replace(messages=[{"role": "system", "content": prompt}, *messages])


def listed_exchanges(columns: list[pa.LargeBinaryArray]) -> dict[int, str]:
    """The rows whose prompt and completion are both messages as JSON text, which would be trained on as JSON."""
    suspects = np.logical_and.reduce([true_rows(pc.starts_with(column, "[")) for column in columns])
    return {
        index: f"its prompt and completion are JSON text. {LISTED_EXCHANGE}"
        for index in np.flatnonzero(suspects).tolist()
        if all(is_conversation(column[index].as_py().decode()) for column in columns)
    }


def exchanges(prompts: pa.LargeBinaryArray, completions: pa.LargeBinaryArray) -> list[Conversation]:
    asked, answered = (each.view(pa.large_string()).to_pylist() for each in (prompts, completions))
    return [
        Conversation([{"role": "user", "content": prompt or ""}, {"role": "assistant", "content": completion or ""}])
        for prompt, completion in zip(asked, answered, strict=True)
    ]
