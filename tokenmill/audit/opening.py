"""Open the build that a user names, by its place or by its recipe."""

import logging
import os
import shlex
from typing import Any

from tokenmill.errors import TokenmillError, raise_together
from tokenmill.format.files import BuildFiles, find_manifest, open_build, resolve
from tokenmill.format.manifest import LATEST, MANIFEST
from tokenmill.format.output import Output
from tokenmill.storage.location import Location

log = logging.getLogger("tokenmill")


def _is_recipe(place: Location) -> bool:
    name = place.name.lower()
    return name.endswith((".yaml", ".yml", ".json")) and name not in (MANIFEST, LATEST) and not os.path.isdir(place.url)


def _settings(recipe: dict[str, Any]) -> dict[str, Any]:
    """Return the keys that a manifest holds as they were typed. It pins a run's state, and paths change no token."""
    return {key: value for key, value in recipe.items() if key not in ("output", "cache", "after", "splits_from")}


def open_named(path: str | os.PathLike[str], *, own_files_only: bool = True) -> BuildFiles:
    """Open a build by its path, or by the recipe whose output it is."""
    if not _is_recipe(Location(resolve(path))):
        return open_build(path, own_files_only=own_files_only)

    from tokenmill.recipe.load import load_recipe, stored_recipe

    loaded = load_recipe(path)
    if loaded.pinned_at:
        raise TokenmillError(f"{loaded.label} is a copy of a manifest, and no recipe. Give the build's folder.")
    if loaded.recipe.output is None:  # a mistake may have cost it that key
        raise_together(loaded.problems, loaded.label)
    output = Output.of(loaded.recipe.output or f"out/{loaded.name}", loaded.folder, overwrite=False, smoke=False)
    folder, manifest = find_manifest((output.root / (LATEST if output.pattern else MANIFEST)).url)
    if manifest is None:
        raise TokenmillError(
            f"{loaded.label} is a recipe, and there is no build at its output, {output}. Make one with "
            f"`tokenmill build {shlex.quote(loaded.label)}`, or give the folder that --output or --smoke made."
        )
    build = BuildFiles(folder, manifest, own_files_only=own_files_only)
    if loaded.problems or _settings(stored_recipe(loaded.recipe)) != _settings(build.manifest["recipe"]):
        log.warning("note: the build at %s was not made from %s as that reads now.", output, loaded.label)
    return build
