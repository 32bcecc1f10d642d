"""Traced documents, for the terminal and as JSON."""

import json
from collections.abc import Iterator
from dataclasses import asdict, fields

from rich.console import Group, RenderableType
from rich.padding import Padding
from rich.text import Text

from tokenmill.audit.terminal import line
from tokenmill.audit.trace import TracedDocument
from tokenmill.format.text import clipped, place, printable

EXCERPT_CHARACTERS = 400
CONTEXT_CHARACTERS = 400


def as_json(documents: list[TracedDocument], *, one_token: bool) -> str:
    """One object, in ASCII, so that no control character reaches a terminal."""
    if not one_token:
        return json.dumps({"documents": [asdict(document) for document in documents]})
    nothing = dict.fromkeys(field.name for field in fields(TracedDocument))
    return json.dumps({**(asdict(documents[0]) if documents else nothing), "padding": not documents})


def quoted(document: TracedDocument, detail: str, text: str) -> Iterator[RenderableType]:
    """A document's origin, a line of detail, and text behind a margin that the text cannot leave."""
    yield line(f"{document.source}: {place(document.file, document.row, document.byte)}", "bold")
    stage = f"stage {document.stage}, " if document.stage is not None else ""
    yield line(f"{stage}document {document.document}, {detail}", "dim")
    if document.note:
        yield line(document.note, "yellow")
    yield Padding(Text(printable(text)), (0, 0, 1, 4), expand=False)


def _around(document: TracedDocument) -> str:
    """The text on both sides of a token, which a mark stands before."""
    before, after = document.text[: document.character], document.text[document.character :]
    return clipped(before[::-1], CONTEXT_CHARACTERS)[::-1] + "▶" + clipped(after, CONTEXT_CHARACTERS)


def as_text(documents: list[TracedDocument], *, one_token: bool, full: bool) -> RenderableType:
    if not documents:
        return line("There is only padding here, which belongs to no document.")
    parts: list[RenderableType] = []
    sequence = None if documents[-1].sequence else 0
    for document in documents:
        if document.sequence != sequence:
            sequence = document.sequence
            parts.append(line(f"── sequence {sequence} of the batch", "cyan"))
        if one_token:
            token = json.dumps(document.excerpt, ensure_ascii=False)
            detail = f"token {document.start} of its {document.length} is {token}"
            text = _around(document)
        else:
            detail = (
                f"tokens {document.start} to {document.end} of its {document.length}, at position {document.position}"
            )
            text = clipped(document.excerpt, EXCERPT_CHARACTERS)
        parts += quoted(document, detail, document.text if full else text)
    return Group(*parts)
