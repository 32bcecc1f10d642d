"""What decides whether a build is up to date. A setting enters it only when it is set."""

from collections.abc import Iterator
from typing import Any

from tokenmill.digest import digest
from tokenmill.format.manifest import FORMAT_VERSION
from tokenmill.plan.plan import Inputs, Plan, score_column
from tokenmill.recipe.model import Evaluation, Input
from tokenmill.sources.keys import corrections
from tokenmill.sources.origins.corrections import stable_url
from tokenmill.sources.reading import Reading

#: Raise it when the same recipe and inputs would give other bytes, so that older builds count as stale.
LAYOUT_VERSION = 1


def _corrections(given: Input, inputs: Inputs) -> list[str]:
    """The ways in which an earlier release may have made a wrong build of these inputs."""
    files = (file for unit in inputs.units + inputs.validation_units for file in unit.files)
    scored = ["exact scores"] if score_column(given) else []
    evaluation = ["scripts without spaces"] if isinstance(given, Evaluation) else []
    return corrections(files, Reading.of(given)) + scored + evaluation


def _named_files(plan: Plan) -> Iterator[Any]:
    """What the recipe names, besides its inputs and its tokenizer."""
    yield from (code.sha256 for code in plan.code.values())
    if plan.template:
        yield plan.template.key
    if plan.splits_from:
        yield plan.splits_from.splits_key
    if plan.after:
        yield plan.after.served_key, plan.after.splits_key


def fingerprint(plan: Plan) -> str:
    recipe, tokenizer = plan.recipe, plan.tokenizer
    listed: list[tuple[Input, Inputs]] = [(recipe.sources[name], inputs) for name, inputs in plan.sources.items()]
    listed += zip(recipe.decontaminate, plan.evaluations, strict=True)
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
    later = [name for given, inputs in listed for name in _corrections(given, inputs)] + list(_named_files(plan))
    return digest(FORMAT_VERSION, LAYOUT_VERSION, settings, plan.smoke, special, files, left_out, *later)
