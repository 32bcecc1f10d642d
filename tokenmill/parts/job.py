"""What a worker is asked to do with one unit, and what it gives back."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import tokenizers

from tokenmill.digest import digest
from tokenmill.errors import TokenmillError
from tokenmill.parts import slices
from tokenmill.parts.cache import PartCache, Receipt
from tokenmill.parts.columns.column import AnyColumn, NamedColumns
from tokenmill.parts.notes import PartNotes
from tokenmill.parts.transforms.apply import Transform
from tokenmill.sources.keys import file_key, reading_key
from tokenmill.sources.rows import Reading
from tokenmill.sources.units import Unit
from tokenmill.tokenizer.resolve import Tokenizer

#: Raise it when every unit would give another part.
PART_VERSION = 1


@dataclass(frozen=True)
class UnitJob:
    number: int  # in the order of its source's units
    unit: Unit
    reading: Reading
    tokenizer: Tokenizer
    cache: PartCache
    accelerate: bool
    parse_specials: bool
    transforms: tuple[Transform, ...]
    masked: bool
    columns: tuple[AnyColumn, ...]
    usable: Callable[[NamedColumns], int]  # says when the unit has given enough; it does not change the parts

    @cached_property
    def key(self) -> str:
        """Everything that changes the unit's documents or tokens, and nothing else."""
        unit, tokenizer = self.unit, self.tokenizer
        files = list(map(file_key, unit.files))
        # Versions of `tokenizers` normalise a few rare characters differently.
        library = tokenizers.__version__.partition(".")[0] if tokenizer.normalizes else None
        return digest(
            (PART_VERSION, slices.PART_TEXT_BYTES, slices.PART_DOCUMENTS, files, unit.start, unit.end),
            reading_key(unit.files, self.reading),
            (tokenizer.sha256, tokenizer.eos, tokenizer.bos, library, *(["parse"] if self.parse_specials else [])),
            *(transform.key for transform in self.transforms),
            *([slices.PART_CONVERSATIONS] if self.masked else []),
        )

    def part_key(self, number: int) -> str:
        return digest(self.key, number)


class Part(NamedTuple):
    receipt: Receipt
    notes: PartNotes  # in brief
    unit: int  # its job's number
    number: int  # within its unit
    usable: int  # tokens that the rules on its index leave for a budget or a count
    trainable: int  # those that the rules on its columns leave too
    measured: bool  # it has all its columns
    fresh: bool  # tokenized just now


class Goal(NamedTuple):
    """Reading may stop at this many trainable tokens, in at least this many parts."""

    tokens: int | None  # None: all
    parts: int = 1
    measured: bool = False  # whether a cached part that lacks a column is read again for it

    def after(self, part: Part) -> "Goal":
        return Goal(None if self.tokens is None else self.tokens - part.trainable, self.parts - 1, self.measured)

    @property
    def reached(self) -> bool:
        return self.tokens is not None and self.tokens <= 0 and self.parts <= 0


@dataclass(frozen=True)
class UnitParts:
    """The unit's first parts. `error` stopped the next one, and counts only if that part is needed."""

    parts: tuple[Part, ...]
    error: TokenmillError | None = None
    disagreed: bool = False  # the accelerator failed a spot check


class Advance(NamedTuple):
    """What a running job tells its listener."""

    tokens: int
    stored_bytes: int
