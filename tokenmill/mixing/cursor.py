"""Take one source's documents in their order, for one split or stage after another."""

from collections import deque
from collections.abc import Iterator
from concurrent.futures import Executor
from dataclasses import dataclass, field
from itertools import chain

import numpy as np

from tokenmill.concurrency import check_stop
from tokenmill.digest import salt
from tokenmill.errors import TokenmillError
from tokenmill.filters import OUTCOMES, DocumentFilter, columns_for
from tokenmill.filters.decontaminate import CONTAMINATED, OverlapColumn, OverlapTally
from tokenmill.filters.dedup import SignatureColumn
from tokenmill.filters.rule import Claims
from tokenmill.filters.score import TIMES, ScoreColumn, SortKeyColumn, lack_a_number, ranked
from tokenmill.filters.splits import CARRIED, PASSES_MADE, SERVED, GroupColumn
from tokenmill.inputs.units import ARCHIVES, Unit
from tokenmill.mixing.history import History
from tokenmill.mixing.layout import ChosenDocuments, InputTable, allowed_tokens, later_epochs, tokens_of
from tokenmill.mixing.ledger import Ledger
from tokenmill.mixing.passes import DocumentKeys, addresses
from tokenmill.mixing.stream import document_stream, groups_first
from tokenmill.mixing.supply import SourceParts, parts_of
from tokenmill.parts.cache import DamagedPart, PartCache
from tokenmill.parts.columns import IdentityColumn, NamedColumns
from tokenmill.parts.job import Part, columns_in_turn
from tokenmill.parts.notes import PartNotes
from tokenmill.plan.plan import Plan
from tokenmill.recipe.curriculum import SourceBudget
from tokenmill.sources.faults import describe_places
from tokenmill.tables.records import (
    DOCUMENT,
    Destination,
    Spill,
    Table,
    UntakenDocuments,
    reaching,
    rows_of,
    with_own_columns,
)


@dataclass(frozen=True)
class Selection:
    """What the cursors of one selection write to."""

    plan: Plan
    spill: Spill
    claims: Claims
    overlaps: OverlapTally
    lookups: Executor
    files: InputTable
    history: History | None
    parts: list[Part] = field(default_factory=list)


def _copies_due(table: Table) -> np.ndarray:
    """Return the copies of each document that `repeat` asks for, less those that earlier runs were served."""
    return table[TIMES].astype(np.int64) - table.get(PASSES_MADE, 0)


class SourceCursor:
    def __init__(self, selection: Selection, supply: SourceParts, ledger: Ledger, own_validation: bool = False) -> None:
        plan, self._name = selection.plan, supply.source
        self._selection, self._ledger, self._own_validation = selection, ledger, own_validation
        self._filter = DocumentFilter.of(plan, self._name, own_validation=own_validation)
        self._seed = salt("sample", plan.recipe.seed) if plan.recipe.shuffle else None
        inputs = plan.sources[self._name]
        self._units = inputs.validation_units if own_validation else inputs.units
        waves = supply.validation_waves if own_validation else supply.waves
        self._parts, self._exhausted = parts_of(waves), own_validation or supply.exhausted
        # Parts are numbered in the source's order, which is not the order in which they are opened.
        ordered = sorted(self._parts, key=lambda part: part.order)
        self._numbers = {part.order: number for number, part in enumerate(ordered, len(selection.parts))}
        selection.parts.extend(ordered)
        self._needed = columns_for(plan, self._name, own_validation)
        self._columns = self._columns_in_turn()
        self._stream = document_stream(waves, map(self._open, self._parts), self._seed, selection.spill)
        self._untaken = UntakenDocuments({}, selection.spill)
        self._first_epoch: list[ChosenDocuments] = []  # and the served documents that have passes left
        self._later = later_epochs(self._first_epoch, selection.spill, self._seed)
        self._epoch, self._unmet = 0, False  # of the untaken
        self._allowed = 0  # tokens, over all epochs
        self.by_share: dict[Destination, list[ChosenDocuments]] = {Destination.val: [], Destination.test: []}
        self.lacks = 0  # tokens that were asked of parts which have not been made

    def _columns_in_turn(self) -> Iterator[NamedColumns]:
        plan, ranking = self._selection.plan, self._ledger.losses.ranking

        def completed(columns: NamedColumns) -> NamedColumns:
            columns = {**columns, "hash": columns[IdentityColumn.name]} if plan.goes_by_tokens else columns
            return ranked(self._filter.source, columns, ranking.cutoffs) if ranking else columns

        # A generator would hold a part's index for each source, while it waits.
        return map(
            completed, columns_in_turn(PartCache(plan.cache), self._parts, self._needed, self._selection.lookups)
        )

    def _file_numbers(self, unit: Unit, part: Part, indices: np.ndarray) -> np.ndarray:
        table = self._selection.files
        if unit.files[0].format not in ARCHIVES:
            return table.number_files(self._name, unit.files, indices)
        if (notes := PartCache(self._selection.plan.cache).notes(part.receipt)) is None:
            raise DamagedPart(part.receipt.key)
        return table.number_members(self._name, unit.files[0], PartNotes.of(notes).members, indices)

    def _with_history(self, columns: NamedColumns, files: np.ndarray, history: History) -> NamedColumns:
        lengths = columns["length"]
        keys = DocumentKeys(columns[IdentityColumn.name], columns["origin"], None)
        if history.has_addresses:
            numbers, inverse = np.unique(files, return_inverse=True)
            names = [self._selection.files.address(number) for number in numbers.tolist()]
            keys = keys._replace(addresses=addresses(np.array(names, np.uint64)[inverse], columns["place"]))
        added = {CARRIED: history.held_out.of(keys) > 0}
        if GroupColumn.name in columns:
            added[CARRIED] |= np.isin(columns[GroupColumn.name], history.groups)
        if history.served:
            served = (passes := history.served.of(keys)) > 0
            added[PASSES_MADE] = passes
            self._ledger.served.update(
                documents=int(served.sum()),
                tokens=int(lengths.sum(where=served, dtype=np.int64)),
                passes=int((lengths * passes).sum()),
                left=self._filter.usable({**columns, **added}),
            )
        return {**columns, **added}

    def _open(self, part: Part) -> Table:
        columns, unit, history = next(self._columns), self._units[part.unit], self._selection.history
        files = self._file_numbers(unit, part, columns["file"])
        columns = self._with_history(columns, files, history) if history else columns
        documents = np.empty(len(files), DOCUMENT)
        documents["part"], documents["file"] = self._numbers[part.order], files
        for name in ("length", "place", "origin"):
            documents[name] = columns[name]
        documents["start"] = np.cumsum(columns["length"], dtype=np.uint32) - columns["length"]
        self._ledger.open(unit, part, self._filter.specials, self._own_validation)
        spent = {IdentityColumn.name, *(DOCUMENT.names or ())}
        return {name: each for name, each in columns.items() if name not in spent} | {"document": documents}

    def _refill(self) -> bool:
        self._untaken = UntakenDocuments(next(self._stream, {}), self._selection.spill)
        return bool(self._untaken)

    def _choose(self, table: Table, split: Destination, epoch: int = 0) -> ChosenDocuments:
        self._ledger.deliver(split, table["document"]["length"])
        return self._stored(table, split, epoch)

    def _stored(self, table: Table, split: Destination, epoch: int) -> ChosenDocuments:
        keys = table.get(SortKeyColumn.name) if split == Destination.train else None
        stored = ChosenDocuments.of(table["document"], keys, epoch, self._selection.spill)
        has_text = split != Destination.train and not self._filter.source.shape
        return stored._replace(text_bytes=int(table["size"].sum(dtype=np.int64))) if has_text else stored

    def _choose_copies(self, table: Table) -> list[ChosenDocuments]:
        """Choose training documents, each as often as `repeat` still asks for it."""
        if TIMES not in table:
            return [self._choose(table, Destination.train)]
        chosen, copies = [], _copies_due(table)
        for times in np.unique(copies).tolist():
            own = rows_of(table, np.flatnonzero(copies == times))
            chosen += self._stored(own, Destination.train, 0).repeated(times)
            self._ledger.deliver(Destination.train, own["document"]["length"], times)
        return chosen

    def _outcomes(self, table: Table, split: Destination) -> tuple[np.ndarray, np.ndarray]:
        return self._filter.judge(with_own_columns(table), split, self._selection.claims)

    def _judge(self, split: Destination, need: int | None) -> tuple[Table, np.ndarray, np.ndarray]:
        """Judge the documents up to the one that reaches `need`, or all. An outcome depends only on those before it."""
        rows = self._untaken.likely_rows(need)
        while True:
            table = self._untaken.head(rows)
            (outcomes, counted), lengths = self._outcomes(table, split), table["document"]["length"]
            if TIMES in table and split == Destination.train:
                lengths = lengths * _copies_due(table)
            count = len(lengths) if need is None else reaching(np.where(counted, lengths, 0), need)
            if count < len(lengths) or rows >= len(self._untaken):
                self._untaken.advance(count)
                return rows_of(table, slice(count)), outcomes[:count], counted[:count]
            rows *= 4

    def _take_fresh(self, split: Destination, need: int | None) -> list[ChosenDocuments]:
        taken, outcomes, counted = self._judge(split, need)
        claims = self._selection.claims
        self._ledger.settle(taken, outcomes)
        if OverlapColumn.name in taken:
            dropped = np.flatnonzero(outcomes == OUTCOMES.index(CONTAMINATED.reason))
            self._selection.overlaps.add(taken["document"]["file"][dropped], taken[OverlapColumn.name][dropped])
        served = outcomes == OUTCOMES.index(SERVED.reason)
        if claims.chosen is not None:
            claims.claim(rows_of(taken, np.flatnonzero((outcomes < len(Destination)) | served)))
        for held in claims.held.keys() & (set(Destination) if claims.holds_shares else {split}):
            own = np.flatnonzero(outcomes == held if claims.holds_shares else counted)
            claims.hold(held, taken["hash"].take(own), taken["document"]["origin"].take(own))
        for held in self.by_share if GroupColumn.name in taken else ():
            claims.hold_groups(held, taken[GroupColumn.name][outcomes == held])
        if served.any():
            self._keep_for_later(rows_of(taken, np.flatnonzero(served)))
        for held, chosen in self.by_share.items():
            if len(which := np.flatnonzero((outcomes == held) & ~counted)):
                chosen.append(self._choose(rows_of(taken, which), held))
        if not counted.any():
            return []
        table = taken if counted.all() else rows_of(taken, np.flatnonzero(counted))
        if split != Destination.train:
            return [self._choose(table, split)]
        self._refuse_missing_scores(table)
        if claims.chosen is None:  # dedup leaves no duplicate to estimate
            self._ledger.distinct.add(table["hash"])
        chosen = self._choose_copies(table)
        self._ledger.first_epoch_tokens += tokens_of(chosen)
        self._first_epoch += chosen
        return chosen

    def _keep_for_later(self, served: Table) -> None:
        times = served.get(TIMES, np.ones(len(served[PASSES_MADE]), np.uint8))
        epochs = served[PASSES_MADE] // times
        for epoch in np.unique(epochs[epochs < self._filter.source.max_epochs]).tolist():
            for own_times in np.unique(times[epochs == epoch]).tolist():
                table = rows_of(served, np.flatnonzero((epochs == epoch) & (times == own_times)))
                self._refuse_missing_scores(table)
                self._first_epoch += self._stored(table, Destination.train, epoch).repeated(own_times)

    def _refuse_missing_scores(self, table: Table) -> None:
        if (lacking := lack_a_number(table)) is None or not lacking.any():
            return
        first, source = rows_of(table, np.flatnonzero(lacking)[:1]), self._filter.source
        has_score = ScoreColumn.name not in first or not np.isnan(first[ScoreColumn.name][0])
        place = self._selection.files[int(first["document"]["file"][0])][1], int(first["document"]["place"][0])
        key = f"order_by: {source.order_by}" if has_score else "score"
        raise TokenmillError(
            f'source "{self._name}": {describe_places([place])[0]}: it has no number for {key}. '
            "Write one as in 2.5, with a point, or set on_bad_row: skip to drop such rows."
        )

    def _bring_groups_forward(self, split: Destination, count: int) -> None:
        selection = self._selection
        tables = chain([self._untaken.take(len(self._untaken))] if self._untaken else [], self._stream)
        seed = salt("groups", selection.plan.recipe.seed, split.name)
        self._stream, lacking = groups_first(
            tables, count, lambda each: self._outcomes(each, split)[1], seed, selection.spill
        )
        self.lacks += 0 if self._exhausted else lacking

    def _take_repeat(self, need: int) -> ChosenDocuments:
        if not (self._epoch and self._untaken):  # under `unique_tokens`, the first epoch leaves documents untaken
            self._epoch, self._unmet, table = next(self._later)
            self._untaken = UntakenDocuments(table, self._selection.spill)
        table = self._untaken.head(min(need, len(self._untaken)))  # a document has more than one token
        self._untaken.advance(count := reaching(table["document"]["length"], need))
        if self._unmet:
            self._ledger.take_back(SERVED.reason, table["document"]["length"][:count])
        return self._choose(rows_of(table, slice(count)), Destination.train, self._epoch)

    def _room(self, split: Destination) -> int | None:
        """Return how many more tokens `unique_tokens` lets the first epoch take."""
        most = self._filter.source.unique_tokens if split == Destination.train else None
        return most and max(most - self._ledger.first_epoch_tokens, 0)

    def take(self, split: Destination, ask: SourceBudget, *, last: bool = False) -> list[ChosenDocuments]:
        """Take whole documents, up to the first that reaches the ask; fewer if the source runs dry or `lacks` parts."""
        chosen: list[ChosenDocuments] = []
        need = ask.tokens
        if need and split != Destination.train and self._filter.source.split_by and not self._own_validation:
            self._bring_groups_forward(split, need)
        while need is None or need > 0:
            check_stop()
            room = self._room(split)
            if not self._epoch and room != 0 and (self._untaken or self._refill()):
                new = self._take_fresh(split, min(filter(None, (need, room)), default=None))
            elif not self._exhausted and room != 0:
                self.lacks += min(filter(None, (need, room)), default=0)
                break
            elif split == Destination.train and need is not None and not ask.at_most and need <= self.repeats_left():
                new = [self._take_repeat(need)]
            else:
                break
            chosen += new
            need = None if need is None else need - tokens_of(new)
        if last:
            self._untaken = UntakenDocuments({}, self._selection.spill)
        self._untaken.set_aside()
        return chosen

    def repeats_left(self) -> int:
        """Return how many tokens later epochs can still give."""
        if not self._epoch:
            self._allowed = allowed_tokens(self._first_epoch, self._filter.source.max_epochs)
        return max(self._allowed - self._ledger.delivered["train"], 0)

    def hold_out_everything(self) -> None:
        """Hold out all of a dataset's own validation split, also the texts that `val` has no room for."""
        claims = self._selection.claims
        deque(self._stream, 0)  # which enters every part in the ledger
        for columns in self._columns_in_turn():
            claims.hold(Destination.val, columns["hash"], columns["origin"])
            if GroupColumn.name in columns:
                claims.hold_groups(Destination.val, columns[GroupColumn.name])
            if claims.near is not None:
                claims.keep_away_from(columns[SignatureColumn.name])
