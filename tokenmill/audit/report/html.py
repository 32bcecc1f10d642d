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
from tokenmill.audit.terminal import LEGEND, TRAINED
from tokenmill.filters import MEANINGS
from tokenmill.format.manifest import Manifest, ThresholdRecord
from tokenmill.format.text import clipped, count, percent, place, plural, printable, size

# The page is for people, so long lists end with a count of the rest. The manifest holds them whole.
LISTED_ROWS = 300
LISTED_ITEMS = 20
LISTED_SAMPLES = 60
DRAWN_FUNNELS = 60
DRAWN_SIGNALS = 12  # sources
SAMPLE_CHARACTERS = 1200

Labels = dict[str, Markup]  # each source's name, behind its colour


@dataclass(frozen=True)
class Sample:
    source: str
    file: str
    row: int | None
    byte: int | None
    text: str
    marked: bool = False  # the text is from `terminal.marked`
    near: tuple[str, str, float] | None = None  # a threshold, the side of it that the document is on, and its value


def render_page(outline: Path, title: str, **values: Any) -> str:
    """Fill an outline, and put it in the frame that holds the style."""
    body = Template(outline.read_text("utf-8"), autoescape=True, undefined=StrictUndefined, trim_blocks=True)
    frame = Template(Path(__file__).with_name("frame.html").read_text("utf-8"), autoescape=True)
    return printable(frame.render(title=title, body=Markup(body.render(values))))


def render_report(manifest: Manifest, samples: list[Sample]) -> str:
    sources = manifest["sources"]
    palette = chart.colours(manifest)
    swatch = Markup('<i style="background:%s"></i>%s')
    labels = {name: swatch % (palette.get(name, chart.OTHERS), name) for name in sources}
    reasons = {reason for each in sources.values() for reason in each["dropped"]}
    headers, served = facts.served(manifest)
    return render_page(
        Path(__file__).with_name("page.html"),
        f"{manifest['name']}: a tokenmill build",
        name=manifest["name"],
        made=f"Build {manifest['id']}, made {manifest['created']} by tokenmill {manifest['tokenmill']}",
        cards=_cards(manifest),
        warnings=manifest["warnings"],
        overview=_definitions(facts.overview(manifest)),
        curriculum=Markup(chart.curriculum_inline(manifest)),
        legend=[swatch % (colour, label) for label, colour in chart.legend(manifest)],
        by_source=_by_source(manifest, labels),
        by_stage=_by_stage(manifest, labels),
        served=served and html_table(headers, ([labels.get(name, name), *rest] for name, *rest in served)),
        drops=_drops(manifest, labels),
        funnels=_funnels(manifest, labels, palette),
        reasons=[f"{reason}: {meaning}" for reason, meaning in MEANINGS.items() if reason in reasons],
        signals=list(_signals(manifest, labels, palette, samples)),
        notices=islice(facts.notices(manifest), LISTED_ROWS),
        plotted="each source" if len(palette) == len(sources) else "the largest sources",
        lengths=chart.lengths(sources, labels, palette),
        marks=LEGEND * any(sample.marked for sample in samples),
        samples=_samples([each for each in samples if not each.near], labels),
        revisions=_definitions(_revisions(manifest)),
        inputs=_inputs(manifest, labels),
        recipe=_recipe_text(manifest["recipe"]),
    )


def html_table(headers: Sequence[str], rows: Iterable[Sequence[str]], *, names: int = 1, total: int = 0) -> Markup:
    """Render a table. The first `names` columns hold words, and the rest figures. `total` counts the rows left off too.

    A narrow page has no room for columns, and shows each figure under its `data-is`.
    """
    cells = ['<td class="left">'] * names + [f'<td data-is="{header}">' for header in headers[names:]]
    row = "<tr>" + "{}</td>".join(cells) + "{}</td>"
    lines = [row.replace("td", "th").format(*map(escape, headers))]
    lines += [row.format(*map(escape, each)) for each in rows]
    table = Markup("\n".join(["<table>", *lines, "</table>"]))
    if (more := total - len(lines) + 1) > 0:
        table += Markup('<p class="note">manifest.json has %s.</p>') % plural(more, "more row")
    return table


def _definitions(pairs: Iterable[tuple[str, str]]) -> Markup:
    return Markup("<dl>%s</dl>") % Markup("\n").join(Markup("<dt>%s<dd>%s") % pair for pair in pairs)


def _cards(manifest: Manifest) -> Iterator[tuple[str, str, str]]:
    for name, split in manifest["splits"].items():
        trained = f"; {count(split['trained'])} trained" if "trained" in split else ""
        yield name, f"{count(split['tokens'])} tokens", f"in {plural(split['documents'], 'document')}{trained}"
    stages = len(manifest["splits"]["train"]["spans"])
    yield "mix", plural(len(manifest["sources"]), "source"), f"in {plural(stages, 'stage')}"


def _by_source(manifest: Manifest, labels: Labels) -> Markup:
    train = manifest["splits"]["train"]
    masked = "trained" in train
    rows = (
        (
            labels[name],
            facts.asked(source["asked"]),
            f"{source['delivered'].get('train', 0):,}",
            *[f"{source.get('trained', {}).get('train', 0):,}"] * masked,
            percent(source["delivered"].get("train", 0), train["tokens"] - train["padding"]),
            facts.used(source),
            facts.bytes_per_token(source),
        )
        for name, source in manifest["sources"].items()
    )
    return html_table(["source", "asked", "delivered", *["trained"] * masked, "share", "used", "bytes per token"], rows)


def _by_stage(manifest: Manifest, labels: Labels) -> Markup:
    spans = manifest["splits"]["train"]["spans"]
    rows = (
        (
            "" if number else Markup("<b>%s</b>") % span["name"],
            labels[name],
            facts.asked(span["asked"].get(name)),
            f"{tokens:,}",
            facts.share_of_stage(span, name),
            "" if number else f"{span['start']:,}",
        )
        for span in spans
        for number, (name, tokens) in enumerate(span["delivered"].items())
    )
    headers = ["stage", "source", "asked", "delivered", "share of stage", "starts at token"]
    return html_table(headers, islice(rows, LISTED_ROWS), names=2, total=sum(len(s["delivered"]) for s in spans))


def _drops(manifest: Manifest, labels: Labels) -> Markup:
    rows = (
        (
            labels[name],
            *(f"{n:,}" for n in (each["rows_read"], sum(each["kept"].values()), sum(each["dropped"].values()))),
        )
        for name, each in manifest["sources"].items()
    )
    return html_table(["source", "read", "kept", "dropped"], rows)


def _more(sources: int) -> list[Markup]:
    note = Markup('<p class="note">For %s, use <code>tokenmill inspect BUILD --source NAME</code>.</p>')
    return [note % plural(sources, "more source")] if sources > 0 else []


def _funnels(manifest: Manifest, labels: Labels, palette: dict[str, str]) -> list[Markup]:
    losing = [(name, source) for name, source in manifest["sources"].items() if source["dropped"]]
    drawn = [chart.funnel(each, labels[name], palette.get(name, chart.OTHERS)) for name, each in losing[:DRAWN_FUNNELS]]
    return drawn + _more(len(losing) - DRAWN_FUNNELS)


def _near(source: str, threshold: ThresholdRecord, samples: list[Sample]) -> Markup:
    shown = Markup('<small>%s at %s: %s</small><pre dir="auto">\n%s</pre>')
    return Markup().join(
        shown % (each.near[1], facts.figure(each.near[2]), place(each.file, each.row, each.byte), each.text)
        for each in samples
        if each.near and (each.source, each.near[0]) == (source, facts.threshold_key(threshold))
    )


def _signals(manifest: Manifest, labels: Labels, palette: dict[str, str], samples: list[Sample]) -> Iterator[Markup]:
    judged = {name: source["thresholds"] for name, source in manifest["sources"].items() if source.get("thresholds")}
    for name, thresholds in islice(judged.items(), DRAWN_SIGNALS):
        plots = Markup("\n").join(
            chart.signal(each, palette.get(name, chart.OTHERS), _near(name, each, samples)) for each in thresholds
        )
        yield Markup('<details open><summary>%s</summary><div class="plots">%s</div></details>') % (labels[name], plots)
    yield from _more(len(judged) - DRAWN_SIGNALS)


def _samples(samples: list[Sample], labels: Labels) -> Iterator[tuple[str, Markup, str, str]]:
    """Yield the samples for the page. The first sample of each source is shown open."""
    seen = set()
    for sample in samples[:LISTED_SAMPLES]:
        opened = "" if sample.source in seen else "open"
        seen.add(sample.source)
        origin = place(sample.file, sample.row, sample.byte)
        yield opened, labels[sample.source], origin, _sample_text(sample)


def _sample_text(sample: Sample) -> str:
    """Render a sample's text, with its trained stretches highlighted as well as marked."""
    if not sample.marked:
        return clipped(sample.text, SAMPLE_CHARACTERS)
    return Markup(TRAINED.sub(r"<mark>\g<0></mark>", str(escape(sample.text))))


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
    return html_table(["source", "input", "identity", "size"], rows, names=3, total=total)


def _recipe_text(recipe: dict[str, Any]) -> str:
    """Print the settings that have a value, a line for each source and stage."""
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
