"""Parse a `where` comparison. It is data: nothing here evaluates it."""

import math
import re
from dataclasses import dataclass
from decimal import Decimal

from tokenmill.recipe.amounts import parse_count

Number = int | float | Decimal  # a Decimal only where a float would lose a digit
Value = bool | int | float | str

_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d+)?", re.IGNORECASE)
_SPELLED = (
    r"(?P<digits>[+-]?(?:(?:[0-9]+(?:_[0-9]+)*|[1-9][0-9]{0,2}(?:[, '][0-9]{3})+)(?:\.[0-9]+)?|\.[0-9]+))"
    r" ?(?P<suffix>(?i:[kmbgt]|thousand|million|billion|trillion))?"
)
_LITERAL = r"""(?:"[^"]*"|'[^']*'|[\w.:/+@-]+)"""
_COMPARISON = re.compile(
    r"(?P<column>`[^`]+`|[\w.-]+?)\s*"
    rf"(?:(?P<sign>==|!=|<=|>=|=|<|>)\s*(?P<value>{_LITERAL}|{_SPELLED})"
    rf"|\s(?P<word>in|not\s+in)\s*[\[(]\s*(?P<values>{_LITERAL}(?:\s*,\s*{_LITERAL})*)\s*[\])])"
)
_SEARCH = re.compile(
    r"(?P<column>`[^`]+`|[\w.-]+)\s+(?P<word>(?:not\s+)?(?:contains|matches))\s+(?P<text>.+)", re.I | re.DOTALL
)
_JOINED = re.compile(r"\s(and|or|&&|\|\|)\s", re.IGNORECASE)


class SpelledNumber(str):
    """A number that is spelled as a word might be.

    `10k`, `10_000`, or more digits than a float holds. It stays a word too: `size == 7b` may well mean one.
    """

    @property
    def number(self) -> Number:
        if not (match := re.fullmatch(_SPELLED, self)):
            return Decimal(self)
        zeros = len(str(parse_count("1" + (match["suffix"] or "")))) - 1
        exact = Decimal(re.sub("[_, ']", "", match["digits"]) + f"e{zeros}")
        return int(exact) if exact == int(exact) else _fraction(str(exact))


@dataclass(frozen=True)
class Comparison:
    column: str
    operator: str  # <, <=, >, >=, or [not] in, contains or matches; == and != are in and not in, with one value
    values: tuple[Value, ...]

    @property
    def searches(self) -> bool:
        return self.operator.endswith(("contains", "matches"))


def _fraction(text: str) -> float | Decimal:
    near = float(text)
    return near if not near or math.isinf(near) or Decimal(repr(near)) == Decimal(text) else Decimal(text)


def number_in(text: str) -> Number | None:
    if re.fullmatch(r"[+-]?\d{1,300}", text):
        return int(text)
    return _fraction(text) if _NUMBER.fullmatch(text) else None


def _value(text: str) -> Value:
    if text[0] in "'\"":
        return text[1:-1]
    if text.lower() in ("null", "none"):
        raise ValueError("cannot compare with null: a row with no value fails every comparison.")
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    if (number := number_in(text)) is not None:
        return SpelledNumber(text) if isinstance(number, Decimal) else number
    return SpelledNumber(text) if len(text) < 60 and re.fullmatch(_SPELLED, text) else text


def _search(match: re.Match[str]) -> Comparison:
    """Parse a search for text.

    What follows the operator is one text, to the end of the line. A backslash in it is left for RE2.
    """
    operator, typed = " ".join(match["word"].lower().split()), match["text"]
    quoted = len(typed) > 1 and typed[0] == typed[-1] and typed[0] in "'\""
    text = typed[1:-1] if quoted else typed
    if not text:
        raise ValueError(f'"{match.string}" has nothing to look for.')
    if not quoted and typed[0] in "'\"" and typed.count(typed[0]) == 1:
        raise ValueError(f'"{match.string}" has a quote that is never closed. Close it.')
    is_list = operator.endswith("contains") and re.fullmatch(r"\[.*\]", typed)
    if is_list or (_JOINED.search(text) and (not quoted or typed[0] in text)):
        raise ValueError(
            f'"{match.string}" can look for only one text. If that is all one, put it in quotes. For any of several, '
            "write matches one|other. For several comparisons, give where a list."
        )
    return Comparison(match["column"].strip("`"), operator, (text,))


def parse_comparison(text: str) -> Comparison:
    if not (match := _COMPARISON.fullmatch(text.strip())):
        if search := _SEARCH.fullmatch(text.strip()):
            return _search(search)
        raise ValueError(
            f'"{text}" is not a comparison. Write it like score >= 3, language == "en", '
            "language in [en, de], url not contains casino or title matches ^How. For several, give a list."
        )
    values = tuple(map(_value, [match["value"]] if match["value"] else re.findall(_LITERAL, match["values"])))
    kinds = {float if type(value) is int else type(value) for value in values}
    if kinds == {str, SpelledNumber}:
        values = tuple(map(str, values))
    elif len(kinds) > 1 and kinds != {float, SpelledNumber}:
        raise ValueError(f'"{text}" mixes numbers and words. Put the values in quotes.')
    operator = match["sign"] or " ".join(match["word"].split())
    operator = {"=": "in", "==": "in", "!=": "not in"}.get(operator, operator)
    return Comparison(match["column"].strip("`"), operator, values)
