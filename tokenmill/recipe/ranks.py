"""The conditions of `keep` and `repeat`: a share of a source's tokens by score, or a limit on the score."""

import re
from typing import Any, NamedTuple

from tokenmill.recipe.amounts import parse_amount, share_of

MOST_TIMES = 100
_SHARE = re.compile(r"(top|bottom) ?(.+%)")
_LIMIT = re.compile(r"(?:score ?)?([<>]=?) ?([-+]?(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d{1,2})?)")


class Rank(NamedTuple):
    text: str  # in its one spelling
    sign: int  # 1 where high scores pass, and -1 where low ones do
    share: float | None
    limit: float = 0.0
    inclusive: bool = True


def parse_rank(typed: object) -> Rank:
    text = " ".join(str(typed).lower().replace("≥", ">=").replace("≤", "<=").split())
    if (found := _SHARE.fullmatch(text)) and (share := parse_amount(found[2])):
        return Rank(f"{found[1]} {share}", 1 if found[1] == "top" else -1, float(share_of(share)))
    if found := _LIMIT.fullmatch(text):
        return Rank(f"{found[1]} {found[2]}", 1 if ">" in found[1] else -1, None, float(found[2]), "=" in found[1])
    raise ValueError(f'"{typed}" does not say which scores are meant. Write it like top 20%, or ">= 0.6" in quotes.')


def parse_repeats(typed: Any) -> dict[str, int]:
    if not isinstance(typed, dict):
        raise ValueError(f'"{typed}" does not say what to repeat. Write it like {{top 5%: 4}}.')
    for times in typed.values():
        if not str(times).isdecimal() or not 1 <= int(times) <= MOST_TIMES:
            raise ValueError(f'"{times}" is not a number of times in all. Give a whole one from 1 to {MOST_TIMES}.')
    return {parse_rank(rank).text: int(times) for rank, times in typed.items()}
