"""`tokenmill.build`, and the run behind it that the command shares."""

import os
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

from tokenmill.errors import TokenmillError
from tokenmill.format.manifest import Manifest
from tokenmill.plan.plan import Options, make_plan
from tokenmill.recipe.load import RecipeLike
from tokenmill.run.status import Progress, Result

#: Shows a build's progress, by polling, for as long as the context lasts.
Watcher = Callable[[Callable[[], list[Progress]]], AbstractContextManager[object]]


def run(recipe: RecipeLike, options: Options, direct: bool, watch: Watcher = lambda poll: nullcontext()) -> Result:
    """A mistake in the recipe, or a build that is up to date, is answered before Prefect or NumPy is imported."""
    if options.workers is not None and options.workers < 1:
        raise TokenmillError(f"workers is {options.workers}. Give 1 or more.")
    plan, current = make_plan(recipe, options)
    if current:
        return Result.unchanged(str(current[0]), current[1])

    from tokenmill.flows.launch import run_with_prefect
    from tokenmill.run.direct import run_direct
    from tokenmill.steps.build import Build

    with Build(plan) as running, watch(running.progress):
        return run_direct(running) if direct else run_with_prefect(running)


def build(
    recipe: RecipeLike,
    *,
    output: str | os.PathLike[str] | None = None,
    cache: str | os.PathLike[str] | None = None,
    workers: int | None = None,
    dask: str | None = None,
    direct: bool = False,
    smoke: bool = False,
    overwrite: bool = False,
    accelerator: bool = True,
) -> Manifest:
    """Build a recipe, given as a path, a dict or a `Recipe`, and return the manifest as a dict.

    The keywords are those of `tokenmill build`. A mistake raises `TokenmillError`.
    """
    output, cache = (None if place is None else os.fspath(place) for place in (output, cache))
    return run(recipe, Options(output, cache, workers, dask, smoke, overwrite, accelerator), direct).manifest
