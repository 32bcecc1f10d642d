"""The curriculum as a picture: each source's share of the training tokens, over token position."""

from collections import Counter
from collections.abc import Iterator
from html import escape

from tokenmill.format.manifest import Manifest, Span
from tokenmill.format.text import clipped, count, one_line, percent

PALETTE = (
    *("#2f6db5", "#d9730d", "#2a8f6e", "#b5428c", "#6f58c4"),
    *("#c2413b", "#1b8aa6", "#8a7a12", "#8c5a3c", "#52606d"),
)
OTHERS = "#9aa3ad"

_WIDTH, _LEFT, _RIGHT, _TOP, _BOTTOM = 960, 60, 930, 68, 328
_LINE = 17
_LETTER = 7.4  # a generous width of one character, since the font is the viewer's


def _totals(manifest: Manifest) -> Counter[str]:
    return Counter({name: each["delivered"].get("train", 0) for name, each in manifest["sources"].items()})


def colours(manifest: Manifest) -> dict[str, str]:
    """A colour for each of the largest sources, in the recipe's order. The rest share `OTHERS`."""
    largest = {name for name, _ in _totals(manifest).most_common(len(PALETTE))}
    return dict(zip((name for name in manifest["sources"] if name in largest), PALETTE, strict=False))


def curriculum_svg(manifest: Manifest) -> str:
    """A standalone SVG. A stage is a block, because every stretch of it holds the stage's shares."""
    train = manifest["splits"]["train"]
    scale = (_RIGHT - _LEFT) / max(train["tokens"], 1)
    palette = colours(manifest)
    legend, height = _legend(manifest, palette)
    title = f"{clipped(manifest['name'], 60)}: {count(train['tokens'])} training tokens"
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{_WIDTH}" height="{height}" '
            f'viewBox="0 0 {_WIDTH} {height}" role="img" font-size="13" fill="#1f2933" '
            'font-family="system-ui, Helvetica, Arial, sans-serif">',
            f"<title>{_safe(title)}</title>",
            f'<rect width="{_WIDTH}" height="{height}" fill="#fff"/>',
            _text(_LEFT, 28, title, "start", 'font-size="16" font-weight="600"'),
            *(shape for span in train["spans"] for shape in _stage(span, scale, palette)),
            *_axes(train["tokens"], scale),
            *legend,
            "</svg>",
        ]
    )


def _safe(text: str) -> str:
    return escape(one_line(text))


def _text(x: float, y: float, text: str, anchor: str = "middle", style: str = "") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}" {style}>{_safe(text)}</text>'


def _rule(x1: float, y1: float, x2: float, y2: float, colour: str = "#7b8794", width: int = 1) -> str:
    return f'<path d="M{x1:.1f} {y1:.1f}L{x2:.1f} {y2:.1f}" stroke="{colour}" stroke-width="{width}"/>'


def _stage(span: Span, scale: float, palette: dict[str, str]) -> Iterator[str]:
    left, width = _LEFT + span["start"] * scale, (span["end"] - span["start"]) * scale
    total = sum(span["delivered"].values())
    bands = [(name, colour, span["delivered"].get(name, 0)) for name, colour in palette.items()]
    bands.append(("other sources", OTHERS, total - sum(tokens for *_, tokens in bands)))
    top = float(_BOTTOM)
    for name, colour, tokens in bands:
        if not tokens:
            continue
        height, share = (_BOTTOM - _TOP) * tokens / total, percent(tokens, total)
        top -= height
        tip = _safe(f"{span['name']}, {name}: {tokens:,} tokens, {share}")
        yield (
            f'<rect x="{left:.2f}" y="{top:.2f}" width="{width:.2f}" height="{height:.2f}" '
            f'fill="{colour}"><title>{tip}</title></rect>'
        )
        for lines in ([f"{name} {share}"], [name, share], [share]):
            if max(map(len, lines)) * _LETTER + 8 <= width and _LINE * len(lines) <= height:
                for number, label in enumerate(lines):
                    y = top + (height - _LINE * len(lines)) / 2 + _LINE * number + 13
                    yield _text(left + width / 2, y, label, style='fill="#fff"')
                break
    if span["start"] and width >= 8:
        yield _rule(left, _TOP, left, _BOTTOM, "#fff", 2)
    if (room := int(width / _LETTER)) >= min(len(span["name"]), 4):
        yield _text(left + width / 2, _TOP - 9, clipped(span["name"], room), style='font-weight="600"')


def _axes(tokens: int, scale: float) -> Iterator[str]:
    grey = 'fill="#52606d" font-size="12"'
    for quarter in range(5):
        y = _BOTTOM - (_BOTTOM - _TOP) * quarter / 4
        yield _rule(_LEFT - 5, y, _LEFT, y) + _text(_LEFT - 9, y + 4, f"{25 * quarter}%", "end", grey)
    power = 10 ** max(len(str(tokens)) - 2, 0)
    step = next(power * factor for factor in (1, 2, 5, 10) if tokens <= 10 * power * factor)
    for position in range(0, tokens + 1, step):
        x = _LEFT + position * scale
        yield _rule(x, _BOTTOM, x, _BOTTOM + 5) + _text(x, _BOTTOM + 20, count(position), style=grey)
    yield _text((_LEFT + _RIGHT) / 2, _BOTTOM + 40, "token position", style=grey)


def _legend(manifest: Manifest, palette: dict[str, str]) -> tuple[list[str], int]:
    """The legend's shapes, and the picture's height."""
    totals = _totals(manifest)
    entries = [(f"{clipped(one_line(name), 30)} {count(totals[name])}", palette[name]) for name in palette]
    if rest := [tokens for name, tokens in totals.items() if name not in palette]:
        entries.append((f"{len(rest):,} more {count(sum(rest))}", OTHERS))
    shapes, x, y = [], float(_LEFT), _BOTTOM + 68
    for label, colour in entries:
        width = 36 + len(label) * _LETTER
        if x + width > _WIDTH:
            x, y = _LEFT, y + 22
        shapes.append(f'<rect x="{x:.1f}" y="{y - 11}" width="12" height="12" rx="2" fill="{colour}"/>')
        shapes.append(_text(x + 18, y, label, "start"))
        x += width
    return shapes, y + 20
