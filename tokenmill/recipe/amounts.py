"""Token counts, shares, and the ranks of `keep` and `repeat`, as people type them."""

import re
from collections.abc import Mapping
from decimal import Decimal
from fractions import Fraction
from typing import Any, NamedTuple

ALL = "all"
MAX_COUNT = 10**18

_POWERS = {"k": 3, "m": 6, "b": 9, "g": 9, "t": 12, "thousand": 3, "million": 6, "billion": 9, "trillion": 12}
_COUNT = re.compile(
    r"(?P<whole>[0-9]+(?:_[0-9]+)*|[1-9][0-9]{0,2}(?:[, '][0-9]{3})+)?(?P<fraction>\.[0-9]+)?"
    rf"(?P<exponent>e\+?[0-9]{{1,2}})? ?(?P<suffix>{'|'.join(_POWERS)})?(?: tokens)?"
)
_ARROW = re.compile(r"[-=–—]+>|→")
_SHARE = re.compile(r"([0-9]{1,3}(?:\.[0-9]{1,12})?|\.[0-9]{1,12}) ?%")


def parse_count(value: object) -> int:
    """Read 710M, 1.5b, 200k, 2_000_000, 2,000,000 or 7.1e8, exactly."""
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    text = " ".join(str(value).lower().split())
    match = _COUNT.fullmatch(text) if len(text) < 60 else None
    if not match or not (match["whole"] or match["fraction"]):
        raise ValueError(f'"{value}" is not a count. Write it like 710M, 1.5b, 200k or 2_000_000.')
    number = Fraction(re.sub(r"\D", "", match["whole"] or "0") + (match["fraction"] or ""))
    number *= 10 ** (int((match["exponent"] or "e0")[1:]) + _POWERS.get(match["suffix"], 0))
    if match["fraction"] and not (match["exponent"] or match["suffix"]):
        if 0 < number < 1:
            raise ValueError(f"{value} is not a count of tokens. For a share, write {percent(number)}.")
        if number.denominator > 1 or len(match["fraction"]) == 4:  # 2.000 is two thousand in many countries
            raise ValueError(f"{value} is not a whole count. Write it like 2000, 2k or 1.5M.")
    if number.denominator > 1:
        raise ValueError(f"{value} is not a whole count.")
    if number > MAX_COUNT:
        raise ValueError(f"{value} is above the limit of 10^18.")
    return int(number)


def parse_amount(value: object) -> int | str:
    """Parse a count as an integer, or a share as text such as `12.5%`."""
    text = str(value).strip()
    if not text.endswith("%"):
        return parse_count(value)
    if not (match := _SHARE.fullmatch(text)) or Fraction(match[1]) > 100:
        raise ValueError(f'"{value}" is not a share. Write it like 10% or 0.5%, up to 100%.')
    return percent(Fraction(match[1]) / 100) if Fraction(match[1]) else 0


def parse_ramp(value: object) -> int | str | None:
    """Parse a share that moves across a stage, as text such as `90% -> 30%`. None if it has no arrow."""
    if len(typed := _ARROW.split(str(value))) == 1:
        return None
    if len(typed) > 2 or not all(each.strip().endswith("%") or each.strip() == "0" for each in typed):
        raise ValueError(f'"{value}" is not a ramp. Write two shares, as in 90% -> 30%.')
    first, last = map(parse_amount, typed)
    return first if first == last else f"{first or '0%'} -> {last or '0%'}"


def is_share(amount: object) -> bool:
    return isinstance(amount, str) and amount.endswith("%")


def ends_of(amount: object) -> tuple[Fraction, Fraction]:
    """Return the share at the start of a stage and at its end; 0 when `amount` is a count."""
    shares = [Fraction(each[:-1]) / 100 for each in str(amount).split(" -> ")] if is_share(amount) else [Fraction(0)]
    return shares[0], shares[-1]


def share_of(amount: object) -> Fraction:
    """Return the share that `amount` stands for, over a whole stage."""
    return Fraction(sum(ends_of(amount)), 2)


def percent(share: Fraction) -> str:
    return f"{(Decimal(100 * share.numerator) / share.denominator).normalize():f}%"


def apportion(total: int, weights: Mapping[str, int | Fraction]) -> dict[str, int]:
    """Divide `total` into whole numbers in proportion to `weights`. Scaling the weights changes nothing."""
    if not (whole := sum(weights.values())):
        return {}
    exact = {name: Fraction(total * weight, whole) for name, weight in weights.items()}
    counts = {name: int(value) for name, value in exact.items()}
    by_remainder = sorted(exact, key=lambda name: counts[name] - exact[name])
    for name in by_remainder[: total - sum(counts.values())]:
        counts[name] += 1
    return counts


MOST_TIMES = 100
_RANK_SHARE = re.compile(r"(top|bottom) ?(.+%)")
_LIMIT = re.compile(r"(?:score ?)?([<>]=?) ?([-+]?(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d{1,2})?)")


class Rank(NamedTuple):
    text: str  # in its one spelling
    sign: int  # 1 where high scores pass, and -1 where low ones do
    share: float | None
    limit: float = 0.0
    inclusive: bool = True


def parse_rank(typed: object) -> Rank:
    text = " ".join(str(typed).lower().replace("≥", ">=").replace("≤", "<=").split())
    if (found := _RANK_SHARE.fullmatch(text)) and (share := parse_amount(found[2])):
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
