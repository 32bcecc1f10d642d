"""Traced documents, for the terminal and as JSON."""

import json
from collections.abc import Iterator
from dataclasses import asdict, fields, replace

from rich.console import Group, RenderableType

from tokenmill.audit import terminal as marks
from tokenmill.audit.terminal import indented, line, quotation, table
from tokenmill.audit.tracing.traced import TracedDocument
from tokenmill.format.text import clipped, place, plural

EXCERPT_CHARACTERS = 400
CONTEXT_CHARACTERS = 400
LISTED_WINDOWS = 40


def as_json(documents: list[TracedDocument], *, one_token: bool) -> str:
    """Return the documents as one JSON object, in ASCII, so that no control character reaches a terminal."""
    if not one_token:
        return json.dumps({"documents": [asdict(document) for document in documents]})
    nothing = dict.fromkeys(field.name for field in fields(TracedDocument))
    return json.dumps({**(asdict(documents[0]) if documents else nothing), "padding": not documents})


def legend(documents: list[TracedDocument]) -> list[RenderableType]:
    return [line(marks.LEGEND, "dim")] * any(document.stretches for document in documents)


def _traced(document: TracedDocument) -> list[marks.Stretch]:
    return [part for part in document.stretches or () if document.start <= part.start < document.end]


def quoted(document: TracedDocument, detail: str, text: str) -> Iterator[RenderableType]:
    """A document's origin, a line of detail, and its text."""
    yield line(f"{document.source}: {place(document.file, document.row, document.byte)}", "bold")
    stage = f"stage {document.stage}, " if document.stage is not None else ""
    build = f" of {document.build}" if document.build else ""
    if parts := _traced(document):
        trained = sum(part.end - part.start for part in parts if part.trained)
        one = document.end - document.start == 1
        detail += f", {'trained' if trained else 'not trained'}" if one else f", {trained:,} trained"
    yield line(f"{stage}document {document.document}{build}, {detail}", "dim")
    if document.note:
        yield line(document.note, "yellow")
    yield quotation(text, marked=bool(parts))


def quoted_whole(document: TracedDocument, full: bool = False) -> Iterator[RenderableType]:
    if document.stretches:
        text = marks.with_marks(document.stretches, brief=not full)
    else:
        text = document.text if full else clipped(document.text, EXCERPT_CHARACTERS)
    return quoted(document, f"{plural(document.length, 'token')} from position {document.position}", text)


def _around(document: TracedDocument) -> str:
    """The text on both sides of a token, which a mark stands before."""
    parts = document.stretches or [
        marks.Stretch(-1, 0, False, document.text[: document.character]),
        marks.Stretch(document.start, 0, False, document.text[document.character :]),
    ]
    before = _within([replace(p, text=p.text[::-1]) for p in reversed(parts) if p.start < document.start])
    token, *after = _within([part for part in parts if part.start >= document.start])
    shown = [*(replace(p, text=p.text[::-1]) for p in reversed(before)), replace(token, text="▶" + token.text), *after]
    return marks.with_marks(shown, brief=False) if document.stretches else "".join(part.text for part in shown)


def _within(parts: list[marks.Stretch]) -> list[marks.Stretch]:
    """The first of them, up to the context's characters."""
    room = CONTEXT_CHARACTERS
    for index, part in enumerate(parts):
        if len(part.text) > room:
            return [*parts[:index], replace(part, text=clipped(part.text, max(room, 1)))]
        room -= len(part.text)
    return parts


def _text(document: TracedDocument, one_token: bool, full: bool) -> str:
    if full:
        return marks.with_marks(document.stretches, brief=False) if document.stretches else document.text
    if one_token:
        return _around(document)
    if document.stretches:
        return marks.with_marks(_traced(document), brief=True)
    return clipped(document.excerpt, EXCERPT_CHARACTERS)


def _heading(document: TracedDocument) -> str:
    if document.step is None:
        return "" if document.window is None else f"── window {document.window}"
    skipped = ", which the run skips" * document.skipped
    return f"── step {document.step}{skipped}, sequence {document.sequence} of the batch"


def as_text(documents: list[TracedDocument], *, one_token: bool, full: bool) -> RenderableType:
    if not documents:
        return line("There is only padding here, which belongs to no document.")
    parts, heading = legend(documents), ""
    for document in documents:
        if _heading(document) != heading:
            parts.append(line(heading := _heading(document), "cyan"))
        if one_token:
            token = json.dumps(document.excerpt, ensure_ascii=False)
            detail = f"token {document.start} of its {document.length} is {token}"
        else:
            detail = (
                f"tokens {document.start} to {document.end} of its {document.length}, at position {document.position}"
            )
        parts += quoted(document, detail, _text(document, one_token, full))
    return Group(*parts)


def _as_ranges(steps: list[int]) -> str:
    """Spell steps as `--step` and `--skip-steps` take them."""
    firsts = [step for index, step in enumerate(steps) if not index or steps[index - 1] != step - 1]
    lasts = [step for step, later in zip(steps, [*steps[1:], None], strict=True) if later != step + 1]
    return ", ".join(str(a) if a == b else f"{a}-{b}" for a, b in zip(firsts, lasts, strict=True))


def with_steps(documents: list[TracedDocument], *, full: bool) -> RenderableType:
    """Whole documents, each with the steps that serve it."""
    parts = legend(documents)
    for document in documents:
        parts += quoted_whole(document, full)
        if document.steps and document.windows:
            headers = ["step", "rank", "sequence", "epoch", "window at"]
            shown = document.windows if full else document.windows[:LISTED_WINDOWS]
            rows = ([str(window[key]) for key in ("step", "rank", "row", "epoch", "start")] for window in shown)
            parts.append(line(f"Served at {plural(len(document.steps), 'step')}: {_as_ranges(document.steps)}"))
            parts.append(indented(table(headers, rows, numbers=headers)))
            more = len(document.windows) - len(shown)
            parts += [*[line(f"  and {plural(more, 'more window')}; --full lists them", "dim")] * bool(more), ""]
        elif document.steps is not None:
            parts.append(line("No step of this run serves it: its windows are skipped, or in no batch."))
    if documents[0].steps is None:
        parts.append(line("To list the steps that serve a document, add the run's --batch-size and --seq-len.", "dim"))
    return Group(*parts)
