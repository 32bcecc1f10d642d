"""A recipe with its inputs pinned, which is the value that every step starts from, and its fingerprint."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, TypeVar

from tokenmill.chat.template import ChatTemplate
from tokenmill.concurrency import SUBJECT, Stopped, setting
from tokenmill.digest import cache_key, digest, field_values
from tokenmill.errors import BUGS, TokenmillError, TransientError
from tokenmill.format.manifest import EvaluationRecord, Manifest
from tokenmill.format.output import Output
from tokenmill.inputs.units import ARCHIVES, Unit
from tokenmill.plan.tools import SourceTools
from tokenmill.recipe.curriculum import Curriculum
from tokenmill.recipe.load import LoadedRecipe
from tokenmill.recipe.model import Input, Recipe, Source
from tokenmill.sources.reading import Reading, unit_key
from tokenmill.storage.location import Location
from tokenmill.storage.retry import describe
from tokenmill.tokenizer.resolve import Tokenizer

if TYPE_CHECKING:
    import pyarrow as pa

    from tokenmill.plan.earlier import EarlierBuild


@dataclass(frozen=True, eq=False)
class EvaluationSets:
    items: "pa.LargeBinaryArray"  # set after set
    records: list[EvaluationRecord]  # with nothing counted yet but the items


@dataclass(frozen=True, kw_only=True)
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
    """The options of `init`, which tries a recipe to learn what would stop it."""


@dataclass(frozen=True)
class Inputs:
    """A source's, or an evaluation set's, units in the order they are read."""

    units: list[Unit]
    validation_units: list[Unit] = field(default_factory=list)
    left_out: list[str] = field(default_factory=list)
    revision: str | None = None

    @cached_property
    def formats(self) -> set[str]:
        """The formats of its files, with "html" for saved pages."""
        units = self.units + self.validation_units
        return {"html" if file.is_page else file.format for unit in units for file in unit.files}


@dataclass(frozen=True)
class Plan:
    loaded: LoadedRecipe
    options: Options
    curriculum: Curriculum
    tokenizer: Tokenizer
    sources: dict[str, Inputs]  # those that the curriculum uses
    evaluations: list[Inputs]
    output: Output
    cache: Location
    fingerprint: str
    smoke: bool
    tools: dict[str, SourceTools] = field(default_factory=dict)  # by source
    template: ChatTemplate | None = None
    splits_from: "EarlierBuild | None" = None
    after: "EarlierBuild | None" = None
    current: tuple[Location, Manifest] | None = None  # the build that already answers it
    resumed: bool = False  # that build was staged by an earlier run, and published by this one
    evaluation_sets: EvaluationSets | None = None  # read by the plan step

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

    def extracts(self, source: str, unseen: bool = False) -> bool:
        """Tell whether a source has pages to extract. With `unseen`, whether it may have some inside an archive."""
        formats = {"warc", "html", *(ARCHIVES if unseen else ())}
        asked = self.recipe.sources[source].extract
        return asked != "none" if asked else not formats.isdisjoint(self.sources[source].formats)

    @property
    def goes_by_tokens(self) -> bool:
        """Whether documents are compared by their tokens, since those of some source have no text."""
        return len(self.sources) > 1 and any(self.recipe.sources[name].shape for name in self.sources)

    @property
    def dtype(self) -> str:
        return self.tokenizer.dtype if self.recipe.dtype == "auto" else self.recipe.dtype


def sort_column(source: Input) -> str | None:
    """Return the column of the rows that `order_by` needs, if any."""
    column = (source.order_by or "length").removeprefix("-") if isinstance(source, Source) else "length"
    return None if column == "length" or (column == "score" and getattr(source, "score", None)) else column


#: The fields of a plan that change no byte, or follow from the others. Every other one is hashed.
_NOT_HASHED = {"options", "output", "cache", "fingerprint", "current", "resumed", "curriculum", "evaluation_sets"}


def _listed(given: Input, inputs: Inputs) -> tuple[Any, ...]:
    reading = Reading.of(given)
    keys = [digest([unit_key(unit, reading) for unit in units]) for units in (inputs.units, inputs.validation_units)]
    return keys, inputs.left_out, inputs.revision


def fingerprint(plan: Plan) -> str:
    """Hash the plan, from which the key of every part, transform and column is made."""
    recipe = plan.recipe
    values = {name: value for name, value in field_values(plan).items() if name not in _NOT_HASHED}
    values["loaded"] = recipe.model_dump_json(exclude={"output", "cache"})
    values["sources"] = {name: _listed(recipe.sources[name], inputs) for name, inputs in plan.sources.items()}
    values["evaluations"] = list(map(_listed, recipe.decontaminate, plan.evaluations))
    values["splits_from"] = plan.splits_from and plan.splits_from.splits_key
    values["after"] = plan.after and (plan.after.served_key, plan.after.splits_key)
    return cache_key(values)


T = TypeVar("T")


def attempt(label: str, action: Callable[[], T], problems: list[str]) -> T | None:
    """Note a fault as one of the recipe's problems. A passing fault is no mistake, and is raised."""
    try:
        with setting(SUBJECT, label):
            return action()
    except TransientError as error:
        raise TransientError(f"{label}: {error}") from None
    except (Stopped, *BUGS):
        raise
    except TokenmillError as error:
        problems.append(f"{label}: {error}")
    except Exception as error:  # storage and Hub clients raise many kinds
        where = f" ({error.filename})" if isinstance(error, OSError) and error.filename else ""
        problems.append(f"{label}: {describe(error)}{where}. Check the name, and the credentials in the environment.")
    return None
