"""Find what is doubtful about the rows that a build read, and about what it delivered."""

import json
from collections.abc import Iterator, Mapping

from tokenmill.filters import BEFORE_ENCODING
from tokenmill.format.manifest import Manifest, NoteRecord, SourceRecord, Span
from tokenmill.format.text import percent
from tokenmill.plan.plan import Plan
from tokenmill.plan.warnings import BuildWarning
from tokenmill.recipe.model import Source

#: By kind of note: its code, the share of what was read that it must reach, and what to say. Any
#: large corpus has a few of everything.
_FINDINGS = {
    "other_key": ("empty-rows", 0.01, "{some} rows have their text under {detail}. {first} List that key in text too."),
    "no_text": ("empty-rows", 0.25, "{some} rows are empty. {first} Check that the recipe names the right column."),
    "empty_column": (
        "empty-column",
        0.05,
        "{some} rows have nothing in {detail}, one of its text columns. {first} A where can drop them.",
    ),
    "spelled_special": (
        "special-tokens",
        0.01,
        "{some} rows spell a special token, such as {detail}. {first} Set special_tokens: parse to make it the "
        "token, or special_tokens: text to keep it as text. In text files, separator can cut at it.",
    ),
    "spelled_separator": (
        "one-document",
        0,
        "a text file would be one document, with {detail} spelled out in it. {first} Set separator: {detail}.",
    ),
    "uncut": (
        "one-document",
        0,
        "the separator {detail} never occurs in a large text file. {first} Set separator to what lies between "
        "its documents.",
    ),
    "unknown_token": (
        "unknown-tokens",
        0.01,
        "{some} tokens ({share}) are the unknown token. {first} Take a tokenizer that knows this text.",
    ),
    "lost_text": (
        "lost-text",
        0.001,
        "about {share} of its text is lost, since the tokenizer has no token for some characters, such as "
        "{detail}. {first} Take a tokenizer that knows them.",
    ),
    "lost_indent": (
        "lost-text",
        0.05,
        "{some} rows have indented lines, and the tokenizer erases line breaks and indents. {first} Take a "
        "tokenizer that keeps white space.",
    ),
    "unread_column": (
        "unread-column",
        0,
        "{some} rows have {detail} beside their messages, which the template cannot be given. {first} Move it "
        "into the messages.",
    ),
}
_NEWS = ("no_text", "empty_column")
#: Fewer rows than this are no pattern, unless they are a quarter of all.
FEW_ROWS = 5
#: Where most rows spell a special token, and at least this many, the text was rendered elsewhere.
MANY_ROWS = 20
_OF_TEXT = ("unknown_token", "lost_text")


def _stands_out(kind: str, note: NoteRecord) -> bool:
    share = _FINDINGS[kind][1]
    several = note["count"] >= min(FEW_ROWS, note["of"] / 4) or kind in _OF_TEXT or not share
    return several and note["count"] >= share * note["of"]


def of_rows(name: str, given: Source, notes: Mapping[str, NoteRecord]) -> Iterator[BuildWarning]:
    kinds = [kind for kind, note in notes.items() if kind in _FINDINGS and _stands_out(kind, note)]
    explained = {
        "no_text": "other_key" in kinds or given.separator,  # blank lines between separators are usual
        "spelled_special": given.special_tokens or "spelled_separator" in kinds,
        "spelled_separator": given.special_tokens,
    }
    for kind in kinds:
        if not explained.get(kind):
            (code, _, text), note = _FINDINGS[kind], notes[kind]
            said = text.format(
                some=f"{note['count']:,} of {note['of']:,}",
                share=percent(note["count"], note["of"]),
                detail=json.dumps(note["detail"], ensure_ascii=False),
                first=f"The first: {note['example']}.",
            )
            is_news = kind in _NEWS or (kind == "spelled_special" and note["count"] < max(note["of"] / 2, MANY_ROWS))
            yield BuildWarning(code, name, said, stops=not is_news)


MANY_EPOCHS = 4
#: How far a source's share of a stage may lie from what was asked.
SHARE_TOLERANCE = 0.03
#: A rule that drops this share of a source, and at least this many rows, is probably set wrongly.
MOST_ROWS = 0.9
FEW_DROPS = 9
_BEFORE_ENCODING = (*BEFORE_ENCODING, "empty")
_EXPECTED = (
    "unused",
    "served",
    "low_score",
    "bad_row",
    "empty",
)  # the last two have a limit and a warning of their own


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
    """Warn of a reason that drops most of a source's rows.

    A row that lies beyond the budget has met only the rules that come before encoding.
    """
    dropped = source["dropped"]
    judged = source["rows_read"] - sum(dropped.get(reason, 0) for reason in (*_BEFORE_ENCODING, "unused"))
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
