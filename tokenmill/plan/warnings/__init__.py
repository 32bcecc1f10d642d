"""Say when a build is legal and almost never meant. No warning changes a byte. docs/recipe.md lists them."""

from collections.abc import Iterable
from itertools import chain

from tokenmill.errors import TokenmillError, redact
from tokenmill.format.manifest import Manifest
from tokenmill.format.text import plural
from tokenmill.plan.plan import Plan
from tokenmill.plan.warnings.delivery import of_delivery
from tokenmill.plan.warnings.files import of_files
from tokenmill.plan.warnings.rows import of_rows
from tokenmill.plan.warnings.settings import of_settings
from tokenmill.plan.warnings.warning import Surprise


def _unaccepted(plan: Plan, found: Iterable[Surprise]) -> list[str]:
    recipe = plan.recipe
    return [
        redact(str(each))
        for each in found
        if each.code not in recipe.accept and not (each.source and each.code in recipe.sources[each.source].accept)
    ]


def plan_warnings(plan: Plan) -> list[str]:
    """Those that need no row to be read. A manifest lists only the files that were read, so those are not judged."""
    return _unaccepted(plan, chain(of_settings(plan), () if plan.loaded.pinned else of_files(plan)))


def build_warnings(plan: Plan, manifest: Manifest, disagreed: bool = False) -> list[str]:
    if plan.loaded.pinned:
        return plan.loaded.pinned["warnings"]
    found = chain(of_delivery(plan, manifest, disagreed), of_rows(plan, manifest))
    return _unaccepted(plan, found) + plan_warnings(plan)


def refuse_if_strict(plan: Plan, warnings: list[str]) -> None:
    if plan.options.strict and warnings:
        heading = f"--strict allows no warning, and {plan.loaded.name} has {plural(len(warnings), 'warning')}:"
        raise TokenmillError("\n- ".join([heading, *warnings]))
