"""Turn one unit into parts and their columns, in one read. This is what runs on a worker."""

from collections.abc import Generator, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import IO, NamedTuple

import numpy as np

from tokenmill.concurrency import tell, with_spare_cores
from tokenmill.errors import TokenmillError
from tokenmill.parts.cache import HASH, DamagedPart, Index, Receipt
from tokenmill.parts.columns.column import NamedColumns, cached_columns, named
from tokenmill.parts.job import Advance, Goal, Part, UnitJob, UnitParts
from tokenmill.parts.notes import PartNotes, text_notes, unknown_tokens
from tokenmill.parts.slices import Slice, stored_bytes_read, unit_slices
from tokenmill.sources.documents import Tally
from tokenmill.sources.files import OPENED
from tokenmill.tokenizer.encoder import Disagreement, EncodedBatch, encoder_for
from tokenmill.tokenizer.resolve import is_accelerated

SPOT_CHECK_EVERY = 4  # batches, starting with each part's first


def _part(job: UnitJob, number: int, receipt: Receipt, notes: PartNotes, columns: NamedColumns, fresh: bool) -> Part:
    extra = {column.name for column in job.columns}
    usable = job.usable({name: values for name, values in columns.items() if name not in extra})
    trainable = job.usable(columns) if extra & columns.keys() else usable
    brief = notes.brief(file for file, _, _ in receipt.bad_rows)
    return Part(receipt, brief, job.number, number, usable, trainable, extra <= columns.keys(), fresh)


def _trusted_receipt(job: UnitJob, number: int) -> Receipt | None:
    receipt = job.cache.receipt(job.part_key(number))
    return receipt if receipt and (job.accelerate or not is_accelerated(receipt.encoder)) else None


def _cached_part(job: UnitJob, number: int) -> Part | None:
    with suppress(DamagedPart):
        if (receipt := _trusted_receipt(job, number)) and (notes := job.cache.notes(receipt)):
            columns = cached_columns(job.cache, receipt, job.columns)
            return _part(job, number, receipt, PartNotes.of(notes), columns, False)
    return None


def _encoded_before(job: UnitJob, number: int) -> Receipt | None:
    with suppress(DamagedPart):
        if receipt := _trusted_receipt(job, number):
            job.cache.index(receipt)
            return receipt
    return None


def cached_parts(job: UnitJob, goal: Goal) -> list[Part]:
    """As far towards the goal as the cache goes."""
    parts: list[Part] = []
    while not goal.reached and not (parts and parts[-1].receipt.last):
        if (part := _cached_part(job, len(parts))) is None or (goal.measured and not part.measured):
            break
        parts.append(part)
        goal = goal.after(part)
    return parts


class _Worked(NamedTuple):
    piece: Slice
    stored_bytes: int
    batch: EncodedBatch | None  # None where the part is cached
    values: list[np.ndarray]  # of each column
    noted: Tally


@dataclass
class _Growing:
    """A part, as its slices arrive."""

    tokens: list[np.ndarray] = field(default_factory=list)
    indexes: list[Index] = field(default_factory=list)
    values: list[list[np.ndarray]] = field(default_factory=list)  # by slice, then by column
    tally: Tally = field(default_factory=Tally)
    members: dict[int, str] = field(default_factory=dict)
    documents: int = 0
    text_bytes: int = 0

    def add(self, worked: _Worked) -> None:
        documents, batch = worked.piece.documents, worked.batch
        if batch:
            self.tokens.append(batch.tokens)
            hashes = np.frombuffer(batch.hashes, HASH)
            self.indexes.append(Index(hashes, documents.places, batch.lengths, documents.files))
        self.values.append(worked.values)
        self.tally.add(documents.tally)
        self.tally.add(worked.noted)
        self.members |= documents.members
        self.documents += len(documents)
        self.text_bytes += documents.text_bytes

    def _index(self, job: UnitJob, cached: Receipt | None) -> Index:
        if cached is None:
            return Index(*map(np.concatenate, zip(*self.indexes, strict=True)))
        if (cached.documents, cached.text_bytes) != (self.documents, self.text_bytes):
            job.cache.forget(cached.key)
            name = job.unit.files[0].name
            raise TokenmillError(f"{name} no longer has the rows that were tokenized. Run the build again.")
        return job.cache.index(cached)

    def store(self, job: UnitJob, last: Slice, cached: Receipt | None, encoder: str) -> Part:
        key, index, tally = job.part_key(last.part), self._index(job, cached), self.tally
        if (unknown := job.tokenizer.unknown) not in (None, job.tokenizer.eos, job.tokenizer.bos):
            stored = (
                (np.frombuffer(each, job.tokenizer.dtype) for each in job.cache.all_token_bytes(cached))
                if cached
                else None
            )
            tally.add(unknown_tokens(stored or self.tokens, unknown or 0, index))
        notes = PartNotes(tally.notes, tally.left_out, self.members)
        job.cache.write_notes(key, notes.to_bytes())
        receipt = cached or job.cache.write(
            key,
            self.tokens,
            index,
            text_bytes=self.text_bytes,
            last=last.ends_unit,
            encoder=encoder,
            dropped=dict(tally.dropped),
            bad_rows=tally.bad_rows,
            repaired=tally.repaired,
        )
        columns = named(index)
        for column, values in zip(job.columns, zip(*self.values, strict=True), strict=True):
            columns[column.name] = np.concatenate(values)
            job.cache.write_column(receipt, column.key, columns[column.name].tobytes())
        return _part(job, last.part, receipt, notes, columns, cached is None)


def _read_parts(job: UnitJob, first: int) -> Generator[Part, None, None]:
    """A stream cannot be entered in the middle, so its cached parts are read again, but not encoded."""
    tokenizer, reading = job.tokenizer, job.reading
    encoder = cache(partial(encoder_for, tokenizer, job.accelerate, job.parse_specials))
    cached = cache(partial(_encoded_before, job))
    spellings = () if job.parse_specials else tokenizer.special_spellings
    for column in job.columns:
        reading = column.reading(reading)

    def pieces() -> Iterator[tuple[Slice, Receipt | None, int]]:
        opened: list[IO[bytes]] = []
        OPENED.set(opened)
        rows = 0
        for piece in unit_slices(job.unit, reading):
            rows += len(piece.documents) + piece.documents.tally.dropped.total()
            if piece.part >= first:
                yield piece, cached(piece.part), stored_bytes_read(job.unit, piece.documents, rows, opened)

    def work(item: tuple[Slice, Receipt | None, int]) -> _Worked:
        piece, known, stored_bytes = item
        documents = piece.documents
        batch = None if known else encoder().encode(documents.texts, piece.order % SPOT_CHECK_EVERY == 0)
        values = [each.values(documents).astype(each.dtype) for each in job.columns]
        noted = text_notes(documents, spellings, encoder().lost_among if tokenizer.loses_text else None)
        return _Worked(piece, stored_bytes, batch, values, noted)

    growing, tokens = _Growing(), 0
    with closing(with_spare_cores(work, pieces())) as results:
        for worked in results:
            growing.add(worked)
            piece, known = worked.piece, cached(worked.piece.part)
            tokens += len(worked.batch.tokens) if worked.batch else known.tokens * piece.ends_part if known else 0
            tell(Advance(tokens, worked.stored_bytes))
            if piece.ends_part:
                yield growing.store(job, piece, known, "" if known else encoder().name)
                growing = _Growing()


def make_parts(job: UnitJob, goal: Goal) -> UnitParts:
    """The unit's parts, up to the goal or to its end."""
    parts: list[Part] = []
    try:
        parts, left = cached_parts(job, goal), goal
        for part in parts:
            left = left.after(part)
        if not left.reached and not (parts and parts[-1].receipt.last):
            with closing(_read_parts(job, len(parts))) as made:
                for part in made:
                    parts.append(part)
                    if (left := left.after(part)).reached or part.receipt.last:
                        break
    except Disagreement:
        # The mark is left at once, so that the lesson outlives a build that fails later.
        job.cache.distrust_mark(job.tokenizer.sha256).write(b"")
        return replace(make_parts(replace(job, accelerate=False), goal), disagreed=True)
    except DamagedPart as damage:  # pruned, or damaged, while its notes and columns were being made
        job.cache.forget(damage.args[0])
        return make_parts(job, goal)
    except TokenmillError as error:
        return UnitParts(tuple(parts), error)
    except OSError as error:
        message = f"cannot use the cache {job.cache.root}: {error}. Free some space, or set cache."
        return UnitParts(tuple(parts), TokenmillError(message))
    return UnitParts(tuple(parts))
