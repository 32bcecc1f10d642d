"""Warnings on what a build delivered, against what was asked."""

from collections.abc import Iterator

from tokenmill.format.manifest import Manifest, SourceRecord, Span
from tokenmill.format.text import percent
from tokenmill.plan.plan import Plan
from tokenmill.plan.warnings.warning import BuildWarning

MANY_EPOCHS = 4
#: How far a source's share of a stage may lie from what was asked.
SHARE_TOLERANCE = 0.03
#: A rule that drops this share of a source, and at least this many rows, is probably set wrongly.
MOST_ROWS = 0.9
FEW_DROPS = 9
_BEFORE_ENCODING = ("where", "map", "no_reply", "empty", "repeated_header")
_EXPECTED = ("unused", "served", "bad_row", "empty")  # the last two have a limit and a warning of their own


def _stage(span: Span) -> Iterator[BuildWarning]:
    asked, delivered, stage = span["asked"], span["delivered"], f'stage "{span["name"]}"'
    for name, tokens in asked.items():
        if tokens is None and not delivered[name] and span["start"]:
            text = f"{stage} asks for all of it and got nothing. Ask less of it in the stages before."
            yield BuildWarning("empty-stage", name, text)
    counted = {name: tokens for name, tokens in asked.items() if tokens}
    wanted, got = sum(counted.values()), sum(delivered[name] for name in counted)
    if any(abs(tokens / wanted - delivered[name] / max(got, 1)) > SHARE_TOLERANCE for name, tokens in counted.items()):
        shares = ", ".join(
            f"{name} {percent(tokens, wanted)} asked and {percent(delivered[name], got)} delivered"
            for name, tokens in counted.items()
        )
        text = f"{stage} is off its mix, as documents are whole: {shares}. Give it more tokens, or set max_length."
        yield BuildWarning("shares", None, text)


def _validation(plan: Plan, manifest: Manifest) -> Iterator[BuildWarning]:
    asked, val = plan.recipe.validation, manifest["splits"].get("val")
    if plan.splits_from or not (val and val["tokens"]) or asked == 0 or isinstance(asked, dict):
        return
    for name, source in manifest["sources"].items():
        if not source["delivered"]["val"]:
            text = "it has no validation document. Give validation a count for it, or cut its text with separator."
            yield BuildWarning("no-validation", name, text)


def _mostly_dropped(name: str, source: SourceRecord) -> Iterator[BuildWarning]:
    """A row that lies beyond the budget has met only the rules that come before encoding."""
    dropped = source["dropped"]
    judged = source["rows_read"] - sum(dropped.get(reason, 0) for reason in (*_BEFORE_ENCODING, "bad_row", "unused"))
    for reason, rows in dropped.items():
        whole = source["rows_read"] if reason in _BEFORE_ENCODING else judged
        if reason not in _EXPECTED and rows >= max(MOST_ROWS * whole, FEW_DROPS):
            text = (
                f"{reason} drops {rows:,} of {whole:,} rows ({percent(rows, whole)}). "
                f"`tokenmill inspect --dropped {reason}` shows some."
            )
            yield BuildWarning("mostly-dropped", name, text)


def of_delivery(plan: Plan, manifest: Manifest, disagreed: bool) -> Iterator[BuildWarning]:
    if disagreed:
        text = "gigatoken failed a spot check, so tokenizers made its parts again. It stays off for this tokenizer."
        yield BuildWarning("accelerator", None, text)
    for name, source in manifest["sources"].items():
        if source["asked"] != 0 and not source["delivered"]["train"]:
            text = "it gave no training document: all were held out, duplicates, contaminated or served."
            yield BuildWarning("no-training", name, text)
        elif source["epochs"] > MANY_EPOCHS:
            yield BuildWarning("epochs", name, f"it is repeated {source['epochs']:.1f} times.")
        yield from _mostly_dropped(name, source)
    for name, split in manifest["splits"].items():
        if not split["tokens"] and not plan.splits_from:
            key = "validation" if name == "val" else name
            text = f"{name} is empty: its share of so few documents came to none. Give {key} a count of tokens, or 0."
            yield BuildWarning("empty-split", None, text)
    if not plan.smoke:  # whose budgets are too small to say anything of the recipe's
        yield from _validation(plan, manifest)
        for span in manifest["splits"]["train"]["spans"]:
            yield from _stage(span)
