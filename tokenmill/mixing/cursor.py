"""Take one source's documents in their order, for one split or stage after another."""

from collections import deque
from concurrent.futures import Executor
from dataclasses import dataclass, field

import numpy as np

from tokenmill.concurrency import check_stop
from tokenmill.digest import salt
from tokenmill.errors import TokenmillError
from tokenmill.filters import OUTCOMES, DocumentFilter, columns_for
from tokenmill.filters.decontaminate import CONTAMINATED, OverlapColumn, OverlapTally
from tokenmill.filters.dedup import SignatureColumn
from tokenmill.filters.rule import Claims
from tokenmill.filters.score import ScoreColumn
from tokenmill.filters.splits import CARRIED, PASSES_MADE, SERVED
from tokenmill.inputs.units import ARCHIVES, Unit
from tokenmill.mixing.history import History
from tokenmill.mixing.layout import ChosenDocuments, InputTable, allowed_tokens, later_epochs, tokens_of
from tokenmill.mixing.ledger import Ledger
from tokenmill.mixing.passes import DocumentKeys, addresses
from tokenmill.mixing.stream import document_stream
from tokenmill.mixing.supply import SourceParts, parts_of
from tokenmill.parts.cache import DamagedPart, PartCache
from tokenmill.parts.columns import IdentityColumn, NamedColumns
from tokenmill.parts.job import Part, columns_in_turn
from tokenmill.parts.notes import PartNotes
from tokenmill.plan.plan import Plan
from tokenmill.recipe.curriculum import SourceBudget
from tokenmill.sources.faults import describe_places
from tokenmill.sources.scores import has_no_score
from tokenmill.storage.spill import Spill
from tokenmill.tables.records import DOCUMENT, Destination, Table, UntakenDocuments, reaching, rows_of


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
        self._needed = columns = columns_for(plan, self._name, own_validation)
        self._columns = columns_in_turn(PartCache(plan.cache), self._parts, columns, selection.lookups)
        self._stream = document_stream(waves, map(self._open, self._parts), self._seed, selection.spill)
        self._untaken = UntakenDocuments({}, selection.spill)
        self._first_epoch: list[ChosenDocuments] = []  # and the served documents that have passes left
        self._later = later_epochs(self._first_epoch, selection.spill, self._seed)
        self._epoch, self._unmet = 0, False  # of the untaken
        self._allowed = 0  # tokens, over all epochs
        self.by_share: dict[Destination, list[ChosenDocuments]] = {Destination.val: [], Destination.test: []}
        self.lacks = 0  # tokens that were asked of parts which have not been made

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
        if history.served:
            served = (passes := history.served.of(keys)) > 0
            added[PASSES_MADE] = passes
            self._ledger.served.update(
                documents=int(served.sum()),
                tokens=int(lengths.sum(where=served, dtype=np.int64)),
                passes=int((lengths * passes).sum()),
                left=self._filter.usable({**columns, **added}),
            )
        return {name: each for name, each in columns.items() if name != IdentityColumn.name} | added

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
        return {name: each for name, each in columns.items() if name not in (DOCUMENT.names or ())} | {
            "document": documents
        }

    def _refill(self) -> bool:
        self._untaken = UntakenDocuments(next(self._stream, {}), self._selection.spill)
        return bool(self._untaken)

    def _choose(self, table: Table, split: Destination, epoch: int = 0) -> ChosenDocuments:
        self._ledger.deliver(split, table["document"]["length"])
        return self._stored(table, split, epoch)

    def _stored(self, table: Table, split: Destination, epoch: int) -> ChosenDocuments:
        scores = table.get(ScoreColumn.name) if split == Destination.train else None
        return ChosenDocuments.of(table["document"], scores, epoch, self._selection.spill)

    def _judge(self, split: Destination, need: int | None) -> tuple[Table, np.ndarray, np.ndarray]:
        """The documents up to the one that reaches `need`, or all. An outcome depends only on those before it."""
        rows = self._untaken.likely_rows(need)
        while True:
            table = self._untaken.head(rows)
            lengths = np.ascontiguousarray(table["document"]["length"])
            columns = table | {"length": lengths, "origin": table["document"]["origin"]}
            outcomes, counted = self._filter.judge(columns, split, self._selection.claims)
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
        if served.any():
            self._keep_for_later(rows_of(taken, np.flatnonzero(served)))
        for held, chosen in self.by_share.items():
            if len(which := np.flatnonzero((outcomes == held) & ~counted)):
                chosen.append(self._choose(rows_of(taken, which), held))
        if not counted.any():
            return []
        table = taken if counted.all() else rows_of(taken, np.flatnonzero(counted))
        chosen = [self._choose(table, split)]
        if split == Destination.train:
            self._refuse_missing_scores(table)
            if claims.chosen is None:  # dedup leaves no duplicate to estimate
                self._ledger.distinct.add(table["hash"])
            self._ledger.first_epoch_tokens += chosen[0].tokens
            self._first_epoch += chosen
        return chosen

    def _keep_for_later(self, served: Table) -> None:
        for passes in np.unique(served[PASSES_MADE]).tolist():
            if passes < self._filter.source.max_epochs:
                self._refuse_missing_scores(table := rows_of(served, np.flatnonzero(served[PASSES_MADE] == passes)))
                self._first_epoch.append(self._stored(table, Destination.train, passes))

    def _refuse_missing_scores(self, table: Table) -> None:
        if ScoreColumn.name not in table or not len(
            lacking := table["document"][has_no_score(table[ScoreColumn.name])]
        ):
            return
        _, file = self._selection.files[int(lacking["file"][0])]
        raise TokenmillError(
            f'source "{self._name}": {describe_places([(file, int(lacking["place"][0]))])[0]}: it has no number '
            f"for order_by: {self._filter.source.order_by}. Fill it in, or set on_bad_row: skip to drop such rows."
        )

    def _take_repeat(self, need: int) -> ChosenDocuments:
        if not self._untaken:
            self._epoch, self._unmet, table = next(self._later)
            self._untaken = UntakenDocuments(table, self._selection.spill)
        table = self._untaken.head(min(need, len(self._untaken)))  # a document has more than one token
        self._untaken.advance(count := reaching(table["document"]["length"], need))
        if self._unmet:
            self._ledger.take_back(SERVED.reason, table["document"]["length"][:count])
        return self._choose(rows_of(table, slice(count)), Destination.train, self._epoch)

    def take(self, split: Destination, ask: SourceBudget, *, last: bool = False) -> list[ChosenDocuments]:
        """Whole documents, up to the first that reaches the ask. Fewer when the source runs dry, or `lacks` parts."""
        chosen: list[ChosenDocuments] = []
        need = ask.tokens
        while need is None or need > 0:
            check_stop()
            if not self._epoch and (self._untaken or self._refill()):
                new = self._take_fresh(split, need)
            elif not self._exhausted:
                self.lacks += need or 0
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
        claims, cache = self._selection.claims, PartCache(self._selection.plan.cache)
        deque(self._stream, 0)  # which enters every part in the ledger
        for columns in columns_in_turn(cache, self._parts, self._needed, self._selection.lookups):
            claims.hold(Destination.val, columns["hash"], columns["origin"])
            if claims.near is not None:
                claims.keep_away_from(columns[SignatureColumn.name])
