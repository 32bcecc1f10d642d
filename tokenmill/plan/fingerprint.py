"""Decide whether a build is up to date."""

from typing import Any

from tokenmill.digest import cache_key, digest, field_values
from tokenmill.plan.plan import Inputs, Plan
from tokenmill.recipe.model import Input
from tokenmill.sources.keys import unit_key
from tokenmill.sources.reading import Reading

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
