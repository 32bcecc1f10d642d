"""A source as one stream of parts that depends on no budget, tokenized only as far as it is needed."""

from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future, wait
from contextlib import suppress
from contextvars import copy_context
from dataclasses import dataclass, field, replace
from threading import Event, RLock
from typing import NamedTuple

from tokenmill.concurrency import STOP, Threads, ordered_map, result_of
from tokenmill.errors import TokenmillError, TransientError
from tokenmill.format.manifest import SourceRecord, UnitRecord
from tokenmill.parts.cache import INDEX_BYTES, DamagedPart, Index
from tokenmill.parts.tokenize import Outcome, Part, UnitJob, cached_parts, remake_part
from tokenmill.recipe.model import Source
from tokenmill.run.workers import Workers
from tokenmill.sources.bad_rows import check_bad_rows

#: Usable tokens for each listed byte, before any unit is known. Too high is safe: less is read ahead.
FIRST_GUESS = 2.0
LOOKUPS_AT_ONCE = 16
#: Every source may hold this much of its coming parts' indexes.
INDEX_AHEAD_BYTES = 4 << 20


class Entry(NamedTuple):
    unit: int
    job: UnitJob
    part: Part


@dataclass
class _Running:
    unit: int
    future: Future[Outcome] = field(default_factory=Future)
    tokens: int = 0

    def advance(self, tokens: int) -> None:
        self.tokens += tokens


class Stream:
    """`entries` holds only parts that are certainly needed, so read-ahead adds no error and no count."""

    def __init__(
        self,
        name: str,
        source: Source,
        jobs: Sequence[UnitJob],
        workers: Workers,
        pinned: tuple[SourceRecord, list[UnitRecord]] | None,
    ) -> None:
        self.name, self.source, self.jobs = name, source, list(jobs)
        self._workers, self._pinned = workers, pinned
        self._lock = RLock()
        self.tokenized: set[int] = set()  # the units that this run encoded, whole or in part
        self.disagreed = False
        self._rewind()

    def _rewind(self) -> None:
        self.entries: list[Entry] = []
        self.usable = 0
        self._bad_rows = 0
        self._unit = self._part = 0  # what comes next
        self._known: dict[int, Outcome] = {}  # from that unit on
        self._running: deque[_Running] = deque()
        self._seen_bytes = self._seen_tokens = 0  # of whole units
        self._indexes: dict[int, Future[Index]] = {}  # by entry

    def without_accelerator(self) -> None:
        self.jobs = [replace(job, accelerate=False) for job in self.jobs]
        self._rewind()

    @property
    def exhausted(self) -> bool:
        return self._unit == len(self.jobs)

    @property
    def cached(self) -> int:
        return len({entry.unit for entry in list(self.entries)} - self.tokenized)

    def tokens_so_far(self) -> int:
        return self.usable + sum(running.tokens for running in list(self._running))

    def estimated_total(self) -> int | None:
        if self.exhausted or not self._seen_bytes:
            return self.usable if self.exhausted else None
        return sum(job.unit.size for job in self.jobs) * self._seen_tokens // self._seen_bytes

    def _satisfied(self, need: int | None) -> bool:
        return self.exhausted or (need is not None and self.usable >= need)

    def _take_known(self, need: int | None) -> None:
        while not self._satisfied(need) and self._part < len((known := self._known.get(self._unit, Outcome())).parts):
            entry = Entry(self._unit, self.jobs[self._unit], known.parts[self._part])
            self._accept(entry)
            self.entries.append(entry)
            self.usable += entry.part.usable
            self._part += 1
            if entry.part.receipt.last:
                self._seen_bytes += entry.job.unit.size
                self._seen_tokens += sum(part.usable for part in self._known.pop(self._unit).parts)
                self._unit, self._part = self._unit + 1, 0

    def fill_from_cache(self, need: int | None) -> bool:
        """Whether the cache alone is enough. Nothing is tokenized."""
        with self._lock:
            self._take_known(need)
            if self._satisfied(need) or self._unit in self._known:
                return self._satisfied(need)
            at_once = 1 if self.jobs[0].cache.root.is_local else LOOKUPS_AT_ONCE
            with Threads(at_once) as threads:
                for unit, outcome in enumerate(
                    ordered_map(threads, cached_parts, self.jobs[self._unit :], at_once), self._unit
                ):
                    self._known.setdefault(unit, outcome)
                    self._take_known(need)
                    if self._satisfied(need) or self._unit == unit:
                        break
            return self._satisfied(need)

    def fill(self, need: int | None) -> None:
        """Go on until the stream holds `need` usable tokens, or to its end."""
        with self._lock:
            abandon = Event()
            try:
                self.fill_from_cache(need)
                while not self._satisfied(need):
                    self._raise_known_error()
                    self._launch(need, abandon)
                    self._collect(self._running[0], result_of(self._running[0].future))
                    self._running.popleft()
                    self._take_known(need)
            except TokenmillError as error:
                raise type(error)(f'source "{self.name}": {error}') from None
            finally:
                abandon.set()
                self._settle()

    def _raise_known_error(self) -> None:
        known = self._known.get(self._unit, Outcome())
        if (error := known.error) is None:
            return
        known.error = None  # a retry starts the unit again
        if not isinstance(error, TransientError):
            for part in known.parts:  # what came before the damage cannot be trusted either
                self.jobs[self._unit].cache.forget(part.receipt.key)
            del self._known[self._unit]
            self.entries = self.entries[: len(self.entries) - self._part]
            self.usable, self._part = sum(entry.part.usable for entry in self.entries), 0
        raise error

    def _launch(self, need: int | None, abandon: Event) -> None:
        """Start the next unit, and those after it that the estimate says will be needed."""
        rate = 1.1 * self._seen_tokens / self._seen_bytes if self._seen_tokens and self._seen_bytes else FIRST_GUESS
        slots = self._workers.slots(self.source.local)
        if not self._running or self._running[0].unit != self._unit:
            self._running.appendleft(self._start(self._unit, need, abandon))
        while len(self._running) < 2 * slots and (unit := self._running[-1].unit + 1) < len(self.jobs):
            coming = rate * sum(self.jobs[running.unit].unit.size for running in self._running)
            if need is not None and self.usable + coming >= need:
                break
            self._running.append(self._start(unit, need, abandon))

    def _start(self, unit: int, need: int | None, abandon: Event) -> _Running:
        running = _Running(unit)
        taken = self._known[unit].parts[: self._part] if unit == self._unit and self._part else []
        unit_need = None if need is None else need - self.usable + sum(part.usable for part in taken)
        # Each return to a stream reads it from its start, so each goes at least a quarter further.
        at_least = len(taken) + 1 + len(taken) // 4
        context = copy_context()
        context.run(STOP.set, abandon)
        arguments = self.jobs[unit], unit_need, at_least, running.advance, self.source.local
        running.future = context.run(self._workers.tokenize, *arguments)
        return running

    def _collect(self, running: _Running, outcome: Outcome) -> None:
        self._known[running.unit] = outcome
        self.disagreed |= outcome.disagreed
        if any(part.fresh for part in outcome.parts):
            self.tokenized.add(running.unit)

    def _settle(self) -> None:
        """Keep what read-ahead has finished, and drop the rest."""
        wait([running.future for running in self._running if not running.future.cancel()], timeout=2)
        for running in self._running:
            if running.future.done() and not running.future.cancelled() and not running.future.exception():
                self._collect(running, replace(running.future.result(), error=None))
        self._running.clear()

    def _accept(self, entry: Entry) -> None:
        receipt, files = entry.part.receipt, entry.job.unit.files
        if self._pinned and [receipt.index_checksum] != self._pinned[1][entry.unit]["parts"][entry.part.number :][:1]:
            before = {record["url"]: record["identity"] for record in self._pinned[0]["inputs"]}
            names = [file.name for file in files if before.get(file.url) != file.identity] or [files[0].name]
            raise TokenmillError(
                f"{' or '.join(names[:5])} has changed since the build. Put it back, or build from the recipe."
            )
        bad_rows = self._bad_rows + receipt.dropped.get("bad_row", 0)
        check_bad_rows(entry.job.unit, receipt.bad_rows, bad_rows, self.source)
        self._bad_rows = bad_rows

    def entry(self, number: int, shortfall: int | None) -> Entry | None:
        """The stream's `number`-th part. The caller lacks at least `shortfall` tokens."""
        while number >= len(self.entries) and not self.exhausted:
            self.fill(None if shortfall is None else self.usable + shortfall)
        return self.entries[number] if number < len(self.entries) else None

    def _fetch_indexes_after(self, number: int) -> None:
        size = 0
        for coming, entry in enumerate(self.entries[number + 1 : number + LOOKUPS_AT_ONCE], number + 1):
            if (size := size + INDEX_BYTES * entry.part.receipt.documents) > INDEX_AHEAD_BYTES:
                return
            if coming not in self._indexes:
                self._indexes[coming] = self._workers.threads.submit(entry.job.cache.index, entry.part.receipt)

    def index(self, number: int) -> Index:
        """Of the `number`-th part. From a remote cache, the next few are fetched meanwhile."""
        entry, fetched = self.entries[number], self._indexes.pop(number, None)
        if not entry.job.cache.root.is_local:
            self._fetch_indexes_after(number)
        with suppress(DamagedPart):
            return result_of(fetched) if fetched else entry.job.cache.index(entry.part.receipt)
        self.repair(entry)
        try:
            return entry.job.cache.index(entry.part.receipt)
        except DamagedPart:
            raise TransientError(f"a part in {entry.job.cache.root} went missing twice. Run the build again.") from None

    def repair(self, entry: Entry) -> None:
        """Make a damaged or pruned part again. The layout already counts on its exact contents."""
        old, new = entry.part.receipt, remake_part(entry.job, entry.part.number)
        self.tokenized.add(entry.unit)
        if (new.tokens_checksum, new.index_checksum) != (old.tokens_checksum, old.index_checksum):
            name = entry.job.unit.files[0].name
            raise TokenmillError(
                f'source "{self.name}": {name} no longer gives its cached tokens. Run the build again.'
            )
