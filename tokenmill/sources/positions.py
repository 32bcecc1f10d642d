"""Estimate where a document lies among its unit's stored bytes.

A source's lanes advance by these bytes, so an estimate depends on the file alone, and never on how
far a reader has buffered.
"""

import io
from contextlib import suppress
from functools import cached_property
from typing import NamedTuple

import numpy as np

from tokenmill.inputs.compression import content_pieces
from tokenmill.inputs.stored import open_bytes
from tokenmill.inputs.units import Unit
from tokenmill.sources.documents import Documents
from tokenmill.sources.faults import blamed_on
from tokenmill.sources.formats.parquet import Extent, row_groups_extent
from tokenmill.sources.rows import Reading

PROBE_BYTES = 512 << 10
PROBE_CONTENT_BYTES = 64 << 20


class _Probe(NamedTuple):
    """What the first bytes of a file hold."""

    stored_bytes: int
    content_bytes: int
    lines: int


class Positions:
    def __init__(self, unit: Unit, reading: Reading) -> None:
        self._unit, self._file, self._reading = unit, unit.files[0], reading

    @cached_property
    def _row_groups(self) -> Extent | None:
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
                content, lines = content + len(piece), lines + piece.count(b"\n")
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
        groups = self._row_groups or Extent(0, self._probe.stored_bytes, self._probe.content_bytes)
        # Rows that gave no document are taken to be as long as those that did.
        kept = texts_before + np.arange(1, len(documents) + 1)
        rows = np.maximum(np.maximum(places - groups.first_row, documents.files) + 1, kept)
        return (bytes_before + documents.offsets[:-1]) * (rows / kept) * (groups.size / max(groups.text_bytes, 1))
