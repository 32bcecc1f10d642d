"""Read one source as far as a demand goes: from the cache while it lasts, then on the workers."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

from tokenmill.concurrency import LISTENER, Submissions, ordered_map, setting
from tokenmill.errors import TokenmillError, TransientError
from tokenmill.mixing.sieve import Sieve, columns_for
from tokenmill.mixing.supply import Demand, SourceParts
from tokenmill.parts.cache import PartCache
from tokenmill.parts.job import Advance, Goal, Part, UnitJob, UnitParts
from tokenmill.parts.tokenize import cached_parts, make_parts
from tokenmill.parts.transforms.apply import transforms_for
from tokenmill.plan.pinned import check_part
from tokenmill.plan.plan import Plan
from tokenmill.run.resources import REMOTE_LOOKUPS, Resources
from tokenmill.run.status import Progress
from tokenmill.sources.bad_rows import check_bad_rows
from tokenmill.sources.rows import Reading

#: Usable tokens for each listed byte, before any unit is known. Too high is safe: less is read ahead.
FIRST_GUESS = 2.0


def unit_jobs(plan: Plan, source: str, own_validation: bool, accelerate: bool) -> list[UnitJob]:
    inputs, cache = plan.sources[source], PartCache(plan.cache)
    accelerate &= plan.options.accelerator and cache.distrust_mark(plan.tokenizer.sha256).size() is None
    sieve, columns = Sieve.of(plan, source, own_validation=own_validation), columns_for(plan, source, own_validation)
    settings = (
        Reading.of(sieve.source),
        plan.tokenizer,
        cache,
        accelerate,
        sieve.source.special_tokens == "parse",
        transforms_for(plan, source),
        sieve.source.masked,
        columns,
    )
    units = inputs.validation_units if own_validation else inputs.units
    return [UnitJob(number, unit, *settings, sieve.usable) for number, unit in enumerate(units)]


@dataclass
class SourceReader:
    """`parts` holds only what the goal reaches, so that reading ahead adds no error and no count."""

    plan: Plan
    source: str
    jobs: Sequence[UnitJob]
    demand: Demand
    goal: Goal  # what is left of it
    own_validation: bool = False
    parts: list[Part] = field(default_factory=list)
    tokenized: set[int] = field(default_factory=set)
    disagreed: bool = False
    usable: int = 0
    _unit: int = 0  # the next, which may have been begun
    _bad_rows: int = 0
    _seen: Advance = field(default=Advance(0, 0))  # of whole units
    _running: dict[int, Advance] = field(default_factory=dict)

    @property
    def exhausted(self) -> bool:
        return self._unit == len(self.jobs)

    @property
    def _done(self) -> bool:
        return self.exhausted or self.goal.reached

    def _accept(self, parts: Sequence[Part]) -> None:
        job = self.jobs[self._unit]
        for part in parts:
            if self._done:
                return
            if self.plan.loaded.pinned:
                record = self.plan.loaded.pinned["sources"][self.source]
                pinned = record["validation_units" if self.own_validation else "units"][job.number]
                check_part(record, job.unit, pinned["parts"][part.number :][:1] == [part.receipt.index_checksum])
            self._bad_rows += part.receipt.dropped.get("bad_row", 0)
            given = self.plan.recipe.sources[self.source]
            check_bad_rows(job.unit, part.receipt.bad_rows, self._bad_rows, given, part.notes.members)
            self.parts.append(part)
            self.goal, self.usable = self.goal.after(part), self.usable + part.usable
            if part.receipt.last:
                self._seen = Advance(self.usable, self._seen.stored_bytes + job.unit.size)
                self._unit += 1

    def _suffices(self, parts: Sequence[Part]) -> bool:
        goal = self.goal
        for part in parts:
            goal = goal.after(part)
        return goal.reached or (bool(parts) and parts[-1].receipt.last)

    def from_cache(self, resources: Resources) -> None:
        """Up to the first unit that the cache cannot answer for."""
        ahead = 1 if self.plan.cache.is_local else REMOTE_LOOKUPS
        with closing(ordered_map(resources.lookups, partial(cached_parts, goal=self.goal), self.jobs, ahead)) as found:
            while not self._done and self._suffices(parts := next(found)):
                self._accept(parts)

    def _on_workers(self, resources: Resources) -> None:
        workers, listener, upcoming = resources.for_units(self.source), LISTENER.get(), self._unit

        def advance(unit: int, news: Any) -> None:
            if unit >= self._unit and listener and not self.own_validation:
                self._running[unit] = news
                listener(self.progress())

        with Submissions[UnitParts](workers) as running:
            while not self._done:
                while upcoming < len(self.jobs) and len(running) < 2 * workers.slots and self._likely_needs(upcoming):
                    with setting(LISTENER, partial(advance, upcoming)):
                        running.submit(make_parts, self.jobs[upcoming], self.goal)
                    upcoming += 1
                made, unit = self._note(running.next_result()), self._unit
                self._accept(made.parts)
                self._running.pop(unit, None)
                if made.error and not self._done:
                    self._fail(made)
            for made in running.abandon():
                self._note(made)

    def _likely_needs(self, unit: int) -> bool:
        if unit == self._unit or self.goal.tokens is None:
            return True
        rate = 1.1 * self._seen.tokens / self._seen.stored_bytes if all(self._seen) else FIRST_GUESS
        return rate * sum(job.unit.size for job in self.jobs[self._unit : unit]) < self.goal.tokens

    def _note(self, made: UnitParts) -> UnitParts:
        self.tokenized |= {part.unit for part in made.parts if part.fresh}
        self.disagreed |= made.disagreed
        return made

    @property
    def _needs_more(self) -> bool:
        return self.demand.tokens is None or self.usable < self.demand.tokens or len(self.parts) < self.demand.parts

    def _fail(self, made: UnitParts) -> None:
        assert made.error
        if self._needs_more and not isinstance(made.error, TransientError):
            for part in made.parts:  # what came before the damage cannot be trusted either
                PartCache(self.plan.cache).forget(part.receipt.key)
        raise made.error

    def read(self, resources: Resources) -> None:
        """A fault beyond what is certainly needed only ends the reading: the build may never come to it."""
        try:
            self.from_cache(resources)
            if not self._done:
                self._on_workers(resources)
        except TokenmillError as error:
            if self._needs_more or isinstance(error, TransientError):
                raise error.reworded(f'source "{self.source}": {error}') from None

    def progress(self) -> Progress:
        running = [each for unit, each in list(self._running.items()) if unit >= self._unit]
        tokens = self._seen.tokens + sum(each.tokens for each in running)
        if self.demand.tokens is not None:
            goal = max(self.demand.tokens, self.demand.hoped)
            return Progress(self.source, min(tokens, goal), goal)
        known = [self._seen, *(each for each in running if each.stored_bytes > 0)]
        made, read = map(sum, zip(*known, strict=True))
        return Progress(self.source, tokens, max(self._stored_bytes * made // read, tokens) if read else None, True)

    @cached_property
    def _stored_bytes(self) -> int:
        return sum(job.unit.size for job in self.jobs)


def read_source(plan: Plan, resources: Resources, wanted: SourceParts, measured: bool) -> SourceParts:
    """`wanted` brings the demand, and what earlier rounds have learnt. With `measured`, every part has its columns."""
    source, demand = wanted.source, wanted.demand

    def read(own_validation: bool, demand: Demand) -> SourceReader:
        goal = Goal(None if demand.tokens is None else max(demand.tokens, demand.hoped), demand.parts, measured)
        jobs = unit_jobs(plan, source, own_validation, not wanted.disagreed)
        reader = SourceReader(plan, source, jobs, demand, goal, own_validation)
        if jobs:
            reader.read(resources)
        return reader

    main, held = read(False, demand), read(True, Demand(None))
    return replace(
        wanted,
        parts=tuple(main.parts),
        exhausted=main.exhausted,
        validation_parts=tuple(held.parts),
        tokenized=wanted.tokenized | {(each.own_validation, unit) for each in (main, held) for unit in each.tokenized},
        disagreed=wanted.disagreed or main.disagreed or held.disagreed,
    )
