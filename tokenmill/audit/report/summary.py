"""What a build delivered and dropped, as printed after it and by `inspect`."""

from collections import Counter
from collections.abc import Iterator

from rich.console import Group, RenderableType
from rich.text import Text

from tokenmill.audit.report import facts
from tokenmill.audit.report.facts import losses
from tokenmill.audit.terminal import indented, labelled, line, table
from tokenmill.format.manifest import Manifest, Split, sources_of
from tokenmill.format.text import count, one_line, percent, plural, printable


def summary_rows(manifest: Manifest) -> list[dict[str, str]]:
    """Return one row a source: training tokens asked and delivered, and rows dropped by reason."""
    return [
        {
            "source": one_line(name),
            "asked": facts.asked(source["asked"]),
            "delivered": count(source["delivered"].get("train", 0)),
            "dropped": ", ".join(facts.drops(source)),
        }
        for name, source in manifest["sources"].items()
    ]


def summary(manifest: Manifest, source: str | None = None) -> RenderableType:
    """Return the summary of all the sources, or of one."""
    overview = list(facts.overview(manifest))
    headers, served = facts.served(manifest)
    if source is not None:
        served = [row for row in served if row[0] == source]
        manifest = manifest | {"sources": {name: each for name, each in manifest["sources"].items() if name == source}}
    splits = [(name, _extent(split)) for name, split in manifest["splits"].items()]
    parts = list(_sources(manifest))
    if served:
        parts += ["", table(headers, served, numbers=headers[1:])]
    parts += ["", labelled([*splits, *overview, ("id", manifest["id"])])]
    for sentence, examples in facts.notices(manifest):
        parts.append(line(sentence))
        parts += [indented(line(example, "dim")) for example in examples]
    parts += [Text(f"warning: {printable(warning)}", "yellow") for warning in manifest["warnings"]]
    return Group(*parts)


def _extent(split: Split) -> str:
    shards = f", {len(split['shards']):,} shards" if len(split["shards"]) > 1 else ""
    trained = ""
    if "trained" in split:
        trained = f"; {split['trained']:,} trained ({percent(split['trained'], split['tokens'] - split['padding'])})"
    return f"{plural(split['tokens'], 'token')} in {plural(split['documents'], 'document')}{shards}{trained}"


def _sources(manifest: Manifest) -> Iterator[RenderableType]:
    """Tabulate the sources.

    Rows past the budget fit in a column. Once a rule has dropped some, the reasons get a table of their own.
    """
    sources = manifest["sources"]
    held_out = [split for split in manifest["splits"] if split != "train"]
    masked = "trained" in manifest["splits"]["train"]
    repeats = any(source["epochs"] > 1 for source in sources.values())
    apart = any(reason != "unused" for source in sources.values() for reason in source["dropped"])
    numbers = ["asked", "delivered", *["trained"] * masked, *held_out, *["used"] * repeats, "rows kept"]
    rows = (
        [
            name,
            facts.asked(source["asked"]),
            count(source["delivered"].get("train", 0)),
            *[count(source.get("trained", {}).get("train", 0))] * masked,
            *(count(_held(manifest, split, name)) for split in held_out),
            *[facts.used(source)] * repeats,
            f"{sum(source['kept'].values()):,}",
            f"{sum(source['dropped'].values()):,}" if apart else ", ".join(facts.drops(source)),
        ]
        for name, source in sources.items()
    )
    yield table(["source", *numbers, "rows dropped"], rows, numbers=numbers + ["rows dropped"] * apart)
    if apart:
        yield ""
        yield from _drops(manifest)


def _drops(manifest: Manifest) -> Iterator[RenderableType]:
    sources = manifest["sources"]
    digits = max(len(f"{rows:,}") for source in sources.values() for rows in source["dropped"].values())
    rows = (
        [
            "" if number else name,
            f"{loss.rows:>{digits},} {loss.reason}",
            percent(loss.rows, source["rows_read"]),
            loss.amount,
        ]
        for name, source in sources.items()
        for number, loss in enumerate(losses(source))
    )
    yield table(
        ["source", "rows dropped", "of those read", "their text"], rows, numbers=["of those read", "their text"]
    )
    shown = Counter[str]()
    for source in sources.values():
        reasons = {key.partition(".")[0] for key in source.get("examples", {})}
        shown.update({reason: rows for reason, rows in source["dropped"].items() if reason in reasons})
    if shown:
        yield line(f"To see some: tokenmill inspect BUILD --dropped {shown.most_common(1)[0][0]}", "dim")


def _held(manifest: Manifest, split: str, name: str) -> int:
    source = sources_of(manifest, split).get(name)
    return source["delivered"].get(split, 0) if source else 0
