"""Load a recipe or a manifest, and find its mistakes, also those between keys that are each valid alone."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Any

from pydantic import BaseModel, ValidationError

from tokenmill.errors import BUGS, TokenmillError, raise_together, suggest, without_credentials
from tokenmill.format.manifest import MANIFEST, Manifest, parse_manifest
from tokenmill.recipe.amounts import ALL, ends_of, is_share, percent, share_of
from tokenmill.recipe.curriculum import stage_name
from tokenmill.recipe.model import (
    After,
    BestFit,
    BlockDomains,
    Evaluation,
    Fim,
    Input,
    Map,
    Recipe,
    Score,
    Source,
    Stage,
    TokenizerChoice,
)
from tokenmill.recipe.yaml_text import MAX_RECIPE_BYTES, SET, Document, Place, apply_overrides, parse_yaml
from tokenmill.storage.location import Location
from tokenmill.storage.retry import describe


def conflicts(recipe: Recipe) -> list[str]:
    return [*_sources(recipe), *_undecided(recipe), *_stages(recipe), *_holdouts(recipe)]


def _input(given: Input, label: str) -> Iterator[str]:
    if bool(given.hub) == bool(given.path):
        yield f"{label} needs either hub (a dataset's name) or path (files), and not both."
    elif given.hub and given.format:
        yield f"{label}: a hub dataset's format comes from the Hub. Remove format."
    elif given.path and (given.config or given.revision):
        yield f"{label}: config and revision apply to a hub dataset, not to a path. Remove them."
    if bool(given.prompt) != bool(given.completion):
        yield f"{label} needs both prompt and completion, or neither."
    elif bool(given.user) != bool(given.assistant):
        yield f"{label} needs both user and assistant, or neither."
    elif len(kinds := [key for key in ("text", "messages", "user", "prompt") if getattr(given, key)]) > 1:
        yield f"{label} has both {kinds[0]} and {kinds[1]}. Keep one, or make two sources."
    for key in ("system", "history"):
        if getattr(given, key) and not given.templated:
            yield f"{label}: {key} goes with messages, or with user and assistant. Set those, or remove it."


def _scoring(source: Source, label: str) -> Iterator[str]:
    if not (score := source.score):
        if source.ranks:
            yield f"{label}: keep and repeat go by a score. Add one, as in score: {{column: quality}}."
    elif sum(map(bool, (score.column, score.model, score.function))) != 1:
        yield f"{label}: score needs exactly one of column, model and function."
    elif (score.label or score.revision) and not score.model:
        yield f"{label}: label and revision apply to a model. Remove them from score."


def _sources(recipe: Recipe) -> Iterator[str]:
    if not recipe.sources:
        yield "sources is empty. Add one, as in web: {path: data/}."
    for name, source in recipe.sources.items():
        yield from _input(source, f'source "{name}"')
        yield from _scoring(source, f'source "{name}"')
        if source.is_chat and (source.fim or source.extract not in (None, "none")):
            yield f'source "{name}": fim and extract apply to plain text, not to conversations. Remove them.'
        if source.fim and source.special_tokens == "parse":
            yield f'source "{name}": fim could cut a special token in two. Remove it, or special_tokens.'
        if source.max_length is not None and source.min_length > source.max_length:
            yield f'source "{name}": min_length is above max_length, so no document can pass.'
        if (source.roles or source.train_flag) and not source.is_chat:
            yield f'source "{name}": roles and train_flag apply to conversations. Set messages, or remove them.'
        if source.train_on != "assistant" and not source.templated:
            yield f'source "{name}": train_on applies to conversations. Set messages, or remove it.'
        if source.is_chat and source.special_tokens == "parse":
            yield f'source "{name}": what a message or a prompt spells stays text. Remove special_tokens.'
        if recipe.listed_stages and source.tokens is not None:
            yield f'source "{name}": with a list of stages, budgets stand in each mix. Remove its tokens.'
    for index, evaluation in enumerate(recipe.decontaminate):
        yield from _input(evaluation, f"decontaminate[{index}]")


def _undecided(recipe: Recipe) -> Iterator[str]:
    """Name the keys that have no default, since only the user knows how the build will be trained on."""
    if len(recipe.sources) > 1 and recipe.shuffle and not recipe.stages:
        yield (
            f"there are {len(recipe.sources)} sources and no stages. Add stages: mixed to train on them together, "
            "or stages: in_order to train on one after another."
        )
    masked = [name for name, source in recipe.sources.items() if source.masked]
    if masked and recipe.packing is None:
        yield (
            f'source "{masked[0]}" has loss masks, so the recipe needs packing. Add packing: {{best_fit: 2048}}, with '
            "your seq_len, to keep each reply in one row with its prompt. Or add packing: concatenate to lay "
            "documents end to end, where a training window may start in the middle of one."
        )


def _stages(recipe: Recipe) -> Iterator[str]:
    names: set[str] = set()
    spent: set[str] = set()
    for index, stage in enumerate(recipe.listed_stages):
        name = stage_name(stage, index)
        if name in names:
            yield f'two stages are called "{name}". Rename one.'
        names.add(name)
        for source, amount in stage.mix.items():
            if source not in recipe.sources:
                yield f'stage "{name}" mixes "{source}", which is not a source. {suggest(source, recipe.sources)}'
            if amount and source in spent:
                yield f'stage "{name}" mixes "{source}", but an earlier stage takes all of it. Give that a count.'
            if amount == ALL:
                spent.add(source)
        if problem := _mix(stage):
            yield f'stage "{name}": {problem}'


def _rounded(shares: Sequence[Fraction], total: Fraction) -> bool:
    """Tell whether shares miss 100% only by rounding, as thirds written 33.3% do. They are then taken in proportion."""
    digits = max((len(percent(share)[:-1].partition(".")[2]) for share in shares), default=0)
    equal = len(set(shares)) == 1
    return (digits > 0 or equal) and abs(total - 1) < Fraction(len(shares), 200 * 10**digits)


def _mix(stage: Stage) -> str | None:
    amounts = [amount for amount in stage.mix.values() if amount]
    if not amounts:
        return "its mix is empty. Give a source some tokens."
    if any(map(is_share, amounts)):
        if not all(map(is_share, amounts)):
            return "its mix has both shares and counts. Use one kind."
        first, last = zip(*map(ends_of, amounts), strict=True)
        for shares, when in ((first, " at its start"), (last, " at its end")):
            if (total := sum(shares, Fraction(0))) != 1 and not _rounded([each for each in shares if each], total):
                return f"its shares add up to {percent(total)}{when if first != last else ''}, not 100%."
        return None if stage.tokens else "a mix of shares needs the stage's tokens, as in tokens: 100M."
    counted = sum(amount for amount in amounts if isinstance(amount, int))
    if stage.tokens is not None and (ALL in amounts or counted != stage.tokens):
        return (
            f"its counts add up to {counted:,}, not its {stage.tokens:,} tokens. "
            "Remove tokens, or write shares such as 30%."
        )
    return None


def _holdouts(recipe: Recipe) -> Iterator[str]:
    own = {f'source "{name}": validation_split': each.validation_split for name, each in recipe.sources.items()}
    for key, asked in ({"validation": recipe.validation, "test": recipe.test} | own).items():
        if asked and recipe.carries_splits:
            carrier = "splits_from" if recipe.splits_from else "after"
            yield f"{key} cannot stand with {carrier}, which brings val and test and holds out no more. Remove it."
    for key, amount in (("validation", recipe.validation), ("test", recipe.test)):
        for source in amount if isinstance(amount, dict) else ():
            if source not in recipe.sources:
                yield f'{key} names "{source}", which is not a source. {suggest(source, recipe.sources)}'
    if (held := share_of(recipe.validation) + share_of(recipe.test)) >= 1:
        yield f"validation and test add up to {percent(held)}, which leaves nothing to train on."


RecipeLike = str | os.PathLike[str] | Mapping[str, Any] | Recipe

_SECTIONS: dict[str | int, type[BaseModel]] = {
    "tokenizer": TokenizerChoice,
    "sources": Source,
    "stages": Stage,
    "decontaminate": Evaluation,
    "packing": BestFit,
    "after": After,
    "map": Map,
    "score": Score,
    "block_domains": BlockDomains,
    "fim": Fim,
}


@dataclass(frozen=True)
class LoadedRecipe:
    """A recipe and where it came from.

    With `problems`, `recipe` is what remains without the faulty keys: enough to look for more problems.
    """

    recipe: Recipe
    name: str
    label: str  # what errors call it
    folder: str  # where relative paths start
    problems: list[str] = field(default_factory=list)
    pinned: Manifest | None = None  # the build to make again
    pinned_at: Location | None = None


def load_recipe(given: RecipeLike | LoadedRecipe, overrides: Mapping[str, Any] | None = None) -> LoadedRecipe:
    if isinstance(given, LoadedRecipe):
        return given
    if isinstance(given, Recipe) and overrides:
        given = given.model_dump(exclude_defaults=True)
    if isinstance(given, Recipe):
        return LoadedRecipe(given, "recipe", "the recipe", os.getcwd(), conflicts(given))
    if isinstance(given, Mapping):
        return _validated(Document("the recipe", given), "recipe", os.getcwd(), overrides)
    location = Location.of(given)
    try:
        whole = location.name.lower().endswith(".json") or not location.is_local
        data = location.read() if whole else location.read(0, MAX_RECIPE_BYTES + 1)
    except BUGS:
        raise
    except Exception as error:
        raise TokenmillError(
            f"cannot read the recipe {location}: {describe(error)}. "
            f"Give a YAML file or a build's {MANIFEST}; `tokenmill demo` writes one to start from."
        ) from None
    if location.name.lower().endswith(".json") and b'"format_version"' in data[:200]:
        if overrides:
            raise TokenmillError(f"{location} pins one build, so --set cannot change it. Give its recipe.")
        manifest = parse_manifest(data, str(location.parent))
        recipe = Recipe.model_validate(manifest["recipe"])
        folder = manifest["recipe_folder"]
        return LoadedRecipe(recipe, manifest["name"], str(location), folder, [], manifest, location.parent)
    name = location.name.rpartition(".")[0] or location.name
    return _validated(parse_yaml(data, os.fspath(given)), name, location.parent.url, overrides)


def _plain(value: Any) -> Any:
    """Copy a recipe's data as plain dicts and lists. A key that was left empty is dropped, and so takes its default."""
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items() if item is not None or _needs_value(key)}
    return [_plain(item) for item in value] if isinstance(value, list | tuple) else value


def _needs_value(key: object) -> bool:
    return key not in Recipe.model_fields and not any(key in model.model_fields for model in _SECTIONS.values())


def _validated(document: Document, name: str, folder: str, overrides: Mapping[str, Any] | None) -> LoadedRecipe:
    data, problems = _plain(document.data), list(document.problems)
    if not isinstance(data, dict):
        raise TokenmillError(
            f"{document.name} is not a recipe: it should hold the keys tokenizer and sources. "
            "`tokenmill demo` writes one to start from."
        )
    if overrides:
        problems += apply_overrides(data, {key: _plain(value) for key, value in overrides.items()}, document)
        data = _plain(data)
    try:
        recipe = Recipe.model_validate(data)
        return LoadedRecipe(recipe, name, document.name, folder, problems + conflicts(recipe))
    except ValidationError as error:
        faults = error.errors()
    problems += dict.fromkeys(_message(fault, document) for fault in faults)
    for fault in faults:
        _prune(data, fault["loc"])
    data.pop("stages", None)  # they may name what was pruned
    try:
        recipe = Recipe.model_validate({"tokenizer": "bytes", "sources": {}} | data)
    except ValidationError:
        raise_together(problems, document.name)
    return LoadedRecipe(recipe, name, document.name, folder, problems)


def _prune(data: dict[str, Any], place: Place) -> None:
    """Remove the deepest key on the way to a fault."""
    holder, key = data, place[0]
    for step in place[1:]:
        inner = holder.get(str(key))
        if not isinstance(inner, dict) or (step not in inner and place[0] == "sources"):
            break
        holder, key = inner, step
    if key in holder:
        del holder[str(key)]
    elif place[0] != "sources":
        data.pop(str(place[0]), None)


def _message(fault: Any, document: Document) -> str:
    place: Place = fault["loc"]
    known = next((place[:n] for n in range(len(place), 0, -1) if place[:n] in document.lines), None)
    line = "" if not known else "--set " if document.lines[known] == SET else f"line {document.lines[known]}: "
    owner = _path(place[:-1]) + ": " if place[:-1] else ""
    if fault["type"] == "extra_forbidden":
        section = place[2] if len(place) > 3 and place[0] == "sources" else place[0]
        keys = (_SECTIONS[section] if len(place) > 1 else Recipe).model_fields
        return f'{line}{owner}unknown key "{place[-1]}". {suggest(str(place[-1]), keys)}'
    if fault["type"] == "missing":
        return f'{line}{owner}the key "{place[-1]}" is missing.'
    if fault["type"] == "value_error":
        return f"{line}{_path(place)}: {fault['ctx']['error']}"
    if fault["type"] in ("model_type", "dict_type"):
        examples = {
            "sources": "web: {path: data/}",
            "packing": "{best_fit: 2048}",
            "after": "{build: out/mix, state: run.safetensors}",
            "stages": "mix: {web: 1M}",
        }
        return f"{line}{_path(place)} should hold keys, as in {examples.get(str(place[0]), '{path: ...}')}."
    got = f', not "{fault["input"]}"' if isinstance(fault["input"], str | int | float) else ""
    return f"{line}{_path(place)} {fault['msg'].removeprefix('Input ')}{got}."


def _path(place: Place) -> str:
    return "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in place).removeprefix(".")


#: The keys that name a place. Any other value is the user's own text, and a changed `where` picks other rows.
_PLACES = {"path", "validation_split", "output", "cache", "chat_template", "splits_from", "build", "state", "model"}
#: Every release knows these. It refuses a key that it does not know, so the others are stored only when they are set.
_FIRST_KEYS = frozenset(
    """tokenizer output cache seed dtype shuffle validation test shard_tokens sources stages dedup decontaminate packing
    path revision eos bos hub config split format encoding separator text where on_bad_row max_bad_rows tokens
    min_length max_length max_epochs order_by validation_split local name ngram mix best_fit""".split()  # noqa: SIM905
)
_LATER_KEYS: dict[type, set[str]] = {Source: {"dtype"}, Score: {"revision"}}


def _stored(value: Any, key: str) -> Any:
    if isinstance(value, Map) and not value.columns:
        return _stored(value.function, "function")
    if isinstance(value, BaseModel):
        return {
            name: _stored(getattr(value, name), name)
            for name, field in type(value).model_fields.items()
            if (name in _FIRST_KEYS and name not in _LATER_KEYS.get(type(value), ()))
            or getattr(value, name) != field.default
        }
    if isinstance(value, dict):
        return {name: _stored(item, "") for name, item in value.items()}
    if isinstance(value, list):
        return [_stored(item, key) for item in value]
    if key == "function":
        file, _, function = value.rpartition(":")
        return f"{without_credentials(file)}:{function}"
    return without_credentials(value) if key in _PLACES and isinstance(value, str) else value


def stored_recipe(recipe: Recipe) -> dict[str, Any]:
    return _stored(recipe, "")
