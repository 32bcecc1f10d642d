"""What a worker is asked to do with one unit, and what it gives back."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor, Future
from dataclasses import dataclass, field
from functools import cached_property
from math import inf
from typing import NamedTuple

from tokenmill.concurrency import result_of
from tokenmill.digest import cache_key, digest
from tokenmill.errors import TokenmillError
from tokenmill.inputs.units import Unit
from tokenmill.parts import slices
from tokenmill.parts.cache import INDEX_BYTES, DamagedPart, PartCache, Receipt
from tokenmill.parts.columns import AnyColumn, NamedColumns, cached_columns
from tokenmill.parts.encoders import Encoder
from tokenmill.parts.notes import PartNotes
from tokenmill.parts.transforms import Transform, UserFunction
from tokenmill.sources.reading import Reading, unit_key
from tokenmill.tokenizer.resolve import Tokenizer


@dataclass(frozen=True)
class UnitJob:
    """The work on one unit.

    Every field is in the key of its parts, unless `compare=False` says that it cannot change them.
    """

    number: int = field(compare=False)  # in the order of its source's units
    unit: Unit = field(compare=False)  # `unit_key` stands for it
    reading: Reading
    tokenizer: Tokenizer
    cache: PartCache = field(compare=False)
    accelerate: bool = field(compare=False)
    encoder: Encoder
    transforms: tuple[Transform, ...]
    columns: tuple[AnyColumn, ...] = field(compare=False)  # each has a key of its own
    usable: Callable[[NamedColumns], int] = field(compare=False)  # counts the tokens that the rules leave

    @cached_property
    def key(self) -> str:
        limits = slices.PART_TEXT_BYTES, slices.PART_DOCUMENTS, slices.PART_CONVERSATIONS, slices.HEAD_PART_ENDS
        return cache_key(self, unit_key(self.unit, self.reading), limits)

    def __str__(self) -> str:
        file, others = self.unit.files[0], len(self.unit.files) - 1
        where = (
            f" and {others:,} more files"
            if others
            else f", from byte or row group {self.unit.start:,}" * bool(self.unit.start)
        )
        return (
            file.name
            + where
            + "".join(f", with map: {each.code}" for each in self.transforms if isinstance(each, UserFunction))
        )

    def part_key(self, number: int) -> str:
        return digest(self.key, number)


#: A unit's number in its source, and a part's number in that unit.
PartNumber = tuple[int, int]


class Part(NamedTuple):
    receipt: Receipt
    notes: PartNotes  # in brief
    unit: int  # its job's number
    number: int  # within its unit
    usable: int  # tokens that the rules on its index leave for a budget or a count
    trainable: int  # those that the rules on its columns leave too
    measured: bool  # it has all its columns
    fresh: bool  # tokenized just now

    @property
    def order(self) -> PartNumber:
        return self.unit, self.number


class Goal(NamedTuple):
    """Which of a unit's parts to give: from the `first`, as far as `until` among its stored bytes."""

    first: int = 0
    until: float = inf
    whole_above: float = inf  # a unit that turns out larger than this is read to its end
    measured: bool = False  # whether a cached part that lacks a column is read again for it
    tokens: float = inf  # or until this many trainable ones

    def is_met(self, end: Receipt | slices.PartEnd) -> bool:
        return end.last or (end.stored_end >= self.until and end.unit_bytes <= self.whole_above)

    def is_met_by(self, parts: list[Part]) -> bool:
        return bool(parts) and (self.is_met(parts[-1].receipt) or sum(part.trainable for part in parts) >= self.tokens)


@dataclass(frozen=True)
class UnitParts:
    """Consecutive parts of a unit. `error` stopped the next one, and counts only if that part is needed."""

    parts: tuple[Part, ...]
    error: TokenmillError | None = None
    disagreed: bool = False  # the accelerator failed a spot check


class JobProgress(NamedTuple):
    """What a running job tells its listener."""

    tokens: int
    stored_bytes: int


#: From a remote cache, each source may have this much on its way.
AHEAD_BYTES = 4 << 20
AHEAD_PARTS = 16


def columns_in_turn(
    cache: PartCache, parts: Sequence[Part], columns: Sequence[AnyColumn], lookups: Executor
) -> Iterator[NamedColumns]:
    """Yield each part's columns, reading ahead. Raises DamagedPart when an index or a column has gone."""

    def read(part: Part) -> NamedColumns:
        found = cached_columns(cache, part.receipt, columns)
        if any(column.name not in found for column in columns):
            raise DamagedPart(part.receipt.key)
        return found

    width = INDEX_BYTES + sum(column.dtype.itemsize for column in columns)
    coming: dict[int, Future[NamedColumns]] = {}
    for number, part in enumerate(parts):
        size = 0
        for later, each in enumerate(
            () if cache.root.is_local else parts[number + 1 : number + AHEAD_PARTS], number + 1
        ):
            if (size := size + width * each.receipt.documents) > AHEAD_BYTES:
                break
            if later not in coming:
                coming[later] = lookups.submit(read, each)
        yield result_of(coming.pop(number)) if number in coming else read(part)
