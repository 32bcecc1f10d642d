"""Read a unit in slices that end where its parts do."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import IO, NamedTuple

import numpy as np

from tokenmill.parts.transforms.apply import Transform, transformed
from tokenmill.sources.documents import Documents
from tokenmill.sources.formats.parquet import row_count
from tokenmill.sources.kinds import ARCHIVES
from tokenmill.sources.origins.stored import check_unchanged
from tokenmill.sources.rows import Reading
from tokenmill.sources.units import Unit

#: A part ends with the document that reaches either limit.
PART_TEXT_BYTES = 64 << 20
PART_DOCUMENTS = 1 << 20
#: A template may add thousands of tokens to each, which the limit on text does not see.
PART_CONVERSATIONS = 1 << 14


class Slice(NamedTuple):
    part: int
    order: int  # among the part's batches that hold documents
    documents: Documents
    ends_part: bool
    ends_unit: bool = False


def unit_slices(unit: Unit, reading: Reading, transforms: Sequence[Transform]) -> Iterator[Slice]:
    """Cut at exact documents, so that parts do not depend on how a reader happens to batch."""
    part = order = size = count = 0
    for batch in transformed(unit, reading, transforms):
        most = PART_CONVERSATIONS if batch.conversations else PART_DOCUMENTS
        while True:
            fit = min(int(np.searchsorted(batch.offsets, PART_TEXT_BYTES - size)), most - count)
            if fit > len(batch):
                yield Slice(part, order, batch, False)
                order, size, count = order + bool(len(batch)), size + batch.text_bytes, count + len(batch)
                break
            head, batch = batch.split(fit)
            check_unchanged(unit.stored_file(head.files[-1]))  # the reader checks only at a file's end
            yield Slice(part, order, head, True)
            part, order, size, count = part + 1, 0, 0, 0
    yield Slice(part, order, Documents.none(), True, True)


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
