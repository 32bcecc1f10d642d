"""Write what a search found: a recipe with the new mix, and a page that shows the runs."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import yaml
from markupsafe import Markup

from tokenmill.audit.report.chart import PALETTE
from tokenmill.audit.report.html import html_table, render_page
from tokenmill.digest import digest
from tokenmill.errors import TokenmillError
from tokenmill.format.output import Output
from tokenmill.format.text import percent
from tokenmill.plan.plan import Plan
from tokenmill.storage.location import Location, is_url
from tokenmill.tuning.search import Tuning

_HEADER = "# Written by tokenmill tune-mix ({}).\n"
#: The keys that always hold a place, and those that may also hold a name on the Hub.
_PLACES = {"path", "cache", "function", "splits_from", "build", "state", "validation_split"}
_PLACES_OR_NAMES = {"tokenizer", "model", "chat_template"}


def report_at(to: Location) -> Location:
    return Location(str(Path(to.url).with_suffix(".html")))


def check_target(to: Location) -> None:
    """Refuse to replace any file but an earlier search's own, as it was written."""
    if not to.is_local or os.path.isdir(to.url) or to == report_at(to):
        raise TokenmillError(f"--to takes a local file for the new recipe, such as tuned.yaml, and {to} is not one.")
    if (old := to.read_if_present()) is not None:
        first, _, rest = old.decode(errors="replace").partition("\n")
        if first + "\n" != _HEADER.format(digest(rest)[:8]):
            raise TokenmillError(f"{to} already exists, and tune-mix replaces only what it wrote. Name another file.")
    if b"a tokenmill search" not in (report_at(to).read_if_present() or b"a tokenmill search"):
        raise TokenmillError(f"{report_at(to)} already exists, where the report would go. Name another file with --to.")


def _moved(typed: str, key: str, old: str, new: str) -> str:
    """Return a relative path as it is seen from the new recipe's folder."""
    if old == new or is_url(typed) or os.path.isabs(os.path.expanduser(typed)):
        return typed
    place = Location.of(typed, old)
    if key in _PLACES_OR_NAMES and place.size() is None:
        return typed
    return os.path.relpath(place.url, new) if place.is_local else place.url


def _as_typed(value: Any, key: str, old: str, new: str) -> Any:
    """Spell a recipe's values as a user would, with no list or section round a single one."""
    if isinstance(value, dict) and key not in ("mix", "state", "roles"):
        kept = {"validation_split"} if "hub" in value else set()  # names of splits
        own = {name: key if (key, name) == ("tokenizer", "path") else "" if name in kept else name for name in value}
        value = {name: _as_typed(each, own[name], old, new) for name, each in value.items()}
        return value["path"] if key == "tokenizer" and len(value) == 1 else value
    if isinstance(value, list):
        items = [_as_typed(each, key, old, new) for each in value]
        return items[0] if len(items) == 1 and isinstance(items[0], str) else items
    return _moved(value, key, old, new) if isinstance(value, str) and key in _PLACES | _PLACES_OR_NAMES else value


def _own_output(plan: Plan, to: Location) -> str:
    names = (f"out/{Path(to.url).stem}{suffix}" for suffix in ("", "-tuned"))
    return next(name for name in names if Output.of(name, to.parent.url, False, False).root != plan.output.root)


def tuned_recipe(tuning: Tuning, to: Location) -> str:
    plan, miniature = tuning.search.plan, tuning.search.miniature
    keys: dict[str, Any] = plan.recipe.model_dump(exclude_defaults=True) | {"output": _own_output(plan, to)}
    if tuning.winner:
        stages = keys["stages"] if plan.recipe.listed_stages else [{}]
        shares = {name: f"{100 * share:.1f}%" for name, share in tuning.mix.items()}
        stages[list(miniature.stages).index(miniature.stage)] = {
            "name": miniature.stage,
            "tokens": miniature.stage_tokens,
            "mix": shares,
        }
        keys["stages"] = stages
        for source in keys["sources"].values():
            source.pop("tokens", None)
    body = yaml.safe_dump(_as_typed(keys, "", plan.loaded.folder, to.parent.url), sort_keys=False, allow_unicode=True)
    text = f"# {tuning.verdict}\n{body}"
    return _HEADER.format(digest(text)[:8]) + text


_PLOT = Markup(
    '<figure><figcaption>%s</figcaption><div class="scatter"><small>%.4g</small>'
    '<svg role="img"><title>%s</title>%s</svg><small>%.4g</small>'
    '<div class="ends"><small>%s</small><small>%s</small></div></div></figure>'
)
_DOT = Markup('<circle cx="%.1f%%" cy="%.1f%%" r="3.5" fill="%s"><title>%s</title></circle>')
_DIAGONAL = Markup('<line x1="4%" y1="96%" x2="96%" y2="4%"/>')


def _placed(values: np.ndarray, low: float, high: float) -> np.ndarray:
    return 4 + 92 * (values - low) / (high - low) if high > low else np.full(len(values), 50.0)


def _dots(xs: np.ndarray, ys: np.ndarray, names: Sequence[str], colour: str) -> Markup:
    return Markup().join(_DOT % (x, 100 - y, colour, name) for x, y, name in zip(xs, ys, names, strict=True))


def _by_weight(tuning: Tuning, names: list[str]) -> Iterator[tuple[str, list[Markup]]]:
    law = tuning.fit.law
    for loss, values in zip(tuning.fit.target, law.losses.T, strict=True):
        low, high, plots = values.min(), values.max(), []
        for number, (source, weights) in enumerate(zip(tuning.mix, law.weights.T, strict=True)):
            dots = _dots(
                _placed(weights, 0, weights.max()), _placed(values, low, high), names, PALETTE[number % len(PALETTE)]
            )
            title = f"the loss {loss} by the weight of {source}"
            plots.append(_PLOT % (f"weight of {source}", high, title, dots, low, "0%", percent(weights.max())))
        yield loss, plots


def _predicted(tuning: Tuning, names: list[str]) -> Iterator[Markup]:
    law, shares = tuning.fit.law, np.array([*tuning.fit.target.values()])
    columns = zip(tuning.fit.target, law.losses.T, law.unseen.T, strict=True)
    for label, measured, predicted in [("the mean loss", law.losses @ shares, law.unseen @ shares), *columns]:
        low, high = min(measured.min(), predicted.min()), max(measured.max(), predicted.max())
        dots = _DIAGONAL + _dots(_placed(measured, low, high), _placed(predicted, low, high), names, PALETTE[0])
        yield _PLOT % (label, high, f"{label}: predicted against measured", dots, low, f"{low:.4g}", f"{high:.4g}")


def _confirmation(tuning: Tuning) -> Markup:
    every = [loss for own in tuning.losses.values() for loss in own]

    def row(name: str, losses: np.ndarray) -> list[Any]:
        seeds = [f"{loss:.4f}" for loss in losses]
        dots = _dots(_placed(losses, min(every), max(every)), np.full(len(losses), 50), seeds, PALETTE[0])
        figures = f"{losses.mean():.4f}", f"{losses.min():.4f} to {losses.max():.4f}"
        return [name, Markup('<svg class="strip" role="img">%s</svg>') % dots, *figures]

    rows = (row(name, np.array(own)) for name, own in tuning.losses.items() if own)
    return html_table(["mix", "each seed; left is better", "mean loss", "spread"], rows, names=2)


def search_report(tuning: Tuning) -> str:
    fit, miniature = tuning.fit, tuning.search.miniature
    names, mixes = (
        [each.name for each in fit.trials if each.losses],
        tuning.mixes | {"most it can fill": miniature.supply},
    )
    return render_page(
        Path(__file__).with_name("page.html"),
        f"{tuning.search.plan.loaded.name}: a tokenmill search",
        name=tuning.search.plan.loaded.name,
        made=f"Stage {miniature.stage}: {len(names)} runs of {miniature.tokens:,} tokens each.",
        verdict=tuning.verdict,
        notes=tuning.notes,
        mixes=html_table(
            ["source", *mixes], ([name, *(percent(mix[name]) for mix in mixes.values())] for name in tuning.mix)
        ),
        target=", ".join(f"{name} {percent(share)}" for name, share in fit.target.items()),
        confirmation=_confirmation(tuning),
        correlation=f"{fit.law.rank_correlation([*fit.target.values()]):.2f}",
        predicted=list(_predicted(tuning, names)),
        by_weight=list(_by_weight(tuning, names)),
    )


def write_results(tuning: Tuning, to: Location) -> None:
    check_target(to)
    report_at(to).write(search_report(tuning).encode(errors="backslashreplace"))
    to.write(tuned_recipe(tuning, to).encode(), durable=True)
