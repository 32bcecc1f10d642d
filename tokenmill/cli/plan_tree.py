"""An estimate as a tree, for `tokenmill plan`. A `~` marks every figure that is not exact."""

from collections.abc import Iterator

from rich.console import Group, RenderableType
from rich.text import Text
from rich.tree import Tree

from tokenmill.audit.terminal import LEGEND
from tokenmill.format.text import count, one_line, percent, plural, printable, size
from tokenmill.plan.plan import Plan
from tokenmill.run.estimate import Estimate, SourceEstimate
from tokenmill.storage.location import Location


def _tokens(tokens: int | None, exact: bool) -> str:
    return "unknown" if tokens is None else f"{'' if exact else '~'}{count(tokens)}"


def _node(name: str, detail: str) -> Text:
    return Text.assemble((one_line(name), "bold"), "  ", detail)


def _add_source(tree: Tree, source: SourceEstimate) -> None:
    mark = "" if source.exact else "~"
    details = [
        f"{plural(source.files, 'file')} ({size(source.stored_bytes)})",
        f"holds {_tokens(source.available, source.exact)} tokens",
        *([f"{mark}{source.passes:.3g} passes"] if source.passes else []),
        f"{count(source.cached)} cached",
    ]
    node = tree.add(_node(source.name, ", ".join(details)))
    if drops := [f"{reason} ~{count(each)} ({percent(each, source.whole)})" for reason, each in source.dropped.items()]:
        node.add(Text(f"after dropping {', '.join(drops)}"))
    if source.seen:
        node.add(Text(f"without ~{count(source.seen)} that are served or held out already"))
    if source.conversation:
        node.add(Text(printable(source.conversation)))


def _notes(plan: Plan) -> Iterator[str]:
    yield "~ marks an estimate from a sample."
    if plan.recipe.dedup:
        yield "Only the duplicates within it are foreseen."
    if plan.recipe.decontaminate:
        yield "Drops by decontaminate are not foreseen."
    if plan.masked:
        yield LEGEND


def plan_tree(plan: Plan, estimate: Estimate) -> RenderableType:
    tree = Tree(_node(plan.loaded.name, one_line(f"{plan.tokenizer.name}, {plan.dtype}, to {plan.output}")))
    every = [figure for _, mix in estimate.stages for figure in mix.values()]
    train = tree.add(
        _node("train", _tokens(sum(n or 0 for n, _ in every), all(exact for _, exact in every)) + " tokens")
    )
    for (name, mix), asked in zip(estimate.stages, plan.curriculum.stages, strict=True):
        total = sum(tokens or 0 for tokens, _ in mix.values())
        stage = train.add(_node(name, _tokens(total, all(exact for _, exact in mix.values()))))
        for source, (tokens, exact) in mix.items() if list(mix) != [name] else ():
            ends = dict.fromkeys(f"{100 * end:.3g}%" for end in asked.ramp.get(source, ()))
            stage.add(_node(source, f"{_tokens(tokens, exact)}  {' -> '.join(ends) or percent(tokens or 0, total)}"))
    for split in plan.curriculum.held:
        tokens = sum(source.held[split] for source in estimate.sources.values())
        own = split == "val" and any(inputs.validation_units for inputs in plan.sources.values())
        detail = f"{_tokens(tokens, not plan.curriculum.share(split))} tokens"
        tree.add(_node(split, f"the datasets' own splits{f'; {detail}' if tokens else ''}" if own else detail))
    if earlier := plan.splits_from:
        for split in earlier.held_out:
            tokens = earlier.manifest["splits"][split]["tokens"]
            tree.add(_node(split, one_line(f"{count(tokens)} tokens, from {Location(earlier.url)}")))
    sources = tree.add(Text("sources", "bold"))
    for each in estimate.sources.values():
        _add_source(sources, each)
    download, cache = (
        sum(getattr(s, name) for s in estimate.sources.values()) for name in ("download_bytes", "cache_bytes")
    )
    return Group(
        tree,
        Text(
            f"Download ~{size(download)}. "
            f"Disk: ~{size(estimate.output_bytes)} of output, ~{size(cache)} more in the cache."
        ),
        Text(" ".join(_notes(plan)), "dim"),
        *(Text(f"Warning: {one_line(warning)}", "yellow") for warning in estimate.warnings),
    )
