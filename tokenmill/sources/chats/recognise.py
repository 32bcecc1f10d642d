"""Tell from a file's first rows whether it holds conversations, or prompts and completions."""

import json
import math
import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import Any

import yaml

from tokenmill.chat.shapes import ROLE_KEYS, is_blank
from tokenmill.sources.rows import LISTED_EXCHANGE, Reading, listed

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
    """As a YAML value, wherever it stands."""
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
    """Of columns of messages: whether they hold only the halves of each conversation."""
    lowered = set(map(str.lower, names))
    return lowered >= {"prompt", "completion"} and lowered.isdisjoint(_USUAL)


def text_columns(head: Mapping[str, list[Any]]) -> dict[str, int]:
    """With the characters that each holds."""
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
