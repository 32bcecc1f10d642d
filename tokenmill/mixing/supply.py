"""What passes between a source's tasks and the selection: its parts one way, and what it lacks the other."""

from dataclasses import dataclass, field

from tokenmill.mixing.history import History, likely_served
from tokenmill.mixing.stream import LOOKED_AT
from tokenmill.parts.job import Part
from tokenmill.parts.waves import Wave
from tokenmill.plan.plan import Plan


@dataclass(frozen=True)
class Demand:
    """How far to read a source. A fault fails the build only where it lies within `tokens` or `waves`."""

    tokens: int | None  # usable ones that the layout is sure to need; None stands for all
    hoped: int = 0  # trainable ones that it is likely to need
    waves: int = 0


def parts_of(waves: tuple[Wave, ...]) -> tuple[Part, ...]:
    return tuple(each.part for wave in waves for each in wave.parts)


@dataclass(frozen=True)
class SourceParts:
    """The first waves of a source. The waves themselves depend on no budget."""

    source: str
    demand: Demand
    waves: tuple[Wave, ...] = ()
    trainable: int = 0  # about how many tokens they hold that the rules leave
    validation_waves: tuple[Wave, ...] = ()  # all those of its own validation split
    tokenized: frozenset[tuple[bool, int]] = frozenset()  # units encoded in this run: whether of that split, and which
    disagreed: bool = False  # the accelerator failed a spot check, on any source
    repairs: int = 0  # how often it was sent back for damage

    @property
    def exhausted(self) -> bool:
        return bool(self.waves) and self.waves[-1].last

    @property
    def parts(self) -> tuple[Part, ...]:
        return parts_of(self.waves)

    @property
    def all_parts(self) -> tuple[Part, ...]:
        return parts_of(self.waves + self.validation_waves)

    @property
    def cached(self) -> int:
        units = {(False, part.unit) for part in self.parts}
        units |= {(True, part.unit) for part in parts_of(self.validation_waves)}
        return len(units - self.tokenized)


@dataclass(frozen=True)
class Shortfall:
    """The sources to go back to. Each is given as it stood, with what is now asked of it."""

    sources: dict[str, SourceParts]
    why: dict[str, str]
    damaged: frozenset[str] = field(default_factory=frozenset)  # keys of parts


def first_demand(plan: Plan, source: str, history: History | None) -> Demand:
    """Return how much to read at first: the source's budget, and the counts that are held out before it."""
    curriculum = plan.curriculum
    # Read in order, a source's head says nothing of its top share.
    needs_all = (
        plan.reads_in_order and not plan.smoke and any("%" in rank for rank in plan.recipe.sources[source].ranks)
    )
    if (budget := curriculum.budget(source)) is None or needs_all:
        return Demand(None)
    budget = min(budget, plan.recipe.sources[source].unique_tokens or budget)
    if history and (earlier := plan.after or plan.splits_from):
        return Demand(budget, budget + likely_served(earlier, history.by_source, source))
    budgets = {name: curriculum.budget(name) for name in plan.sources}
    weights = {} if None in budgets.values() else {name: each or 0 for name, each in budgets.items()}
    splits = ("test",) if plan.sources[source].validation_units else ("val", "test")
    held = sum(curriculum.counts(split, weights).get(source, 0) for split in splits)
    return Demand(budget + held, LOOKED_AT * held if plan.recipe.sources[source].split_by else 0)
