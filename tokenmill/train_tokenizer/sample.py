"""Read each source's share of the text that a tokenizer is trained on, and write the sample."""

import re
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from math import inf
from typing import IO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tokenmill.concurrency import Threads, ordered_map
from tokenmill.digest import salt
from tokenmill.errors import TokenmillError
from tokenmill.filters import DocumentFilter, columns_for
from tokenmill.filters.rule import Claims
from tokenmill.filters.score import SortKeyColumn
from tokenmill.format.documents import arrow_array
from tokenmill.inputs.units import RANGE_BYTES, Unit
from tokenmill.machine import usable_cores
from tokenmill.parts.columns import IdentityColumn, reading_for, text_hashes
from tokenmill.parts.transforms import naming_rows, transformed, transforms_for
from tokenmill.plan.plan import Plan
from tokenmill.sources.documents import Documents
from tokenmill.sources.faults import BadRowLimit
from tokenmill.sources.reading import Reading
from tokenmill.tables.hashing import scramble
from tokenmill.tables.records import DOCUMENT, Destination, Spill, SpilledArray, rows_of
from tokenmill.tokenizer.utf8 import as_binary, binary_array, text_buffer
from tokenmill.train_tokenizer.trainer import SEPARATOR

#: A piece ends at the first white space after this many bytes.
PIECE_BYTES = 4 << 10
#: Text with no white space, such as DNA, is cut this often. A trainer's time grows with the square of a word's length.
WORD_BYTES = 1 << 10


def _every(step: int, edges: np.ndarray) -> np.ndarray:
    """Find the places inside each stretch that are a multiple of `step` from its start."""
    long = np.flatnonzero(np.diff(edges) > step)
    counts = (edges[long + 1] - edges[long] - 1) // step
    numbers = np.arange(1, counts.sum() + 1) - np.repeat(np.cumsum(counts) - counts, counts)
    return np.repeat(edges[long], counts) + step * numbers


def piece_edges(data: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """Cut documents into pieces, and return their offsets. A document's pieces depend on that document alone."""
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
            each for each in columns_for(plan, source) if not isinstance(each, IdentityColumn | SortKeyColumn)
        ]
        # These limits are in tokens, which there are none of yet.
        unlimited = self.given.model_copy(update={"min_length": 0, "max_length": None})
        self._filter = replace(DocumentFilter.of(plan, source), source=unlimited, specials=0)
        self._first_units = sum(map(likely_text_bytes, list(self.unread)[:SPREAD]))
        self.likely_size = sum(map(likely_text_bytes, self.unread))  # before any rule
        self._stored: list[tuple[SpilledArray, SpilledArray, SpilledArray]] = []
        self._units_read, self._bad_rows = 0, BadRowLimit(self.given)
        self._covered = 0  # of `likely_size`

    @property
    def size(self) -> int:
        return int(self.lots.sum())

    @property
    def coverage(self) -> float:
        """Return about what share of the source has been read."""
        return self._covered / self.likely_size

    def pieces(self) -> Iterator[tuple[pa.LargeBinaryArray, np.ndarray]]:
        """Yield batches of texts, with each one's lot."""
        for data, edges, lots in (map(self._spill.get, stored) for stored in self._stored):
            yield as_binary(data, edges), lots

    def _measured(self, unit: Unit, batch: Documents) -> tuple[Documents, dict[str, np.ndarray]]:
        if not len(batch):
            return batch, {}
        hashes = text_hashes(batch.texts)
        columns = {"length": np.diff(batch.offsets), "hash": hashes, "origin": batch.origins(hashes.tobytes())}
        with naming_rows(batch, unit):
            return batch, columns | {each.name: each.values(batch) for each in self._columns}

    def _keep(self, unit: Unit, batch: Documents, columns: dict[str, np.ndarray], room: int) -> int:
        """Keep documents until the room is full, and return the bytes gone through, dropped documents among them."""
        outcomes, _ = self._filter.judge(columns, Destination.train, self._claims)
        kept = np.where(outcomes == Destination.train, columns["length"], 0)
        reached = np.cumsum(kept) - kept < room
        claiming = np.flatnonzero(reached & (outcomes < len(Destination)))
        self._claims.claim(rows_of(columns | {"document": np.zeros(len(batch), DOCUMENT)}, claiming))

        chosen = reached & (kept > 0)
        data, offsets = text_buffer(batch.texts if chosen.all() else batch.texts.filter(arrow_array(chosen)))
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
            closing(transformed(unit, reading_for(Reading.of(self.given), self._columns), self._transforms)) as batches,
            closing(ordered_map(threads, partial(self._measured, unit), batches, cores + 1)) as measured,
        ):
            for batch, columns in measured:
                self._bad_rows.check(unit, batch.tally, batch.members)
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


#: What a budget's token is taken to be, beside a source that gives all it has.
TOKEN_BYTES = 4
#: The sample is drawn from twice its size of text, and from no less than this.
LEAST_READ = 256 << 20
UNSEEN_SHARE, UNSEEN_BYTES = 0.02, 1 << 20

#: Hears what is being done, and how many bytes of how many are behind.
Tell = Callable[[str, int, int | None], object]


@dataclass(frozen=True)
class SourceSample:
    trained_bytes: int
    unseen: list[str]


@dataclass(frozen=True)
class TextSample:
    sources: dict[str, SourceSample]
    #: The source that had no more to give, where others had.
    limited_by: str | None
    is_full: bool  # as large as was asked

    @property
    def trained_bytes(self) -> int:
        return sum(each.trained_bytes for each in self.sources.values())


def _unseen_lots(stock: SourceText) -> int:
    """Count the first lots that are set aside, which are never all the text."""
    ends = np.cumsum(stock.lots)
    last = int(np.searchsorted(ends, min(UNSEEN_SHARE * stock.size, UNSEEN_BYTES)))
    return last + 1 if ends[last] <= stock.size / 2 else last


def _offered(stock: SourceText) -> int:
    return int(stock.lots[_unseen_lots(stock) :].sum())


def _quotas(plan: Plan, stocks: Sequence[SourceText], most: int) -> tuple[list[int], str | None]:
    """Return the bytes that each source gives, and the source that holds the others back, if one does.

    The mix is kept whatever it costs in size. A source is repeated only as far as the build would repeat it.
    """
    weights, once, limits = [], [], {}
    for stock in stocks:
        budget = plan.curriculum.budget(stock.source)
        weights.append(weight := _offered(stock) / stock.coverage if budget is None else budget * TOKEN_BYTES)
        once.append(passes := inf if stock.unread else _offered(stock) / weight)
        repeats = budget is not None and stock.coverage == 1
        limits[stock.source] = max(passes, min(passes * stock.given.max_epochs, 1)) if repeats else passes
    wanted, scarcest = min(most / sum(weights), max(once)), min(limits, key=limits.__getitem__)
    scale = min(wanted, limits[scarcest])
    return [round(scale * weight) for weight in weights], scarcest if scale < 0.95 * wanted else None


def _read(plan: Plan, most: int, tell: Tell) -> tuple[list[SourceText], list[int], str | None]:
    spill, budget = Spill(), plan.curriculum.budget
    claims = Claims(plan, spill)
    stocks = [SourceText(plan, name, claims, spill) for name in plan.sources if budget(name) != 0]
    guesses = {stock: (budget(stock.source) or 0) * TOKEN_BYTES or stock.likely_size for stock in stocks}
    goals = {stock: max(2 * most, LEAST_READ) * guess // sum(guesses.values()) + 1 for stock, guess in guesses.items()}
    while True:
        for stock, goal in goals.items():
            stock.read(goal, partial(_tell_reading, tell, stock.source, min(goal, stock.likely_size)))
        quotas, scarcest = _quotas(plan, stocks, most)
        pairs = zip(stocks, quotas, strict=True)
        if not (goals := {each: 2 * quota + 1 for each, quota in pairs if each.unread and _offered(each) < quota}):
            return stocks, quotas, scarcest


def _tell_reading(tell: Tell, source: str, likely: int, done: int) -> None:
    tell(f"Reading {source}", done, max(likely, done))


def _times(stock: SourceText, quota: int) -> np.ndarray:
    """Return how often each lot is trained on."""
    first, times = _unseen_lots(stock), np.zeros(LOTS, np.int64)
    passes, rest = divmod(max(quota, 1), _offered(stock))
    times[first:] = passes + (np.cumsum(stock.lots[first:]) - stock.lots[first:] < rest)
    return times


def _separated(texts: pa.LargeBinaryArray) -> np.ndarray:
    nothing, separator = binary_array([b"", SEPARATOR])
    return text_buffer(pc.binary_join_element_wise(texts, nothing, separator))[0]


def _set_aside(stock: SourceText) -> list[bytes]:
    first = _unseen_lots(stock)
    return [text for texts, lots in stock.pieces() for text in texts.filter(arrow_array(lots < first)).to_pylist()]


def _write(
    stocks: Mapping[SourceText, int], specials: Sequence[str], file: IO[bytes], tell: Tell
) -> dict[str, SourceSample]:
    """Write the sample. A special token's spelling is cut out, so that no merge can make it a second time."""
    spellings = re.compile(b"|".join(re.escape(each.encode()) for each in sorted(specials, key=len, reverse=True)))
    aside = {stock: _set_aside(stock) for stock in stocks}
    doubtful, seen, sizes = {text for own in aside.values() for text in own}, set[bytes](), {}
    for stock, quota in stocks.items():
        times = _times(stock, quota)
        sizes[stock] = int(times @ stock.lots)
        for texts, lots in stock.pieces():
            seen |= doubtful.intersection(texts.filter(arrow_array(times[lots] > 0)).to_pylist())
            for turn in range(times[lots].max(initial=0)):
                file.write(spellings.sub(SEPARATOR, _separated(texts.filter(arrow_array(times[lots] > turn))).data))
            tell("Drawing the sample", file.tell(), sum(stocks.values()))
    return {
        stock.source: SourceSample(sizes[stock], [text.decode() for text in own if text not in seen])
        for stock, own in aside.items()
    }


def draw_sample(plan: Plan, most: int, specials: Sequence[str], file: IO[bytes], tell: Tell) -> TextSample:
    """Write at most about `most` bytes of text to `file`, with the trainer's separator after each piece."""
    stocks, quotas, scarcest = _read(plan, most, tell)
    sources = _write(dict(zip(stocks, quotas, strict=True)), specials, file, tell)
    return TextSample(sources, scarcest, sum(quotas) + len(quotas) >= most)
