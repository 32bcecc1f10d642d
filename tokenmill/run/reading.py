"""Read one source as far as a demand goes: from the cache while it lasts, then on the workers."""

from collections import Counter, deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Executor
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from itertools import count
from math import inf
from typing import Literal, NamedTuple

from tokenmill.concurrency import LISTENER, Submissions, in_parallel, ordered_map, setting, tell
from tokenmill.errors import TokenmillError, TransientError
from tokenmill.filters import DocumentFilter, columns_for
from tokenmill.mixing.supply import Demand, Shortfall, SourceParts
from tokenmill.parts.cache import DamagedPart, PartCache
from tokenmill.parts.encoders import encoder_of
from tokenmill.parts.job import Goal, JobProgress, Part, PartNumber, UnitJob, UnitParts
from tokenmill.parts.tokenize import cached_parts, make_parts
from tokenmill.parts.transforms import transforms_for
from tokenmill.parts.waves import TimedPart, Timeline, Wave
from tokenmill.plan.pinned import check_part
from tokenmill.plan.plan import Plan
from tokenmill.run.resources import REMOTE_LOOKUPS, Resources
from tokenmill.run.status import Progress
from tokenmill.sources.faults import BadRowLimit
from tokenmill.sources.reading import Reading
from tokenmill.tokenizer.resolve import is_accelerated

#: Usable tokens for each listed byte, before any unit is known. Too high is safe: less is read ahead.
FIRST_GUESS = 2.0


def unit_jobs(plan: Plan, source: str, own_validation: bool, accelerate: bool) -> list[UnitJob]:
    inputs, cache = plan.sources[source], PartCache(plan.cache)
    accelerate &= plan.options.accelerator and cache.distrust_mark(plan.tokenizer.sha256).size() is None
    document_filter, columns = (
        DocumentFilter.of(plan, source, own_validation=own_validation),
        columns_for(plan, source, own_validation),
    )
    settings = (
        Reading.of(document_filter.source),
        plan.tokenizer,
        cache,
        accelerate,
        encoder_of(plan, source),
        transforms_for(plan, source),
        columns,
    )
    units = inputs.validation_units if own_validation else inputs.units
    return [UnitJob(number, unit, *settings, document_filter.usable) for number, unit in enumerate(units)]


class _PartMaker:
    """Gets the parts that a wave lacks, and keeps the workers busy with those that later waves will."""

    def __init__(self, jobs: Sequence[UnitJob], timeline: Timeline, measured: bool, tokens: float = inf) -> None:
        """Prepare to run the jobs. No job makes more than `tokens`, since a small file may unpack to any size."""
        self._jobs, self._timeline, self._measured, self._tokens = jobs, timeline, measured, tokens
        self.made: dict[PartNumber, Part] = {}
        self.running: dict[int, JobProgress] = {}  # by unit, in the order of their results
        self.done = JobProgress(0, 0)  # of the parts that are made
        self.disagreed = False
        self.damaged: list[Part] = []  # those of the unit that failed
        self._errors: dict[PartNumber, TokenmillError] = {}  # by the part that each one stopped
        self._ahead: deque[tuple[int, Goal]] = deque()
        self._horizon = -1.0

    def _rest(self, unit: int, goal: Goal) -> Goal | None:
        """Return the goal less the parts that are made, or None if nothing is left of it."""
        first = goal.first
        while part := self.made.get((unit, first)):
            if goal.is_met(part.receipt):
                return None
            first += 1
        rest = goal._replace(first=first, measured=self._measured, tokens=self._tokens)
        return None if (unit, first) in self._errors else rest

    def _add(self, parts: Iterable[Part]) -> None:
        for part in parts:
            before = self.made.get((part.unit, part.number - 1))
            stored = part.receipt.stored_end - (before.receipt.stored_end if before else 0)
            self.done = JobProgress(self.done.tokens + part.usable, self.done.stored_bytes + stored)
            self.made[part.order] = part

    def from_cache(self, time: float, lookups: Executor) -> None:
        """Look up the parts before this time, as far as the first unit that the cache cannot answer for."""

        def look_up(need: tuple[int, Goal]) -> tuple[list[Part], bool]:
            goal = self._rest(*need)
            parts = cached_parts(self._jobs[need[0]], goal) if goal else []
            return parts, not goal or goal.is_met_by(parts)

        needs = self._timeline.likely_needs(time)
        # The pool bounds how many indexes are in memory, however many sources ask at once.
        ahead = 1 if self._jobs[0].cache.root.is_local else REMOTE_LOOKUPS
        for parts, enough in ordered_map(lookups, look_up, needs, ahead):
            self._add(parts)
            if not enough:
                return

    def lacking(self, wanted: list[PartNumber]) -> list[PartNumber]:
        return [each for each in wanted if each not in self.made]

    def on_workers(self, wanted: list[PartNumber], horizon: float, jobs: Submissions[UnitParts]) -> None:
        """Make the wanted parts. Other units are begun as far as the time `horizon`."""
        if horizon > self._horizon:
            self._horizon, self._ahead = horizon, deque(self._timeline.likely_needs(horizon))
        while lacking := self.lacking(wanted):
            for unit, number in lacking:
                if error := self._errors.get((unit, number)):
                    if not isinstance(error, TransientError):  # what came before the damage is in doubt too
                        self.damaged = [part for part in self.made.values() if part.unit == unit]
                    raise error
            waiting = deque(unit for unit, _ in lacking if unit not in self.running)
            while len(jobs) < 2 * jobs.slots and (waiting or self._ahead):
                if waiting:
                    unit = waiting.popleft()
                    self._submit(unit, self._timeline.goal_for(unit, horizon), jobs)
                else:
                    self._submit(*self._ahead.popleft(), jobs)
            self._take(result := jobs.next_result())
            del self.running[unit := next(iter(self.running))]
            if result.error:
                self._errors[unit, next(number for number in count() if (unit, number) not in self.made)] = result.error

    def _submit(self, unit: int, goal: Goal, jobs: Submissions[UnitParts]) -> None:
        listener = LISTENER.get()

        def advance(news: JobProgress) -> None:
            if unit in self.running and listener:
                self.running[unit] = news
                listener(None)

        if unit not in self.running and (rest := self._rest(unit, goal)):
            self.running[unit] = JobProgress(0, 0)
            with setting(LISTENER, advance):
                jobs.submit(make_parts, self._jobs[unit], rest)

    def _take(self, result: UnitParts) -> None:
        self._add(result.parts)
        self.disagreed |= result.disagreed

    def abandon(self, jobs: Submissions[UnitParts]) -> None:
        for result in jobs.abandon():
            self._take(result)


@dataclass
class SourceReader:
    """Reads a source wave by wave.

    `waves` holds only what the demand reaches, so that reading ahead adds no error and no count.
    """

    plan: Plan
    source: str
    jobs: Sequence[UnitJob]
    demand: Demand
    measured: bool = False  # whether every part must have its columns
    own_validation: bool = False
    waves: list[Wave] = field(default_factory=list)
    _open: list[TimedPart] = field(default_factory=list)  # those that last beyond the latest wave
    _closed: Counter[str] = field(default_factory=Counter)
    _reading_until: float = inf  # the time on the timeline as far as which units are being read

    def __post_init__(self) -> None:
        self._timeline = Timeline([job.unit for job in self.jobs], self.plan.reads_in_order)
        self._bad_rows = BadRowLimit(self.plan.recipe.sources[self.source])
        most = self._goal if self._timeline.in_order and self._goal is not None else inf
        self.maker = _PartMaker(self.jobs, self._timeline, self.measured, most)

    @property
    def exhausted(self) -> bool:
        return bool(self.waves) and self.waves[-1].last

    def tokens(self, kind: Literal["usable", "trainable"]) -> int:
        """Estimate the tokens in the waves so far."""
        started = (getattr(each.part, kind) * each.share_before(self.waves[-1].end) for each in self._open)
        return self._closed[kind] + int(sum(started))

    @property
    def _needs_more(self) -> bool:
        demand = self.demand
        return demand.tokens is None or self.tokens("usable") < demand.tokens or len(self.waves) < max(demand.waves, 1)

    @property
    def _goal(self) -> int | None:
        return None if self.demand.tokens is None else max(self.demand.tokens, self.demand.hoped)

    def _horizon(self, time: float) -> float:
        """Guess the time at which the demand will be met. It is no earlier than this one."""
        if self._goal is None:
            return inf
        made, read = self.tokens("trainable"), self._timeline.stored_before(self.waves[-1].end) if self.waves else 0
        likely = self._goal / (made / read if made and read else FIRST_GUESS) / max(self._timeline.size, 1)
        return max(self._timeline.wave_end(likely), time)

    def _check(self, part: Part) -> None:
        unit = self.jobs[part.unit].unit
        if self.plan.loaded.pinned:
            record = self.plan.loaded.pinned["sources"][self.source]
            pinned = record["validation_units" if self.own_validation else "units"][part.unit]["parts"]
            check_part(record, unit, pinned[part.number :][:1] in ([], [part.receipt.index_checksum]))
        self._bad_rows.check(unit, part.receipt, part.notes.members)

    def _add(self, wave: Wave) -> None:
        self.waves.append(wave)
        started, self._open = [*self._open, *wave.parts], []
        for each in started:
            if each.end > wave.end:
                self._open.append(each)
            else:
                self._closed.update(usable=each.part.usable, trainable=each.part.trainable)

    def _read(self, resources: Resources, stack: ExitStack) -> None:
        maker, listener = self.maker, None if self.own_validation else LISTENER.get()
        jobs: Submissions[UnitParts] | None = None

        def make(wanted: list[PartNumber], time: float) -> None:
            nonlocal jobs
            if jobs is None:
                maker.from_cache(time, resources.lookups)
            if maker.lacking(wanted):
                if jobs is None:
                    jobs = Submissions(resources.for_units(self.source))
                    stack.callback(maker.abandon, jobs)
                self._reading_until = self._horizon(time)
                with setting(LISTENER, listener and (lambda _: listener(self.progress()))):
                    tell(None)  # so that a source which waits for a worker is shown
                    maker.on_workers(wanted, self._reading_until, jobs)

        for step in self._timeline.waves(maker.made, make):
            if isinstance(step, TimedPart):
                self._check(step.part)
                continue
            self._add(step)
            if not self._needs_more and self.tokens("trainable") >= (self._goal or 0):
                return

    def read(self, resources: Resources) -> None:
        """Read until the demand is met.

        A fault beyond what is certainly needed only ends the reading: the build may never come to it.
        """
        try:
            with ExitStack() as stack:
                self._read(resources, stack)
        except TokenmillError as error:
            if self._needs_more or isinstance(error, TransientError):
                for part in self.maker.damaged:
                    PartCache(self.plan.cache).forget(part.receipt.key)
                raise error.reworded(f'source "{self.source}": {error}') from None

    def progress(self) -> Progress:
        done, running = self.maker.done, list(self.maker.running.values())
        tokens = done.tokens + sum(each.tokens for each in running)
        known = [done, *(each for each in running if each.stored_bytes > 0)]
        made, read = map(sum, zip(*known, strict=True))
        likely = max(self._timeline.size * made // read, tokens) if read else None
        if self._goal is None or self._timeline.is_read_whole:
            return Progress(self.source, tokens, likely, True)
        if self._timeline.in_order or not read:
            return Progress(self.source, min(tokens, self._goal), self._goal)
        # A fair sample reads whole waves, which may hold far more than the budget.
        in_waves = self._timeline.stored_before(self._reading_until) * made // read
        return Progress(self.source, tokens, int(max(in_waves, tokens, self._goal)), True)


def read_source(plan: Plan, resources: Resources, wanted: SourceParts, measured: bool) -> SourceParts:
    """Tokenize as much of a source as is wanted.

    `wanted` brings the demand, and what earlier rounds have learnt. With `measured`, every part has its columns.
    """

    def read(own_validation: bool, demand: Demand) -> SourceReader:
        jobs = unit_jobs(plan, wanted.source, own_validation, not wanted.disagreed)
        reader = SourceReader(plan, wanted.source, jobs, demand, measured, own_validation)
        if jobs:
            reader.read(resources)
        return reader

    main, held = read(False, wanted.demand), read(True, Demand(None))
    fresh = {
        (each.own_validation, part.unit) for each in (main, held) for part in each.maker.made.values() if part.fresh
    }
    return replace(
        wanted,
        waves=tuple(main.waves),
        trainable=main.tokens("trainable"),
        validation_waves=tuple(held.waves),
        tokenized=wanted.tokenized | fresh,
        disagreed=wanted.disagreed or main.maker.disagreed or held.maker.disagreed,
    )


class CachedHead(NamedTuple):
    """A source's parts, as far as the cache has them."""

    parts: list[Part]
    exhausted: bool
    stored_bytes: int
    share_read: Callable[[float], float]  # how much of the source is read for a share of its tokens


def cached_head(plan: Plan, source: str, lookups: Executor) -> CachedHead:
    jobs = unit_jobs(plan, source, False, True)
    timeline = Timeline([job.unit for job in jobs], plan.reads_in_order)
    maker = _PartMaker(jobs, timeline, measured=False)

    def make(wanted: list[PartNumber], time: float) -> None:
        maker.from_cache(time, lookups)
        if maker.lacking(wanted):
            raise LookupError

    exhausted = False
    with suppress(LookupError):
        exhausted = bool(deque(timeline.waves(maker.made, make), 1))
    return CachedHead(list(maker.made.values()), exhausted, maker.done.stored_bytes, timeline.share_read)


MAX_REPAIRS = 8


def after_disagreement(sources: Mapping[str, SourceParts]) -> Shortfall | None:
    """Send back the accelerator's parts after a failed spot check.

    A spot check is a sample: one failure puts all the accelerator's parts in doubt.
    """
    if not any(source.disagreed for source in sources.values()):
        return None
    again = {
        name: replace(source, disagreed=True)
        for name, source in sources.items()
        if any(is_accelerated(part.receipt.encoder) for part in source.all_parts)
    }
    return Shortfall(again, dict.fromkeys(again, "gigatoken failed a spot check")) if again else None


def after_damage(plan: Plan, sources: Mapping[str, SourceParts], damage: DamagedPart) -> Shortfall:
    """Check every part after one proved damaged: a prune or a power cut has seldom spared the rest."""
    cache = PartCache(plan.cache)
    receipts = {part.receipt.key: part.receipt for source in sources.values() for part in source.all_parts}
    whole = in_parallel(cache.is_whole, receipts.values(), 4)
    damaged = frozenset(key for key, is_whole in zip(receipts, whole, strict=True) if not is_whole)
    again = {
        name: replace(source, repairs=source.repairs + 1)
        for name, source in sources.items()
        if any(part.receipt.key in damaged or part.receipt.key == damage.args[0] for part in source.all_parts)
    }
    if any(source.repairs > MAX_REPAIRS for source in again.values()):
        raise TransientError(f"parts keep going missing from {cache.root}, or cannot be read back. Check that storage.")
    return Shortfall(again, dict.fromkeys(again, "a cached part is damaged or gone"), damaged)
