"""The commands that read a build. Each imports what it needs when it runs, so that `--help` stays quick."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from tokenmill.cli.console import console
from tokenmill.errors import TokenmillError

if TYPE_CHECKING:
    from rich.console import RenderableType

Build = Annotated[
    str,
    Argument(metavar="BUILD", help="A build's folder or URL, the folder that holds its latest.json, or its recipe."),
]
Split = Annotated[str, Option(help="train, val or test.")]
AsJson = Annotated[bool, Option("--json", help="Print one JSON object.")]
_LOADER = "With --step or --document: the run's loader options"


@contextmanager
def _with_progress() -> Iterator[None]:
    from tokenmill.audit.terminal import TERMINAL
    from tokenmill.concurrency import setting

    with setting(TERMINAL, console(stderr=True)):
        yield


def _show(renderable: "RenderableType") -> None:
    from tokenmill.audit.terminal import show

    show(renderable)


@_with_progress()
def inspect(
    build: Build,
    samples: Annotated[int, Option(min=0, help="Documents to show from each source.")] = 1,
    split: Split = "train",
    dropped: Annotated[
        str | None,
        Option(metavar="REASON", help="Show what one rule dropped, as in duplicate, gopher or gopher.min_words."),
    ] = None,
    source: Annotated[
        str | None, Option(metavar="NAME", help="Only this source, with its languages and thresholds.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Show what a build holds, with decoded samples and their origin, or what it dropped.

    Example: tokenmill inspect mix.yaml --dropped gopher --source web
    """
    from tokenmill.audit.inspect import inspect, inspect_record

    if as_json:
        print(json.dumps(inspect_record(build, split, samples, source=source, dropped=dropped)))
    else:
        _show(inspect(build, split, samples, source=source, dropped=dropped))


@_with_progress()
def diff(
    a: Annotated[str, Argument(metavar="A", help="A build, or its recipe.")],
    b: Annotated[str, Argument(metavar="B", help="Another build.")],
) -> None:
    """Show what changed in recipe, inputs and mix, and the first token at which two builds part.

    Example: tokenmill diff out/base out/more-code
    """
    from tokenmill.audit.diff import diff

    _show(diff(a, b))


@_with_progress()
def verify(build: Build) -> None:
    """Check every file of a build, and name any that is damaged.

    Example: tokenmill verify s3://bucket/mix
    """
    from tokenmill.audit.terminal import message
    from tokenmill.audit.verify import verify

    verified = verify(build)
    _show(message([verified.summary], verified.warnings))


def _blend(builds: list[str]) -> str | dict[str, float]:
    """Parse one build, or several with their weights. A lone path may hold a = of its own."""
    if len(builds) == 1:
        return builds[0]
    weights = {}
    for typed in builds:
        place, _, weight = typed.rpartition("=")
        try:
            if not place or place in weights:
                raise ValueError
            weights[place] = float(weight.removesuffix("%"))
        except ValueError:
            raise TokenmillError(
                f'"{typed}" is not a member of a blend. Give each build once with its weight, as in out/web=0.7. '
                "For several steps, write --step 20 --step 21, or --step 20-24."
            ) from None
    return weights


@_with_progress()
def trace(
    builds: Annotated[
        list[str],
        Argument(metavar="BUILD", help="A build or its recipe. For a blend, each as BUILD=WEIGHT, in the run's order."),
    ],
    token: Annotated[list[str] | None, Option(metavar="N", help="A token's position.")] = None,
    window: Annotated[list[str] | None, Option(metavar="N", help="A window's number. Needs --seq-len.")] = None,
    step: Annotated[
        list[str] | None, Option(metavar="N", help="A batch's number. Needs --batch-size, --seq-len.")
    ] = None,
    document: Annotated[
        list[str] | None,
        Option(metavar="N", help="A document's number. With --batch-size and --seq-len, lists its steps."),
    ] = None,
    batch_size: Annotated[int | None, Option(help="Sequences in a batch, per rank.")] = None,
    seq_len: Annotated[int | None, Option(help="Tokens in a sequence.")] = None,
    split: Split = "train",
    full: Annotated[bool, Option("--full", help="Print whole documents.")] = False,
    as_json: AsJson = False,
    order: Annotated[
        str | None,
        Option(help="curriculum (default), stages, sequential, shuffled or random.", rich_help_panel=_LOADER),
    ] = None,
    max_seq_len: Annotated[int | None, Option(help="Of a length warm-up.", rich_help_panel=_LOADER)] = None,
    seed: Annotated[int | None, Option(help="The loader's seed; 0 by default.", rich_help_panel=_LOADER)] = None,
    rank: Annotated[int | None, Option(help="0 by default.", rich_help_panel=_LOADER)] = None,
    world_size: Annotated[int | None, Option(help="1 by default.", rich_help_panel=_LOADER)] = None,
    epochs: Annotated[int | None, Option(help="1 by default.", rich_help_panel=_LOADER)] = None,
    source: Annotated[str | None, Option(help="One source of val or test.", rich_help_panel=_LOADER)] = None,
    drop_last: Annotated[
        bool | None, Option(help="Whether a last partial batch was dropped.", rich_help_panel=_LOADER)
    ] = None,
    skip_steps: Annotated[
        list[str] | None, Option(metavar="N", help="The steps that it skips, as in 136-151.", rich_help_panel=_LOADER)
    ] = None,
    state: Annotated[
        str | None,
        Option(
            metavar="FILE", help="A checkpoint of it, if its weights or batch size changed.", rich_help_panel=_LOADER
        ),
    ] = None,
    member: Annotated[
        str | None, Option(metavar="BUILD", help="The build of a blend that --document means.", rich_help_panel=_LOADER)
    ] = None,
) -> None:
    """Find the documents behind a token, a window or a training step, or the steps that serve a document.

    Each N counts from 0, may be written 1.5M or as a range 20-24, and may be given more than once.

    Example: tokenmill trace out/mix --step 20-24 --batch-size 32 --seq-len 1024
    """
    from tokenmill.audit.tracing import traced as excerpts
    from tokenmill.audit.tracing.trace import are_single, trace

    options = dict(
        order=order,
        max_seq_len=max_seq_len,
        seed=seed,
        rank=rank,
        world_size=world_size,
        epochs=epochs,
        source=source,
        drop_last=drop_last,
        skip_steps=skip_steps or None,
        state=state,
        member=member,
        batch_size=batch_size,
        seq_len=seq_len,
        token=token or None,
        window=window or None,
        step=step or None,
        document=document or None,
    )
    given: dict[str, Any] = {name: value for name, value in options.items() if value is not None}
    documents = trace(_blend(builds), split, **given)
    single = are_single(token or [])
    if as_json:
        print(excerpts.as_json(documents, one_token=single and len(token or []) == 1))
    elif document:
        _show(excerpts.with_steps(documents, full=full))
    else:
        _show(excerpts.as_text(documents, one_token=single, full=full))


@_with_progress()
def export(
    build: Build,
    format_name: Annotated[str, Option("--format", help="parquet, megatron, llmc, nanotron, olmo or tokenstore.")],
    to: Annotated[str, Option(metavar="URL", help="A folder, on disk or at any fsspec URL.")],
    per_stage: Annotated[bool, Option("--per-stage", help="Write a folder for each stage of train.")] = False,
    allow_unmasked: Annotated[
        bool, Option("--allow-unmasked", help="Export masks for nanotron, though it trains on every token.")
    ] = False,
) -> None:
    """Write a build's tokens in another trainer's format.

    Example: tokenmill export out/mix --format parquet --to out/mix-parquet
    """
    from tokenmill.audit.terminal import message
    from tokenmill.exports.export import export

    exported = export(build, format_name, to, per_stage=per_stage, allow_unmasked=allow_unmasked)
    _show(message(exported.lines(), exported.notes, label="note"))


COMMANDS = (inspect, diff, verify, trace, export)
