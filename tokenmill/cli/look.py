"""The commands that read a build. Each imports what it needs when it runs, so that `--help` stays quick."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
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
_loader_option = partial(Option, rich_help_panel="The run's loader options")
BatchSize = Annotated[int | None, _loader_option(help="Sequences in a batch, per rank.")]
SeqLen = Annotated[int | None, _loader_option(help="Tokens in a sequence.")]
Order = Annotated[str | None, _loader_option(help="curriculum (default), stages, sequential, shuffled or random.")]
MaxSeqLen = Annotated[int | None, _loader_option(help="Of a length warm-up.")]
Seed = Annotated[int | None, _loader_option(help="The loader's seed; 0 by default.")]
Rank = Annotated[int | None, _loader_option(help="0 by default; for a document or a text, any rank.")]
WorldSize = Annotated[int | None, _loader_option(help="1 by default.")]
Epochs = Annotated[int | None, _loader_option(help="1 by default.")]
DropLast = Annotated[bool | None, _loader_option(help="Whether a last partial batch was dropped.")]
SkipSteps = Annotated[list[str] | None, _loader_option(metavar="N", help="The steps that it skips, as in 136-151.")]
State = Annotated[str | None, _loader_option(metavar="FILE", help="A checkpoint of it, or its state as JSON.")]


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
        build, _, weight = typed.rpartition("=")
        try:
            if not build or build in weights:
                raise ValueError
            weights[build] = float(weight.removesuffix("%"))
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
    split: Split = "train",
    full: Annotated[bool, Option("--full", help="Print whole documents.")] = False,
    as_json: AsJson = False,
    batch_size: BatchSize = None,
    seq_len: SeqLen = None,
    order: Order = None,
    max_seq_len: MaxSeqLen = None,
    seed: Seed = None,
    rank: Rank = None,
    world_size: WorldSize = None,
    epochs: Epochs = None,
    source: Annotated[str | None, _loader_option(help="One source of val or test.")] = None,
    drop_last: DropLast = None,
    skip_steps: SkipSteps = None,
    state: State = None,
    member: Annotated[
        str | None, _loader_option(metavar="BUILD", help="In a blend, the one that --document means.")
    ] = None,
) -> None:
    """Find the documents behind a token, a window or a training step, or the steps that serve a document.

    Each N counts from 0, may be written 1.5M or as a range 20-24, and may be given more than once.

    Example: tokenmill trace out/mix --step 20-24 --batch-size 32 --seq-len 1024
    """
    from tokenmill.audit.tracing import traced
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
        print(traced.as_json(documents, one_token=single and len(token or []) == 1))
    elif document:
        _show(traced.with_steps(documents, full=full))
    else:
        _show(traced.as_text(documents, one_token=single, full=full))


@_with_progress()
def find(
    builds: Annotated[
        list[str], Argument(metavar="BUILD", help="A build or its recipe, or each of a blend as BUILD=WEIGHT.")
    ],
    text: Annotated[str, Argument(metavar="TEXT", help="The exact text, in quotes.")],
    limit: Annotated[int, Option(metavar="N", min=0, help="Stop after so many documents. 0 finds them all.")] = 20,
    as_json: AsJson = False,
    batch_size: BatchSize = None,
    seq_len: SeqLen = None,
    order: Order = None,
    max_seq_len: MaxSeqLen = None,
    seed: Seed = None,
    rank: Rank = None,
    world_size: WorldSize = None,
    epochs: Epochs = None,
    drop_last: DropLast = None,
    skip_steps: SkipSteps = None,
    state: State = None,
) -> None:
    """Find the documents that hold a text, and the steps at which a run reads it.

    Example: tokenmill find out/mix "Call me Ishmael" --batch-size 32 --state run.safetensors
    """
    from dataclasses import asdict

    from tokenmill.audit.tracing.find import as_text, find

    shape = dict(batch_size=batch_size, seq_len=seq_len, max_seq_len=max_seq_len, rank=rank, world_size=world_size)
    course = dict(
        order=order, seed=seed, epochs=epochs, drop_last=drop_last, skip_steps=skip_steps or None, state=state
    )
    matches = find(_blend(builds), text, limit=limit, **shape, **course)
    if as_json:
        print(json.dumps({"matches": list(map(asdict, matches))}))
    else:
        _show(as_text(matches, limit))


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


COMMANDS = (inspect, diff, verify, trace, find, export)
