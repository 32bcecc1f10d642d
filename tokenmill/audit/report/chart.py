"""Draw the report's SVG pictures: the mix, a source's funnel, a signal's histogram and the documents' lengths.

The plot stretches to any width and its text does not, so every x is a share of that width.
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from html import escape
from itertools import accumulate
from math import log1p

import numpy as np
from markupsafe import Markup

from tokenmill.audit.report import facts
from tokenmill.audit.report.facts import kept_amount, losses
from tokenmill.format.manifest import Manifest, SourceRecord, Span, ThresholdRecord
from tokenmill.format.text import clipped, count, one_line, percent, plural

PALETTE = (
    *("#2f6db5", "#b85c00", "#1f7f60", "#b5428c", "#6f58c4"),
    *("#c2413b", "#147c96", "#80710f", "#8c5a3c", "#52606d"),
)
OTHERS = "#6f7782"
#: Stages' names stand in up to this many rows. One that finds no room is still in its tooltip.
NAME_ROWS = 12

_NARROW, _WIDE, _HEIGHT = 240, 860, 260  # the plot, in pixels: on a small phone, and at most
_GUTTER, _AXIS, _LINE = 60, 46, 17
_LETTER = 7.4  # a generous width of one character, since the font is the viewer's
_FONT = 'font-size="13" font-family="system-ui, Helvetica, Arial, sans-serif"'


@dataclass(frozen=True)
class _Band:
    """A source in a stage, with its share at the stage's start and at its end."""

    name: str
    colour: str
    tokens: int
    first: float
    last: float


def _totals(manifest: Manifest) -> Counter[str]:
    return Counter({name: each["delivered"].get("train", 0) for name, each in manifest["sources"].items()})


def colours(manifest: Manifest) -> dict[str, str]:
    """Choose a colour for each of the largest sources, in the recipe's order. The rest share `OTHERS`."""
    largest = {name for name, _ in _totals(manifest).most_common(len(PALETTE))}
    return dict(zip((name for name in manifest["sources"] if name in largest), PALETTE, strict=False))


def legend(manifest: Manifest) -> list[tuple[str, str]]:
    """Return the chart's labels, each with its colour."""
    totals, palette = _totals(manifest), colours(manifest)
    entries = [(f"{clipped(one_line(name), 30)} {count(totals[name])}", palette[name]) for name in palette]
    if rest := [tokens for name, tokens in totals.items() if name not in palette]:
        entries.append((f"{len(rest):,} more {count(sum(rest))}", OTHERS))
    return entries


def curriculum_inline(manifest: Manifest) -> str:
    """Draw the curriculum for a page, whose style sets its width and colour and picks `narrow` or `wide` labels."""
    shapes, height = _plot(manifest, {"narrow": _NARROW, "wide": _WIDE})
    opening = f'<svg class="chart" height="{height}" role="img" fill="currentColor" {_FONT}>'
    return "\n".join([opening, f"<title>{_safe(_title(manifest))}</title>", *shapes, "</svg>"])


def curriculum_svg(manifest: Manifest) -> str:
    """Draw the curriculum as a standalone SVG, with its title and its legend."""
    shapes, height = _plot(manifest, {"wide": _WIDE})
    keys, width, x, y = [], _WIDE + 100, float(_GUTTER), height + 68
    for label, colour in legend(manifest):
        if x + (room := 36 + len(label) * _LETTER) > width:
            x, y = _GUTTER, y + 22
        keys.append(f'<rect x="{x:.1f}" y="{y - 11}" width="12" height="12" rx="2" fill="{colour}"/>')
        keys.append(f'<text x="{x + 18:.1f}" y="{y}">{_safe(label)}</text>')
        x += room
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{y + 20}" '
            f'viewBox="0 0 {width} {y + 20}" role="img" fill="#1f2933" {_FONT}>',
            f"<title>{_safe(_title(manifest))}</title>",
            f'<rect width="{width}" height="{y + 20}" fill="#fff"/>',
            f'<text x="{_GUTTER}" y="28" font-size="16" font-weight="600">{_safe(_title(manifest))}</text>',
            f'<svg x="{_GUTTER}" y="44" width="{_WIDE}" height="{height}" overflow="visible">',
            *shapes,
            "</svg>",
            *keys,
            "</svg>",
        ]
    )


def _title(manifest: Manifest) -> str:
    return f"{clipped(manifest['name'], 60)}: {count(manifest['splits']['train']['tokens'])} training tokens"


def _safe(text: str) -> str:
    return escape(one_line(text))


def _text(x: float, y: float, text: str, style: str = "", anchor: str = "middle") -> str:
    return f'<text x="{x:.2%}" y="{y:.1f}" text-anchor="{anchor}" {style}>{_safe(text)}</text>'


def _upright(x: float, top: float, height: float, colour: str = "#7b8794") -> str:
    return f'<rect x="{x:.2%}" y="{top}" width="1" height="{height}" fill="{colour}"/>'


def _plot(manifest: Manifest, widths: dict[str, int]) -> tuple[list[str], int]:
    """Draw the chart's shapes, and return them with their height.

    Each of `widths` gets labels that fit, under its class.
    """
    train, palette = manifest["splits"]["train"], colours(manifest)
    tokens = max(train["tokens"], 1)
    names, top = _names(train["spans"], tokens, min(widths.values()))
    areas, labels = list[str](), list[str]()
    for span in train["spans"]:
        left, right, below = span["start"] / tokens, span["end"] / tokens, (0.0, 0.0)
        for band in _bands(span, palette):
            above = below[0] + band.first, below[1] + band.last
            areas.append(_area(span, band, left, right, below, above))
            middle = top + _HEIGHT * (1 - (sum(below) + sum(above)) / 4)
            labels += _band_labels(band, (left + right) / 2, middle, {k: w * (right - left) for k, w in widths.items()})
            below = above
        if left and (right - left) * _WIDE >= 8:
            labels.append(_upright(left, top, _HEIGHT, "#fff"))
    frame = f'<svg y="{top}" width="100%" height="{_HEIGHT}" viewBox="0 0 1 1" preserveAspectRatio="none">'
    return [*names, frame, *areas, "</svg>", *labels, *_axes(tokens, top)], top + _HEIGHT + _AXIS


def _bands(span: Span, palette: dict[str, str]) -> Iterator[_Band]:
    """Yield a band for each source.

    Every stretch of a stage holds its shares, so a band is level unless the recipe ramps it.
    """
    delivered, ramp = span["delivered"], span.get("ramp", {})
    total = max(sum(delivered.values()), 1)
    ends = {name: ramp.get(name) or [tokens / total] * 2 for name, tokens in delivered.items()}
    groups = [(name, colour, [name] * (name in delivered)) for name, colour in palette.items()]
    for label, colour, names in [*groups, ("other sources", OTHERS, [n for n in delivered if n not in palette])]:
        if tokens := sum(delivered[name] for name in names):
            yield _Band(label, colour, tokens, *(sum(ends[name][end] for name in names) for end in (0, 1)))


def _shares(band: _Band) -> str:
    return " → ".join(dict.fromkeys(map(percent, (band.first, band.last))))


def _area(
    span: Span, band: _Band, left: float, right: float, below: tuple[float, float], above: tuple[float, float]
) -> str:
    corners = (left, below[0]), (right, below[1]), (right, above[1]), (left, above[0])
    points = " ".join(f"{x:.5f},{1 - share:.5f}" for x, share in corners)
    tip = _safe(f"{span['name']}, {band.name}: {band.tokens:,} tokens, {_shares(band)}")
    return f'<polygon points="{points}" fill="{band.colour}"><title>{tip}</title></polygon>'


def _band_labels(band: _Band, x: float, y: float, rooms: dict[str, float]) -> Iterator[str]:
    shares, height = _shares(band), _HEIGHT * (band.first + band.last) / 2
    forms = [form for form in ([f"{band.name} {shares}"], [band.name, shares], [shares]) if _LINE * len(form) <= height]
    chosen = {
        shown: next((form for form in forms if max(map(len, form)) * _LETTER + 8 <= room), [])
        for shown, room in rooms.items()
    }
    if len(set(map(tuple, chosen.values()))) == 1:
        chosen = {"": chosen["wide"]}
    for shown, lines in chosen.items():
        for number, label in enumerate(lines):
            yield _text(x, y + _LINE * (number - len(lines) / 2) + 13, label, f'class="{shown}" fill="#fff"')


def _names(spans: list[Span], tokens: int, width: int) -> tuple[list[str], int]:
    """Draw each stage's name in the lowest row that has room, and return the rows' height too."""
    placed, filled = [], [-1.0] * NAME_ROWS
    for span in spans:
        name, x = clipped(one_line(span["name"]), 24), (span["start"] + span["end"]) / 2 / tokens
        size = len(name) * (_LETTER + 0.6) / width  # bold
        anchor, at, start = "middle", x, x - size / 2
        if start < 0:
            anchor, at, start = "start", 0, 0
        elif start + size > 1:
            anchor, at, start = "end", 1, 1 - size
        if (row := next((row for row, end in enumerate(filled) if end <= start), None)) is not None:
            filled[row] = start + size + 8 / width
            placed.append((name, x, at, anchor, row))
    top = _LINE * (max((row for *_, row in placed), default=0) + 1) + 8
    lines = [_upright(x, top - 6 - _LINE * row, 6 + _LINE * row) for _, x, _, _, row in placed]
    style = 'class="stage" font-weight="600"'
    return lines + [_text(at, top - 10 - _LINE * row, name, style, anchor) for name, _, at, anchor, row in placed], top


def _axes(tokens: int, top: int) -> Iterator[str]:
    bottom, small = top + _HEIGHT, 'font-size="12" opacity=".8"'
    for quarter in range(5):
        yield _text(0, bottom - _HEIGHT * quarter / 4 + 4, f"{25 * quarter}%", f'dx="-6" {small}', "end")
    power = 10 ** max(len(str(tokens)) - 2, 0)
    step = next(power * factor for factor in (1, 2, 5, 10, 20) if tokens <= 5 * power * factor)
    for position in range(0, tokens + 1, step):
        yield _upright(position / tokens, bottom, 5) + _text(position / tokens, bottom + 20, count(position), small)
    yield _text(0.5, bottom + 40, "token position", small)


_LEVEL = Markup(
    '<li><b>%s</b><span>%s</span><small>%s</small><div class="level">'
    '<div style="width:%.2f%%;background:%s"></div>%s</div>'
)
_LOST = Markup('<div class="lost" style="width:%.2f%%"></div>')
_SIGNAL = Markup(
    "<figure><figcaption><code>%s.<wbr>%s:&nbsp;%s</code><br><small>%s</small>%s</figcaption>"
    '<svg class="signal" viewBox="0 0 %d 1" preserveAspectRatio="none" role="img"><title>%s</title>'
    '<rect x="%.2f" width="%.2f" height="1"/><path d="%s" fill="%s"/><line x1="%.2f" x2="%.2f" y2="1"/></svg>'
    '<div class="ticks" style="grid-template-columns:%dfr auto %dfr">%s</div>'
    "<details><summary><small>Other limits, and the nearest documents</small></summary>%s%s</details></figure>"
)
_DROPS = Markup('<br><small class="drops">drops %s, %s tokens</small>')
_BAR = Markup('<div title="%s" style="height:%d%%;background:%s"><small>%s</small></div>')


def funnel(source: SourceRecord, label: Markup, colour: str) -> Markup:
    """Draw a bar for each reason: the rows that it lets through, and beside them those that it drops."""
    read, kept = source["rows_read"], sum(source["kept"].values())

    def level(name: str, rows: int, amount: str, left: int, lost: Markup) -> Markup:
        detail = ", ".join(filter(None, [percent(rows, read), amount]))
        return _LEVEL % (name, f"{'-' * bool(lost)}{rows:,}", detail, 100 * left / read, colour, lost)

    levels = [
        level("read", read, "", read, Markup()),
        *(
            level(each.reason, each.rows, each.amount, each.left, _LOST % (100 * each.rows / read))
            for each in losses(source)
        ),
        level("kept", kept, kept_amount(source), kept, Markup()),
    ]
    return Markup('<h3>%s</h3><ul class="funnel">%s</ul>') % (label, Markup("\n").join(levels))


def _other_limits(threshold: ThresholdRecord) -> Markup:
    """Tabulate how many documents would pass at each edge where that changes."""
    counts, total = threshold["counts"], sum(threshold["counts"])
    is_minimum, rows = threshold["bound"] == "min", []
    for edge, below, last in zip(threshold["edges"][1:-1], accumulate(counts), counts, strict=False):
        if last:
            passing = total - below if is_minimum else below
            signs = "at least" if is_minimum else "under"
            rows.append(
                Markup("<dt>%s %s<dd>%s, %s") % (signs, facts.figure(edge), f"{passing:,}", percent(passing, total))
            )
    return Markup('<dl class="limits"><dt>limit<dd>documents that pass%s</dl>') % Markup().join(rows)


def signal(threshold: ThresholdRecord, colour: str, examples: Markup) -> Markup:
    """Draw a signal's histogram. Heights are logarithmic, since the documents near a limit are few."""
    edges, counts = threshold["edges"], threshold["counts"]
    bins, tallest = len(counts), log1p(max(*counts, 1))
    outline = "M0 1" + "".join(f"V{1 - log1p(documents) / tallest:.2f}h1" for documents in counts) + "V1"
    line = float(np.interp(threshold["limit"], edges, range(len(edges))))
    shaded = (0, line) if threshold["bound"] == "min" else (line, bins - line)
    drops = _DROPS % (plural(threshold["dropped"], "document"), count(threshold["dropped_tokens"]))
    ticks = facts.figure(edges[0]), facts.figure(edges[bins // 2]), facts.figure(edges[-1]) + "+" * (edges[-1] != 1)
    return _SIGNAL % (
        *(threshold["rule_set"], threshold["name"], facts.figure(threshold["limit"]), threshold["meaning"]),
        drops if threshold["dropped"] else "",
        *(bins, f"{plural(sum(counts), 'document')} by {threshold['meaning']}", *shaded, outline, colour, line, line),
        *(bins // 2, bins - bins // 2, Markup("<small>%s</small>" * 3) % ticks),
        _other_limits(threshold),
        examples,
    )


def lengths(sources: dict[str, SourceRecord], labels: dict[str, Markup], palette: dict[str, str]) -> Iterator[Markup]:
    """Draw the sources' document lengths as bars on one axis. Only sources that have a colour are drawn."""
    by_source = {name: dict(enumerate(sources[name]["lengths"])) for name in palette}
    used = [power for bins in by_source.values() for power, documents in bins.items() if documents]
    for name, bins in by_source.items():
        if tallest := max(bins.values(), default=0):
            bars = (
                _BAR
                % (
                    f"{2**k:,} to {2 ** (k + 1) - 1:,} tokens: {plural(bins.get(k, 0), 'document')}",
                    -(-100 * bins.get(k, 0) // tallest),
                    palette[name],
                    "" if (k - min(used)) % 2 else f"{2 ** (k % 10)}{('', 'k', 'M', 'B')[k // 10]}",
                )
                for k in range(min(used), max(used) + 1)
            )
            figure = Markup('<figure><figcaption>%s</figcaption><div class="bars">%s</div></figure>')
            yield figure % (labels[name], Markup("\n").join(bars))
