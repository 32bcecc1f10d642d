"""Find what is doubtful about a build, and stop it or warn. docs/recipe.md lists the findings."""

from collections.abc import Iterable
from itertools import chain

from tokenmill.errors import TokenmillError, redact
from tokenmill.format.text import plural
from tokenmill.plan.plan import Plan, TrialOptions
from tokenmill.plan.warnings.files import of_files
from tokenmill.plan.warnings.settings import of_settings
from tokenmill.plan.warnings.warning import BuildWarning


def unaccepted(plan: Plan, found: Iterable[BuildWarning]) -> list[BuildWarning]:
    """A manifest that is built again has settled them all, and lists too few files to judge."""
    recipe = plan.recipe
    return [
        each._replace(text=redact(each.text))
        for each in (() if plan.loaded.pinned else found)
        if each.code not in recipe.accept and not (each.source and each.code in recipe.sources[each.source].accept)
    ]


def plan_warnings(plan: Plan) -> list[BuildWarning]:
    """Return those that need no row to be read."""
    return unaccepted(plan, chain(of_settings(plan), of_files(plan)))


def stops_among(plan: Plan, warnings: Iterable[BuildWarning]) -> list[str]:
    return [str(each) for each in warnings if each.stops and not isinstance(plan.options, TrialOptions)]


def refuse_if_strict(plan: Plan, warnings: Iterable[BuildWarning | str]) -> None:
    if plan.options.strict and (texts := list(map(str, warnings))):
        heading = f"--strict allows no warning, and {plan.loaded.name} has {plural(len(texts), 'warning')}:"
        raise TokenmillError("\n- ".join([heading, *texts]))
