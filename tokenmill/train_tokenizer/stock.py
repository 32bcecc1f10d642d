"""Read one source through its transforms and its filters on text, and keep what is left on scratch disk."""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import replace

import numpy as np
import pyarrow as pa

from tokenmill.concurrency import Threads, ordered_map
from tokenmill.digest import salt
from tokenmill.errors import TokenmillError
from tokenmill.filters import DocumentFilter, columns_for
from tokenmill.filters.rule import Claims
from tokenmill.filters.score import ScoreColumn
from tokenmill.inputs.units import RANGE_BYTES, Unit
from tokenmill.parts.columns import IdentityColumn, text_hashes
from tokenmill.parts.transforms import transformed, transforms_for
from tokenmill.plan.plan import Plan
from tokenmill.run.resources import usable_cores
from tokenmill.sources.arrays import mask_array
from tokenmill.sources.documents import Documents
from tokenmill.sources.faults import check_bad_rows
from tokenmill.sources.rows import Reading
from tokenmill.storage.spill import Spill, SpilledArray
from tokenmill.tables.hashing import scramble
from tokenmill.tables.records import DOCUMENT, Destination, rows_of
from tokenmill.tokenizer.utf8 import text_buffer

#: A piece ends at the first white space after this many bytes.
PIECE_BYTES = 4 << 10
#: Text with no white space, such as DNA, is cut this often. A trainer's time grows with the square of a word's length.
WORD_BYTES = 1 << 10


def _every(step: int, edges: np.ndarray) -> np.ndarray:
    """The places inside each stretch that are a multiple of `step` from its start."""
    long = np.flatnonzero(np.diff(edges) > step)
    counts = (edges[long + 1] - edges[long] - 1) // step
    numbers = np.arange(1, counts.sum() + 1) - np.repeat(np.cumsum(counts) - counts, counts)
    return np.repeat(edges[long], counts) + step * numbers


def piece_edges(data: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """Finer offsets into the same UTF-8. A document's pieces depend on that document alone."""
    is_space, is_break = (data == ord(" ")) | (data == ord("\n")), np.zeros(len(data) + 1, bool)
    np.greater(is_space[1:], is_space[:-1], out=is_break[1:-1])  # a run of white space belongs to the next word
    is_break[offsets] = True
    breaks = np.flatnonzero(is_break)
    within_words = _every(WORD_BYTES, breaks)
    for _ in range(3):  # back to the start of a character
        within_words -= data[within_words] >> 6 == 0b10
    between_words = breaks[np.searchsorted(breaks, _every(PIECE_BYTES, offsets))]
    return np.unique(np.concatenate([offsets, between_words, within_words]))


#: Each piece falls into one of this many lots, by the seed and its place. A sample is a range of lots.
LOTS = 1 << 16
#: However little is wanted, it comes from this many units.
SPREAD = 8
#: A unit of the usual size is read whole, up to this much text. Of a larger one, only the head is.
WHOLE_UNIT_BYTES = 256 << 20
#: What compressed text is taken to unpack to, for each byte.
UNPACKED = 3


def likely_text_bytes(unit: Unit) -> int:
    """Estimate a unit's text from the listing alone, so that it is the same on every run."""
    file = unit.files[0]
    return max(unit.size, 1) * (UNPACKED if file.compression or file.format in ("parquet", "zip") else 1)


class SourceText:
    """The pieces that have been read so far. They do not depend on where a reader's batches end."""

    def __init__(self, plan: Plan, source: str, claims: Claims, spill: Spill) -> None:
        self.source, self.given = source, plan.recipe.sources[source]
        self.lots = np.zeros(LOTS, np.int64)  # the bytes in each
        self.unread = deque(sorted(plan.sources[source].units, key=lambda unit: unit.salt(plan.recipe.seed)))
        self._seed, self._claims, self._spill = plan.recipe.seed, claims, spill
        self._transforms = transforms_for(plan, source, render=False)
        self._columns = [
            each for each in columns_for(plan, source) if not isinstance(each, IdentityColumn | ScoreColumn)
        ]
        # These limits are in tokens, which there are none of yet.
        unlimited = self.given.model_copy(update={"min_length": 0, "max_length": None})
        self._filter = replace(DocumentFilter.of(plan, source), source=unlimited, specials=0)
        self._first_units = sum(map(likely_text_bytes, list(self.unread)[:SPREAD]))
        self.likely_size = sum(map(likely_text_bytes, self.unread))  # before any rule
        self._stored: list[tuple[SpilledArray, SpilledArray, SpilledArray]] = []
        self._units_read = self._bad_rows = 0
        self._covered = 0  # of `likely_size`

    @property
    def size(self) -> int:
        return int(self.lots.sum())

    @property
    def coverage(self) -> float:
        """Return about what share of the source has been read."""
        return self._covered / self.likely_size

    def pieces(self) -> Iterator[tuple[pa.LargeBinaryArray, np.ndarray]]:
        """Batches of texts, with each one's lot."""
        for data, edges, lots in (map(self._spill.get, stored) for stored in self._stored):
            buffers = [None, pa.py_buffer(edges), pa.py_buffer(data)]
            yield pa.Array.from_buffers(pa.large_binary(), len(lots), buffers), lots

    def _measured(self, batch: Documents) -> tuple[Documents, dict[str, np.ndarray]]:
        if not len(batch):
            return batch, {}
        hashes = text_hashes(batch.texts)
        origins = hashes["high"] if batch.origins is None else batch.origins
        columns = {"length": np.diff(batch.offsets), "hash": hashes, "origin": origins}
        return batch, columns | {each.name: each.values(batch) for each in self._columns}

    def _keep(self, unit: Unit, batch: Documents, columns: dict[str, np.ndarray], room: int) -> int:
        """Keep documents until the room is full, and return the bytes gone through, dropped documents among them."""
        outcomes, _ = self._filter.judge(columns, Destination.train, self._claims)
        kept = np.where(outcomes == Destination.train, columns["length"], 0)
        reached = np.cumsum(kept) - kept < room
        claiming = np.flatnonzero(reached & (outcomes < len(Destination)))
        self._claims.claim(rows_of(columns | {"document": np.zeros(len(batch), DOCUMENT)}, claiming))

        chosen = reached & (kept > 0)
        data, offsets = text_buffer(batch.texts if chosen.all() else batch.texts.filter(mask_array(chosen)))
        edges = piece_edges(data, offsets)
        owners = np.searchsorted(offsets, edges[:-1], "right") - 1
        luck, seed = np.zeros(len(owners), np.uint64), salt("vocabulary", unit.salt(self._seed))
        for step in (batch.files[chosen][owners], batch.places[chosen][owners], edges[:-1] - offsets[owners]):
            luck = scramble(luck + step.astype(np.uint64), seed)
        lots = (luck % np.uint64(LOTS)).astype(np.uint16)
        self.lots += np.bincount(lots, np.diff(edges), LOTS).astype(np.int64)
        self._stored.append((self._spill.put(data), self._spill.put(edges), self._spill.put(lots)))
        return int(columns["length"].sum(where=reached))

    def _read_unit(self, unit: Unit, room: int, tell: Callable[[int], object]) -> None:
        full, seen, cores = self.size + room, 0, usable_cores()
        with (
            Threads(cores) as threads,
            closing(transformed(unit, Reading.of(self.given), self._transforms)) as batches,
            closing(ordered_map(threads, self._measured, batches, cores + 1)) as measured,
        ):
            for batch, columns in measured:
                self._bad_rows += batch.tally.dropped["bad_row"]
                check_bad_rows(unit, batch.tally.bad_rows, self._bad_rows, self.given, batch.members)
                seen += self._keep(unit, batch, columns, full - self.size) if len(batch) else 0
                tell(self.size)
                if self.size >= full:
                    self._covered += min(seen, likely_text_bytes(unit))
                    return
        self._covered += likely_text_bytes(unit)

    def read(self, goal: int, tell: Callable[[int], object]) -> None:
        """Read until it holds this many bytes, or no unit is left. `tell` hears how many it holds."""
        while self.unread and (self.size < goal or self._units_read < SPREAD):
            unit = self.unread.popleft()
            share = -(-goal * min(likely_text_bytes(unit), self._first_units) // self._first_units)
            is_usual = unit.size <= max(RANGE_BYTES.values())
            try:
                self._read_unit(unit, max(share, WHOLE_UNIT_BYTES) if is_usual else share, tell)
            except TokenmillError as error:
                raise error.reworded(f'source "{self.source}": {error}') from None
            self._units_read += 1
        if not self.size:
            raise TokenmillError(
                f'source "{self.source}" has no text left after its rules. `tokenmill plan` says what drops it.'
            )
