"""Take consecutive slices of one source's stream, and decide each document's fate."""

from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from tokenmill.concurrency import check_stop
from tokenmill.digest import salt
from tokenmill.errors import TokenmillError
from tokenmill.mixing.hash_set import HashSet
from tokenmill.mixing.hashing import permutation, repeats
from tokenmill.mixing.ledger import Ledger
from tokenmill.mixing.records import DOCUMENT, reaching, token_count
from tokenmill.mixing.sieve import Fate
from tokenmill.parts.columns.needles import CLEAN
from tokenmill.recipe.curriculum import Ask
from tokenmill.sources.bad_rows import describe_places
from tokenmill.sources.units import InputFile
from tokenmill.steps.sidecars import Sidecars
from tokenmill.steps.stream import Entry, Stream
from tokenmill.storage.spill import Spill, Stored

EXAMPLES = 5


class Pick(NamedTuple):
    """Chosen documents of one part."""

    part: int
    documents: Stored
    scores: Stored | None
    tokens: int
    epoch: int


@dataclass
class Shared:
    """What the sources' cursors have in common."""

    spill: Spill
    seed: int | None  # None when nothing is shuffled
    held: dict[Fate, HashSet]  # the texts that a count or a dataset's own split gave to val and to test
    claimed: HashSet | None  # with dedup, every chosen text
    evaluation_sets: np.ndarray  # of each needle
    parts: list[tuple[Stream, Entry]] = field(default_factory=list)
    files: dict[tuple[str, InputFile], int] = field(default_factory=dict)  # numbered as they appear
    contaminated: Counter[int] = field(default_factory=Counter)  # documents, by evaluation set
    examples: dict[int, list[tuple[int, int]]] = field(default_factory=dict)  # file and needle, by set


class _Rest(NamedTuple):
    """What has not been taken of a part, in the stream's order."""

    documents: np.ndarray
    scores: np.ndarray | None
    hashes: np.ndarray | None = None
    fates: np.ndarray | None = None
    needles: np.ndarray | None = None

    def rows(self, which: slice | np.ndarray) -> "_Rest":
        def of(column: np.ndarray) -> np.ndarray:
            return column[which] if isinstance(which, slice) else column.take(which)

        return _Rest(*(None if column is None else of(column) for column in self))  # type: ignore[arg-type]


class Cursor:
    def __init__(
        self,
        stream: Stream,
        shared: Shared,
        ledger: Ledger,
        scores: Sidecars | None = None,
        needles: Sidecars | None = None,
    ) -> None:
        self.stream, self._shared, self._ledger = stream, shared, ledger
        self._scores, self._needles = scores, needles
        self.opened = 0  # how many of the stream's parts were needed
        self.by_share: dict[Fate, list[Pick]] = {Fate.VAL: [], Fate.TEST: []}
        self._rest = _Rest(np.empty(0, DOCUMENT), None)
        self._first_epoch: list[Pick] = []
        self._repeated = 0  # how many picks have been taken up again

    def _open_next(self, shortfall: int | None) -> bool:
        if (entry := self.stream.entry(self.opened, shortfall)) is None:
            return False
        shared, index, unit = self._shared, self.stream.index(self.opened), entry.job.unit
        numbers = [shared.files.setdefault((self.stream.name, file), len(shared.files)) for file in unit.files]
        documents = np.empty(len(index.lengths), DOCUMENT)
        documents["part"], documents["length"] = len(shared.parts), index.lengths
        documents["start"] = np.cumsum(index.lengths, dtype=np.uint32) - index.lengths
        documents["file"], documents["place"] = np.array(numbers, np.uint32)[index.files], index.places
        scores, needles = (each.of(self.opened) if each else None for each in (self._scores, self._needles))
        self._rest = _Rest(documents, scores, index.hashes, entry.job.sieve.fates(index.lengths, index.hashes), needles)  # type: ignore[arg-type]
        if shared.seed is not None:
            self._rest = self._rest.rows(permutation(len(documents), salt(unit.salt(shared.seed), entry.part.number)))
        shared.parts.append((self.stream, entry))
        self._ledger.open(entry)
        self.opened += 1
        return True

    def _fates(self, rest: _Rest, split: Fate) -> np.ndarray:
        """As if the slice took all of `rest`. A fate depends only on the documents before it."""
        assert rest.fates is not None and rest.hashes is not None
        fates, shared = np.where(rest.fates == Fate.TRAIN, np.uint8(split), rest.fates), self._shared
        for other, held in shared.held.items():
            if held:
                fates[(fates <= Fate.TEST) & (fates != other) & held.contains(rest.hashes)] = Fate.HELD_OUT
        if rest.needles is not None:
            fates[(fates == Fate.TRAIN) & (rest.needles != CLEAN)] = Fate.CONTAMINATED
        if rest.scores is not None and self.stream.source.on_bad_row == "skip":
            fates[(fates == Fate.TRAIN) & np.isnan(rest.scores)] = Fate.NO_SCORE
        if shared.claimed is not None:
            live = np.flatnonzero(fates <= Fate.TEST)
            hashes = rest.hashes.take(live)
            fates[live[repeats(hashes) | shared.claimed.contains(hashes)]] = Fate.DUPLICATE
        return fates

    def _pick(self, rest: _Rest, fate: Fate, epoch: int = 0) -> Pick:
        spill, documents = self._shared.spill, rest.documents
        self._ledger.deliver(fate, documents["length"])
        scores = spill.put(rest.scores) if rest.scores is not None and fate == Fate.TRAIN else None
        return Pick(int(documents["part"][0]), spill.put(documents), scores, token_count(documents), epoch)

    def _take_fresh(self, split: Fate, need: int | None) -> list[Pick]:
        fates, shared = self._fates(self._rest, split), self._shared
        open_to_it = (self._rest.fates == Fate.TRAIN) & (fates == split)
        count = reaching(np.where(open_to_it, self._rest.documents["length"], 0), need)
        taken, self._rest = self._rest.rows(slice(count)), self._rest.rows(slice(count, None))
        fates, open_to_it = fates[:count], open_to_it[:count]
        assert taken.hashes is not None
        self._ledger.settle(fates)
        self._note_contamination(taken, fates)
        if shared.claimed is not None:
            shared.claimed.add(taken.hashes[fates <= Fate.TEST])
        for fate, picks in self.by_share.items():
            if len(which := np.flatnonzero((fates == fate) & ~open_to_it)):
                picks.append(self._pick(taken.rows(which), fate))
        if not open_to_it.any():
            return []
        chosen = taken if open_to_it.all() else taken.rows(np.flatnonzero(open_to_it))
        assert chosen.hashes is not None
        picks = [self._pick(chosen, split)]
        if split == Fate.TRAIN:
            self._refuse_missing_scores(chosen)
            if shared.claimed is None:  # dedup leaves no duplicate to estimate
                self._ledger.distinct.add(chosen.hashes)
            self._ledger.first_epoch_tokens += picks[0].tokens
            self._first_epoch += picks
        else:
            shared.held[split].add(chosen.hashes)
        return picks

    def _refuse_missing_scores(self, chosen: _Rest) -> None:
        if chosen.scores is None or not len(lacking := chosen.documents[np.isnan(chosen.scores)]):
            return
        _, file = list(self._shared.files)[lacking["file"][0]]
        source = self.stream.source
        raise TokenmillError(
            f'source "{self.stream.name}": {describe_places([(file, int(lacking["place"][0]))])[0]}: it has no '
            f"number for order_by: {source.order_by}. Fill it in, or set on_bad_row: skip to drop such rows."
        )

    def _note_contamination(self, taken: _Rest, fates: np.ndarray) -> None:
        if taken.needles is None:
            return
        dropped = np.flatnonzero(fates == Fate.CONTAMINATED)
        sets = self._shared.evaluation_sets[taken.needles[dropped]]
        for number in np.unique(sets).tolist():
            own = dropped[sets == number]
            self._shared.contaminated[number] += len(own)
            examples = self._shared.examples.setdefault(number, [])
            first = own[: EXAMPLES - len(examples)]
            examples += zip(taken.documents["file"][first].tolist(), taken.needles[first].tolist(), strict=True)

    def _take_repeat(self, need: int) -> Pick:
        """Later epochs hold the first one's documents, in another order."""
        spill, seed, count = self._shared.spill, self._shared.seed, len(self._first_epoch)
        epoch = 1 + (self._repeated - bool(len(self._rest.documents))) // count
        if not len(self._rest.documents):
            number = self._repeated % count
            pick = self._first_epoch[number if seed is None else permutation(count, salt(seed, epoch))[number]]
            self._rest = _Rest(spill.get(pick.documents), pick.scores and spill.get(pick.scores))  # type: ignore[arg-type]
            if seed is not None:
                self._rest = self._rest.rows(permutation(pick.documents.count, salt(seed, epoch, number)))
            self._repeated += 1
        count = reaching(self._rest.documents["length"], need)
        taken, self._rest = self._rest.rows(slice(count)), self._rest.rows(slice(count, None))
        return self._pick(taken, Fate.TRAIN, epoch)

    def take(self, split: Fate, ask: Ask) -> list[Pick]:
        """Whole documents, up to the first that reaches the ask. Fewer only when the source runs dry."""
        picks: list[Pick] = []
        need = ask.tokens
        while need is None or need > 0:
            check_stop()
            if not self._repeated and (len(self._rest.documents) or self._open_next(need)):
                new = self._take_fresh(split, need)
            elif split == Fate.TRAIN and need is not None and not ask.at_most and need <= self.repeats_left():
                new = [self._take_repeat(need)]
            else:
                break
            picks += new
            need = None if need is None else need - sum(pick.tokens for pick in new)
        return picks

    def repeats_left(self) -> int:
        """In tokens, once the first epoch is over."""
        allowed = int(self._ledger.first_epoch_tokens * self.stream.source.max_epochs)
        return max(allowed - self._ledger.delivered["train"], 0)

    def hold_out_everything(self) -> None:
        """For a dataset's own validation split: also the texts that `val` has no room for."""
        while self._open_next(None):
            pass
        for number in range(self.opened):
            self._shared.held[Fate.VAL].add(self.stream.index(number).hashes)
