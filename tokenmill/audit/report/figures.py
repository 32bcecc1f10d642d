"""The report's small pictures: a source's funnel, a signal's histogram, and the lengths of documents."""

from collections.abc import Iterator
from math import log1p

import numpy as np
from markupsafe import Markup

from tokenmill.audit.report import facts
from tokenmill.audit.report.facts import kept_amount, losses
from tokenmill.format.manifest import SourceRecord, ThresholdRecord
from tokenmill.format.text import count, percent, plural

_LEVEL = Markup(
    '<li><b>%s</b><span>%s</span><small>%s</small><div class="level">'
    '<div style="width:%.2f%%;background:%s"></div>%s</div>'
)
_LOST = Markup('<div class="lost" style="width:%.2f%%"></div>')
_SIGNAL = Markup(
    "<figure><figcaption><code>%s.<wbr>%s:&nbsp;%s</code><br><small>%s</small>%s</figcaption>"
    '<svg class="signal" viewBox="0 0 %d 1" preserveAspectRatio="none" role="img"><title>%s</title>'
    '<rect x="%.2f" width="%.2f" height="1"/><path d="%s" fill="%s"/><line x1="%.2f" x2="%.2f" y2="1"/></svg>'
    '<div class="ticks" style="grid-template-columns:%dfr auto %dfr">%s</div></figure>'
)
_DROPS = Markup('<br><small class="drops">drops %s, %s tokens</small>')
_BAR = Markup('<div title="%s" style="height:%d%%;background:%s"><small>%s</small></div>')


def funnel(source: SourceRecord, label: Markup, colour: str) -> Markup:
    """A bar for each reason: the rows that it lets through, and beside them those that it drops."""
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


def signal(threshold: ThresholdRecord, colour: str) -> Markup:
    """Heights are logarithmic, since the documents near a limit are few beside the rest."""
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
    )


def lengths(sources: dict[str, SourceRecord], labels: dict[str, Markup], palette: dict[str, str]) -> Iterator[Markup]:
    """Bars on one shared axis, for the sources that have a colour."""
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
