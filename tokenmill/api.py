"""`tokenmill.build`, and the run behind it that the command shares."""

import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from tokenmill.caller import state_kept
from tokenmill.concurrency import LISTENER, setting
from tokenmill.flows.server import connected
from tokenmill.format.manifest import Manifest
from tokenmill.packing.publish import tidy
from tokenmill.parts.prune import clear_leftovers
from tokenmill.plan.make import make_plan
from tokenmill.plan.plan import Options, Plan
from tokenmill.recipe.load import LoadedRecipe, RecipeLike
from tokenmill.run.status import Progress, Result, WarningRelay

#: Shows a plan's progress for as long as the context lasts. It gives the listener to tell.
Watcher = Callable[[Plan], AbstractContextManager[Callable[[Progress], object] | None]]


def run(
    recipe: RecipeLike | LoadedRecipe, options: Options, direct: bool, watch: Watcher = lambda plan: nullcontext()
) -> Result:
    """Plan a build and run it.

    A mistake, or a build that is up to date, is answered before Prefect or NumPy is imported.
    """
    with WarningRelay() as notices:
        plan = make_plan(recipe, options)
    if plan.current:
        tidy(plan.output)
        clear_leftovers(plan.cache, write_nothing=True)
        return Result.of_current(plan)
    with watch(plan) as listener, setting(LISTENER, listener):
        if not direct:
            with connected():
                from tokenmill.flows.build import run_planned

                return run_planned(plan, notices.held)

        from tokenmill.flows.dag import run_build
        from tokenmill.run.runner import Runner

        with Runner() as runner:
            return run_build(runner, lambda: plan)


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
    strict: bool = False,
    allow_code: bool = False,
    overrides: Mapping[str, Any] | None = None,
    inputs: Sequence[str | os.PathLike[str]] | str | os.PathLike[str] = (),
) -> Manifest:
    """Build a recipe, given as a path, a dict or a `Recipe`, and return the manifest as a dict.

    The keywords are those of `tokenmill build`, and `overrides` is a dict of what `--set` sets.
    A mistake raises `TokenmillError`.
    """
    output, cache = (None if place is None else os.fspath(place) for place in (output, cache))
    folders = [os.fspath(each) for each in ([inputs] if isinstance(inputs, str | os.PathLike) else inputs)]
    options = Options(
        output=output,
        cache=cache,
        workers=workers,
        dask=dask,
        smoke=smoke,
        overwrite=overwrite,
        accelerator=accelerator,
        strict=strict,
        allow_code=allow_code,
        overrides=dict(overrides or {}),
        inputs=folders,
    )
    with state_kept():
        return run(recipe, options, direct).manifest
