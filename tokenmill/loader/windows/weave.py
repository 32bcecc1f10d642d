"""Whose turn each window of a blend is. Stored loader states depend on every choice here. No I/O."""

import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

import numpy as np

from tokenmill.storage.pinned.folder import Array

#: The turns repeat after at most this many windows, so a weight counts to one part in as many.
LONGEST_ROUND = 1_000_000


def turns_of(weights: Sequence[float]) -> list[int]:
    """The least whole numbers in the ratio of `weights`, or else the nearest that add up to the longest round."""
    total = sum(map(Fraction, weights))
    shares = [Fraction(weight) / total for weight in weights]
    simple = [share.limit_denominator(LONGEST_ROUND) for share in shares]
    length = math.lcm(*(share.denominator for share in simple))
    if length <= LONGEST_ROUND and sum(simple) == 1:
        return [int(share * length) for share in simple]
    turns = [int(share * LONGEST_ROUND) for share in shares]
    by_remainder = sorted(range(len(turns)), key=lambda index: turns[index] - shares[index] * LONGEST_ROUND)
    for index in by_remainder[: LONGEST_ROUND - sum(turns)]:
        turns[index] += 1
    return turns


def _deal(turns: Sequence[int]) -> Array:
    """The member at each place of one round.

    Each turn has a span of places in which it keeps its member less than one window from its share. Giving the turns
    the first free place of their spans, those that end soonest first, always fits them all. Sorting by ideal place does
    not: nine small members then come in a row.
    """
    length = sum(turns)
    members = np.repeat(np.arange(len(turns), dtype=np.min_scalar_type(len(turns))), turns)
    firsts = np.concatenate([np.arange(count) * length // count for count in turns if count])
    ends = np.concatenate([-(np.arange(1, count + 1) * -length // count) for count in turns if count])
    by_end, taken, dealt = np.argsort(ends, kind="stable"), bytearray(length), np.empty_like(members)
    for chosen in np.array_split(by_end, 1 + (length >> 16)):
        places = []
        for first in firsts[chosen].tolist():
            places.append(place := taken.find(0, first))
            taken[place] = 1
        dealt[places] = members[chosen]
    return dealt


class Weave:
    """An endless sequence of members, each with so many `turns` in a round.

    In any stretch of it, each is less than two windows from its share.
    """

    def __init__(self, turns: Sequence[int]) -> None:
        self.turns = list(turns)
        self._members = _deal(turns)
        self._places = [np.flatnonzero(self._members == member).astype(np.int32) for member in range(len(turns))]

    def members(self, places: Array) -> Array:
        return self._members[places % len(self._members)]

    def before(self, member: int, places: Array) -> Array:
        """How many turns the member has had before each place."""
        rounds, inside = np.divmod(places, len(self._members))
        return rounds * self.turns[member] + np.searchsorted(self._places[member], inside.astype(np.int32))

    def place(self, member: int, turn: Any) -> Any:
        """Where the member's turn of this number comes. A Python integer gives one, which cannot overflow."""
        rounds, inside = divmod(turn, self.turns[member])
        places = self._places[member][inside]
        return rounds * len(self._members) + (int(places) if isinstance(turn, int) else places)
