"""Read a unit in slices that end where its parts do.

A source's lanes advance by these bytes, so an estimate depends on the file alone, and never on how
far a reader has buffered.
"""

import io
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from typing import IO, NamedTuple

import numpy as np

from tokenmill.inputs.compression import content_pieces
from tokenmill.inputs.stored import check_unchanged, open_bytes
from tokenmill.inputs.units import ARCHIVES, Unit
from tokenmill.parts.transforms import Transform, transformed
from tokenmill.sources.documents import Documents
from tokenmill.sources.faults import blamed_on
from tokenmill.sources.formats.parquet import RowGroupExtent, row_count, row_groups_extent
from tokenmill.sources.reading import Reading

#: A part ends with the document that reaches either limit.
PART_TEXT_BYTES = 64 << 20
PART_DOCUMENTS = 1 << 18  # a worker holds their signatures twice, at 256 bytes each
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
    """Estimate how far into the unit's stored bytes a reader is after `rows`, or return 0 if that is unknown."""
    file = unit.files[0]
    if len(unit.files) > 1:
        return sum(each.size for each in unit.files[: newest.files[-1]]) if len(newest) else 0
    if opened:
        with suppress(ValueError):  # it has been read to its end, and closed
            return opened[0 if file.format in ARCHIVES else -1].tell() - unit.start
        return unit.size
    return file.size * rows // max(row_count(file), 1) if file.format == "parquet" else 0


PROBE_BYTES = 512 << 10
PROBE_CONTENT_BYTES = 64 << 20


class _Probe(NamedTuple):
    """What the first bytes of a file hold."""

    stored_bytes: int
    content_bytes: int
    lines: int  # or a crawl's records


class Positions:
    def __init__(self, unit: Unit, reading: Reading) -> None:
        self._unit, self._file, self._reading = unit, unit.files[0], reading

    @cached_property
    def _row_groups(self) -> RowGroupExtent | None:
        unit, file = self._unit, self._file
        if len(unit.files) > 1 or file.format != "parquet":
            return None
        with blamed_on(file, self._reading):
            return row_groups_extent(file, unit.start, unit.end, self._reading)

    @property
    def size(self) -> int:
        """Return the unit's stored bytes. A range of a Parquet file holds whole row groups, or none."""
        return self._unit.size if self._unit.end is None or not self._row_groups else self._row_groups.size

    @cached_property
    def _probe(self) -> _Probe:
        file = self._file
        if not file.size or file.format == "datasets":
            return _Probe(1, 1, 1)
        with blamed_on(file, self._reading), open_bytes(file, [(0, PROBE_BYTES)]) as stored:
            head = stored.read(PROBE_BYTES)
        content = lines = 0
        with suppress(EOFError, ValueError):  # the head ends in mid-stream, and damage is the reader's to report
            for piece in content_pieces(io.BytesIO(head), file.compression) if file.compression else [head]:
                content, lines = (
                    content + len(piece),
                    lines + piece.count(b"\r\n\r\nWARC/1." if file.format == "warc" else b"\n"),
                )
                if content > PROBE_CONTENT_BYTES:
                    break
        return _Probe(len(head), max(content, len(head), 1), lines + 1)

    def of(self, documents: Documents, texts_before: int, bytes_before: int) -> np.ndarray:
        """Return each document's position, given the unit's earlier documents and their text's size."""
        unit, places = self._unit, documents.places
        if len(unit.files) > 1:
            return np.cumsum([0, *(file.size for file in unit.files)])[documents.files]
        if self._file.format == "jsonl":
            return ~places - unit.start if unit.start else places * (self._probe.stored_bytes / self._probe.lines)
        if self._file.format == "warc":
            return places * (self._probe.stored_bytes / self._probe.lines)
        groups = self._row_groups or RowGroupExtent(0, self._probe.stored_bytes, self._probe.content_bytes)
        # Rows that gave no document are taken to be as long as those that did.
        kept = texts_before + np.arange(1, len(documents) + 1)
        rows = np.maximum(np.maximum(places - groups.first_row, documents.files) + 1, kept)
        return (bytes_before + documents.offsets[:-1]) * (rows / kept) * (groups.size / max(groups.text_bytes, 1))
