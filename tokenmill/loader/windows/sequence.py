"""A run's one sequence of windows, drawn from the orders of its builds. A single build is a blend of one. No I/O."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from tokenmill.loader.windows.order import WindowOrder
from tokenmill.loader.windows.ranges import holds, merged
from tokenmill.loader.windows.resume import RunPlace
from tokenmill.loader.windows.weave import Weave
from tokenmill.storage.pinned.folder import Array


@dataclass(frozen=True)
class WindowSequence:
    """A window's place counts the windows of all builds before it. Its count is of those of its own build."""

    orders: list[WindowOrder]
    weave: Weave
    epochs: int | None
    resumed: RunPlace

    @cached_property
    def origin(self) -> int:
        """The place from which today's weights hold. Nothing tells whose the windows before it were."""
        return self.resumed.windows - self.resumed.since

    @cached_property
    def _counts_at_origin(self) -> list[int]:
        since = np.array(self.resumed.since)
        return [count - int(self.weave.before(member, since)) for member, count in enumerate(self.resumed.counts)]

    @cached_property
    def ends(self) -> dict[int, int]:
        """By member, the place at which it is asked for a window that it does not have. The first ends the run."""
        if self.epochs is None:
            return {}
        members = [member for member, turns in enumerate(self.weave.turns) if turns]
        return {member: self.place(member, self.epochs * self.orders[member].windows) for member in members}

    def count(self, member: int, places: Array) -> Array:
        return self._counts_at_origin[member] + self.weave.before(member, places - self.origin)

    def place(self, member: int, count: int) -> int:
        return self.origin + self.weave.place(member, count - self._counts_at_origin[member])

    def places(self, member: int, counts: Array) -> Array:
        """The place of each of the member's windows, or -1 if it was skipped or came under other weights."""
        turns = counts - self._counts_at_origin[member]
        known = (turns >= 0) & ~holds(self.resumed.skipped[member], counts) & (self.weave.turns[member] > 0)
        places = np.full(len(counts), -1)
        if known.any():
            places[known] = self.origin + self.weave.place(member, turns[known])
        return places

    def _begun(self, member: int, counts: Array) -> Array:
        return self.resumed.begun[member] * (counts == self.resumed.counts[member])

    def windows(self, places: Array) -> tuple[Array, Array]:
        """The member and the first token of the window at each place."""
        members, starts = self.weave.members(places - self.origin), np.empty(len(places), np.int64)
        for member, order in enumerate(self.orders):
            if len(own := np.flatnonzero(members == member)):
                counts = self.count(member, places[own])
                starts[own] = order.starts(counts) + self._begun(member, counts)
        return members, starts

    def advanced(self, place: int, skipped: Array) -> RunPlace:
        """Where the run stands at `place`, having passed over the `skipped` ranges of places since it resumed."""
        resumed, counts = self.resumed, [self.count(member, np.array(place)) for member in range(len(self.orders))]
        return replace(
            resumed,
            counts=list(map(int, counts)),
            begun=[int(self._begun(member, count)) for member, count in enumerate(counts)],
            skipped=[merged([*old, *self.count(member, skipped)]) for member, old in enumerate(resumed.skipped)],
            since=place - self.origin,
        )
