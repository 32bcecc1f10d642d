"""The command that tunes a mix."""

import json
import math
import os
import shlex
import sys
from contextlib import redirect_stdout
from functools import partial
from importlib.util import find_spec
from typing import TYPE_CHECKING, Annotated

import typer

from tokenmill.cli.console import busy, console, say
from tokenmill.cli.make import AllowCode, AsJson, Cache, Direct, RecipePath, Settings
from tokenmill.errors import TokenmillError
from tokenmill.format.text import percent

if TYPE_CHECKING:
    from tokenmill.tuning.search import MixSearch, Tuning


def _target(typed: list[str]) -> dict[str, float]:
    target = {}
    for each in typed:
        name, _, weight = each.rpartition("=")
        try:
            target[name] = float(weight.removesuffix("%"))
        except ValueError:
            name = ""
        if not name or not 0 <= target[name] < math.inf:
            raise TokenmillError(f'--target takes a loss and its weight, as in code=2, not "{each}".')
    if target and not any(target.values()):
        raise TokenmillError("--target gives every loss a weight of 0. Give one more than that.")
    return target


def _tokens(typed: str | None) -> int | None:
    from tokenmill.recipe.amounts import parse_count

    try:
        tokens = None if typed is None else parse_count(typed)
    except ValueError as error:
        raise TokenmillError(f"--tokens: {error}") from None
    if tokens == 0:
        raise TokenmillError("--tokens is 0. Give the size of one run, such as 1M.")
    return tokens


def _searched(search: "MixSearch", direct: bool) -> "Tuning":
    from tokenmill.api import run
    from tokenmill.flows.server import connected
    from tokenmill.run.runner import Runner
    from tokenmill.tuning.search import run_search

    work = partial(run_search, search=search, build=partial(run, direct=True), say=partial(say, stderr=True))
    if direct:
        with Runner() as runner:
            return work(runner)
    with connected():
        from tokenmill.flows.build import run_tuning

        return run_tuning(search.plan, work, [])


def _show(tuning: "Tuning", as_json: bool) -> None:
    from tokenmill.audit.terminal import table

    rows = [[name, *(percent(mix[name]) for mix in tuning.mixes.values())] for name in tuning.mix]
    if all(tuning.losses.values()):
        rows.append(["mean loss", *(f"{sum(each) / len(each):.4f}" for each in tuning.losses.values())])
        rows.append(["spread", *(f"{max(each) - min(each):.4f}" for each in tuning.losses.values())])
    console(stderr=as_json).print(table(["source", *tuning.mixes], rows, numbers=tuning.mixes))
    for line in (*tuning.notes, tuning.verdict):
        say(line, stderr=as_json)


def tune_mix(
    recipe: RecipePath,
    to: Annotated[str, typer.Option(metavar="RECIPE", help="The new recipe. Its report is written beside it.")],
    stage: Annotated[str | None, typer.Option(metavar="NAME", help="The stage to tune, if several have a mix.")] = None,
    runs: Annotated[int | None, typer.Option(metavar="N", help="Mixes to try. Default: five for each source.")] = None,
    tokens: Annotated[str | None, typer.Option(metavar="N", help="The size of one run. Default: 1M.")] = None,
    train: Annotated[str | None, typer.Option(metavar="COMMAND", help="Your trainer. Default: a small GPT.")] = None,
    target: Annotated[
        list[str] | None, typer.Option(metavar="LOSS=WEIGHT", help="Count only the losses so named. Repeatable.")
    ] = None,
    cache: Cache = None,
    dask: Annotated[str | None, typer.Option(metavar="ADDRESS", help="Train on this Dask scheduler's workers.")] = None,
    direct: Direct = False,
    allow_code: AllowCode = False,
    settings: Settings = None,
    as_json: AsJson = False,
) -> None:
    """Find a better mix from small training runs, and write a recipe with it.

    COMMAND reads TOKENMILL_BUILD and TOKENMILL_SEED, and writes a JSON object of losses to the file TOKENMILL_RESULT.

    Example: tokenmill tune-mix mix.yaml --to tuned.yaml --tokens 2M --train "python train.py"
    """
    from tokenmill.plan.make import make_plan
    from tokenmill.plan.plan import Options
    from tokenmill.recipe.yaml_text import parse_settings
    from tokenmill.storage.location import Location
    from tokenmill.tuning.results import check_target, report_at, write_results
    from tokenmill.tuning.search import mix_search
    from tokenmill.tuning.trial import TrainCommand

    weights, size, written = _target(target or []), _tokens(tokens), Location.of(to)
    check_target(written)
    if not (train or dask or find_spec("torch")):
        raise TokenmillError("the built-in trainer needs torch: pip install '.[torch]'. Or name your own with --train.")
    options = Options(cache=cache, dask=dask, allow_code=allow_code, overrides=parse_settings(settings or ()))
    with redirect_stdout(sys.stderr):  # a `map` may print
        with busy("Listing and sampling the inputs"):
            plan = make_plan(recipe, options, for_writing=False)
            if plan.loaded.pinned or os.path.realpath(recipe) == os.path.realpath(written.url):
                raise TokenmillError("tune-mix reads a recipe, not a manifest, and writes another file than that one.")
            search = mix_search(plan, stage, runs, size, TrainCommand(train, os.getcwd()), weights)
        say(search.cost(), stderr=True)
        tuning = _searched(search, direct)
    write_results(tuning, written)
    if as_json:
        print(json.dumps(tuning.as_json() | {"recipe": written.url, "report": report_at(written).url}))
    _show(tuning, as_json)
    say(f"Wrote {to} and {report_at(written).name}. Next: tokenmill build {shlex.quote(to)}", stderr=as_json)
