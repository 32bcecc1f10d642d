"""The commands that make builds. Heavy imports stand inside them, so that `--help` is quick."""

import json
import sys
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from tokenmill.cli.console import busy, console, say

if TYPE_CHECKING:
    from tokenmill.plan.plan import Options

RecipePath = Annotated[str, typer.Argument(metavar="RECIPE", help="A recipe's path or URL.")]
Output = Annotated[str | None, typer.Option(metavar="URL", help="In place of the recipe's output.")]
Cache = Annotated[str | None, typer.Option(metavar="URL", help="In place of the recipe's cache.")]
Workers = Annotated[int | None, typer.Option(metavar="N", help="Encoding threads. Default: one a core.")]
Dask = Annotated[str | None, typer.Option(metavar="ADDRESS", help="Run units on this Dask scheduler's workers.")]
Direct = Annotated[bool, typer.Option("--direct", help="Run the same steps without Prefect.")]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace another recipe's build, or other files.")]
NoAccelerator = Annotated[bool, typer.Option("--no-accelerator", help="Encode with `tokenizers` alone.")]
Strict = Annotated[bool, typer.Option("--strict", help="Fail on any warning, before publishing.")]
AllowCode = Annotated[bool, typer.Option("--allow-code", help="Run the map of a manifest, or of a recipe at a URL.")]
Settings = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Change a key of the recipe. The value is YAML. Repeatable."),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON object on stdout.")]


def _build(recipe: str, options: "Options", direct: bool, as_json: bool) -> None:
    from tokenmill.api import run
    from tokenmill.cli.progress import showing_progress

    with redirect_stdout(sys.stderr):  # a `map` may print
        result = run(recipe, options, direct, partial(showing_progress, console(stderr=True)))
    if as_json:
        print(json.dumps(result.as_json()))
    if result.up_to_date:
        say(f"{result.output} is already up to date (build {result.manifest['id']}).", stderr=as_json)
        for warning in result.manifest["warnings"]:
            say(f"warning: {warning}", stderr=as_json)
        return
    from tokenmill.audit.report.summary import summary

    console(stderr=as_json).print(summary(result.manifest))
    say(
        f"Published {result.output}. Units: {result.tokenized} tokenized, {result.cached} cached.",
        stderr=as_json,
    )
    if result.replaced:
        say(result.replaced, stderr=as_json)


def demo(
    folder: Annotated[Path, typer.Argument(metavar="[DIR]")] = Path("tokenmill-demo"),
    tokenizer: Annotated[str | None, typer.Option(help="Default: GPT-2's. `bytes` works offline.")] = None,
    direct: Direct = False,
) -> None:
    """Write a recipe to edit, and build it from Python's own library and help topics.

    Example: tokenmill demo my-first-build
    """
    from tokenmill.cli.start import write_demo
    from tokenmill.plan.plan import Options

    recipe = write_demo(folder, tokenizer)
    _build(str(recipe), Options(), direct, as_json=False)
    say(f"Next: open {folder / 'out/report.html'}, or edit {recipe} and run `tokenmill build {recipe}`.")


def build(
    recipe: Annotated[str, typer.Argument(metavar="RECIPE", help="A recipe, or a build's manifest.json to rebuild.")],
    smoke: Annotated[bool, typer.Option("--smoke", help="About 200k tokens a source, in a folder of its own.")] = False,
    output: Output = None,
    cache: Cache = None,
    workers: Workers = None,
    dask: Dask = None,
    direct: Direct = False,
    overwrite: Overwrite = False,
    no_accelerator: NoAccelerator = False,
    strict: Strict = False,
    allow_code: AllowCode = False,
    settings: Settings = None,
    inputs: Annotated[
        list[str] | None, typer.Option(metavar="FOLDER", help="Where a manifest's inputs are now. Repeatable.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Build train.bin and val.bin from a recipe.

    Example: tokenmill build recipe.yaml --set seed=1 --output out/seed-1
    """
    from tokenmill.plan.plan import Options
    from tokenmill.recipe.yaml_text import parse_settings

    options = Options(
        output=output,
        cache=cache,
        workers=workers,
        dask=dask,
        smoke=smoke,
        overwrite=overwrite,
        accelerator=not no_accelerator,
        strict=strict,
        allow_code=allow_code,
        overrides=parse_settings(settings or ()),
        inputs=inputs,
    )
    _build(recipe, options, direct, as_json)


def plan(
    recipe: RecipePath,
    cache: Cache = None,
    allow_code: AllowCode = False,
    settings: Settings = None,
    as_json: AsJson = False,
) -> None:
    """Show the mix, and estimate its yield and its cost, without building.

    Example: tokenmill plan recipe.yaml --set 'stages.main.mix={web: 80%, code: 20%}'
    """
    from dataclasses import asdict

    from tokenmill.cli.plan_tree import plan_tree
    from tokenmill.plan.make import make_plan
    from tokenmill.plan.plan import Options
    from tokenmill.recipe.yaml_text import parse_settings
    from tokenmill.run.estimate import estimate

    options = Options(cache=cache, allow_code=allow_code, overrides=parse_settings(settings or ()))
    with busy("Listing and sampling the inputs"), redirect_stdout(sys.stderr):
        planned = make_plan(recipe, options, for_writing=False)
        figures, current = estimate(planned), planned.current
    if as_json:
        print(json.dumps(asdict(figures) | {"up_to_date": bool(current)}))
        return
    console().print(plan_tree(planned, figures))
    if current:
        say(f"{current[0]} is already up to date.")


def serve(
    recipe: RecipePath,
    cron: Annotated[str, typer.Option(help='When to build, as in "0 2 * * *".')],
    timezone: Annotated[str, typer.Option(help="The schedule's time zone.")] = "UTC",
    output: Output = None,
    cache: Cache = None,
    workers: Workers = None,
    dask: Dask = None,
    overwrite: Overwrite = False,
    no_accelerator: NoAccelerator = False,
    strict: Strict = False,
    allow_code: AllowCode = False,
    settings: Settings = None,
) -> None:
    """Build a recipe on a schedule, for as long as this runs.

    Example: tokenmill serve recipe.yaml --cron "0 2 * * *"
    """
    from tokenmill.flows import serve as serving
    from tokenmill.plan.plan import Options
    from tokenmill.recipe.yaml_text import parse_settings

    options = Options(
        output=output,
        cache=cache,
        workers=workers,
        dask=dask,
        overwrite=overwrite,
        accelerator=not no_accelerator,
        strict=strict,
        allow_code=allow_code,
        overrides=parse_settings(settings or ()),
    )
    serving.serve(recipe, cron, timezone, options, say)


def dashboard(
    port: Annotated[int | None, typer.Option(metavar="N", help="Default: 4200 if it is free.")] = None,
) -> None:
    """Start Prefect's server and UI on loopback. Builds on this machine find it.

    Example: tokenmill dashboard --port 4200
    """
    from tokenmill.flows.server import keep_prefect_private

    keep_prefect_private()  # before Prefect is imported
    from tokenmill.flows.serve import run_dashboard

    run_dashboard(port, say)
