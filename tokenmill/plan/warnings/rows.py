"""Findings on what a source's rows held."""

import json
from collections.abc import Iterator, Mapping

from tokenmill.format.manifest import NoteRecord
from tokenmill.format.text import percent
from tokenmill.plan.warnings.warning import BuildWarning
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
