"""Give each part of a source its time, and group the parts into waves.

Time runs from 0 to about 1 as every lane advances through its stored bytes. A part's documents are
spread over its time, so the documents before any moment are a fair sample of the source. A wave
is a stretch of that time. None of this depends on a budget.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import count, groupby
from math import inf
from typing import NamedTuple

from tokenmill.inputs.units import FEWEST_STREAMS, WHOLE_SOURCE_BYTES, Lane, Unit
from tokenmill.parts.job import Goal, Part, PartNumber
from tokenmill.parts.slices import HEAD_PART_ENDS

#: In stored bytes of the whole source. Each wave doubles what has been read, up to the largest.
FIRST_WAVE_BYTES = 16 << 20
LARGEST_WAVE_BYTES = 512 << 20


class TimedPart(NamedTuple):
    part: Part
    start: float
    end: float

    def share_before(self, time: float) -> float:
        return 1 if self.end <= time else (time - self.start) / (self.end - self.start)


class Wave(NamedTuple):
    end: float
    parts: tuple[TimedPart, ...]  # those that start in it
    last: bool


@dataclass
class _Position:
    """The point that a lane has reached."""

    lane: Lane
    unit: int
    end_unit: int
    part: int = 0
    stored: int = 0  # of the unit
    time: float = 0.0


@dataclass
class Timeline:
    """Groups a source's parts into waves. With `in_order`, there is one lane, and each part is a wave."""

    units: Sequence[Unit]
    in_order: bool
    _lanes: list[_Position] = field(default_factory=list)

    def __post_init__(self) -> None:
        for lane, own in groupby(enumerate(self.units), lambda pair: pair[1].lane):
            numbers = [number for number, _ in own]
            self._lanes.append(_Position(lane, numbers[0], numbers[-1] + 1))
        self.size = sum(each.lane.size for each in self._lanes)
        self.size += sum(unit.size for unit in self.units if not unit.lane.size)
        self._whole_above = inf if self.in_order else self.size // FEWEST_STREAMS
        self.is_read_whole = not self.in_order and not any(each.lane.size for each in self._lanes)

    def stored_before(self, wave_end: float) -> float:
        """Estimate the stored bytes of the waves so far, of which the latest has this end."""
        return (self._lanes[0].time if self.in_order else wave_end) * max(self.size, 1)

    def wave_end(self, time: float) -> float:
        """Return the end of the wave that goes on from this time."""
        if self.in_order:
            return time
        if self.is_read_whole and self.size <= WHOLE_SOURCE_BYTES:
            return 1.0
        reached = round(time * self.size)
        step = min(FIRST_WAVE_BYTES << max((reached // FIRST_WAVE_BYTES).bit_length() - 1, 0), LARGEST_WAVE_BYTES)
        return (reached // step + 1) * step / self.size

    def share_read(self, share: float) -> float:
        """Estimate how much of the source is read to take this share of it. Parts are read whole."""
        read = 0.0
        for unit, goal in self.likely_needs(self.wave_end(share)):
            heads = HEAD_PART_ENDS if self.units[unit].sampled else ()
            read += min([self.units[unit].size, *(end for end in heads if end >= goal.until)])
        return read / max(self.size, 1)

    def _goal(self, lane: Lane, first: int, stored: int, time_left: float) -> Goal:
        until = stored + time_left * max(lane.size, 1) if lane.size or self.in_order else inf
        return Goal(first, until, self._whole_above)

    def goal_for(self, unit: int, horizon: float) -> Goal:
        """Return how far to read a unit at which a lane stands, to reach this time."""
        at = next(each for each in self._lanes if each.unit == unit < each.end_unit)
        return self._goal(at.lane, at.part, at.stored, horizon - at.time)

    def likely_needs(self, horizon: float) -> list[tuple[int, Goal]]:
        """List the units that the lanes will reach before this time, by their listed sizes, soonest first."""
        needs = []
        for at in self._lanes:
            time, part, stored = at.time, at.part, at.stored
            for unit in range(at.unit, at.end_unit):
                if time > horizon:
                    break
                needs.append((time, unit, self._goal(at.lane, part, stored, horizon - time)))
                time += max(self.units[unit].size - stored, 0) / at.lane.size if at.lane.size else 0
                part = stored = 0
        return [(unit, goal) for _, unit, goal in sorted(needs)]

    def _place(self, at: _Position, part: Part) -> TimedPart:
        receipt, start = part.receipt, at.time
        whole = not self.in_order and (not at.lane.size or receipt.unit_bytes > self._whole_above)
        if not whole:
            # A row group may be larger than the lane that it starts in, and then the next lanes are empty.
            at.time += (receipt.stored_end - at.stored) / max(at.lane.size, receipt.unit_bytes, 1)
        at.part, at.stored = at.part + 1, receipt.stored_end
        if receipt.last:
            at.unit, at.part, at.stored = at.unit + 1, 0, 0
        return TimedPart(part, 0, 1) if whole else TimedPart(part, start, at.time)

    def waves(
        self, made: Mapping[PartNumber, Part], make: Callable[[list[PartNumber], float], None]
    ) -> Iterator[TimedPart | Wave]:
        """Yield each part as it gets its time, and each wave once it is whole.

        `make` is told the parts that `made` lacks, and the time that the wave will reach. It adds them.
        """
        end = latest = 0.0
        for number in count():
            end, placed = self.wave_end(end), list[TimedPart]()
            while due := [at for at in self._lanes if self._is_due(at, end, placed)]:
                if lacking := [(at.unit, at.part) for at in due if (at.unit, at.part) not in made]:
                    make(lacking, due[0].time if self.in_order else end)
                for at in due:
                    timed = self._place(at, made[at.unit, at.part])
                    placed.append(TimedPart(timed.part, number, number + 1) if self.in_order else timed)
                    latest = max(latest, placed[-1].end)
                    yield placed[-1]
            end = number + 1 if self.in_order else end
            last = latest <= end and all(at.unit == at.end_unit for at in self._lanes)
            yield Wave(end, tuple(sorted(placed, key=lambda each: each.part.order)), last)
            if last:
                return

    def _is_due(self, at: _Position, end: float, placed: list[TimedPart]) -> bool:
        return at.unit < at.end_unit and (not placed if self.in_order else at.time < end)
