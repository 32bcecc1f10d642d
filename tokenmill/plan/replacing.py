"""Keep a build from being replaced by another recipe's, and say which build a new one replaces."""

from contextlib import suppress

from tokenmill.errors import TokenmillError, redact
from tokenmill.format.manifest import MANIFEST, Manifest, parse_manifest
from tokenmill.format.output import Output
from tokenmill.plan.plan import Plan
from tokenmill.recipe.load import stored_recipe
from tokenmill.storage.location import Location


def _stored(folder: Location) -> Manifest | None:
    with suppress(TokenmillError, OSError):
        return parse_manifest((folder / MANIFEST).read(), str(folder))
    return None


def _is_own(plan: Plan, old: Manifest) -> bool:
    """Tell whether this recipe made the build. It may since have been edited, renamed, or moved with its output."""
    loaded = plan.loaded
    if old["recipe"] == stored_recipe(plan.recipe) and old["recipe_folder"] == redact(loaded.folder):
        return True
    if old["name"] != loaded.name:
        return False
    if old["recipe_folder"] == redact(loaded.folder) or old["recipe"] == stored_recipe(plan.recipe):
        return True
    typed = old["recipe"].get("output") or f"out/{old['name']}"
    then, now = (Output.of(typed, folder, False, False).root for folder in (old["recipe_folder"], loaded.folder))
    return now == plan.output.root != then


def refuse_another_recipes(plan: Plan, folder: Location) -> None:
    old = None if plan.output.overwrite else _stored(folder)
    if old and not old["smoke"] and not _is_own(plan, old):
        raise TokenmillError(
            f'{folder} holds the build of another recipe, "{old["name"]}" in {old["recipe_folder"]}. '
            "Set another output, or pass --overwrite to replace that build."
        )


def _validation(manifest: Manifest) -> list[str]:
    return [span["hash"] for span in manifest["splits"]["val"]["spans"]] if "val" in manifest["splits"] else []


def what_it_replaces(plan: Plan, new: Manifest) -> str | None:
    output = plan.output
    folder = output.root / output.place(new) if output.pattern else output.root
    if (old := _stored(folder)) is None:
        return None
    if old["id"] != new["id"]:
        refuse_another_recipes(plan, folder)
    recipe = f'another recipe, "{old["name"]}" in {old["recipe_folder"]}'
    recipe = f'this recipe, "{old["name"]}"' if _is_own(plan, old) else recipe
    changed = "is unchanged" if _validation(old) == _validation(new) else "has changed"
    val = f" val.bin {changed}." if _validation(old) or _validation(new) else ""
    return f"It replaces build {old['id']} of {old['created'][:10]}, from {recipe}.{val}"
