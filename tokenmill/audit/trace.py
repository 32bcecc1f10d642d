"""`tokenmill trace`: from a token, a window or a training step to the documents behind it."""

import os
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tokenmill.errors import TokenmillError
from tokenmill.format.codec import TextCodec
from tokenmill.format.files import open_build
from tokenmill.format.provenance import Provenance
from tokenmill.format.splits import SplitReader
from tokenmill.loader import Loader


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


def trace(
    build: str | os.PathLike[str],
    split: str = "train",
    *,
    token: int | None = None,
    window: int | None = None,
    step: int | None = None,
    batch_size: int | None = None,
    seq_len: int | None = None,
    **loader_options: Any,
) -> list[TracedDocument]:
    """The documents at one `token` position, in one `window`, or in the batch of one `step`, in order.

    All three count from 0. A step takes the run's `Loader` options: `order`, `seed`, `epochs`, `rank`,
    `world_size`, `source` and `drop_last`. Padding belongs to no document, so it is not listed.
    """
    asked = {name: n for name, n in (("token", token), ("window", window), ("step", step)) if n is not None}
    if len(asked) != 1:
        raise TokenmillError("trace needs exactly one of --token, --window and --step.")
    ((kind, number),) = asked.items()
    if not isinstance(number, int | np.integer) or number < 0:
        raise TokenmillError(f"the {kind} must be a whole number from 0, and it is {number!r}.")
    if step is None and (loader_options or batch_size is not None):
        option = next(iter(loader_options), "batch_size").replace("_", "-")
        raise TokenmillError(f"--{option} applies only to --step: a {kind} has one place in its split.")
    with open_build(build) as files:
        reader, packing = SplitReader(files, split), files.manifest["packing"]
        if kind == "token":
            return documents_at(reader, [_token(reader, int(number))])
        if seq_len is None and packing:
            seq_len = packing["row_tokens"]
        if kind == "window":
            return documents_at(reader, [_window(reader, int(number), seq_len)])
        return documents_at(reader, _step(reader, int(number), batch_size, seq_len, loader_options))


def _token(split: SplitReader, token: int) -> tuple[int, int]:
    if token >= (tokens := split.record["tokens"]):
        raise TokenmillError(f"there is no token {token}: {split.name} has {tokens:,}, counted from 0.")
    return token, token + 1


def _width(split: SplitReader, seq_len: int) -> int:
    """A window holds one token more than `seq_len`, for the last target. A packed row does not."""
    return seq_len + (not split.packed)


def _window(split: SplitReader, window: int, seq_len: int | None) -> tuple[int, int]:
    packing, tokens = split.build.manifest["packing"], split.record["tokens"]
    if seq_len is None or seq_len < 1:
        raise TokenmillError("--window needs the run's --seq-len, of at least 1.")
    if packing and seq_len != packing["row_tokens"]:
        raise TokenmillError(f"{split.name} is packed in rows, so --seq-len must be {packing['row_tokens']}.")
    if window >= (windows := len(range(0, tokens - 1, seq_len))):
        raise TokenmillError(f"there is no window {window}: {split.name} has {windows:,}, counted from 0.")
    return window * seq_len, min(window * seq_len + _width(split, seq_len), tokens)


def _step(
    split: SplitReader, step: int, batch_size: int | None, seq_len: int | None, options: dict[str, Any]
) -> list[tuple[int, int]]:
    if batch_size is None or seq_len is None:
        raise TokenmillError("--step needs the run's --batch-size (per rank) and --seq-len.")
    if options.get("rank") and options.get("world_size") is None:
        raise TokenmillError("--rank needs the run's --world-size.")
    # Left to itself, the loader would take its rank from the environment of whoever traces.
    options |= {name: value for name, value in (("rank", 0), ("world_size", 1)) if options.get(name) is None}
    with Loader(split.build.url, split.name, batch_size=batch_size, seq_len=seq_len, **options) as loader:
        starts = loader.window_starts(step).tolist()
    ends = {span["name"]: span["end"] for span in split.record["spans"]}
    end = split.record["tokens"] if options.get("source") is None else ends[options["source"]]
    return [(start, min(start + _width(split, seq_len), end)) for start in starts]


def documents_at(
    split: SplitReader, stretches: Sequence[tuple[int, int]], *, count_rows: bool = True
) -> list[TracedDocument]:
    """The documents in each stretch of token positions. Counting rows can mean reading an input."""
    hits = [
        (sequence, *piece)
        for sequence, stretch in enumerate(stretches)
        for piece in zip(*(column.tolist() for column in vars(split.pieces_at(*stretch)).values()), strict=True)
    ]
    origins = Provenance(split.build, split.name).origins([document for _, _, document, _, _ in hits])
    if count_rows:
        _count_rows(split, list(origins.values()))
    codec = TextCodec(split.build.read("tokenizer.json"))
    has_bos = split.build.manifest["special_ids"]["bos"] is not None
    spans = split.record["spans"]
    stored = dict(zip(origins, split.documents(list(origins)), strict=True))
    texts = {document: codec.decode(tokens[int(has_bos) : -1]) for document, tokens in stored.items()}
    found = []
    for sequence, position, document, start, length in hits:
        origin, tokens = origins[document], stored[document]
        span = spans[bisect_right(spans, position, key=lambda span: span["end"])]
        found.append(
            TracedDocument(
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
                text=texts[document],
                excerpt=codec.decode(tokens[start : start + length]),
                character=len(codec.decode(tokens[int(has_bos) : start])),
                note=origin.get("note"),
            )
        )
    return found


def _count_rows(split: SplitReader, origins: list[dict[str, Any]]) -> None:
    by_input = defaultdict(list)
    for origin in origins:
        if origin["row"] is None:
            by_input[origin["source"], origin["file"]].append(origin)
    for (source, file), uncounted in by_input.items():
        from tokenmill.audit.rows import InputRows  # it brings in the readers of inputs

        try:
            rows = InputRows(split.build.manifest, split.name).at(
                source, file, np.array([each["byte"] for each in uncounted])
            )
            updates = [{"row": row} for row in rows.tolist()]
        except TokenmillError as error:
            updates = [{"note": f"The row cannot be counted: {error}"}] * len(uncounted)
        for origin, update in zip(uncounted, updates, strict=True):
            origin.update(update)
