"""Warnings on what a source's rows held."""

import json
from collections.abc import Iterator

from tokenmill.format.manifest import Manifest, NoteRecord
from tokenmill.format.text import percent
from tokenmill.plan.plan import Plan
from tokenmill.plan.warnings.warning import Surprise, accepting
from tokenmill.recipe.model import Source

#: Any large corpus has a few of everything, so each kind must reach its share of what was read.
SHARES = {
    "other_key": 0.01,
    "no_text": 0.25,
    "repeated_header": 0.0,
    "empty_column": 0.05,
    "white_space": 0.05,
    "spelled_special": 0.01,
    "unknown_token": 0.01,
    "lost_text": 0.001,
    "unread_column": 0.0,
}
_AT_ANY_COUNT = ("repeated_header", "unknown_token", "lost_text", "unread_column")
#: Fewer rows than this are no pattern, unless they are a quarter of all.
FEW_ROWS = 5


def _stands_out(kind: str, note: NoteRecord) -> bool:
    several = note["count"] >= min(FEW_ROWS, note["of"] / 4) or kind in _AT_ANY_COUNT
    return several and note["count"] >= SHARES[kind] * note["of"]


def _surprise(kind: str, note: NoteRecord, name: str, given: Source) -> Surprise | None:
    detail, share = json.dumps(note["detail"], ensure_ascii=False), percent(note["count"], note["of"])
    some, first = f'source "{name}": {note["count"]:,} of {note["of"]:,}', f"The first: {note['example']}."
    match kind:
        case "other_key":
            text = f"{some} rows were empty, and had their text under {detail}. {first}"
            return accepting("empty-rows", name, f"{text} To read that key too, list it in text.")
        case "no_text" if not given.separator:  # blank lines between separators are no surprise
            key = "messages" if given.messages else "prompt" if given.prompt else "text"
            text = f"{some} rows were empty. {first} Check that {key} names the right column."
            return accepting("empty-rows", name, text)
        case "unread_column":
            text = f"{some} rows have {detail} beside their messages, and it is not read. {first}"
            return accepting("unread-column", name, f"{text} Move it into the messages.")
        case "repeated_header":
            text = f"{some} rows repeat the header. {first} To drop them, set where: {detail}."
            return Surprise("repeated-header", name, text)
        case "empty_column":
            text = f"{some} rows have nothing in {detail}, one of its text columns. {first} A where can drop them."
            return accepting("empty-column", name, text)
        case "white_space":
            return accepting("white-space", name, f"{some} rows are documents of white space alone. {first}")
        case "spelled_special" if given.special_tokens is None:
            return Surprise(
                "special-tokens",
                name,
                f"{some} rows spell a special token, such as {detail}, and it stays text. {first} Set special_tokens: "
                "parse to make it the token, or special_tokens: text to keep it. "
                "In text files, separator can cut at it.",
            )
        case "unknown_token":
            text = f"{some} tokens ({share}) are the unknown token. {first} Another tokenizer may know this text."
            return accepting("unknown-tokens", name, text)
        case "lost_text":
            return accepting(
                "lost-text",
                name,
                f'source "{name}": about {share} of its text is lost, since the tokenizer has no token for some '
                f"characters, such as {detail}, and no unknown token. {first} Another tokenizer may know them.",
            )
    return None


def of_rows(plan: Plan, manifest: Manifest) -> Iterator[Surprise]:
    for name, source in manifest["sources"].items():
        notes = {kind: note for kind, note in source["notes"].items() if kind in SHARES and _stands_out(kind, note)}
        for kind, note in notes.items():
            explained = kind == "no_text" and "other_key" in notes
            if not explained and (surprise := _surprise(kind, note, name, plan.recipe.sources[name])):
                yield surprise
