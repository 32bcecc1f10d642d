"""Parse a `where` comparison. It is data: nothing here evaluates it."""

import re
from dataclasses import dataclass

Value = bool | int | float | str

_LITERAL = r"""(?:"[^"]*"|'[^']*'|[\w.:/+@-]+)"""
_COMPARISON = re.compile(
    r"(?P<column>`[^`]+`|[\w.-]+?)\s*"
    rf"(?:(?P<sign>==|!=|<=|>=|=|<|>)\s*(?P<value>{_LITERAL})"
    rf"|\s(?P<word>in|not\s+in)\s*[\[(]\s*(?P<values>{_LITERAL}(?:\s*,\s*{_LITERAL})*)\s*[\])])"
)


@dataclass(frozen=True)
class Comparison:
    column: str
    operator: str  # <, <=, >, >=, in, or not in; == and != are the last two with one value
    values: tuple[Value, ...]


def _value(text: str) -> Value:
    if text[0] in "'\"":
        return text[1:-1]
    if text.lower() in ("null", "none"):
        raise ValueError("cannot compare with null: a row with no value fails every comparison.")
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    if re.fullmatch(r"[+-]?\d{1,18}", text):
        return int(text)
    return float(text) if re.fullmatch(r"[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d+)?", text, re.IGNORECASE) else text


def parse_comparison(text: str) -> Comparison:
    if not (match := _COMPARISON.fullmatch(text.strip())):
        raise ValueError(
            f'"{text}" is not a comparison. Write it like score >= 3, language == "en" or '
            "language in [en, de]. For several, give a list."
        )
    values = tuple(_value(each) for each in re.findall(_LITERAL, match["value"] or match["values"]))
    if len({float if type(value) is int else type(value) for value in values}) > 1:
        raise ValueError(f'"{text}" mixes numbers and words. Put the values in quotes.')
    operator = match["sign"] or " ".join(match["word"].split())
    operator = {"=": "in", "==": "in", "!=": "not in"}.get(operator, operator)
    return Comparison(match["column"].strip("`"), operator, values)


def unequal(column: str, text: str) -> str:
    """The comparison that drops the rows with this text in the column, for a message to suggest."""
    quote = "'" if '"' in text else '"'
    name = column if re.fullmatch(r"[\w.-]+", column) else f"`{column}`"
    return f"{name} != {quote}{text}{quote}"
