"""Read a unit in slices that end where its parts do."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import IO, NamedTuple

import numpy as np

from tokenmill.inputs.stored import check_unchanged
from tokenmill.inputs.units import ARCHIVES, Unit
from tokenmill.parts.transforms import Transform, transformed
from tokenmill.sources.documents import Documents
from tokenmill.sources.formats.parquet import row_count
from tokenmill.sources.positions import Positions
from tokenmill.sources.rows import Reading

#: A part ends with the document that reaches either limit.
PART_TEXT_BYTES = 64 << 20
PART_DOCUMENTS = 1 << 20
#: A template may add thousands of tokens to each, which the limit on text does not see.
PART_CONVERSATIONS = 1 << 14
#: A sampled unit's parts also end at these stored bytes, so that a small budget reads little of it.
HEAD_PART_ENDS: tuple[int, ...] = (512 << 10, 4 << 20)


class PartEnd(NamedTuple):
    stored_end: int  # where the next part starts among the unit's stored bytes
    unit_bytes: int
    last: bool  # of its unit


class Slice(NamedTuple):
    part: int
    order: int  # among the part's batches that hold documents
    documents: Documents
    end: PartEnd | None = None  # in the last slice of a part


def unit_slices(unit: Unit, reading: Reading, transforms: Sequence[Transform]) -> Iterator[Slice]:
    """Cut at exact documents, so that parts do not depend on how a reader happens to batch."""
    positions, heads = Positions(unit, reading), HEAD_PART_ENDS if unit.sampled else ()
    part = order = size = count = stored = 0
    texts_before = bytes_before = 0  # in earlier parts
    for batch in transformed(unit, reading, transforms):
        most = PART_CONVERSATIONS if batch.conversations else PART_DOCUMENTS
        while True:
            fit = min(int(np.searchsorted(batch.offsets, PART_TEXT_BYTES - size)), most - count)
            if heads or fit <= len(batch):
                starts = positions.of(batch, texts_before + count, bytes_before + size)
            if heads and len(past_head := np.flatnonzero(starts[:fit] >= heads[0])):
                fit, end = int(past_head[0]), starts[past_head[0]]
            elif fit <= len(batch):
                end = starts[fit - 1]
            else:
                yield Slice(part, order, batch)
                order, size, count = order + bool(len(batch)), size + batch.text_bytes, count + len(batch)
                break
            check_unchanged(unit.stored_file(batch.files[max(fit - 1, 0)]))  # the reader checks only at a file's end
            head, batch = batch.split(fit)
            stored, heads = (
                max(int(min(end, positions.size or end)), stored),
                tuple(each for each in heads if each > end),
            )
            yield Slice(part, order, head, PartEnd(stored, positions.size, False))
            texts_before, bytes_before = texts_before + count + fit, bytes_before + size + head.text_bytes
            part, order, size, count = part + 1, 0, 0, 0
    yield Slice(part, order, Documents.none(), PartEnd(max(positions.size, stored), positions.size, True))


def stored_bytes_read(unit: Unit, newest: Documents, rows: int, opened: list[IO[bytes]]) -> int:
    """About how far into the unit's stored bytes a reader is after `rows`, having opened these files. 0 if unknown."""
    file = unit.files[0]
    if len(unit.files) > 1:
        return sum(each.size for each in unit.files[: newest.files[-1]]) if len(newest) else 0
    if opened:
        with suppress(ValueError):  # it has been read to its end, and closed
            return opened[0 if file.format in ARCHIVES else -1].tell() - unit.start
        return unit.size
    return file.size * rows // max(row_count(file), 1) if file.format == "parquet" else 0
