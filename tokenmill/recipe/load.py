"""Turn a file, a dict or a manifest into a recipe, and say what is wrong with it."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from pydantic import BaseModel, ValidationError

from tokenmill.errors import TokenmillError, raise_together, suggest, without_credentials
from tokenmill.format.manifest import MANIFEST, Manifest, parse_manifest
from tokenmill.recipe.conflicts import conflicts
from tokenmill.recipe.model import After, BestFit, Evaluation, Recipe, Source, Stage, TokenizerChoice
from tokenmill.recipe.yaml_text import MAX_RECIPE_BYTES, SET, Document, Place, apply_overrides, parse_yaml
from tokenmill.storage.location import Location
from tokenmill.storage.retry import describe

RecipeLike = str | os.PathLike[str] | Mapping[str, Any] | Recipe

_SECTIONS: dict[str | int, type[BaseModel]] = {
    "tokenizer": TokenizerChoice,
    "sources": Source,
    "stages": Stage,
    "decontaminate": Evaluation,
    "packing": BestFit,
    "after": After,
}


@dataclass(frozen=True)
class Loaded:
    """With `problems`, `recipe` is what remains without the faulty keys: enough to look for more problems."""

    recipe: Recipe
    name: str
    label: str  # what errors call it
    folder: str  # where relative paths start
    problems: list[str] = field(default_factory=list)
    pinned: Manifest | None = None  # the build to make again
    pinned_at: Location | None = None


def load_recipe(given: RecipeLike, overrides: Mapping[str, Any] | None = None) -> Loaded:
    if isinstance(given, Recipe) and overrides:
        given = given.model_dump(exclude_defaults=True)
    if isinstance(given, Recipe):
        return Loaded(given, "recipe", "the recipe", os.getcwd(), conflicts(given))
    if isinstance(given, Mapping):
        return _validated(Document("the recipe", given), "recipe", os.getcwd(), overrides)
    location = Location.of(given)
    try:
        whole = location.name.lower().endswith(".json") or not location.is_local
        data = location.read() if whole else location.read(0, MAX_RECIPE_BYTES + 1)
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
        return Loaded(recipe, manifest["name"], str(location), folder, [], manifest, location.parent)
    name = location.name.rpartition(".")[0] or location.name
    return _validated(parse_yaml(data, os.fspath(given)), name, location.parent.url, overrides)


def _plain(value: Any) -> Any:
    """A copy that may be pruned. A key left empty takes its default."""
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items() if item is not None or _needs_value(key)}
    return [_plain(item) for item in value] if isinstance(value, list | tuple) else value


def _needs_value(key: object) -> bool:
    return key not in Recipe.model_fields and not any(key in model.model_fields for model in _SECTIONS.values())


def _validated(document: Document, name: str, folder: str, overrides: Mapping[str, Any] | None) -> Loaded:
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
        return Loaded(recipe, name, document.name, folder, problems + conflicts(recipe))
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
    return Loaded(recipe, name, document.name, folder, problems)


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
        keys = (_SECTIONS[place[0]] if len(place) > 1 else Recipe).model_fields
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
_PLACES = {"path", "validation_split", "output", "cache", "chat_template", "splits_from", "build", "state"}
#: Every release knows these. It refuses a key that it does not know, so the others are stored only when they are set.
_FIRST_KEYS = frozenset(
    """tokenizer output cache seed dtype shuffle validation test shard_tokens sources stages dedup decontaminate packing
    path revision eos bos hub config split format encoding separator text where on_bad_row max_bad_rows tokens
    min_length max_length max_epochs order_by validation_split local name ngram mix best_fit""".split()  # noqa: SIM905
)


def _stored(value: Any, is_place: bool) -> Any:
    if isinstance(value, BaseModel):
        return {
            key: _stored(getattr(value, key), key in _PLACES)
            for key, field in type(value).model_fields.items()
            if key in _FIRST_KEYS or getattr(value, key) != field.default
        }
    if isinstance(value, dict):
        return {name: _stored(item, False) for name, item in value.items()}
    if isinstance(value, list):
        return [_stored(item, is_place) for item in value]
    return without_credentials(value) if is_place and isinstance(value, str) else value


def stored_recipe(recipe: Recipe) -> dict[str, Any]:
    return _stored(recipe, False)
