"""The commands that read a build. Each imports what it needs when it runs, so that `--help` stays quick."""

from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

if TYPE_CHECKING:
    from rich.console import RenderableType

Build = Annotated[
    str, Argument(metavar="BUILD", help="A build's folder or URL, or the folder that holds its latest.json.")
]
Split = Annotated[str, Option(help="train, val or test.")]
_LOADER = "With --step: the run's loader options"


def _show(renderable: "RenderableType") -> None:
    from tokenmill.audit.terminal import show

    show(renderable)


def inspect(
    build: Build,
    samples: Annotated[int, Option(min=0, help="Documents to show from each source.")] = 1,
    split: Split = "train",
) -> None:
    """Show what a build holds, with decoded samples and their origin."""
    from tokenmill.audit.inspect import inspect

    _show(inspect(build, split, samples))


def diff(
    a: Annotated[str, Argument(metavar="A", help="A build.")],
    b: Annotated[str, Argument(metavar="B", help="Another build.")],
) -> None:
    """Show what changed in recipe, inputs and mix, and the first token at which two builds part."""
    from tokenmill.audit.diff import diff

    _show(diff(a, b))


def verify(build: Build) -> None:
    """Check every file of a build, and name any that is damaged."""
    from tokenmill.audit.checks.verify import verify
    from tokenmill.audit.terminal import message

    verified = verify(build)
    _show(message([verified.summary], verified.warnings))


def trace(
    build: Build,
    token: Annotated[int | None, Option(help="A token's position, from 0.")] = None,
    window: Annotated[int | None, Option(help="A window's number, from 0. Needs --seq-len.")] = None,
    step: Annotated[int | None, Option(help="A batch's number, from 0. Needs --batch-size, --seq-len.")] = None,
    batch_size: Annotated[int | None, Option(help="Sequences in a batch, per rank.")] = None,
    seq_len: Annotated[int | None, Option(help="Tokens in a sequence.")] = None,
    split: Split = "train",
    full: Annotated[bool, Option("--full", help="Print whole documents.")] = False,
    as_json: Annotated[bool, Option("--json", help="Print one JSON object.")] = False,
    order: Annotated[
        str | None,
        Option(help="curriculum (default), sequential, shuffled or random.", rich_help_panel=_LOADER),
    ] = None,
    seed: Annotated[int | None, Option(help="The loader's seed; 0 by default.", rich_help_panel=_LOADER)] = None,
    rank: Annotated[int | None, Option(help="0 by default.", rich_help_panel=_LOADER)] = None,
    world_size: Annotated[int | None, Option(help="1 by default.", rich_help_panel=_LOADER)] = None,
    epochs: Annotated[int | None, Option(help="1 by default.", rich_help_panel=_LOADER)] = None,
    source: Annotated[str | None, Option(help="One source of val or test.", rich_help_panel=_LOADER)] = None,
    drop_last: Annotated[
        bool | None, Option(help="Whether a last partial batch was dropped.", rich_help_panel=_LOADER)
    ] = None,
) -> None:
    """Find the documents behind a token, a window or a training step, with their source, file and row."""
    from tokenmill.audit import excerpts
    from tokenmill.audit.trace import trace

    options = dict(
        order=order,
        seed=seed,
        rank=rank,
        world_size=world_size,
        epochs=epochs,
        source=source,
        drop_last=drop_last,
    )
    given: dict[str, Any] = {name: value for name, value in options.items() if value is not None}
    documents = trace(
        build, split, token=token, window=window, step=step, batch_size=batch_size, seq_len=seq_len, **given
    )
    if as_json:
        print(excerpts.as_json(documents, one_token=token is not None))
    else:
        _show(excerpts.as_text(documents, one_token=token is not None, full=full))


def export(
    build: Build,
    format_name: Annotated[str, Option("--format", help="megatron, llmc, nanotron, olmo or tokenstore.")],
    to: Annotated[str, Option(metavar="URL", help="A folder, on disk or at any fsspec URL.")],
    per_stage: Annotated[bool, Option("--per-stage", help="Write a folder for each stage of train.")] = False,
) -> None:
    """Write a build's tokens in another trainer's format."""
    from tokenmill.audit.terminal import message
    from tokenmill.exports.export import export

    exported = export(build, format_name, to, per_stage=per_stage)
    _show(message(exported.lines(), exported.notes, label="note"))


COMMANDS = (inspect, diff, verify, trace, export)
