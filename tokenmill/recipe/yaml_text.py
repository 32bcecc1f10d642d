"""YAML to plain values, with each key's line.

Scalars stay text, for the recipe's types to read: YAML's own guesses would turn a source called `no` into
False and a revision `0123` into 83.
"""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import yaml

from tokenmill.errors import TokenmillError, suggest

MAX_RECIPE_BYTES = 4 << 20
MAX_VALUES = 200_000
MAX_DEPTH = 32
_GLUED = re.compile(r"([^:]+):(?!//)(.+)")

Place = tuple[str | int, ...]


@dataclass
class Document:
    name: str
    data: Any = None
    lines: dict[Place, int] = field(default_factory=dict)
    problems: list[str] = field(default_factory=list)
    _values: int = 0

    def read(self, node: yaml.Node, place: Place) -> Any:
        self._values += 1
        if self._values > MAX_VALUES or len(place) > MAX_DEPTH:
            raise TokenmillError(
                f"{self.name}: with its aliases expanded, the recipe passes the limit of {MAX_VALUES:,} "
                f"values or {MAX_DEPTH} levels. Use fewer aliases."
            )
        self.lines.setdefault(place, node.start_mark.line + 1)
        if isinstance(node, yaml.ScalarNode):
            return None if node.tag.endswith(":null") else node.value
        if isinstance(node, yaml.SequenceNode):
            return [self.read(item, (*place, index)) for index, item in enumerate(node.value)]
        return self._mapping(node, place)

    def _mapping(self, node: yaml.Node, place: Place) -> dict[str, Any]:
        merged: dict[str, Any] = {}
        own: dict[str, Any] = {}
        last, last_end = "", -1
        for key, value in node.value:
            line = key.start_mark.line + 1
            if not isinstance(key, yaml.ScalarNode):
                self.problems.append(f"line {line}: a key must be a plain word.")
            elif key.tag.endswith(":merge"):
                for each in value.value if isinstance(value, yaml.SequenceNode) else [value]:
                    if isinstance(inherited := self.read(each, (*place, "<<")), dict):
                        merged = inherited | merged
                    else:
                        self.problems.append(f"line {line}: << takes an alias of a mapping.")
            elif key.start_mark.index == last_end + 1 and _continues_count(key, value):
                # Inside braces YAML cuts 2,000,000 at the commas.
                own[last], last_end = f"{own[last]},{key.value}", key.end_mark.index
            elif not key.style and value.value == "" and (glued := _GLUED.fullmatch(key.value)):
                name, rest = glued.groups()
                self.problems.append(f'line {line}: "{key.value}" lacks a space after its colon. Write {name}: {rest}.')
                own[name] = rest
            elif key.value in own:
                first = self.lines[(*place, key.value)]
                self.problems.append(f'line {line}: duplicate key "{key.value}", first on line {first}. Keep one.')
            else:
                self.lines[(*place, key.value)] = line
                own[key.value] = self.read(value, (*place, key.value))
                last, last_end = key.value, value.end_mark.index
        return merged | own


def _continues_count(key: yaml.Node, value: yaml.Node) -> bool:
    return value.value == "" and key.start_mark.index > 0 and bool(re.fullmatch(r"\d[\d.]*\w?%?", key.value))


def _check_depth(text: str, name: str) -> None:
    """Refuse YAML that is nested too deeply, before PyYAML recurses into it."""
    refusal = TokenmillError(f"{name}: the recipe is nested deeper than the limit of {MAX_DEPTH} levels.")
    depth = 0
    try:
        for event in yaml.parse(text, yaml.CSafeLoader):
            depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
            if depth > MAX_DEPTH:
                raise refusal
    except yaml.MarkedYAMLError as error:
        if "nesting" in str(error.problem):  # libyaml scans ahead, and may meet its own limit first
            raise refusal from None
        raise


def parse_yaml(data: bytes, name: str) -> Document:
    if len(data) > MAX_RECIPE_BYTES:
        raise TokenmillError(
            f"{name} is above the limit of {MAX_RECIPE_BYTES >> 20} MiB for a recipe. "
            "Is it a data file? To name many files, use a folder or a glob."
        )
    try:
        text = data.decode("utf-8-sig")
        _check_depth(text, name)
        root = yaml.compose(text, yaml.CSafeLoader)
    except (UnicodeDecodeError, yaml.reader.ReaderError):
        raise TokenmillError(f"{name} is not UTF-8 text. Save the recipe as UTF-8.") from None
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark or error.context_mark
        raise TokenmillError(
            f"{name}, line {mark.line + 1 if mark else 1}: not valid YAML: {error.problem}. Indent with "
            "spaces, start a title or comment with #, and put quotes around a value with { } [ ] * or a colon."
        ) from None
    document = Document(name)
    document.data = None if root is None else document.read(root, ())
    return document


#: Stands in a document's lines for a value that no line gave.
SET = 0
#: A key that may be written short, and the key that the short form stands for.
_SHORT_FORMS = {("tokenizer",): "path", ("after",): "build"}


def parse_settings(settings: Iterable[str]) -> dict[str, str]:
    """Parse settings as typed on a command line. A later setting of a key replaces an earlier one."""
    overrides: dict[str, str] = {}
    for setting in settings:
        key, equals, value = setting.partition("=")
        if not equals or not key.strip():
            raise TokenmillError(f'--set takes KEY=VALUE, as in --set seed=1, and got "{setting}".')
        overrides.pop(key.strip(), None)
        overrides[key.strip()] = value
    return overrides


def _names(items: list[Any], place: Place) -> list[str]:
    default = "stage-{}" if place == ("stages",) else ""
    return [
        str((item.get("name") if isinstance(item, dict) else None) or default.format(index + 1))
        for index, item in enumerate(items)
    ]


def _step(holder: dict[str, Any] | list[Any], place: Place, key: str) -> tuple[str | int, str]:
    """Split a dotted key into its first step and the rest. A name may itself hold dots."""
    names = list(holder) if isinstance(holder, dict) else _names(holder, place)
    known = [name for name in names if name and f"{key}.".startswith(f"{name}.")]
    name = max(known, key=len, default=key.partition(".")[0])
    rest = key[len(name) + 1 :]
    if isinstance(holder, dict):
        if place == ("sources",) and not known and rest not in ("", "path", "hub"):
            raise ValueError(f'there is no source "{name}". {suggest(name, names)}')
        return name, rest
    if known or (name.isdecimal() and int(name) < len(holder)):
        return names.index(name) if known else int(name), rest
    choices = [name or str(index) for index, name in enumerate(names)]
    raise ValueError(f'{place[-1]} has no "{name}". {suggest(name, choices) if choices else "Set the whole list."}')


def _long_form(value: Any, place: Place) -> dict[str, Any] | list[Any]:
    if place[-1] == "quality" and isinstance(value, list | str):
        items = value if isinstance(value, list) else value.replace(",", " ").split()
        return {key: inner for each in items for key, inner in (each if isinstance(each, dict) else {each: {}}).items()}
    if isinstance(value, dict | list):
        return value
    if value is not None and place in _SHORT_FORMS:
        return {_SHORT_FORMS[place]: value}
    return [] if place == ("stages",) else {}


def _set(data: dict[str, Any], key: str, value: Any) -> Place:
    holder: Any = data
    place: Place = ()
    while True:
        step, key = _step(holder, place, key)
        place = (*place, step)
        if not key:
            break
        holder[step] = _long_form(holder.get(step) if isinstance(holder, dict) else holder[step], place)
        holder = holder[step]
    holder[step] = value
    if value is None:
        del holder[step]
    return place


def apply_overrides(data: dict[str, Any], overrides: Mapping[str, Any], document: Document) -> list[str]:
    """Apply `--set` to a recipe's data.

    Text is read as YAML, and null removes a key. Returns the problems, and marks the `document`'s lines.
    """
    problems = []
    for key, value in overrides.items():
        try:
            if isinstance(value, str):
                parsed = parse_yaml(value.encode(errors="replace"), "its value")
                value = parsed.data
                problems += [f"--set {key}: {each.removeprefix('line 1: ')}" for each in parsed.problems]
            place = _set(data, key, value)
        except (ValueError, TokenmillError) as error:
            problems.append(f"--set {key}: {error}")
            continue
        document.lines = {at: line for at, line in document.lines.items() if at[: len(place)] != place}
        document.lines |= {place[:n]: document.lines.get(place[:n], SET) for n in range(1, len(place) + 1)}
    return problems
