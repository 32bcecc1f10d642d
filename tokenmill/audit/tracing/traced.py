"""The documents at given token positions, decoded and with their origin."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import numpy as np

from tokenmill.audit import terminal as marks
from tokenmill.audit.terminal import advance, working
from tokenmill.errors import TokenmillError
from tokenmill.format.codec import TextCodec
from tokenmill.format.provenance import Provenance
from tokenmill.format.splits import SplitReader
from tokenmill.storage.pinned.folder import Array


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
    stretches: list[marks.Stretch] | None = None  # in a split with masks: the whole document, cut also at both ends
    window: int | None = None  # this and `step`: the one that was asked for
    step: int | None = None
    skipped: bool = False  # the run skips that step
    build: str | None = None  # in a blend
    steps: list[int] | None = None  # for a document that was asked for with a run's options: those that serve it
    windows: list[dict[str, int]] | None = None  # and in them, each window's step, rank, row, start and epoch


def documents_at(
    split: SplitReader, stretches: Sequence[tuple[int, int]], *, count_rows: bool = True
) -> list[TracedDocument]:
    """The documents in each stretch of token positions, whose index is their `sequence`.

    Counting rows can mean reading an input.
    """
    hits = [
        (sequence, *piece)
        for sequence, stretch in enumerate(stretches)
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
    origins = Provenance(split.build, split.name).origins(list(by_document))
    if count_rows:
        _count_rows(split, list(origins.values()))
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
            stretches = None if mask is None else marks.stretches(tokens, mask, decode, cuts)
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
                    stretches=stretches,
                )
            advance(1)
    return [found[index] for index in range(len(hits))]


def _characters(tokens: Array, bos: int, starts: list[int], decode: marks.Decode) -> dict[int, int]:
    """The characters of text before each start, in one pass however many windows a long document fills."""
    if (last := max(starts)) <= bos:
        return {}
    parts = marks.stretches(tokens[bos:last], np.zeros(last - bos, bool), decode, (max(s - bos, 0) for s in starts))
    return dict(zip((bos + part.end for part in parts), accumulate(len(part.text) for part in parts), strict=True))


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
