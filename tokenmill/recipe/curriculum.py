"""What a recipe asks for, in tokens: the stages, and what is held out of them."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from fractions import Fraction

from tokenmill.recipe.amounts import ALL, apportion, ends_of, is_share, share_of
from tokenmill.recipe.model import Recipe, Stage

DEFAULT_VALIDATION = "0.5%"
SMOKE_TOKENS = 200_000
SMOKE_HELD_TOKENS = 10_000


@dataclass(frozen=True)
class SourceBudget:
    tokens: int | None  # None: all that is left
    at_most: bool = False  # fewer will do


@dataclass(frozen=True)
class StagePlan:
    name: str
    asks: dict[str, SourceBudget]  # in the order of the recipe's sources
    ramp: dict[str, tuple[float, float]] = field(default_factory=dict)  # first and last shares, if any moves


@dataclass(frozen=True)
class Curriculum:
    stages: list[StagePlan]
    held: dict[str, int | str | dict[str, int]]  # "val" and "test", where the build has them

    def budget(self, source: str) -> int | None:
        """Return the training tokens asked of a source; None stands for all."""
        takes_all = any(stage.asks[source].tokens is None for stage in self.stages if source in stage.asks)
        return None if takes_all else self.counted(source)

    def counted(self, source: str, first_stage: int = 0) -> int:
        """Sum the tokens asked of a source by number, which leaves out a stage that takes all."""
        return sum(stage.asks[source].tokens or 0 for stage in self.stages[first_stage:] if source in stage.asks)

    def share(self, split: str) -> Fraction:
        return share_of(self.held.get(split))

    def counts(self, split: str, weights: Mapping[str, int]) -> dict[str, int]:
        """Return the tokens that `split` takes from the head of each source. `weights` divide a single count."""
        amount = self.held.get(split, 0)
        if isinstance(amount, dict):
            return amount
        return apportion(amount, weights) if isinstance(amount, int) and amount else {}

    def uses(self, source: str) -> bool:
        named = any(isinstance(amount, dict) and amount.get(source) for amount in self.held.values())
        return named or self.budget(source) != 0


def stage_name(stage: Stage, index: int) -> str:
    return stage.name or f"stage-{index + 1}"


def _stage(stage: Stage, index: int, sources: list[str]) -> StagePlan:
    mix: Mapping[str, int | str] = {name: stage.mix[name] for name in sources if stage.mix.get(name)}
    ends = {name: ends_of(amount) for name, amount in mix.items()}
    moves = any(first != last for first, last in ends.values())
    if any(map(is_share, mix.values())):
        mix = apportion(stage.tokens or 0, {name: share_of(share) for name, share in mix.items()})
    asks = {name: SourceBudget(None if amount == ALL else int(amount)) for name, amount in mix.items() if amount}
    ramp = {name: (float(ends[name][0]), float(ends[name][1])) for name in asks if moves}
    return StagePlan(stage_name(stage, index), asks, ramp)


def _stages(recipe: Recipe) -> list[StagePlan]:
    if recipe.listed_stages:
        return [_stage(stage, index, list(recipe.sources)) for index, stage in enumerate(recipe.listed_stages)]
    asks = {name: SourceBudget(source.tokens) for name, source in recipe.sources.items()}
    if recipe.stages == "mixed":
        return [StagePlan("mixed", asks)]
    return [StagePlan(name, {name: ask}) for name, ask in asks.items()]


def curriculum_of(recipe: Recipe) -> Curriculum:
    own_split = any(source.validation_split for source in recipe.sources.values())
    default = 0 if own_split or recipe.carries_splits else DEFAULT_VALIDATION
    validation = default if recipe.validation is None else recipe.validation
    held = {}
    for split, amount in (("val", validation), ("test", recipe.test)):
        if any(amount.values() if isinstance(amount, dict) else [amount]) or (split == "val" and own_split):
            held[split] = amount
    return Curriculum(_stages(recipe), held)


def scaled_for_smoke(full: Curriculum) -> Curriculum:
    """Scale to about `SMOKE_TOKENS` of each source, divided among its stages as its budget is."""

    def scaled(source: str, ask: SourceBudget) -> SourceBudget:
        asked = sum(stage.asks[source].tokens or SMOKE_TOKENS for stage in full.stages if source in stage.asks)
        tokens = (ask.tokens or SMOKE_TOKENS) * min(SMOKE_TOKENS, asked) // asked
        return SourceBudget(max(tokens, 1), at_most=ask.tokens is None)

    held = dict(full.held)
    for split, amount in full.held.items():
        if isinstance(amount, dict):
            held[split] = {source: min(tokens, SMOKE_HELD_TOKENS) for source, tokens in amount.items()}
        elif isinstance(amount, int):
            held[split] = min(amount, SMOKE_HELD_TOKENS)
    stages = [replace(s, asks={name: scaled(name, ask) for name, ask in s.asks.items()}) for s in full.stages]
    return Curriculum(stages, held)
