"""Pin a recipe's inputs and find its mistakes. It imports little, since an unchanged recipe ends here."""

import os
from collections.abc import Sequence
from dataclasses import replace

from tokenmill.concurrency import in_parallel
from tokenmill.digest import digest
from tokenmill.errors import TokenmillError, raise_together, redact, suggest
from tokenmill.format.manifest import FORMAT_VERSION, Manifest
from tokenmill.format.output import Output
from tokenmill.plan import pinned
from tokenmill.plan.plan import Inputs, Options, Plan, score_column
from tokenmill.plan.problems import attempt
from tokenmill.plan.warnings import build_warnings, has_notes, plan_warnings, refuse_if_strict
from tokenmill.plan.warnings.warning import CODES
from tokenmill.recipe.curriculum import curriculum_of, scaled_for_smoke
from tokenmill.recipe.load import Loaded, RecipeLike, load_recipe
from tokenmill.recipe.model import Evaluation, Input, Recipe
from tokenmill.sources.keys import corrections
from tokenmill.sources.kinds import ARCHIVES
from tokenmill.sources.listing import Listing, list_paths
from tokenmill.sources.origins.corrections import stable_url
from tokenmill.sources.origins.hub import list_hub
from tokenmill.sources.reading import Reading
from tokenmill.sources.units import Unit, cut_units, shuffled
from tokenmill.storage.home import home
from tokenmill.storage.location import Location
from tokenmill.tokenizer.resolve import Tokenizer, is_accelerated, resolve_tokenizer

#: Raise it when the same recipe and inputs would give other bytes, so that older builds count as stale.
LAYOUT_VERSION = 1


def _list(given: Input, splits: Sequence[str], loaded: Loaded, cache: Location, output: Output | None) -> Inputs:
    """`splits` are the source's own validation splits: names on the Hub, or else paths."""

    def units(listing: Listing) -> list[Unit]:
        in_order = cut_units(listing.files, given.encoding)
        return shuffled(in_order, loaded.recipe.seed) if loaded.recipe.shuffle else in_order

    ours = [cache, *([output.root] if output else [])]
    if given.hub:
        main = list_hub(given, [given.split or "train"], cache)
        held = list_hub(given.model_copy(update={"revision": main.revision}), [*splits], cache) if splits else Listing()
    else:
        main, held = (
            list_paths(given.path, given, loaded.folder, ours),
            list_paths(splits, given, loaded.folder, ours),
        )
    if given.separator and not given.hub and not any(file.format in ("text", *ARCHIVES) for file in main.files):
        raise TokenmillError("separator cuts text files, and none of its files is one. Remove it, or set format: text.")
    return Inputs(units(main), units(held), main.left_out + held.left_out, main.revision)


def _output(loaded: Loaded, options: Options) -> Output:
    smoke = options.smoke and not loaded.pinned
    if options.output:
        return Output.of(options.output, os.getcwd(), options.overwrite, smoke)
    if loaded.pinned_at:
        return Output(loaded.pinned_at, "", options.overwrite)
    return Output.of(loaded.recipe.output or f"out/{loaded.name}", loaded.folder, options.overwrite, smoke)


def _tokenizer(loaded: Loaded) -> Tokenizer:
    recipe = loaded.recipe
    tokenizer = pinned.tokenizer(loaded) if loaded.pinned else resolve_tokenizer(recipe.tokenizer, loaded.folder)
    if recipe.dtype == "uint16" and tokenizer.dtype != "uint16":
        raise TokenmillError(
            f"its ids reach {tokenizer.vocab_size - 1:,}, and dtype: uint16 holds only up to 65,535. Set dtype: auto."
        )
    return tokenizer


def _corrections(given: Input, inputs: Inputs) -> list[str]:
    """The ways in which an earlier release may have made a wrong build of these inputs."""
    files = (file for unit in inputs.units + inputs.validation_units for file in unit.files)
    scored = ["exact scores"] if score_column(given) else []
    evaluation = ["scripts without spaces"] if isinstance(given, Evaluation) else []
    return corrections(files, Reading.of(given)) + scored + evaluation


def _fingerprint(recipe: Recipe, smoke: bool, tokenizer: Tokenizer, listed: Sequence[tuple[Input, Inputs]]) -> str:
    settings = recipe.model_dump_json(exclude={"output", "cache"}, exclude_defaults=True)
    files = [
        [
            (stable_url(file.url), file.identity, *([file.options] if file.options else []))
            for unit in each.units + each.validation_units
            for file in unit.files
        ]
        for _, each in listed
    ]
    left_out = [each.left_out for _, each in listed]
    special = tokenizer.sha256, tokenizer.eos, tokenizer.bos
    corrected = [name for given, inputs in listed for name in _corrections(given, inputs)]
    return digest(FORMAT_VERSION, LAYOUT_VERSION, settings, smoke, special, files, left_out, *corrected)


def _with_secrets_in_storage_urls(loaded: Loaded, options: Options) -> list[str]:
    recipe = loaded.recipe
    paths = [path for given in (*recipe.sources.values(), *recipe.decontaminate) for path in given.path]
    urls = [*paths, recipe.output, recipe.cache, options.output, options.cache, options.dask]
    return [
        f"{url} has a user or password in it. Put credentials in the environment, as AWS_ACCESS_KEY_ID and the like."
        for url in urls
        if url and redact(url) != url and not Location(url).is_http
    ]


def _current(plan: Plan) -> tuple[Location, Manifest] | None:
    """The build that this plan would make, if it is already there. A manifest is always built again."""
    current = None if plan.loaded.pinned else plan.output.current()
    if current is None or current[1]["fingerprint"] != plan.fingerprint:
        return None
    folder, manifest = current
    if not plan.options.accelerator and any(map(is_accelerated, manifest["tokenizer"]["encoders"])):
        return None
    if has_notes(manifest):
        return current
    # The first release did not look for most warnings, so only a new look at the rows can pass --strict.
    return None if plan.options.strict else (folder, manifest | {"warnings": build_warnings(plan, manifest)})


def _unknown_codes(recipe: Recipe) -> list[str]:
    accepted = dict.fromkeys([*recipe.accept, *(code for source in recipe.sources.values() for code in source.accept)])
    return [
        f'accept: no warning has the code "{code}". {suggest(code, CODES)}' for code in accepted if code not in CODES
    ]


def make_plan(given: RecipeLike, options: Options, for_writing: bool = True) -> Plan:
    """Raises all the recipe's problems together."""
    if options.workers is not None and options.workers < 1:
        raise TokenmillError(f"workers is {options.workers}. Give 1 or more.")
    loaded = load_recipe(given)
    recipe, problems = loaded.recipe, loaded.problems + _unknown_codes(loaded.recipe)
    if secrets := _with_secrets_in_storage_urls(loaded, options):
        raise_together(problems + secrets, loaded.label)
    smoke = loaded.pinned["smoke"] if loaded.pinned else options.smoke
    curriculum = curriculum_of(recipe if not problems else recipe.model_copy(update={"stages": []}))
    curriculum = scaled_for_smoke(curriculum) if smoke else curriculum
    cache = Location.of(options.cache) if options.cache else Location.of(recipe.cache or home().url, loaded.folder)
    output = attempt("output", lambda: _output(loaded, options), problems)
    tokenizer = attempt("tokenizer", lambda: _tokenizer(loaded), problems)

    def list_inputs(entry: tuple[str, str | int, Input]) -> tuple[Inputs | None, list[str]]:
        label, key, given = entry
        found: list[str] = []
        if loaded.pinned and isinstance(key, str):
            return attempt(label, lambda: Inputs(*pinned.inputs(loaded, key)), found), found
        if loaded.pinned and isinstance(key, int):
            given = given.model_copy(update={"revision": loaded.pinned["evaluations"][key]["revision"]})
        splits = getattr(given, "validation_split", [])
        return attempt(label, lambda: _list(given, splits, loaded, cache, output), found), found

    entries: list[tuple[str, str | int, Input]] = [
        *((f'source "{name}"', name, source) for name, source in recipe.sources.items() if curriculum.uses(name)),
        *((f"decontaminate[{index}]", index, each) for index, each in enumerate(recipe.decontaminate)),
    ]
    entries = [entry for entry in entries if bool(entry[2].hub) != bool(entry[2].path)]
    results = in_parallel(list_inputs, entries, 8)
    problems += [problem for _, found in results for problem in found]
    listed = [(entry, inputs) for entry, (inputs, _) in zip(entries, results, strict=True) if inputs]

    plan = None
    if output and tokenizer and not problems:
        sources = {key: inputs for (_, key, _), inputs in listed if isinstance(key, str)}
        evaluations = [inputs for (_, key, _), inputs in listed if isinstance(key, int)]
        fingerprint = _fingerprint(recipe, smoke, tokenizer, [(given, inputs) for (_, _, given), inputs in listed])
        fingerprint = loaded.pinned["fingerprint"] if loaded.pinned else fingerprint
        plan = Plan(loaded, options, curriculum, tokenizer, sources, evaluations, output, cache, fingerprint, smoke)
        if current := _current(plan):
            refuse_if_strict(plan, current[1]["warnings"])
            return replace(plan, current=current)

    from tokenmill.plan.preflight import column_problems, storage_problems

    problems += column_problems([(label, given, inputs) for (label, _, given), inputs in listed])
    problems += storage_problems(output, cache) if for_writing else []
    raise_together(problems, loaded.label)
    assert plan is not None
    refuse_if_strict(plan, plan_warnings(plan) if options.strict else [])
    return plan
