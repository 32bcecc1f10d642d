"""Take consecutive slices of one source's parts."""

from concurrent.futures import Executor
from dataclasses import dataclass, field

import numpy as np

from tokenmill.concurrency import check_stop
from tokenmill.digest import salt
from tokenmill.errors import TokenmillError
from tokenmill.mixing.hashing import permutation
from tokenmill.mixing.inputs import InputTable
from tokenmill.mixing.layout import ChosenDocuments, tokens_of
from tokenmill.mixing.ledger import Ledger, OverlapTally
from tokenmill.mixing.records import DOCUMENT, reaching, token_count
from tokenmill.mixing.rules.contamination import CONTAMINATED
from tokenmill.mixing.rules.rule import Claims, Destination
from tokenmill.mixing.sieve import FATES, Sieve, columns_for
from tokenmill.mixing.supply import SourceParts
from tokenmill.mixing.untaken import Table, Untaken, rows_of
from tokenmill.parts.ahead import columns_in_turn
from tokenmill.parts.cache import DamagedPart, PartCache
from tokenmill.parts.columns.column import NamedColumns
from tokenmill.parts.columns.overlap import OverlapColumn
from tokenmill.parts.columns.score import ScoreColumn
from tokenmill.parts.job import Part
from tokenmill.parts.notes import PartNotes
from tokenmill.plan.plan import Plan
from tokenmill.recipe.curriculum import Ask
from tokenmill.sources.bad_rows import describe_places
from tokenmill.sources.kinds import ARCHIVES
from tokenmill.sources.scores import has_no_score
from tokenmill.sources.units import Unit
from tokenmill.storage.spill import Spill


@dataclass(frozen=True)
class Selection:
    """What the cursors of one selection write to."""

    plan: Plan
    spill: Spill
    claims: Claims
    overlaps: OverlapTally
    lookups: Executor
    files: InputTable
    parts: list[Part] = field(default_factory=list)


class SourceCursor:
    def __init__(self, selection: Selection, supply: SourceParts, ledger: Ledger, own_validation: bool = False) -> None:
        plan, self._name = selection.plan, supply.source
        self._selection, self._ledger, self._own_validation = selection, ledger, own_validation
        self._sieve = Sieve.of(plan, self._name, own_validation=own_validation)
        self._seed = plan.recipe.seed if plan.recipe.shuffle else None
        inputs = plan.sources[self._name]
        self._units = inputs.validation_units if own_validation else inputs.units
        self._parts = supply.validation_parts if own_validation else supply.parts
        self._exhausted = own_validation or supply.exhausted
        columns = () if own_validation else columns_for(plan, self._name)
        self._columns = columns_in_turn(PartCache(plan.cache), self._parts, columns, selection.lookups)
        self._opened = 0
        self._untaken = Untaken({}, selection.spill)
        self._first_epoch: list[ChosenDocuments] = []
        self._repeated = 0  # how many of those have been taken up again
        self.by_share: dict[Destination, list[ChosenDocuments]] = {Destination.val: [], Destination.test: []}
        self.lacks = 0  # tokens that were asked of parts which have not been made

    def _file_numbers(self, unit: Unit, part: Part, indices: np.ndarray) -> np.ndarray:
        table = self._selection.files
        if unit.files[0].format not in ARCHIVES:
            return table.number_files(self._name, unit.files, indices)
        if (notes := PartCache(self._selection.plan.cache).notes(part.receipt)) is None:
            raise DamagedPart(part.receipt.key)
        return table.number_members(self._name, unit.files[0], PartNotes.of(notes).members, indices)

    def _open_next(self) -> NamedColumns | None:
        if (columns := next(self._columns, None)) is None:
            return None
        selection, part = self._selection, self._parts[self._opened]
        unit, lengths = self._units[part.unit], columns["length"]
        documents = np.empty(len(lengths), DOCUMENT)
        documents["part"], documents["length"] = len(selection.parts), lengths
        documents["start"] = np.cumsum(lengths, dtype=np.uint32) - lengths
        documents["file"], documents["place"] = self._file_numbers(unit, part, columns["file"]), columns["place"]
        table = {name: each for name, each in columns.items() if name not in ("length", "file", "place")}
        table["document"] = documents
        if self._seed is not None:
            table = rows_of(table, permutation(len(documents), salt(unit.salt(self._seed), part.number)))
        self._untaken = Untaken(table, selection.spill)
        selection.parts.append(part)
        self._ledger.open(unit, part, self._sieve.specials, self._own_validation)
        self._opened += 1
        return columns

    def _choose(self, table: Table, split: Destination, epoch: int = 0) -> ChosenDocuments:
        spill, documents = self._selection.spill, table["document"]
        self._ledger.deliver(split, documents["length"])
        scores = (
            spill.put(table[ScoreColumn.name]) if ScoreColumn.name in table and split == Destination.train else None
        )
        return ChosenDocuments(int(documents["part"][0]), spill.put(documents), scores, token_count(documents), epoch)

    def _judge(self, split: Destination, need: int | None) -> tuple[Table, np.ndarray, np.ndarray]:
        """The documents up to the one that reaches `need`, or all. A fate depends only on those before it."""
        rows = self._untaken.likely_rows(need)
        while True:
            table = self._untaken.head(rows)
            lengths = np.ascontiguousarray(table["document"]["length"])
            fates, counted = self._sieve.judge(table | {"length": lengths}, split, self._selection.claims)
            count = len(lengths) if need is None else reaching(np.where(counted, lengths, 0), need)
            if count < len(lengths) or rows >= len(self._untaken):
                self._untaken.advance(count)
                return rows_of(table, slice(count)), fates[:count], counted[:count]
            rows *= 4

    def _take_fresh(self, split: Destination, need: int | None) -> list[ChosenDocuments]:
        taken, fates, counted = self._judge(split, need)
        claims = self._selection.claims
        self._ledger.settle(fates)
        if OverlapColumn.name in taken:
            dropped = np.flatnonzero(fates == FATES.index(CONTAMINATED.reason))
            self._selection.overlaps.add(taken["document"]["file"][dropped], taken[OverlapColumn.name][dropped])
        if claims.chosen is not None:
            claims.chosen.add(taken["hash"][fates < len(Destination)])
        for held, chosen in self.by_share.items():
            if len(which := np.flatnonzero((fates == held) & ~counted)):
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
        else:
            claims.held[split].add(table["hash"])
        return chosen

    def _refuse_missing_scores(self, table: Table) -> None:
        if ScoreColumn.name not in table or not len(
            lacking := table["document"][has_no_score(table[ScoreColumn.name])]
        ):
            return
        _, file = self._selection.files[int(lacking["file"][0])]
        raise TokenmillError(
            f'source "{self._name}": {describe_places([(file, int(lacking["place"][0]))])[0]}: it has no number '
            f"for order_by: {self._sieve.source.order_by}. Fill it in, or set on_bad_row: skip to drop such rows."
        )

    def _take_repeat(self, need: int) -> ChosenDocuments:
        """Later epochs hold the first one's documents, in another order."""
        spill, seed, count = self._selection.spill, self._seed, len(self._first_epoch)
        epoch = 1 + (self._repeated - bool(self._untaken)) // count
        if not self._untaken:
            number = self._repeated % count
            again = self._first_epoch[number if seed is None else permutation(count, salt(seed, epoch))[number]]
            table = {"document": spill.get(again.documents)}
            table |= {ScoreColumn.name: spill.get(again.scores)} if again.scores else {}
            if seed is not None:
                table = rows_of(table, permutation(again.documents.count, salt(seed, epoch, number)))
            self._untaken = Untaken(table, spill)
            self._repeated += 1
        table = self._untaken.head(min(need, len(self._untaken)))  # a document has more than one token
        self._untaken.advance(count := reaching(table["document"]["length"], need))
        return self._choose(rows_of(table, slice(count)), Destination.train, epoch)

    def take(self, split: Destination, ask: Ask, *, last: bool = False) -> list[ChosenDocuments]:
        """Whole documents, up to the first that reaches the ask. Fewer when the source runs dry, or `lacks` parts."""
        chosen: list[ChosenDocuments] = []
        need = ask.tokens
        while need is None or need > 0:
            check_stop()
            if not self._repeated and (self._untaken or self._open_next()):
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
            self._untaken = Untaken({}, self._selection.spill)
        self._untaken.set_aside()
        return chosen

    def repeats_left(self) -> int:
        """In tokens, once the first epoch is over."""
        allowed = int(self._ledger.first_epoch_tokens * self._sieve.source.max_epochs)
        return max(allowed - self._ledger.delivered["train"], 0)

    def hold_out_everything(self) -> None:
        """For a dataset's own validation split: also the texts that `val` has no room for."""
        held = self._selection.claims.held[Destination.val]
        for part in self._parts[: self._opened]:
            held.add(PartCache(self._selection.plan.cache).index(part.receipt).hashes)
        while columns := self._open_next():
            held.add(columns["hash"])
