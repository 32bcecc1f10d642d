"""Tokenize one unit into parts. This is what runs on a worker, here or on a Dask cluster."""

from collections.abc import Callable, Generator, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from threading import Thread
from typing import NamedTuple

import numpy as np
import tokenizers

from tokenmill.digest import digest
from tokenmill.errors import TokenmillError
from tokenmill.mixing.hashing import HASH
from tokenmill.mixing.sieve import Sieve
from tokenmill.parts.cache import DamagedPart, Index, PartCache, Receipt
from tokenmill.sources.documents import Documents, Tally
from tokenmill.sources.keys import file_key, reading_key
from tokenmill.sources.origins.stored import check_unchanged
from tokenmill.sources.read import read_unit
from tokenmill.sources.rows import Reading
from tokenmill.sources.units import Unit
from tokenmill.steps.batches import map_batches
from tokenmill.tokenizer.encoder import Disagreement, EncodedBatch, encoder_for
from tokenmill.tokenizer.resolve import Tokenizer, is_accelerated

#: Raise it when the same unit would give another part.
PART_VERSION = 1
#: A part ends with the document that reaches either limit.
PART_TEXT_BYTES = 64 << 20
PART_DOCUMENTS = 1 << 20
SPOT_CHECK_EVERY = 4  # batches, starting with each part's first


@dataclass(frozen=True)
class UnitJob:
    unit: Unit
    reading: Reading
    tokenizer: Tokenizer
    cache: PartCache
    sieve: Sieve  # says when the unit has given enough; it does not change the parts
    accelerate: bool
    threads: int

    @cached_property
    def key(self) -> str:
        """Everything that changes the unit's documents or tokens, and nothing else."""
        files, tokenizer = list(map(file_key, self.unit.files)), self.tokenizer
        # Versions of `tokenizers` normalise a few rare characters differently.
        library = tokenizers.__version__.partition(".")[0] if tokenizer.normalizes else None
        return digest(
            (PART_VERSION, PART_TEXT_BYTES, PART_DOCUMENTS, files, self.unit.start, self.unit.end),
            reading_key(self.unit.files, self.reading),
            (tokenizer.sha256, tokenizer.eos, tokenizer.bos, library),
        )

    def part_key(self, number: int) -> str:
        return digest(self.key, number)


class Part(NamedTuple):
    receipt: Receipt
    number: int  # within its unit
    usable: int  # tokens that pass the sieve
    fresh: bool  # tokenized just now


@dataclass
class Outcome:
    """The unit's first parts. `error` stopped the next one, and matters only if that part is needed."""

    parts: list[Part] = field(default_factory=list)
    error: TokenmillError | None = None
    disagreed: bool = False

    def suffices(self, need: int | None, at_least: int) -> bool:
        if self.parts and self.parts[-1].receipt.last:
            return True
        return need is not None and len(self.parts) >= at_least and sum(p.usable for p in self.parts) >= need


def cached_parts(job: UnitJob) -> Outcome:
    outcome = Outcome()
    while not outcome.suffices(None, 0):
        receipt = job.cache.receipt(job.part_key(len(outcome.parts)))
        if receipt is None or (is_accelerated(receipt.encoder) and not job.accelerate):
            break
        try:
            index = job.cache.index(receipt)
        except DamagedPart:
            break
        outcome.parts.append(Part(receipt, len(outcome.parts), job.sieve.usable(index.lengths, index.hashes), False))
    return outcome


class Slice(NamedTuple):
    part: int
    order: int  # among the part's batches that hold documents
    documents: Documents
    ends_part: bool
    ends_unit: bool = False


def unit_slices(unit: Unit, reading: Reading) -> Iterator[Slice]:
    """Cut at exact documents, so that parts do not depend on how a reader happens to batch."""
    part = order = size = count = 0
    for batch in read_unit(unit, reading):
        while True:
            fit = min(int(np.searchsorted(batch.offsets, PART_TEXT_BYTES - size)), PART_DOCUMENTS - count)
            if fit > len(batch):
                yield Slice(part, order, batch, False)
                order, size, count = order + bool(len(batch)), size + batch.text_bytes, count + len(batch)
                break
            head, batch = batch.split(fit)
            check_unchanged(unit.files[head.files[-1]])  # the reader checks only at a file's end
            yield Slice(part, order, head, True)
            part, order, size, count = part + 1, 0, 0, 0
    yield Slice(part, order, Documents.none(), True, True)


def _load_quietly(job: UnitJob) -> None:
    with suppress(Exception):  # the first batch meets any fault again
        encoder_for(job.tokenizer, job.accelerate, job.threads)


def _make_parts(job: UnitJob, first: int, advance: Callable[[int], None]) -> Generator[Part, None, None]:
    def encode(piece: Slice) -> tuple[Slice, EncodedBatch]:
        encoder = encoder_for(job.tokenizer, job.accelerate, job.threads)
        return piece, encoder.encode(piece.documents.texts, piece.order % SPOT_CHECK_EVERY == 0)

    Thread(target=_load_quietly, args=(job,)).start()  # while the first batch is fetched
    tokens: list[np.ndarray] = []
    columns: list[Index] = []
    tally, text_bytes = Tally(), 0
    pieces = (piece for piece in unit_slices(job.unit, job.reading) if piece.part >= first)
    with closing(map_batches(job.threads, encode, pieces)) as encoded:
        for piece, batch in encoded:
            documents = piece.documents
            tokens.append(batch.tokens)
            columns.append(Index(np.frombuffer(batch.hashes, HASH), documents.places, batch.lengths, documents.files))
            tally.add(documents.tally)
            text_bytes += documents.text_bytes
            advance(len(batch.tokens))
            if piece.ends_part:
                index = Index(*map(np.concatenate, zip(*columns, strict=True)))
                name = encoder_for(job.tokenizer, job.accelerate, job.threads).name
                receipt = job.cache.write(
                    job.part_key(piece.part),
                    tokens,
                    index,
                    text_bytes=text_bytes,
                    last=piece.ends_unit,
                    encoder=name,
                    dropped=dict(tally.dropped),
                    bad_rows=tally.bad_rows,
                    repaired=tally.repaired,
                )
                yield Part(receipt, piece.part, job.sieve.usable(index.lengths, index.hashes), True)
                tokens, columns, tally, text_bytes = [], [], Tally(), 0


def _distrusting(job: UnitJob) -> UnitJob:
    """The mark is left at once, so that the lesson outlives a build that fails later."""
    job.cache.distrust_mark(job.tokenizer.sha256).write(b"")
    return replace(job, accelerate=False)


def tokenize_unit(
    job: UnitJob, need: int | None, at_least: int = 1, advance: Callable[[int], None] = lambda tokens: None
) -> Outcome:
    """Parts until they hold `need` usable tokens and number `at_least`, or to the unit's end.

    A stream cannot be entered in the middle, so its cached parts are read again, but not encoded.
    """
    outcome = Outcome()
    try:
        outcome = cached_parts(job)
        if not outcome.suffices(need, at_least):
            with closing(_make_parts(job, len(outcome.parts), advance)) as parts:
                for part in parts:
                    outcome.parts.append(part)
                    if outcome.suffices(need, at_least):
                        break
    except Disagreement:
        return replace(tokenize_unit(_distrusting(job), need, at_least, advance), disagreed=True)
    except TokenmillError as error:
        outcome.error = error
    except OSError as error:
        outcome.error = TokenmillError(
            f"cannot use the cache {job.cache.root}: {error}. Free some space, or set cache."
        )
    return outcome


def remake_part(job: UnitJob, number: int) -> Receipt:
    try:
        with closing(_make_parts(job, number, lambda tokens: None)) as parts:
            return next(parts).receipt
    except Disagreement:
        return remake_part(_distrusting(job), number)
