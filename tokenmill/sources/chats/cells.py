"""A batch's cells as conversations."""

from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tokenmill.chat.conversation import Conversation
from tokenmill.chat.shapes import BadShape, conversation_of, is_blank, mended
from tokenmill.sources.arrays import python_values, true_rows
from tokenmill.sources.chats.recognise import is_conversation
from tokenmill.sources.rows import (
    LISTED_EXCHANGE,
    MAX_DOCUMENT_BYTES,
    OTHER_KEY,
    TOO_LARGE,
    TOOLS,
    Reading,
    Rows,
    undecodable,
)
from tokenmill.tokenizer.utf8 import binary_array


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
            conversation, size = mended(given)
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
