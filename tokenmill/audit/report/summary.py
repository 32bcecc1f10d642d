"""What a build delivered and dropped, as printed after it and by `inspect`."""

from rich.console import Group, RenderableType
from rich.padding import Padding
from rich.text import Text

from tokenmill.audit.report import facts
from tokenmill.audit.terminal import labelled, line, table
from tokenmill.format.manifest import Manifest, Split
from tokenmill.format.text import count, one_line, plural, printable


def summary_rows(manifest: Manifest) -> list[dict[str, str]]:
    """One row a source: training tokens asked and delivered, and rows dropped by reason."""
    return [
        {
            "source": one_line(name),
            "asked": facts.asked(source["asked"]),
            "delivered": count(source["delivered"].get("train", 0)),
            "dropped": facts.drops(source),
        }
        for name, source in manifest["sources"].items()
    ]


def summary(manifest: Manifest) -> RenderableType:
    splits = [(name, _extent(split)) for name, split in manifest["splits"].items()]
    parts: list[RenderableType] = [
        _sources(manifest),
        "",
        labelled([*splits, *facts.overview(manifest), ("id", manifest["id"])]),
    ]
    for sentence, examples in facts.notices(manifest):
        parts.append(line(sentence))
        parts += [Padding(line(example, "dim"), (0, 0, 0, 2), expand=False) for example in examples]
    parts += [Text(f"warning: {printable(warning)}", "yellow") for warning in manifest["warnings"]]
    return Group(*parts)


def _extent(split: Split) -> str:
    shards = f", {len(split['shards']):,} shards" if len(split["shards"]) > 1 else ""
    return f"{plural(split['tokens'], 'token')} in {plural(split['documents'], 'document')}{shards}"


def _sources(manifest: Manifest) -> RenderableType:
    held_out = [split for split in manifest["splits"] if split != "train"]
    repeats = any(source["epochs"] > 1 for source in manifest["sources"].values())
    numbers = ["asked", "delivered", *held_out, *["epochs"] * repeats, "rows kept"]
    rows = (
        [
            name,
            facts.asked(source["asked"]),
            *(count(source["delivered"].get(split, 0)) for split in ["train", *held_out]),
            *[f"{source['epochs']:.2f}"] * repeats,
            f"{sum(source['kept'].values()):,}",
            facts.drops(source),
        ]
        for name, source in manifest["sources"].items()
    )
    return table(["source", *numbers, "rows dropped"], rows, numbers=numbers)
