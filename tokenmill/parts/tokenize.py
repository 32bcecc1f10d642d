"""Turn one unit into parts and their columns, in one read. This is what runs on a worker."""

from collections.abc import Generator, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import IO

import numpy as np

from tokenmill.concurrency import CORES, tell, with_spare_cores
from tokenmill.errors import TokenmillError
from tokenmill.parts.cache import HASH, DamagedPart, Index, Receipt
from tokenmill.parts.columns.column import NamedColumns, cached_columns, named
from tokenmill.parts.job import Advance, Goal, Part, UnitJob, UnitParts
from tokenmill.parts.slices import Slice, stored_bytes_read, unit_slices
from tokenmill.sources.documents import Tally
from tokenmill.sources.files import OPENED
from tokenmill.tokenizer.encoder import Disagreement, EncodedBatch, encoder_for
from tokenmill.tokenizer.resolve import is_accelerated

SPOT_CHECK_EVERY = 4  # batches, starting with each part's first


def _part(job: UnitJob, number: int, receipt: Receipt, columns: NamedColumns, fresh: bool) -> Part:
    extra = {column.name for column in job.columns}
    usable = job.usable({name: values for name, values in columns.items() if name not in extra})
    trainable = job.usable(columns) if extra & columns.keys() else usable
    return Part(receipt, job.number, number, usable, trainable, extra <= columns.keys(), fresh)


def _cached_part(job: UnitJob, number: int) -> Part | None:
    receipt = job.cache.receipt(job.part_key(number))
    if receipt and (job.accelerate or not is_accelerated(receipt.encoder)):
        with suppress(DamagedPart):
            return _part(job, number, receipt, cached_columns(job.cache, receipt, job.columns), False)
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


@dataclass
class _Growing:
    """A part, as its slices arrive."""

    tokens: list[np.ndarray] = field(default_factory=list)
    indexes: list[Index] = field(default_factory=list)
    values: list[list[np.ndarray]] = field(default_factory=list)  # by slice, then by column
    tally: Tally = field(default_factory=Tally)
    documents: int = 0
    text_bytes: int = 0

    def add(self, piece: Slice, batch: EncodedBatch | None, values: list[np.ndarray]) -> None:
        documents = piece.documents
        if batch:
            self.tokens.append(batch.tokens)
            hashes = np.frombuffer(batch.hashes, HASH)
            self.indexes.append(Index(hashes, documents.places, batch.lengths, documents.files))
        self.values.append(values)
        self.tally.add(documents.tally)
        self.documents += len(documents)
        self.text_bytes += documents.text_bytes

    def store(self, job: UnitJob, last: Slice, cached: Part | None, encoder: str) -> Part:
        if cached is None:
            index = Index(*map(np.concatenate, zip(*self.indexes, strict=True)))
            receipt = job.cache.write(
                job.part_key(last.part),
                self.tokens,
                index,
                text_bytes=self.text_bytes,
                last=last.ends_unit,
                encoder=encoder,
                dropped=dict(self.tally.dropped),
                bad_rows=self.tally.bad_rows,
                repaired=self.tally.repaired,
            )
        elif (cached.receipt.documents, cached.receipt.text_bytes) == (self.documents, self.text_bytes):
            receipt, index = cached.receipt, job.cache.index(cached.receipt)
        else:
            name = job.unit.files[0].name
            job.cache.forget(cached.receipt.key)
            raise TokenmillError(f"{name} no longer has the rows that were tokenized. Run the build again.")
        columns = named(index)
        for column, values in zip(job.columns, zip(*self.values, strict=True), strict=True):
            columns[column.name] = np.concatenate([each for each in values if len(each)] or [np.empty(0, column.dtype)])
            job.cache.write_column(receipt, column.key, columns[column.name].tobytes())
        return _part(job, last.part, receipt, columns, cached is None)


def _read_parts(job: UnitJob, first: int) -> Generator[Part, None, None]:
    """A stream cannot be entered in the middle, so its cached parts are read again, but not encoded."""
    cores = CORES.get()
    encoder = cache(partial(encoder_for, job.tokenizer, job.accelerate, cores.count if cores else 1))
    cached = cache(partial(_cached_part, job))
    reading = job.reading
    for column in job.columns:
        reading = column.reading(reading)

    def pieces() -> Iterator[tuple[Slice, Part | None, int]]:
        opened: list[IO[bytes]] = []
        OPENED.set(opened)
        rows = 0
        for piece in unit_slices(job.unit, reading):
            rows += len(piece.documents) + piece.documents.tally.dropped.total()
            if piece.part >= first:
                yield piece, cached(piece.part), stored_bytes_read(job.unit, piece.documents, rows, opened)

    def work(item: tuple[Slice, Part | None, int]) -> tuple[Slice, int, EncodedBatch | None, list[np.ndarray]]:
        piece, known, stored_bytes = item
        documents = piece.documents
        batch = None if known else encoder().encode(documents.texts, piece.order % SPOT_CHECK_EVERY == 0)
        return piece, stored_bytes, batch, [each.values(documents).astype(each.dtype) for each in job.columns]

    growing, tokens = _Growing(), 0
    with closing(with_spare_cores(work, pieces())) as worked:
        for piece, stored_bytes, batch, values in worked:
            growing.add(piece, batch, values)
            known = cached(piece.part)
            tokens += len(batch.tokens) if batch else known.receipt.tokens * piece.ends_part if known else 0
            tell(Advance(tokens, stored_bytes))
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
                    if (left := left.after(part)).reached:
                        break
    except Disagreement:
        # The mark is left at once, so that the lesson outlives a build that fails later.
        job.cache.distrust_mark(job.tokenizer.sha256).write(b"")
        return replace(make_parts(replace(job, accelerate=False), goal), disagreed=True)
    except DamagedPart:  # pruned while its columns were being made
        return make_parts(job, goal)
    except TokenmillError as error:
        return UnitParts(tuple(parts), error)
    except OSError as error:
        message = f"cannot use the cache {job.cache.root}: {error}. Free some space, or set cache."
        return UnitParts(tuple(parts), TokenmillError(message))
    return UnitParts(tuple(parts))
