"""Draw a run's one sequence of windows from the orders of its builds, and deal it into steps and ranks."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from tokenmill.errors import TokenmillError
from tokenmill.loader.batches import NO_MEMBER
from tokenmill.loader.order import WindowOrder
from tokenmill.loader.ranges import FAR, holds, merged
from tokenmill.loader.state import RunPosition
from tokenmill.storage.pinned import Array

#: The turns repeat after at most this many windows, so a weight counts to one part in as many.
LONGEST_ROUND = 1_000_000


def turns_of(weights: Sequence[float]) -> list[int]:
    """Find the least whole numbers in the ratio of `weights`, or else the nearest that fill the longest round."""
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
    """Choose the member at each place of one round.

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
        """Count the turns that the member has had before each place."""
        rounds, inside = np.divmod(places, len(self._members))
        return rounds * self.turns[member] + np.searchsorted(self._places[member], inside.astype(np.int32))

    def place(self, member: int, turn: Any) -> Any:
        """Return where the member's turn of this number comes. A Python integer gives one, which cannot overflow."""
        rounds, inside = divmod(turn, self.turns[member])
        places = self._places[member][inside]
        return rounds * len(self._members) + (int(places) if isinstance(turn, int) else places)


@dataclass(frozen=True)
class WindowSequence:
    """The order of a run's windows, across its builds.

    A window's place counts the windows of all builds before it. Its count is of those of its own build.
    """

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
        """Return the place of each of the member's windows, or -1 if it was skipped or came under other weights."""
        turns = counts - self._counts_at_origin[member]
        known = (turns >= 0) & ~holds(self.resumed.skipped[member], counts) & (self.blend_schedule.turns[member] > 0)
        places = np.full(len(counts), -1)
        if known.any():
            places[known] = self.origin + self.blend_schedule.place(member, turns[known])
        return places

    def _begun(self, member: int, counts: Array) -> Array:
        return self.resumed.begun[member] * (counts == self.resumed.counts[member])

    def windows(self, places: Array) -> tuple[Array, Array]:
        """Return the member and the first token of the window at each place."""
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


#: The order is computed this many windows of each build ahead, to spread NumPy's overhead.
_PLANNED_WINDOWS = 1 << 14
_FIRST_PLANNED_BATCHES = 16


class ServedWindow(NamedTuple):
    step: int
    rank: int
    row: int
    start: int  # its first token
    epoch: int  # of its build


@dataclass(frozen=True)
class Schedule:
    """Maps a run's steps to windows.

    A step has its number whether it is served or skipped. Batches count the served ones since the resumption.
    """

    sequence: WindowSequence
    drop_last: bool
    batch_size: int
    rank: int | None
    world_size: int
    skip_steps: Array  # as the program gave them

    @cached_property
    def global_batch(self) -> int:
        return self.batch_size * self.world_size

    @cached_property
    def resumed_at(self) -> int:
        """The windows served before the resumption. Under another batch size, they need not make whole steps."""
        return self.sequence.resumed.windows

    @cached_property
    def windows(self) -> int | None:
        """The windows in the whole run."""
        return min(self.sequence.ends.values(), default=None)

    @cached_property
    def _offset(self) -> int:
        return 0 if self.resumed_at == self.windows else self.resumed_at % self.global_batch

    @cached_property
    def first_step(self) -> int:
        return (self.steps or 0) if self.resumed_at == self.windows else self.step_of(self.resumed_at)

    @cached_property
    def steps(self) -> int | None:
        if self.windows is None:
            return None
        whole, rest = divmod(self.windows - self._offset, self.global_batch)
        return whole + (rest > 0 and not self.drop_last)

    def step_of(self, window: int) -> int:
        """Return the step that holds the window at this place in the sequence."""
        return max(window - self._offset, 0) // self.global_batch

    @cached_property
    def _pinned_skips(self) -> Array:
        """The steps to skip, as `RunPosition.skip_steps`. Those that the state knows stay with their windows."""
        known, given = self.sequence.resumed.skip_steps, np.minimum(self.skip_steps, FAR // self.global_batch)
        edges = np.union1d(given, known[:, :2])
        firsts, ends = (each[holds(given, edges[:-1])] for each in (edges[:-1], edges[1:]))
        sizes = np.full(len(firsts), self.global_batch)
        pinned = np.column_stack([firsts, ends, firsts * sizes + self._offset, sizes])
        old = holds(known[:, :2], firsts)
        first, _, place, size = known[np.searchsorted(known[:, 1], firsts[old], side="right")].T
        pinned[old, 2:] = np.column_stack([place + (firsts[old] - first) * size, size])
        return pinned

    @cached_property
    def _skipped(self) -> Array:
        """The steps from the resumption on that hold any window to skip."""
        first, end, place, size = self._pinned_skips.T
        low, high = place - self._offset, place + (end - first) * size - self._offset
        steps = np.column_stack([low // self.global_batch, -(-high // self.global_batch)])
        return merged(steps.clip(self.first_step, FAR if self.steps is None else min(self.steps, FAR)))

    @cached_property
    def _jumps(self) -> tuple[Array, Array]:
        """The batches served before each skipped range, and the steps skipped before and after each."""
        skipped = np.append(0, np.cumsum(np.diff(self._skipped)))
        return self._skipped[:, 0] - self.first_step - skipped[:-1], skipped

    @cached_property
    def batches(self) -> int | None:
        """The batches left to serve at the resumption."""
        return None if self.steps is None else self.steps - self.first_step - int(self._jumps[1][-1])

    def _steps_of(self, batches: Array) -> Array:
        served, skipped = self._jumps
        return self.first_step + batches + skipped[np.searchsorted(served, batches, side="right")]

    def step_after(self, batches: int) -> int:
        """Return the step that follows this many batches."""
        if not batches or not len(self._skipped):
            return self.first_step + batches
        return int(self._steps_of(np.array(batches - 1))) + 1

    def _windows_before(self, step: int) -> int:
        windows = self.resumed_at + (step - self.first_step) * self.global_batch
        return windows if self.windows is None else min(windows, self.windows)

    def last_window(self, batches: int) -> int:
        """Find the last window that any rank has had after these batches, or else will have in the first."""
        if not batches and self.resumed_at:
            return self.resumed_at - 1
        return self._windows_before(self.step_after(batches or 1)) - 1

    def place_after(self, batches: int) -> RunPosition:
        windows = self._windows_before(self.step_after(batches))
        skipped = np.minimum(self._skipped * self.global_batch + self._offset, windows)
        return replace(self.sequence.advanced(windows, merged(skipped)), skip_steps=self._pinned_skips)

    def rows(self, steps: Array) -> tuple[Array, Array]:
        """Return this rank's windows at each step, as [steps, batch_size] members and first tokens."""
        if self.rank is None:
            raise TokenmillError(
                f"the world size is {self.world_size}, and nothing tells this process's rank. "
                "Pass rank=, set RANK, or start torch.distributed before the first batch."
            )
        places = steps[:, None] * self.global_batch + self._offset + self.rank * self.batch_size
        places = places + np.arange(self.batch_size)
        if places.min() < self.sequence.origin:
            raise TokenmillError(
                f"step {steps.min()} came before the blend's weights were last changed. "
                "Give the weights of that time, and a state from then or none."
            )
        real = places < (FAR if self.windows is None else self.windows)
        members, starts = np.full(places.shape, NO_MEMBER), np.zeros(places.shape, np.int64)
        members[real], starts[real] = self.sequence.windows(places[real])
        return members, starts

    def groups(self, first: int, stride: int, most: int) -> Iterator[tuple[Array, Array]]:
        """Yield the rows of every `stride`-th batch from `first`, in groups that grow from one batch to `most`."""
        furthest = max(_PLANNED_WINDOWS * len(self.sequence.orders) // self.batch_size, most)
        planned, size = _FIRST_PLANNED_BATCHES, 1
        while self.batches is None or first < self.batches:
            end = first + min(planned, furthest) * stride
            batches = np.arange(first, end if self.batches is None else min(end, self.batches), stride)
            members, starts = self.rows(self._steps_of(batches))
            first, planned = end, min(8 * planned, furthest)
            while len(starts):
                yield members[:size], starts[:size]
                members, starts, size = members[size:], starts[size:], min(2 * size, most)

    def serving(self, member: int, windows: Array) -> list[ServedWindow]:
        """Return where any rank is served these windows of a member, which are numbered as they are stored."""
        order, passes = self.sequence.orders[member], self.sequence.epochs
        if passes is None or self.steps is None:
            raise TokenmillError('an endless run (epochs=None or order="random") has no list of steps. Give epochs.')
        windows, epochs = np.tile(windows, passes), np.repeat(np.arange(passes), len(windows))
        counts = order.counts(windows, epochs)
        places = self.sequence.places(member, counts)
        steps, inside = np.divmod(places - self._offset, self.global_batch)
        kept = (places >= self._offset) & (places < self.windows) & (steps < self.steps) & ~holds(self._skipped, steps)
        table = np.column_stack([steps, *np.divmod(inside, self.batch_size), order.starts(counts), epochs])
        return sorted(ServedWindow(*row) for row in table[kept].tolist())
