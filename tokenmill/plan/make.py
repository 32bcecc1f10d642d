"""Pin a recipe's inputs and find its mistakes. It imports little, since an unchanged recipe ends here."""

import os
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from tokenmill.chat.template import ChatTemplate, resolve_template
from tokenmill.concurrency import in_parallel
from tokenmill.errors import TokenmillError, raise_together, redact, suggest
from tokenmill.format.manifest import Manifest
from tokenmill.format.output import Output
from tokenmill.inputs.hub import list_hub
from tokenmill.inputs.listing import list_paths
from tokenmill.inputs.units import ARCHIVES, BUILD, LANES, InputFile, Listing, Unit, cut_units, in_lanes, source_units
from tokenmill.plan import pinned
from tokenmill.plan.pinned import MovedInputs
from tokenmill.plan.plan import Inputs, Options, Plan, attempt, fingerprint
from tokenmill.plan.replacing import refuse_another_recipes
from tokenmill.plan.tools import SourceTools, find_tools, with_special
from tokenmill.plan.uses import changed
from tokenmill.plan.warnings import CODES, plan_warnings, refuse_if_strict, stops_among
from tokenmill.recipe.curriculum import curriculum_of, scaled_for_smoke
from tokenmill.recipe.load import LoadedRecipe, RecipeLike, conflicts, load_recipe
from tokenmill.recipe.model import Input, Recipe, Source, TokenizerChoice
from tokenmill.storage.location import Location, home
from tokenmill.tokenizer.resolve import BYTES, TextUses, Tokenizer, is_accelerated, resolve_tokenizer
from tokenmill.version import BYTES_VERSION

if TYPE_CHECKING:
    from tokenmill.plan.earlier import EarlierBuild


def _list(
    given: Input,
    loaded: LoadedRecipe,
    cache: Location,
    output: Output | None,
    units: Callable[[list[InputFile], str], list[Unit]],
) -> Inputs:
    splits = getattr(given, "validation_split", [])  # names on the Hub, or else paths
    ours = [cache, *([output.root] if output else [])]
    if given.hub:
        main = list_hub(given, [given.split or "train"], cache)
        held = list_hub(given.model_copy(update={"revision": main.revision}), [*splits], cache) if splits else Listing()
    else:
        for_training = isinstance(given, Source) and "stray-files" not in given.accept + loaded.recipe.accept
        main = list_paths(given.path, given, loaded.folder, ours, for_training)
        held = list_paths(splits, given, loaded.folder, ours)
    if given.separator and not given.hub and not any(file.format in ("text", *ARCHIVES) for file in main.files):
        raise TokenmillError("separator cuts text files, and none of its files is one. Remove it, or set format: text.")
    return Inputs(
        units(main.files, given.encoding),
        units(held.files, given.encoding),
        main.left_out + held.left_out,
        main.revision,
    )


def _output(loaded: LoadedRecipe, options: Options) -> Output:
    smoke = options.smoke and not loaded.pinned
    if options.output:
        return Output.of(options.output, os.getcwd(), options.overwrite, smoke)
    if loaded.pinned_at:
        return Output(loaded.pinned_at, "", options.overwrite)
    return Output.of(loaded.recipe.output or f"out/{loaded.name}", loaded.folder, options.overwrite, smoke)


def _uses(recipe: Recipe) -> TextUses:
    return TextUses(recipe.has_plain_text, not all(source.templated for source in recipe.sources.values()))


def _tokenizer(loaded: LoadedRecipe) -> Tokenizer:
    recipe = loaded.recipe
    tokenizer = (
        pinned.tokenizer(loaded)
        if loaded.pinned
        else resolve_tokenizer(recipe.tokenizer, loaded.folder, uses=_uses(recipe))
    )
    if recipe.dtype == "uint16" and tokenizer.dtype != "uint16":
        raise TokenmillError(
            f"its ids reach {tokenizer.vocab_size - 1:,}, and dtype: uint16 holds only up to 65,535. Set dtype: auto."
        )
    return tokenizer


def _stand_in() -> Tokenizer:
    return resolve_tokenizer(TokenizerChoice(path=BYTES), "")


def _template(loaded: LoadedRecipe, tokenizer: Tokenizer) -> ChatTemplate:
    if loaded.pinned:
        return pinned.template(loaded, tokenizer)
    return resolve_template(loaded.recipe.tokenizer, loaded.folder, tokenizer)


def _earlier(
    loaded: LoadedRecipe, tokenizer: Tokenizer, output: Output, moved: MovedInputs, problems: list[str]
) -> "list[EarlierBuild | None]":
    """Find the builds that `splits_from` and `after` name."""
    from tokenmill.plan.earlier import find_earlier

    splits_from, after = (
        attempt(key, partial(find_earlier, key, loaded, tokenizer, output, moved), problems)
        if getattr(loaded.recipe, key)
        else None
        for key in ("splits_from", "after")
    )
    return [splits_from or after, after]


def _with_secrets_in_storage_urls(loaded: LoadedRecipe, options: Options) -> list[str]:
    recipe = loaded.recipe
    paths = [path for given in (*recipe.sources.values(), *recipe.decontaminate) for path in given.path]
    urls = [*paths, recipe.output, recipe.cache, options.output, options.cache, options.dask, *(options.inputs or ())]
    urls += [recipe.splits_from, recipe.after and recipe.after.build]
    return [
        f"{url} has a user or password in it. Put credentials in the environment, as AWS_ACCESS_KEY_ID and the like."
        for url in urls
        if url and redact(url) != url and not Location(url).is_http
    ]


def _current(plan: Plan) -> tuple[Location, Manifest] | None:
    """Return the build that this plan would make, if it is already there. A manifest is always built again."""
    current = None if plan.loaded.pinned else plan.output.current()
    if current is None or current[1]["fingerprint"] != plan.fingerprint:
        return None
    manifest = current[1]
    if changed(manifest["uses"]):
        return None
    if not plan.options.accelerator and any(map(is_accelerated, manifest["tokenizer"]["encoders"])):
        return None
    return current


def _unknown_codes(recipe: Recipe) -> list[str]:
    accepted = dict.fromkeys([*recipe.accept, *(code for source in recipe.sources.values() for code in source.accept)])
    return [
        f'accept: no warning has the code "{code}". {suggest(code, CODES)}' for code in accepted if code not in CODES
    ]


def make_plan(
    given: RecipeLike | LoadedRecipe, options: Options, for_writing: bool = True, text_only: bool = False
) -> Plan:
    """Check a recipe and pin its inputs.

    Raises all the recipe's problems together. With `text_only`, bytes stand in for the tokenizer.
    """
    if options.workers is not None and options.workers < 1:
        raise TokenmillError(f"workers is {options.workers}. Give 1 or more.")
    loaded = load_recipe(given, options.overrides)
    if loaded.pinned and loaded.pinned.get("bytes_version") != BYTES_VERSION:
        release = loaded.pinned["tokenmill"]
        raise TokenmillError(
            f"{loaded.label} was made by tokenmill {release}, and this release would give other bytes. To make the "
            f"same build, install {release}. To make a new one, build its recipe into another output."
        )
    return _plan(loaded, options, for_writing, text_only)


def _with_shapes(recipe: Recipe, sources: dict[str, Inputs], tokenizer: Tokenizer, problems: list[str]) -> Recipe:
    """Mark the sources that hold ready-made ids. One that has masks may then lack a key."""
    if not (names := [name for name, each in sources.items() if recipe.sources[name].ids or "tokens" in each.formats]):
        return recipe
    from tokenmill.plan.token_files import shaped

    marked = {name: shaped(recipe.sources[name], sources[name], tokenizer) for name in names}
    recipe = recipe.model_copy(update={"sources": recipe.sources | marked})
    problems += [each for each in conflicts(recipe) if each not in problems]
    return recipe


def _plan(loaded: LoadedRecipe, options: Options, for_writing: bool, text_only: bool) -> Plan:
    recipe, problems = loaded.recipe, loaded.problems + _unknown_codes(loaded.recipe)
    if secrets := _with_secrets_in_storage_urls(loaded, options):
        raise_together(problems + secrets, loaded.label)
    if options.inputs and not loaded.pinned:
        problems.append("--inputs says where a manifest's files are now. In a recipe, change the paths.")
    moved = MovedInputs([Location.of(folder) for folder in options.inputs or ()])
    smoke = loaded.pinned["smoke"] if loaded.pinned else options.smoke
    curriculum = curriculum_of(recipe if not problems else recipe.model_copy(update={"stages": []}))
    curriculum = scaled_for_smoke(curriculum) if smoke else curriculum
    cache = Location.of(options.cache) if options.cache else Location.of(recipe.cache or home().url, loaded.folder)
    output = attempt("output", lambda: _output(loaded, options), problems)
    tokenizer = attempt("tokenizer", lambda: _stand_in() if text_only else _tokenizer(loaded), problems)

    template = splits_from = after = plan = None
    if tokenizer and not text_only and output and recipe.carries_splits:
        splits_from, after = _earlier(loaded, tokenizer, output, moved, problems)
    earlier = [each for each in (splits_from, after) if each]

    def arranged(given: Any, files: list[InputFile], encoding: str) -> list[Unit]:
        if given.ids or any(file.format in ("tokens", BUILD) for file in files):
            if text_only:
                raise TokenmillError(
                    "it holds token ids, and text is needed here. Name the files that it was made from."
                )
            if tokenizer and not given.ids:
                from tokenmill.plan.token_files import with_layouts

                files = with_layouts(files, given, tokenizer, output)
        for each in earlier:
            each.refuse_changed_inputs(recipe, files)
        # A line's address depends on where its file is cut, so earlier releases' addresses need their cuts.
        units = source_units(files, encoding, finer=not any(each.has_addresses for each in earlier))
        return in_lanes(units, recipe.seed if recipe.shuffle else None, LANES if recipe.shuffle and not smoke else 1)

    def list_inputs(entry: tuple[str, str | int, Input]) -> tuple[Inputs | None, list[str]]:
        label, key, given = entry
        found: list[str] = []
        if loaded.pinned and isinstance(key, str):
            return attempt(label, lambda: Inputs(*pinned.inputs(loaded, key, moved)), found), found
        if loaded.pinned and isinstance(key, int):
            paths = [moved(Location.of(path, loaded.folder)).url if moved.folders else path for path in given.path]
            given = given.model_copy(update={"revision": loaded.pinned["evaluations"][key]["revision"], "path": paths})
        units = partial(arranged, given) if isinstance(key, str) else cut_units
        return attempt(label, lambda: _list(given, loaded, cache, output, units), found), found

    entries: list[tuple[str, str | int, Input]] = [
        *((f'source "{name}"', name, source) for name, source in recipe.sources.items() if curriculum.uses(name)),
        *((f"decontaminate[{index}]", index, each) for index, each in enumerate(recipe.decontaminate)),
    ]
    entries = [entry for entry in entries if bool(entry[2].hub) != bool(entry[2].path)]
    results = in_parallel(list_inputs, entries, 8)
    problems += [problem for _, found in results for problem in found]
    listed = [(entry, inputs) for entry, (inputs, _) in zip(entries, results, strict=True) if inputs]

    for (label, key, source), inputs in listed:
        if isinstance(source, Source) and source.prompt:
            from tokenmill.plan.preflight import holds_messages

            if attempt(label, partial(holds_messages, source, inputs), []):
                keys = {"messages": [*source.prompt, source.completion], "prompt": [], "completion": None}
                as_chat = {str(key): source.model_copy(update=keys | {"train_on": "completion"})}
                recipe = recipe.model_copy(update={"sources": recipe.sources | as_chat})
                return _plan(replace(loaded, recipe=recipe), options, for_writing, text_only)

    sources = {key: inputs for (_, key, _), inputs in listed if isinstance(key, str)}
    if tokenizer:
        loaded = replace(loaded, recipe=(recipe := _with_shapes(recipe, sources, tokenizer, problems)))
    used = {name: source for name, source in recipe.sources.items() if curriculum.uses(name)}
    tools = {}
    for name in used:
        find = partial(find_tools, loaded, name, None if text_only else tokenizer, cache, options.allow_code, moved)
        tools[name] = attempt(f'source "{name}"', find, problems) or SourceTools()
    if tokenizer and (markers := [id_ for each in tools.values() for id_ in each.markers or ()]):
        tokenizer = with_special(tokenizer, markers)
    if tokenizer and not text_only and any(source.templated for source in used.values()):
        template = attempt("tokenizer", partial(_template, loaded, tokenizer), problems)

    if output and tokenizer and not problems:
        evaluations = [inputs for (_, key, _), inputs in listed if isinstance(key, int)]
        plan = Plan(loaded, options, curriculum, tokenizer, sources, evaluations, output, cache, "", smoke)
        plan = replace(plan, tools=tools, template=template, splits_from=splits_from, after=after)
        plan = replace(plan, fingerprint=loaded.pinned["fingerprint"] if loaded.pinned else fingerprint(plan))
        if not text_only and (current := _current(plan)):
            refuse_if_strict(plan, current[1]["warnings"])
            return replace(plan, current=current)

    from tokenmill.plan.preflight import column_problems, missing_packages, storage_problems, tool_problems

    opened = [(label, used[key] if isinstance(key, str) else given, inputs) for (label, key, given), inputs in listed]
    lacking = missing_packages(recipe, used, sources)
    problems += lacking or column_problems(opened, recipe) + tool_problems(used, tools, template, tokenizer)
    problems += storage_problems(output, cache) if for_writing else []
    warnings = plan_warnings(plan) if plan else []
    if plan:
        problems += stops_among(plan, warnings)
        if for_writing and not plan.output.pattern:
            attempt("output", partial(refuse_another_recipes, plan, plan.output.root), problems)
    raise_together(problems, loaded.label)
    assert plan is not None
    refuse_if_strict(plan, warnings)
    return plan
