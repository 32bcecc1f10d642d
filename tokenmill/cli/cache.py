"""`tokenmill cache`."""

import time
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Annotated

import typer

from tokenmill.cli.console import console, say

if TYPE_CHECKING:
    from tokenmill.parts.prune import Item

app = typer.Typer(
    help="List or prune the cache of tokenized parts.\n\nExample: tokenmill cache prune --older-than 30d",
    no_args_is_help=True,
)

Cache = Annotated[str | None, typer.Option(metavar="URL", help="Default: the user's cache folder.")]


def _say_totals(heading: str, items: "list[Item]") -> None:
    from tokenmill.format.text import plural, size

    say(f"{heading}: {size(sum(item.bytes for item in items))}")
    for kind in ("part", "sidecar", "listing", "leftover"):
        if own := [item for item in items if item.kind == kind]:
            first, last = (time.strftime("%Y-%m-%d", time.localtime(item.used)) for item in (own[0], own[-1]))
            when = "from killed runs" if kind == "leftover" else f"last used {first} to {last}"
            say(f"  {plural(len(own), kind)}, {size(sum(item.bytes for item in own))}, {when}")


def _waiting(label: str) -> AbstractContextManager[None]:
    from tokenmill.audit.terminal import shown_on

    return shown_on(console(stderr=True), label, None)


@app.command()
def ls(cache: Cache = None) -> None:
    """Show what the cache holds.

    Example: tokenmill cache ls --cache s3://bucket/cache
    """
    from tokenmill.parts.prune import cache_at, list_cache

    with _waiting("listing the cache"):
        items = list_cache(cache_at(cache))
    _say_totals(str(cache_at(cache)), items)


@app.command()
def prune(
    cache: Cache = None,
    older_than: Annotated[
        str | None, typer.Option(metavar="AGE", help="Remove what is unused for 30d, 12h, ...")
    ] = None,
    max_size: Annotated[
        str | None, typer.Option(metavar="SIZE", help="Remove the least used, down to 50GB, ...")
    ] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only say what would go.")] = False,
) -> None:
    """Clear what killed runs left behind, and parts by age or size. Safe while builds run.

    Example: tokenmill cache prune --older-than 30d --max-size 50GB
    """
    from tokenmill.parts.prune import cache_at, list_cache, parse_age, parse_size, remove, to_prune

    limits = (
        None if older_than is None else parse_age(older_than),
        None if max_size is None else parse_size(max_size),
    )
    with _waiting("pruning the cache"):
        chosen = to_prune(list_cache(cache_at(cache)), *limits)
        if not dry_run:
            remove(chosen)
    _say_totals(f"{'Would remove' if dry_run else 'Removed'} from {cache_at(cache)}", chosen)
