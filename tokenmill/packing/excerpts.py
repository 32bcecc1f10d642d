"""The start of a few of a layout's documents, as text, with their addresses."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any, cast

import numpy as np

from tokenmill.concurrency import in_parallel
from tokenmill.format.manifest import DroppedExample, Excerpt
from tokenmill.inputs.units import InputFile
from tokenmill.mixing.layout import Layout
from tokenmill.mixing.ledger import Ledger
from tokenmill.parts.cache import PartCache
from tokenmill.plan.plan import Plan
from tokenmill.sources.documents import EXAMPLE_CHARACTERS
from tokenmill.tokenizer.reference import decode_few

HEAD_TOKENS = 200


def excerpt(source: str, file: InputFile, place: int, text: str) -> Excerpt:
    row, byte = (place, None) if place >= 0 else (None, ~place)
    return Excerpt(source=source, file=file.name, row=row, byte=byte, text=text)


def cached_tokens(plan: Plan, layout: Layout, part: int, start: int, end: int) -> np.ndarray:
    width = np.dtype(plan.tokenizer.dtype).itemsize
    with suppress(OSError):  # pruned since it was packed
        data = PartCache(plan.cache).data(layout.parts[part].receipt.key).read(start * width, end * width)
        return np.frombuffer(data, plan.tokenizer.dtype, len(data) // width)
    return np.empty(0, plan.tokenizer.dtype)


def excerpts(plan: Plan, layout: Layout, documents: Sequence[Any], characters: int | None = None) -> list[Excerpt]:
    """Decode the start of each `DOCUMENT` record. A text that is cut ends in an ellipsis."""
    rows, skipped = [each.item() for each in documents], plan.tokenizer.specials - 1

    def head(row: tuple[int, ...]) -> list[int]:
        part, start, length, *_ = row
        return cached_tokens(plan, layout, part, start + skipped, start + min(length - 1, HEAD_TOKENS)).tolist()

    heads = in_parallel(head, rows, 1 if plan.cache.is_local else 16)
    found = []
    for (_, _, length, file, place, _), text in zip(
        rows, decode_few(plan.tokenizer, heads) if rows else (), strict=True
    ):
        is_cut = length - 1 > HEAD_TOKENS or text[:characters] != text
        found.append(excerpt(*layout.files[file], place, text[:characters] + "…" * is_cut))
    return found


def _unencoded(source: str, ledger: Ledger) -> dict[str, list[DroppedExample]]:
    """Return examples of the rows that were dropped before encoding."""
    return {
        reason: [cast(DroppedExample, excerpt(source, *row)) for row in rows]
        for reason, rows in ledger.examples.items()
    }


def dropped_examples(plan: Plan, layout: Layout) -> dict[str, dict[str, list[DroppedExample]]]:
    """Return examples of dropped documents by source, and then by reason."""
    dropped = [
        (name, reason, each)
        for name, ledger in layout.ledgers.items()
        for reason, examples in ledger.losses.examples.items()
        for each in examples
        if ledger.dropped[reason.partition(".")[0]]
    ]
    documents = [document for _, _, each in dropped for document in (each.document, each.match) if document is not None]
    texts = iter(excerpts(plan, layout, documents, EXAMPLE_CHARACTERS))
    found = {name: _unencoded(name, each) for name, each in layout.ledgers.items()}
    for name, reason, each in dropped:
        example = cast(DroppedExample, {**next(texts), "tokens": int(each.document["length"])})
        if each.value is not None:
            example["value"] = each.value
        if each.match is not None:
            example["match"] = next(texts)
        found[name].setdefault(reason, []).append(example)
    return found
