"""Draw a run's one sequence of windows from the orders of its builds. A single build is a blend of one."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import cached_property
from typing import Any

import numpy as np

from tokenmill.loader.order import WindowOrder
from tokenmill.loader.ranges import holds, merged
from tokenmill.loader.state import RunPosition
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


class BlendSchedule:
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
        """Return where the member's turn of this number comes. A Python integer gives one, which cannot overflow."""
        rounds, inside = divmod(turn, self.turns[member])
        places = self._places[member][inside]
        return rounds * len(self._members) + (int(places) if isinstance(turn, int) else places)


@dataclass(frozen=True)
class WindowSequence:
    """A window's place counts the windows of all builds before it. Its count is of those of its own build."""

    orders: list[WindowOrder]
    blend_schedule: BlendSchedule
    epochs: int | None
    resumed: RunPosition

    @cached_property
    def origin(self) -> int:
        """The place from which today's weights hold. Nothing tells whose the windows before it were."""
        return self.resumed.windows - self.resumed.since

    @cached_property
    def _counts_at_origin(self) -> list[int]:
        since = np.array(self.resumed.since)
        return [
            count - int(self.blend_schedule.before(member, since)) for member, count in enumerate(self.resumed.counts)
        ]

    @cached_property
    def ends(self) -> dict[int, int]:
        """Return, by member, the position at which it runs out of windows. The first ends the run."""
        if self.epochs is None:
            return {}
        members = [member for member, turns in enumerate(self.blend_schedule.turns) if turns]
        return {member: self.place(member, self.epochs * self.orders[member].windows) for member in members}

    def count(self, member: int, places: Array) -> Array:
        return self._counts_at_origin[member] + self.blend_schedule.before(member, places - self.origin)

    def place(self, member: int, count: int) -> int:
        return self.origin + self.blend_schedule.place(member, count - self._counts_at_origin[member])

    def places(self, member: int, counts: Array) -> Array:
        """The place of each of the member's windows, or -1 if it was skipped or came under other weights."""
        turns = counts - self._counts_at_origin[member]
        known = (turns >= 0) & ~holds(self.resumed.skipped[member], counts) & (self.blend_schedule.turns[member] > 0)
        places = np.full(len(counts), -1)
        if known.any():
            places[known] = self.origin + self.blend_schedule.place(member, turns[known])
        return places

    def _begun(self, member: int, counts: Array) -> Array:
        return self.resumed.begun[member] * (counts == self.resumed.counts[member])

    def windows(self, places: Array) -> tuple[Array, Array]:
        """The member and the first token of the window at each place."""
        members, starts = self.blend_schedule.members(places - self.origin), np.empty(len(places), np.int64)
        for member, order in enumerate(self.orders):
            if len(own := np.flatnonzero(members == member)):
                counts = self.count(member, places[own])
                starts[own] = order.starts(counts) + self._begun(member, counts)
        return members, starts

    def advanced(self, place: int, skipped: Array) -> RunPosition:
        """Return the position at `place`, having passed over the `skipped` ranges of places since it resumed."""
        resumed, counts = self.resumed, [self.count(member, np.array(place)) for member in range(len(self.orders))]
        return replace(
            resumed,
            counts=list(map(int, counts)),
            begun=[int(self._begun(member, count)) for member, count in enumerate(counts)],
            skipped=[merged([*old, *self.count(member, skipped)]) for member, old in enumerate(resumed.skipped)],
            since=place - self.origin,
        )
