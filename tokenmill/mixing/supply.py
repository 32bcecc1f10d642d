"""What passes between a source's tasks and the selection: its parts one way, and what it lacks the other."""

from dataclasses import dataclass, field

from tokenmill.mixing.history.recall import History, likely_served
from tokenmill.parts.job import Part
from tokenmill.plan.plan import Plan


@dataclass(frozen=True)
class Demand:
    """How far to read a source. A fault fails the build only where it lies within `tokens` or `parts`."""

    tokens: int | None  # usable ones that the layout is sure to need; None stands for all
    hoped: int = 0  # trainable ones that it is likely to need
    parts: int = 0


@dataclass(frozen=True)
class SourceParts:
    """The head of a source's stream of parts. The stream itself depends on no budget."""

    source: str
    demand: Demand
    parts: tuple[Part, ...] = ()
    exhausted: bool = False
    validation_parts: tuple[Part, ...] = ()  # all those of its own validation split
    tokenized: frozenset[tuple[bool, int]] = frozenset()  # units encoded in this run: whether of that split, and which
    disagreed: bool = False  # the accelerator failed a spot check, on any source
    repairs: int = 0  # how often it was sent back for damage

    @property
    def all_parts(self) -> tuple[Part, ...]:
        return self.parts + self.validation_parts

    @property
    def cached(self) -> int:
        units = {(False, part.unit) for part in self.parts} | {(True, part.unit) for part in self.validation_parts}
        return len(units - self.tokenized)


@dataclass(frozen=True)
class Shortfall:
    """The sources to go back to. Each is given as it stood, with what is now asked of it."""

    sources: dict[str, SourceParts]
    why: dict[str, str]
    damaged: frozenset[str] = field(default_factory=frozenset)  # keys of parts


def first_demand(plan: Plan, source: str, history: History | None) -> Demand:
    """The source's budget, and the counts that are held out from its head."""
    curriculum = plan.curriculum
    if (budget := curriculum.budget(source)) is None:
        return Demand(None)
    if history and (earlier := plan.after or plan.splits_from):
        return Demand(budget, budget + likely_served(earlier, history.by_source, source))
    budgets = {name: curriculum.budget(name) for name in plan.sources}
    weights = {} if None in budgets.values() else {name: each or 0 for name, each in budgets.items()}
    splits = ("test",) if plan.sources[source].validation_units else ("val", "test")
    return Demand(budget + sum(curriculum.counts(split, weights).get(source, 0) for split in splits))
