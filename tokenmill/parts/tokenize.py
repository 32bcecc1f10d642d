"""Turn one unit into parts and their columns, in one read. This is what runs on a worker."""

from collections.abc import Generator, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from typing import IO, NamedTuple

import numpy as np

from tokenmill.concurrency import setting, tell, with_spare_cores
from tokenmill.errors import TokenmillError
from tokenmill.inputs.files import OPENED
from tokenmill.inputs.ranges import NEEDED_BYTES
from tokenmill.parts.cache import DamagedPart, Index, Receipt
from tokenmill.parts.columns import (
    Column,
    IdentityColumn,
    NamedColumns,
    cached_columns,
    identities,
    named,
    reading_for,
    write_column,
)
from tokenmill.parts.encoders import Tokens
from tokenmill.parts.job import Goal, JobProgress, Part, UnitJob, UnitParts
from tokenmill.parts.notes import PartNotes, unknown_tokens
from tokenmill.parts.slices import Slice, stored_bytes_read, unit_slices
from tokenmill.parts.transforms import naming_rows, used_by
from tokenmill.plan.uses import changed
from tokenmill.sources.documents import Tally
from tokenmill.sources.rows import URL
from tokenmill.storage.retry import advice
from tokenmill.tables.hashing import HASH
from tokenmill.tokenizer.encoder import SpotCheckFailed
from tokenmill.tokenizer.resolve import is_accelerated

REPAIRS = 64  # how many parts of one unit may be found damaged before the cache is given up on
SPOT_CHECK_EVERY = 4  # batches, starting with each part's first


def _part(job: UnitJob, number: int, receipt: Receipt, notes: PartNotes, columns: NamedColumns, fresh: bool) -> Part:
    extra = {column.name for column in job.columns}
    usable = job.usable({name: values for name, values in columns.items() if name not in extra})
    trainable = job.usable(columns) if extra & columns.keys() else usable
    brief = notes.brief(file for file, _, _ in receipt.bad_rows)
    return Part(receipt, brief, job.number, number, usable, trainable, extra <= columns.keys(), fresh)


class _CachedPart(NamedTuple):
    """A cached part. It may lack a column."""

    receipt: Receipt
    notes: PartNotes
    columns: dict[str, np.ndarray]


def _encoded_before(job: UnitJob, number: int) -> _CachedPart | None:
    """Return the part from the cache, if it is whole and nothing that it was made with has changed."""
    receipt = job.cache.receipt(job.part_key(number))
    if receipt is None or changed(receipt.uses) or (is_accelerated(receipt.encoder) and not job.accelerate):
        return None
    with suppress(DamagedPart):
        if job.encoder.writes_masks:
            job.cache.mask(receipt)
        if job.unit.has_urls:
            job.cache.urls(receipt)
        if notes := job.cache.notes(receipt):
            return _CachedPart(receipt, PartNotes.of(notes), cached_columns(job.cache, receipt, job.columns))
    return None


def _with_identities(job: UnitJob, receipt: Receipt, columns: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    if IdentityColumn() in job.columns and IdentityColumn.name not in columns:
        columns[IdentityColumn.name] = identities(job.cache.tokens(receipt, job.tokenizer.dtype), columns["length"])
        job.cache.write_column(receipt, IdentityColumn.key, columns[IdentityColumn.name].tobytes())
    return columns


def _cached_part(job: UnitJob, number: int, measured: bool) -> Part | None:
    with suppress(DamagedPart):
        if known := _encoded_before(job, number):
            columns = _with_identities(job, known.receipt, known.columns) if measured else known.columns
            return _part(job, number, known.receipt, known.notes, columns, False)
    return None


def cached_parts(job: UnitJob, goal: Goal) -> list[Part]:
    """Return the unit's parts, as far towards the goal as the cache goes."""
    parts: list[Part] = []
    while not goal.is_met_by(parts):
        part = _cached_part(job, goal.first + len(parts), goal.measured)
        if part is None or (goal.measured and not part.measured):
            break
        parts.append(part)
    return parts


class _EncodedSlice(NamedTuple):
    piece: Slice
    known: _CachedPart | None
    stored_bytes: int
    encoded: Tokens | None  # None where the part is cached
    values: dict[str, np.ndarray]  # of each column that the part lacks
    noted: Tally


@dataclass
class _PartBuilder:
    """A part, as its slices arrive."""

    tokens: list[np.ndarray] = field(default_factory=list)
    indexes: list[Index] = field(default_factory=list)
    masks: list[np.ndarray] = field(default_factory=list)
    values: list[dict[str, np.ndarray]] = field(default_factory=list)
    urls: list[str] = field(default_factory=list)
    encoder: str = ""
    tally: Tally = field(default_factory=Tally)
    members: dict[int, str] = field(default_factory=dict)
    documents: int = 0
    text_bytes: int = 0

    def add(self, worked: _EncodedSlice, has_urls: bool) -> None:
        documents = worked.piece.documents
        if worked.encoded:
            batch, mask, self.encoder = worked.encoded
            self.masks += [] if mask is None else [mask]
            self.tokens.append(batch.tokens)
            hashes, origins = np.frombuffer(batch.hashes, HASH), documents.origins(batch.hashes)
            sizes = np.diff(documents.offsets)
            self.indexes.append(Index(hashes, origins, documents.places, batch.lengths, documents.files, sizes))
            self.urls += [url or "" for url in documents.column(URL)] if has_urls else []
        self.values.append(worked.values)
        self.tally.add(documents.tally)
        self.tally.add(worked.noted)
        self.members |= documents.members
        self.documents += len(documents)
        self.text_bytes += documents.text_bytes

    def _write(self, job: UnitJob, last: Slice) -> _CachedPart:
        assert last.end
        key, tally = job.part_key(last.part), self.tally
        index = Index(*map(np.concatenate, zip(*self.indexes, strict=True)))
        unknown = job.tokenizer.unknown
        if unknown is not None and unknown not in (job.tokenizer.eos, job.tokenizer.bos):
            tally.add(unknown_tokens(self.tokens, unknown, index))
        notes = PartNotes(tally.notes, tally.left_out, self.members, tally.examples, tally.dropped_bytes)
        job.cache.write_notes(key, notes.to_bytes())
        receipt = job.cache.write(
            key,
            self.tokens,
            index,
            text_bytes=self.text_bytes,
            **last.end._asdict(),
            encoder=self.encoder,
            dropped=dict(tally.dropped),
            bad_rows=tally.bad_rows,
            repaired=tally.repaired,
            uses=used_by(job.transforms),
        )
        if self.masks:
            job.cache.write_mask(receipt, np.concatenate(self.masks))
        if job.unit.has_urls:
            job.cache.write_urls(receipt, self.urls)
        return _CachedPart(receipt, notes, named(index))

    def store(self, job: UnitJob, last: Slice, known: _CachedPart | None) -> Part:
        receipt, notes, cached = known or self._write(job, last)
        if (receipt.documents, receipt.text_bytes) != (self.documents, self.text_bytes):
            job.cache.forget(receipt.key)
            name = job.unit.files[0].name
            raise TokenmillError(f"{name} no longer has the rows that were tokenized. Run the build again.")
        columns = dict(cached)
        for column in (each for each in job.columns if isinstance(each, Column) and each.name in self.values[0]):
            columns[column.name] = np.concatenate([each[column.name] for each in self.values])
            write_column(job.cache, receipt, column, columns[column.name])
        return _part(job, last.part, receipt, notes, _with_identities(job, receipt, columns), known is None)


def _read_parts(job: UnitJob, goal: Goal) -> Generator[Part, None, None]:
    """Read the unit, and yield its parts.

    A stream cannot be entered in the middle, so its cached parts are read again, but not encoded.
    """
    cached = lru_cache(4)(partial(_encoded_before, job))
    of_rows = [column for column in job.columns if not isinstance(column, IdentityColumn)]
    reading = reading_for(job.reading, of_rows)

    def pieces() -> Iterator[tuple[Slice, _CachedPart | None, int]]:
        opened: list[IO[bytes]] = []
        OPENED.set(opened)
        rows = 0
        for piece in unit_slices(job.unit, reading, job.transforms):
            rows += len(piece.documents) + piece.documents.tally.dropped.total()
            if piece.part >= goal.first:
                yield piece, cached(piece.part), stored_bytes_read(job.unit, piece.documents, rows, opened)
                if piece.end and goal.is_met(piece.end):
                    return

    def work(item: tuple[Slice, _CachedPart | None, int]) -> _EncodedSlice:
        piece, known, stored_bytes = item
        documents = piece.documents
        lacking = [each for each in of_rows if not known or each.name not in known.columns]
        with naming_rows(documents, job.unit):
            values = {each.name: each.values(documents).astype(each.dtype, copy=False) for each in lacking}
        if known:
            return _EncodedSlice(piece, known, stored_bytes, None, values, Tally())
        noted = job.encoder.notes(documents, job.unit, job.tokenizer, job.accelerate)
        encoded = job.encoder.encode(documents, job.tokenizer, job.accelerate, piece.order % SPOT_CHECK_EVERY == 0)
        return _EncodedSlice(piece, None, stored_bytes, encoded, values, noted)

    growing, tokens = _PartBuilder(), 0
    with setting(NEEDED_BYTES, goal.until), closing(with_spare_cores(work, pieces())) as results:
        for worked in results:
            growing.add(worked, job.unit.has_urls)
            piece, known = worked.piece, worked.known
            if worked.encoded:
                tokens += len(worked.encoded.batch.tokens)
            elif known and piece.end:
                tokens += known.receipt.tokens
            tell(JobProgress(tokens, worked.stored_bytes))
            if piece.end:
                yield growing.store(job, piece, known)
                growing = _PartBuilder()


def make_parts(job: UnitJob, goal: Goal, repairs: int = REPAIRS) -> UnitParts:
    """Return the unit's parts, up to the goal or to its end."""
    parts: list[Part] = []
    try:
        parts = cached_parts(job, goal)
        if not goal.is_met_by(parts):
            with closing(_read_parts(job, goal._replace(first=goal.first + len(parts)))) as made:
                for part in made:
                    parts.append(part)
                    if goal.is_met_by(parts):
                        break
    except SpotCheckFailed:
        # The mark is left at once, so that the lesson outlives a build that fails later.
        job.cache.distrust_mark(job.tokenizer.sha256).write(b"")
        return replace(make_parts(replace(job, accelerate=False), goal), disagreed=True)
    except DamagedPart as damage:  # pruned, or damaged, while its columns were being made
        job.cache.forget(damage.args[0])
        if repairs:
            return make_parts(job, goal, repairs - 1)
        message = f"the cache {job.cache.root} keeps losing what is written to it. Set cache to another folder."
        return UnitParts(tuple(parts), TokenmillError(message))
    except TokenmillError as error:
        return UnitParts(tuple(parts), error)
    except OSError as error:
        message = f"cannot use the cache {job.cache.root}: {error}.{advice(error, ', or set cache')}"
        return UnitParts(tuple(parts), TokenmillError(message))
    return UnitParts(tuple(parts))
