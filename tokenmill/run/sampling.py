"""Columns for some of a source's documents: from its cached parts, or else from the heads of some of its files."""

from collections import Counter
from collections.abc import Generator, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import partial
from math import ceil
from typing import IO, NamedTuple, TypeVar

import numpy as np

from tokenmill.audit.terminal import marked
from tokenmill.concurrency import in_parallel
from tokenmill.filters import columns_for
from tokenmill.filters.dedup import SignatureColumn
from tokenmill.filters.language import LanguageColumn
from tokenmill.filters.quality import SignalsColumn
from tokenmill.filters.score import ScoreColumn
from tokenmill.inputs.files import OPENED
from tokenmill.inputs.units import InputFile, Unit
from tokenmill.parts.cache import DamagedPart, PartCache
from tokenmill.parts.columns import Column, NamedColumns, cached_columns, reading_for, text_hashes
from tokenmill.parts.encoders import Tokens, encoder_of
from tokenmill.parts.job import Part
from tokenmill.parts.slices import stored_bytes_read
from tokenmill.parts.transforms import naming_rows, transformed, transforms_for
from tokenmill.plan.plan import Plan
from tokenmill.sources.documents import Documents
from tokenmill.sources.rows import Reading
from tokenmill.storage.location import Location
from tokenmill.tokenizer.reference import Reference, decode_few
from tokenmill.tokenizer.utf8 import text_buffer

#: Text and rows read from one file, and the stored bytes sampled from one source, on disk and over a network.
FILE_TEXT_BYTES = 64 << 20
FILE_ROWS = 4 << 20
CRAWL_ROWS = 200
LOCAL_SAMPLE = 128 << 20
REMOTE_SAMPLE = 32 << 20
#: A source whose text must be transformed or measured is sampled so many times less.
COSTLY = 8
SAMPLE_FILES = 200
SAMPLE_PARTS = 16
#: Of each batch of plain text, this many stretches are encoded.
STRETCHES = 8
STRETCH_BYTES = 1024

#: The reasons under which a dropped row's own text is counted.
_WITH_TEXT = ("where", "map", "no_reply", "empty", "repeated_header")
_Item = TypeVar("_Item")


class DocumentSample(NamedTuple):
    """A sample of documents. Those of plain files have estimated lengths."""

    columns: NamedColumns
    unencoded: Counter[str]  # the tokens that rows dropped before encoding would have had, by reason
    weight: float  # how many times as much the whole source holds


def _spread(items: Sequence[_Item], count: int) -> list[_Item]:
    count = min(count, len(items))
    return [items[(2 * index + 1) * len(items) // (2 * count)] for index in range(count)]


def _unencoded(dropped_bytes: Mapping[str, int], tokens: float, text_bytes: int) -> Counter[str]:
    sizes = {reason: size for reason, size in dropped_bytes.items() if reason in _WITH_TEXT}
    return Counter({reason: round(size * tokens / max(text_bytes, 1)) for reason, size in sizes.items()})


@dataclass(frozen=True)
class Sampler:
    plan: Plan
    source: str
    reference: Reference

    @property
    def columns(self) -> list[Column]:
        of_text = LanguageColumn | SignalsColumn | SignatureColumn | ScoreColumn
        return [each for each in columns_for(self.plan, self.source) if isinstance(each, of_text)]

    def _read(self, unit: Unit) -> closing[Generator[Documents, None, None]]:
        reading = reading_for(Reading.of(self.plan.recipe.sources[self.source]), self.columns)
        return closing(transformed(unit, reading, transforms_for(self.plan, self.source)))

    def _encode(self, batch: Documents) -> Tokens:
        return encoder_of(self.plan, self.source).encode(batch, self.plan.tokenizer, False, False)

    def _lengths(self, batch: Documents) -> np.ndarray:
        if batch.conversations or self.plan.recipe.sources[self.source].shape:
            return self._encode(batch).batch.lengths
        data, offsets = text_buffer(batch.texts)
        starts = range(0, len(data), max(len(data) // STRETCHES, STRETCH_BYTES))
        texts = [data[start : start + STRETCH_BYTES].tobytes().decode(errors="ignore") for start in starts]
        rate = len(self.reference.encode(texts).tokens) / max(sum(len(text.encode()) for text in texts), 1)
        return np.diff(offsets) * rate + self.plan.tokenizer.specials

    def _measured(self, batch: Documents) -> dict[str, np.ndarray]:
        columns = {each.name: each.values(batch) for each in self.columns} | {"length": self._lengths(batch)}
        if self.plan.recipe.dedup:
            columns["hash"] = text_hashes(batch.texts)
        return columns

    def _head(self, file: InputFile, fraction: int) -> DocumentSample | None:
        """Weighted to stand for its file."""
        unit, batches, dropped, text_bytes, rows, stored = Unit((file,)), [], Counter[str](), 0, 0, file.size
        extracts = self.plan.extracts(self.source)
        opened: list[IO[bytes]] = []
        OPENED.set(opened)
        with self._read(unit) as read:
            for batch in read:
                with naming_rows(batch, unit):
                    batches += [self._measured(batch)] if len(batch) else []
                dropped += Counter() if extracts else batch.tally.dropped_bytes  # HTML says little of its text
                text_bytes, rows = text_bytes + batch.text_bytes, rows + len(batch) + batch.tally.dropped.total()
                if text_bytes >= FILE_TEXT_BYTES // fraction or rows >= (
                    CRAWL_ROWS if extracts else FILE_ROWS // fraction
                ):
                    stored = stored_bytes_read(unit, batch, rows, opened)
                    break
        if not batches:
            return None
        columns = {name: np.concatenate([each[name] for each in batches]) for name in batches[0]}
        return DocumentSample(
            columns, _unencoded(dropped, columns["length"].sum(), text_bytes), file.size / max(stored, 1)
        )

    def of_files(self, files: Sequence[InputFile]) -> list[DocumentSample]:
        """Sample from files spread evenly over the source."""
        local = Location(files[0].url).is_local
        given = self.plan.recipe.sources[self.source]
        fraction = COSTLY if self.columns or given.transforms or self.plan.extracts(self.source) else 1
        stored = sum(file.size for file in files)
        typical = min(stored / len(files), FILE_TEXT_BYTES / fraction / 3) + 1
        chosen = _spread(
            files, min(ceil((LOCAL_SAMPLE if local else REMOTE_SAMPLE) / fraction / typical), SAMPLE_FILES)
        )
        heads = in_parallel(partial(self._head, fraction=fraction if local else 4 * fraction), chosen, 4)
        scale = stored / max(sum(file.size for file in chosen), 1)
        return [each._replace(weight=each.weight * scale) for each in heads if each]

    def of_parts(self, parts: Sequence[Part]) -> list[DocumentSample] | None:
        """Sample from all the parts of a source, or return None if they lack a column."""
        chosen, drawn = _spread(parts, SAMPLE_PARTS), []
        weight = sum(part.receipt.tokens for part in parts) / max(sum(part.receipt.tokens for part in chosen), 1)
        with suppress(DamagedPart):
            for receipt, notes, *_ in chosen:
                columns = cached_columns(PartCache(self.plan.cache), receipt, self.columns)
                if any(each.name not in columns for each in self.columns):
                    return None
                drawn.append(
                    DocumentSample(columns, _unencoded(notes.dropped_bytes, receipt.tokens, receipt.text_bytes), weight)
                )
            return drawn
        return None

    def conversation(self) -> str | None:
        """The first, with its trained tokens marked."""
        with self._read(self.plan.sources[self.source].units[0]) as read:
            if (batch := next(filter(len, read), None)) is None:
                return None
        encoded, mask, _ = self._encode(batch)
        assert mask is not None
        first = slice(encoded.lengths[0])
        return marked(encoded.tokens[first], mask[first], partial(decode_few, self.plan.tokenizer))
