"""`report.html`: one page on a build, with no script and nothing to fetch.

Compiling a template costs every build about a millisecond an expression, so page.html holds only the
page's outline, and the tables are made here. `Markup` escapes whatever plain string is put into it.
"""

import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from jinja2 import StrictUndefined, Template
from markupsafe import Markup, escape

from tokenmill.audit.report import chart, facts
from tokenmill.format.manifest import Manifest
from tokenmill.format.text import clipped, count, percent, place, plural, printable, size
from tokenmill.mixing.rules import RULES

# The page is for people, so long lists end with a count of the rest. The manifest holds them whole.
LISTED_ROWS = 300
LISTED_ITEMS = 20
LISTED_SAMPLES = 60
SAMPLE_CHARACTERS = 1200

DROP_REASONS = {
    "where": "left out by the source's where",
    "bad_row": "could not be read",
    **{rule.reason: rule.meaning for rule in RULES},
    "unused": "read, but past the budget",
}

Labels = dict[str, Markup]  # each source's name, behind its colour


@dataclass(frozen=True)
class Sample:
    source: str
    file: str
    row: int | None
    byte: int | None
    text: str
    marked: bool = False  # the text is from `marks.marked`


def render_report(manifest: Manifest, samples: list[Sample]) -> str:
    sources = manifest["sources"]
    palette = chart.colours(manifest)
    swatch = Markup('<i style="background:%s"></i>%s')
    labels = {name: swatch % (palette.get(name, chart.OTHERS), name) for name in sources}
    reasons = list(dict.fromkeys(key for each in sources.values() for key, n in each["dropped"].items() if n))
    outline = Path(__file__).with_name("page.html").read_text("utf-8")
    page = Template(outline, autoescape=True, undefined=StrictUndefined, trim_blocks=True).render(
        name=manifest["name"],
        made=f"Build {manifest['id']}, made {manifest['created']} by tokenmill {manifest['tokenmill']}",
        cards=_cards(manifest),
        warnings=manifest["warnings"],
        overview=_definitions(facts.overview(manifest)),
        curriculum=Markup(chart.curriculum_svg(manifest)),
        by_source=_by_source(manifest, labels),
        by_stage=_by_stage(manifest, labels),
        drops=_drops(manifest, labels, reasons),
        reasons=" ".join(f"{key}: {meaning}." for key, meaning in DROP_REASONS.items() if key in reasons),
        notices=islice(facts.notices(manifest), LISTED_ROWS),
        plotted="each source" if len(palette) == len(sources) else "the largest sources",
        histograms=_histograms(manifest, labels, palette),
        samples=_samples(samples, labels),
        revisions=_definitions(_revisions(manifest)),
        inputs=_inputs(manifest, labels),
        recipe=_recipe_text(manifest["recipe"]),
    )
    return printable(page)


def _table(headers: Sequence[str], rows: Iterable[Sequence[str]], *, names: int = 1, total: int = 0) -> Markup:
    """The first `names` columns hold words, and the rest figures. `total` counts the rows left off too."""
    cells = ['<td class="left">'] * names + ["<td>"] * (len(headers) - names)
    row = "<tr>" + "{}".join(cells) + "{}"
    lines = [row.replace("<td", "<th").format(*map(escape, headers))]
    lines += [row.format(*map(escape, each)) for each in rows]
    table = Markup("\n".join(['<div class="wide"><table>', *lines, "</table></div>"]))
    if (more := total - len(lines) + 1) > 0:
        table += Markup('<p class="note">manifest.json has %s.</p>') % plural(more, "more row")
    return table


def _definitions(pairs: Iterable[tuple[str, str]]) -> Markup:
    return Markup("<dl>%s</dl>") % Markup("\n").join(Markup("<dt>%s<dd>%s") % pair for pair in pairs)


def _cards(manifest: Manifest) -> Iterator[tuple[str, str, str]]:
    for name, split in manifest["splits"].items():
        yield name, f"{count(split['tokens'])} tokens", f"in {plural(split['documents'], 'document')}"
    stages = len(manifest["splits"]["train"]["spans"])
    yield "mix", plural(len(manifest["sources"]), "source"), f"in {plural(stages, 'stage')}"


def _by_source(manifest: Manifest, labels: Labels) -> Markup:
    train = manifest["splits"]["train"]
    rows = (
        (
            labels[name],
            facts.asked(source["asked"]),
            f"{source['delivered'].get('train', 0):,}",
            percent(source["delivered"].get("train", 0), train["tokens"] - train["padding"]),
            f"{source['epochs']:.2f}",
            f"{source['bytes_per_token']:.2f}",
        )
        for name, source in manifest["sources"].items()
    )
    return _table(["source", "asked", "delivered", "share", "epochs", "bytes per token"], rows)


def _by_stage(manifest: Manifest, labels: Labels) -> Markup:
    spans = manifest["splits"]["train"]["spans"]
    rows = (
        (
            "" if number else span["name"],
            labels[name],
            facts.asked(span["asked"].get(name)),
            f"{tokens:,}",
            percent(tokens, span["end"] - span["start"] - span["padding"]),
            "" if number else f"{span['start']:,}",
        )
        for span in spans
        for number, (name, tokens) in enumerate(span["delivered"].items())
    )
    headers = ["stage", "source", "asked", "delivered", "share of stage", "starts at token"]
    return _table(headers, islice(rows, LISTED_ROWS), names=2, total=sum(len(s["delivered"]) for s in spans))


def _drops(manifest: Manifest, labels: Labels, reasons: list[str]) -> Markup:
    rows = (
        (
            labels[name],
            f"{source['rows_read']:,}",
            f"{sum(source['kept'].values()):,}",
            *(f"{source['dropped'].get(reason, 0):,}" for reason in reasons),
        )
        for name, source in manifest["sources"].items()
    )
    return _table(["source", "read", "kept", *reasons], rows)


def _histograms(
    manifest: Manifest, labels: Labels, palette: dict[str, str]
) -> Iterator[tuple[Markup, str, list[tuple[str, str, int]]]]:
    """Bars on one shared axis, each as its axis label, its tooltip and its height in percent."""
    lengths = {name: dict(enumerate(manifest["sources"][name]["lengths"])) for name in palette}
    used = [power for bins in lengths.values() for power, documents in bins.items() if documents]
    for name, bins in lengths.items():
        if tallest := max(bins.values(), default=0):
            bars = [
                (
                    "" if (k - min(used)) % 2 else f"{2 ** (k % 10)}{('', 'k', 'M', 'B')[k // 10]}",
                    f"{2**k:,} to {2 ** (k + 1) - 1:,} tokens: {plural(bins.get(k, 0), 'document')}",
                    -(-100 * bins.get(k, 0) // tallest),
                )
                for k in range(min(used), max(used) + 1)
            ]
            yield labels[name], palette[name], bars


def _samples(samples: list[Sample], labels: Labels) -> Iterator[tuple[str, Markup, str, str]]:
    """The first sample of each source is shown open."""
    seen = set()
    for sample in samples[:LISTED_SAMPLES]:
        opened = "" if sample.source in seen else "open"
        seen.add(sample.source)
        origin = place(sample.file, sample.row, sample.byte)
        yield opened, labels[sample.source], origin, clipped(sample.text, SAMPLE_CHARACTERS)


def _revisions(manifest: Manifest) -> Iterator[tuple[str, str]]:
    tokenizer = manifest["tokenizer"]
    yield "tokenizer", tokenizer["name"] + (f" at {tokenizer['revision']}" if tokenizer["revision"] else "")
    yield "its SHA-256", tokenizer["sha256"]
    for name, source in manifest["sources"].items():
        if source["revision"]:
            yield "source", f"{name} at {source['revision']}"
    for evaluation in manifest["evaluations"]:
        yield "evaluation set", f"{evaluation['name']} at {evaluation['revision'] or evaluation['digest']}"


def _inputs(manifest: Manifest, labels: Labels) -> Markup:
    sources = manifest["sources"]
    each = max(min(LISTED_ITEMS, LISTED_ROWS // len(sources)), 1)
    rows = (
        (labels[name], record["url"], record["identity"], size(record["size"]))
        for name, source in sources.items()
        for record in source["inputs"][:each]
    )
    total = sum(len(source["inputs"]) for source in sources.values())
    return _table(["source", "input", "identity", "size"], rows, names=3, total=total)


def _recipe_text(recipe: dict[str, Any]) -> str:
    """The settings that have a value, a line for each source and stage."""
    lines = []
    for key, value in recipe.items():
        if key == "sources":
            lines += ["sources:", *(f"  {name}: {_brief(source)}" for name, source in value.items())]
        elif value and isinstance(value, list):
            lines += [f"{key}:", *(f"  - {_brief(item)}" for item in value[:LISTED_ROWS])]
            lines += ["  - …"] * (len(value) > LISTED_ROWS)
        elif value not in (None, []):
            lines.append(f"{key}: {_brief(value)}")
    return "\n".join(lines)


def _brief(value: Any) -> str:
    if isinstance(value, dict):
        items = [f"{key}: {_brief(item)}" for key, item in value.items() if item not in (None, [])]
        return "{" + ", ".join(items) + "}"
    if isinstance(value, list):
        rest = [f"… {len(value) - LISTED_ITEMS:,} more"] if len(value) > LISTED_ITEMS else []
        return "[" + ", ".join([*map(_brief, value[:LISTED_ITEMS]), *rest]) + "]"
    return _encode(value)


_encode = json.JSONEncoder(ensure_ascii=False).encode
