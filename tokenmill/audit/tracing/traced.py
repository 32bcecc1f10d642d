"""Look up the documents that `trace` found, and show them as text or JSON."""

import json
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, fields, replace
from itertools import accumulate
from typing import Any

import numpy as np
from rich.console import Group, RenderableType

from tokenmill.audit.terminal import (
    LEGEND,
    Decode,
    Stretch,
    advance,
    indented,
    line,
    quotation,
    stretches,
    table,
    with_marks,
    working,
)
from tokenmill.errors import TokenmillError
from tokenmill.format.codec import TextCodec
from tokenmill.format.provenance import Provenance
from tokenmill.format.splits import SplitReader
from tokenmill.format.text import clipped, place, plural
from tokenmill.storage.pinned import Array


@dataclass(frozen=True)
class TracedDocument:
    """A document, and which of its tokens were at the traced positions."""

    source: str
    file: str
    row: int | None  # from 0; None only if `note` says why
    byte: int | None  # where the line starts, for a JSONL file that was read in ranges
    document: int  # its number in the split
    stage: str | None  # None outside train
    sequence: int  # the row of the batch; 0 for a token or a window
    position: int  # in the split, of the document's token `start`
    start: int  # tokens `start` to `end` of the document were there, counting its BOS and EOS
    end: int
    length: int
    text: str  # the whole document, decoded, without BOS and EOS
    excerpt: str  # tokens `start` to `end`, decoded
    character: int  # where the excerpt starts in `text`, give or take a character that two tokens share
    note: str | None
    url: str | None = None  # of a crawl's page
    stretches: list[Stretch] | None = None  # in a split with masks: the whole document, cut also at both ends
    window: int | None = None  # this and `step`: the one that was asked for
    step: int | None = None
    skipped: bool = False  # the run skips that step
    build: str | None = None  # in a blend
    steps: list[int] | None = None  # for a document that was asked for with a run's options: those that serve it
    windows: list[dict[str, int]] | None = None  # and in them, each window's step, rank, row, start and epoch


def documents_at(
    split: SplitReader, spans: Sequence[tuple[int, int]], *, count_rows: bool = True
) -> list[TracedDocument]:
    """Find the documents in each stretch of token positions, whose index is their `sequence`.

    Counting rows can mean reading an input.
    """
    hits = [
        (sequence, *piece)
        for sequence, stretch in enumerate(spans)
        for piece in zip(*(column.tolist() for column in vars(split.pieces_at(*stretch)).values()), strict=True)
    ]
    return _traced(split, hits, count_rows)


def whole_documents(split: SplitReader, documents: list[int], *, count_rows: bool = True) -> list[TracedDocument]:
    places = zip(split.positions(documents), documents, split.lengths(np.array(documents, np.int64)), strict=True)
    return _traced(split, [(0, position, number, 0, int(length)) for position, number, length in places], count_rows)


def _traced(split: SplitReader, hits: list[tuple[int, ...]], count_rows: bool) -> list[TracedDocument]:
    """Look up the documents that were hit.

    Each hit is a sequence, a position, a document, and the start and length of its piece.
    """
    if not hits:
        return []
    by_document = defaultdict(list)
    for index, (_, _, document, _, _) in enumerate(hits):
        by_document[document].append(index)
    origins = addresses_of(split, list(by_document), count_rows)
    codec, spans = TextCodec(split.build.read("tokenizer.json")), split.record["spans"]
    bos = int(split.build.manifest["special_ids"]["bos"] is not None)
    masks: Sequence[Array | None] = (
        split.documents(list(origins), split.masks) if split.masks else [None] * len(origins)
    )

    def decode(lists: list[list[int]]) -> list[str]:
        return list(map(codec.decode, lists))

    found = {}
    with working("decoding", len(origins)):
        for (document, origin), tokens, mask in zip(
            origins.items(), split.documents(list(origins)), masks, strict=True
        ):
            own = {index: hits[index] for index in by_document[document]}
            cuts = [edge for *_, start, length in own.values() for edge in (start, start + length)]
            marked = None if mask is None else stretches(tokens, mask, decode, cuts)
            text, characters = codec.decode(tokens[bos:-1]), _characters(tokens, bos, cuts[::2], decode)
            for index, (sequence, position, _, start, length) in own.items():
                span = spans[bisect_right(spans, position, key=lambda span: span["end"])]
                found[index] = TracedDocument(
                    source=origin["source"],
                    file=origin["file"],
                    row=origin["row"],
                    byte=origin["byte"],
                    document=document,
                    stage=span["name"] if split.name == "train" else None,
                    sequence=sequence,
                    position=position,
                    start=start,
                    end=start + length,
                    length=len(tokens),
                    text=text,
                    excerpt=codec.decode(tokens[start : start + length]),
                    character=characters.get(start, 0),
                    note=origin.get("note"),
                    url=origin.get("url") or None,
                    stretches=marked,
                )
            advance(1)
    return [found[index] for index in range(len(hits))]


def _characters(tokens: Array, bos: int, starts: list[int], decode: Decode) -> dict[int, int]:
    """Count the characters of text before each start, in one pass however many windows a long document fills."""
    if (last := max(starts)) <= bos:
        return {}
    parts = stretches(tokens[bos:last], np.zeros(last - bos, bool), decode, (max(s - bos, 0) for s in starts))
    return dict(zip((bos + part.end for part in parts), accumulate(len(part.text) for part in parts), strict=True))


def addresses_of(split: SplitReader, documents: list[int], count_rows: bool = True) -> dict[int, dict[str, Any]]:
    """Return each document's source, file, row and byte, and its URL if it has one."""
    origins = Provenance(split.build, split.name).origins(documents)
    if count_rows:
        _count_rows(split, list(origins.values()))
    return origins


def _count_rows(split: SplitReader, origins: list[dict[str, Any]]) -> None:
    by_input = defaultdict(list)
    for origin in origins:
        if origin["row"] is None:
            by_input[origin["source"], origin["file"]].append(origin)
    for (source, file), uncounted in by_input.items():
        from tokenmill.audit.rows import InputRows  # it brings in the readers of inputs

        try:
            starts = np.array([each["byte"] for each in uncounted])
            rows = InputRows(split.build.manifest, split.name).at(source, file, starts)
            updates = [{"row": row} for row in rows.tolist()]
        except TokenmillError as error:
            updates = [{"note": f"The row cannot be counted: {error}"}] * len(uncounted)
        for origin, update in zip(uncounted, updates, strict=True):
            origin.update(update)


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
    return [line(LEGEND, "dim")] * any(document.stretches for document in documents)


def _shown_document(document: TracedDocument) -> list[Stretch]:
    return [part for part in document.stretches or () if document.start <= part.start < document.end]


def quoted(document: TracedDocument, detail: str, text: str) -> Iterator[RenderableType]:
    """Yield a document's origin, a line of detail, and its text."""
    yield line(f"{document.source}: {place(document.file, document.row, document.byte)}", "bold")
    if document.url:
        yield line(document.url, "cyan")
    stage = f"stage {document.stage}, " if document.stage is not None else ""
    build = f" of {document.build}" if document.build else ""
    if parts := _shown_document(document):
        trained = sum(part.end - part.start for part in parts if part.trained)
        one = document.end - document.start == 1
        detail += f", {'trained' if trained else 'not trained'}" if one else f", {trained:,} trained"
    yield line(f"{stage}document {document.document}{build}, {detail}", "dim")
    if document.note:
        yield line(document.note, "yellow")
    yield quotation(text, marked=bool(parts))


def quoted_whole(document: TracedDocument, full: bool = False) -> Iterator[RenderableType]:
    if document.stretches:
        text = with_marks(document.stretches, brief=not full)
    else:
        text = document.text if full else clipped(document.text, EXCERPT_CHARACTERS)
    return quoted(document, f"{plural(document.length, 'token')} from position {document.position}", text)


def _around(document: TracedDocument) -> str:
    """Return the text on both sides of a token, which a mark stands before."""
    parts = document.stretches or [
        Stretch(-1, 0, False, document.text[: document.character]),
        Stretch(document.start, 0, False, document.text[document.character :]),
    ]
    before = _within([replace(p, text=p.text[::-1]) for p in reversed(parts) if p.start < document.start])
    token, *after = _within([part for part in parts if part.start >= document.start])
    shown = [*(replace(p, text=p.text[::-1]) for p in reversed(before)), replace(token, text="▶" + token.text), *after]
    return with_marks(shown, brief=False) if document.stretches else "".join(part.text for part in shown)


def _within(parts: list[Stretch]) -> list[Stretch]:
    """Keep the first stretches, up to `CONTEXT_CHARACTERS` in all."""
    room = CONTEXT_CHARACTERS
    for index, part in enumerate(parts):
        if len(part.text) > room:
            return [*parts[:index], replace(part, text=clipped(part.text, max(room, 1)))]
        room -= len(part.text)
    return parts


def _text(document: TracedDocument, one_token: bool, full: bool) -> str:
    if full:
        return with_marks(document.stretches, brief=False) if document.stretches else document.text
    if one_token:
        return _around(document)
    if document.stretches:
        return with_marks(_shown_document(document), brief=True)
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


def as_ranges(steps: list[int]) -> str:
    """Spell steps as `--step` and `--skip-steps` take them."""
    firsts = [step for index, step in enumerate(steps) if not index or steps[index - 1] != step - 1]
    lasts = [step for step, later in zip(steps, [*steps[1:], None], strict=True) if later != step + 1]
    return ", ".join(str(a) if a == b else f"{a}-{b}" for a, b in zip(firsts, lasts, strict=True))


def with_steps(documents: list[TracedDocument], *, full: bool) -> RenderableType:
    """Show whole documents, each with the steps that serve it."""
    parts = legend(documents)
    for document in documents:
        parts += quoted_whole(document, full)
        if document.steps and document.windows:
            headers = ["step", "rank", "sequence", "epoch", "window at"]
            shown = document.windows if full else document.windows[:LISTED_WINDOWS]
            rows = ([str(window[key]) for key in ("step", "rank", "row", "epoch", "start")] for window in shown)
            parts.append(line(f"Served at {plural(len(document.steps), 'step')}: {as_ranges(document.steps)}"))
            parts.append(indented(table(headers, rows, numbers=headers)))
            more = len(document.windows) - len(shown)
            parts += [*[line(f"  and {plural(more, 'more window')}; --full lists them", "dim")] * bool(more), ""]
        elif document.steps is not None:
            parts.append(line("No step of this run serves it: its windows are skipped, or in no batch."))
    if documents[0].steps is None:
        parts.append(line("To list the steps that serve a document, add the run's --batch-size and --seq-len.", "dim"))
    return Group(*parts)
