"""The tokens, windows, steps or documents that a user asks `trace` for: `20`, `1M`, `20-24`, or several."""

import re
from collections.abc import Iterable, Iterator

import numpy as np

from tokenmill.errors import TokenmillError
from tokenmill.recipe.amounts import parse_count

Numbers = int | str | Iterable[int | str]
_TO = re.compile(r"-|–|\.\.")


def _range(kind: str, given: object) -> range:
    if isinstance(given, int | np.integer) and given >= 0:
        return range(int(given), int(given) + 1)
    if isinstance(given, range) and given and given.step == 1 and given.start >= 0:
        return given
    try:
        ends = [parse_count(end) for end in _TO.split(given, maxsplit=1)] if isinstance(given, str) else []
    except ValueError:
        ends = []
    if not ends:
        raise TokenmillError(
            f"the {kind} must be a whole number from 0, such as 20 or 1.5M, or a range such as 20-24, "
            f"and it is {given!r}."
        )
    if ends[0] > ends[-1]:
        raise TokenmillError(f"the {kind}s {given} run backwards. Write {ends[-1]}-{ends[0]}.")
    return range(ends[0], ends[-1] + 1)


def are_single(typed: list[str]) -> bool:
    """Whether there are numbers, and no range among them."""
    return bool(typed) and not any(map(_TO.search, typed))


def ranges_of(kind: str, given: Numbers) -> Iterator[range]:
    """A typed range includes both its ends."""
    if isinstance(given, range) and given.step == 1:
        yield from [_range(kind, given)] if given else ()
    elif isinstance(given, Iterable) and not isinstance(given, str):
        yield from (_range(kind, item) for item in given)
    else:
        yield _range(kind, given)


def parse_numbers(kind: str, given: Numbers, most: int) -> list[range]:
    found, total = [], 0
    for each in ranges_of(kind, given):
        found.append(each)
        if (total := total + each.stop - each.start) > most:
            raise TokenmillError(f"trace takes up to {most:,} {kind}s at a time. Ask for fewer.")
    if not found:
        raise TokenmillError(f"the list of {kind}s is empty.")
    return found
