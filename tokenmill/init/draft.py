"""A recipe in the making, and its text."""

import os
import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from tokenmill.format.text import count, one_line
from tokenmill.recipe.amounts import parse_count
from tokenmill.recipe.model import Source
from tokenmill.sources.chats import spelled
from tokenmill.storage.location import is_url

LINE_WIDTH = 100


@dataclass(frozen=True)
class DraftSource:
    name: str
    keys: dict[str, Any]  # its paths start at the working folder
    comments: list[str] = field(default_factory=list)
    tokens: int | None = None

    @property
    def source(self) -> Source:
        return Source.model_validate(self.keys)


@dataclass(frozen=True)
class Draft:
    keys: dict[str, Any]  # all but the sources
    sources: list[DraftSource]
    comments: list[str] = field(default_factory=list)

    def recipe(self, **in_each_source: Any) -> dict[str, Any]:
        return self.keys | {"sources": {each.name: each.keys | in_each_source for each in self.sources}}


def some(names: Sequence[str], most: int = 4) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most:,} more" if names[most:] else "")


def _seen_from(folder: str, path: str) -> str:
    """Rewrite a path as a recipe in `folder` must spell it: its relative paths start there."""
    if is_url(path) or os.path.isabs(os.path.expanduser(path)):
        return path
    moved = os.path.relpath(path, folder)
    return f"./{moved}" if moved.startswith("~") else moved


def _value(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{spelled(key)}: {_value(inner)}" for key, inner in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(_value, value)) + "]"
    if type(value) is int and parse_count(count(value)) == value:
        return count(value)
    return spelled(value) if isinstance(value, str) else str(value).lower()


def _lines(keys: dict[str, Any], comments: list[str], indent: str) -> Iterator[str]:
    for key, value in keys.items():
        if len(line := f"{indent}{key}: {_value(value)}") <= LINE_WIDTH or not isinstance(value, list):
            yield line
        else:
            yield f"{indent}{key}:"
            yield from (f"{indent}  - {_value(item)}" for item in value)
    for comment in comments:
        lines = textwrap.wrap(one_line(comment), LINE_WIDTH, break_long_words=False, break_on_hyphens=False)
        yield from (f"{indent}# {line}" for line in lines)


def recipe_text(draft: Draft, folder: str) -> str:
    """Return the YAML of a draft, for a file in that folder."""
    keys = dict(draft.keys)
    if os.path.exists(path := keys["tokenizer"]["path"]):
        keys["tokenizer"] = keys["tokenizer"] | {"path": _seen_from(folder, path)}
    if len(keys["tokenizer"]) == 1:
        keys["tokenizer"] = keys["tokenizer"]["path"]
    lines = [*_lines({}, draft.comments, ""), *_lines(keys, [], ""), "", "sources:"]
    for each in draft.sources:
        paths = [_seen_from(folder, path) for path in each.keys.get("path", [])]
        own = each.keys | ({"path": paths if paths[1:] else paths[0]} if paths else {})
        amount = (
            "its tokens are not known until it is read" if each.tokens is None else f"about {count(each.tokens)} tokens"
        )
        lines += [f"  {spelled(each.name)}:  # {amount}", *_lines(own, each.comments, "    ")]
    return "\n".join(lines) + "\n"
