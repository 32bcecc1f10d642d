"""A recipe with its inputs pinned: the value that every step starts from."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from tokenmill.chat.template import ChatTemplate
from tokenmill.format.manifest import Manifest
from tokenmill.format.output import Output
from tokenmill.plan.code import UserCode
from tokenmill.recipe.curriculum import Curriculum
from tokenmill.recipe.load import Loaded
from tokenmill.recipe.model import Input, Recipe, Source
from tokenmill.sources.units import Unit
from tokenmill.storage.location import Location
from tokenmill.tokenizer.resolve import Tokenizer

if TYPE_CHECKING:
    from tokenmill.plan.earlier import EarlierBuild
    from tokenmill.plan.evaluations import EvaluationSets


@dataclass(frozen=True)
class Options:
    """How to run a build. Paths start at the working folder."""

    output: str | None = None
    cache: str | None = None
    workers: int | None = None
    dask: str | None = None
    smoke: bool = False
    overwrite: bool = False
    accelerator: bool = True
    strict: bool = False
    allow_code: bool = False
    overrides: dict[str, Any] | None = None
    inputs: list[str] | None = None  # folders in which to seek what a manifest pins


class TrialOptions(Options):
    """For `init`, which tries a recipe to learn what would stop it."""


@dataclass(frozen=True)
class Inputs:
    """A source's, or an evaluation set's, units in the order they are read."""

    units: list[Unit]
    validation_units: list[Unit] = field(default_factory=list)
    left_out: list[str] = field(default_factory=list)
    revision: str | None = None


@dataclass(frozen=True)
class Plan:
    loaded: Loaded
    options: Options
    curriculum: Curriculum
    tokenizer: Tokenizer
    sources: dict[str, Inputs]  # those that the curriculum uses
    evaluations: list[Inputs]
    output: Output
    cache: Location
    fingerprint: str
    smoke: bool
    code: dict[str, UserCode] = field(default_factory=dict)  # by source
    template: ChatTemplate | None = None
    splits_from: "EarlierBuild | None" = None
    after: "EarlierBuild | None" = None
    current: tuple[Location, Manifest] | None = None  # the build that already answers it
    resumed: bool = False  # that build was staged by an earlier run, and published by this one
    evaluation_sets: "EvaluationSets | None" = None  # read by the plan step

    @property
    def recipe(self) -> Recipe:
        return self.loaded.recipe

    @property
    def reads_in_order(self) -> bool:
        """Whether sources are read from a head, part by part, which is quick and no fair sample."""
        return self.smoke or not self.recipe.shuffle

    @property
    def masked(self) -> bool:
        return any(self.recipe.sources[name].masked for name in self.sources)

    @property
    def dtype(self) -> str:
        return self.tokenizer.dtype if self.recipe.dtype == "auto" else self.recipe.dtype


def score_column(source: Input) -> str | None:
    """The column that `order_by` needs, if any."""
    column = (source.order_by or "length").removeprefix("-") if isinstance(source, Source) else "length"
    return None if column == "length" else column
