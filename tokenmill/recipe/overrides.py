"""`--set KEY=VALUE`: change a recipe's values before they are checked, so that a wrong one gets the recipe's error."""

from collections.abc import Iterable, Mapping
from typing import Any

from tokenmill.errors import TokenmillError, suggest
from tokenmill.recipe.yaml_text import Document, Place, parse_yaml

#: Stands in a document's lines for a value that no line gave.
SET = 0
#: A key that may be written short, and the key that the short form stands for.
_SHORT_FORMS = {("tokenizer",): "path", ("after",): "build"}


def parse_settings(settings: Iterable[str]) -> dict[str, str]:
    """As typed on a command line. A later setting of a key replaces an earlier one."""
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
    """The first step of a dotted key, and the rest. A name may itself hold dots."""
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
    """Text is read as YAML, and null removes a key. Returns the problems, and marks the `document`'s lines."""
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
