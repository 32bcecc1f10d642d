"""The texts that have been chosen so far, from any source. The first chosen document keeps its text."""

from bisect import bisect_right
from typing import TYPE_CHECKING

import numpy as np

from tokenmill.mixing.tables.hash_set import HashSet
from tokenmill.mixing.tables.records import Destination
from tokenmill.mixing.tables.untaken import Table
from tokenmill.recipe.model import Recipe
from tokenmill.storage.spill import Spill, Stored

if TYPE_CHECKING:
    from tokenmill.mixing.near.index import NearIndex


class Claims:
    def __init__(self, recipe: Recipe, spill: Spill) -> None:
        #: Those that a count or a dataset's own split gave to val and to test.
        self.held = {split: HashSet(spill) for split in (Destination.val, Destination.test)}
        self.chosen = HashSet(spill) if recipe.dedup else None
        self.near: NearIndex | None = None
        if recipe.similarity:
            from tokenmill.mixing.near import index

            self.near = index.NearIndex(spill, recipe.similarity)
        self._spill = spill
        self._claimed: list[tuple[Stored, Stored]] = []  # hashes and documents, to name what a duplicate matched
        self._firsts: list[int] = []  # their numbers in `near`

    def claim(self, table: Table) -> None:
        if self.chosen is None or not len(table["hash"]):
            return
        self.chosen.add(table["hash"])
        self._claimed.append((self._spill.put(table["hash"]["high"]), self._spill.put(table["document"])))
        if self.near is not None:
            self._firsts.append(len(self.near))
            self.near.add(table["signature"])

    def keep_away_from(self, signatures: np.ndarray) -> None:
        """Of held-out documents that are not in the layout."""
        if self.near is not None:
            self.near.add(signatures)

    def exact_matches(self, highs: list[int]) -> dict[int, np.ndarray]:
        """The chosen document that has each of a few texts, by the high half of its hash."""
        found, wanted = {}, np.array(highs, np.uint64)
        for stored, documents in self._claimed if highs else ():
            for row in np.flatnonzero(np.isin(claimed := self._spill.get(stored), wanted)).tolist():
                found[int(claimed[row])] = self._spill.get(documents, row, row + 1)[0]
        return found

    def near_match(self, signature: np.ndarray) -> np.ndarray | None:
        """The chosen document that one signature matches, if it is in the layout."""
        assert self.near is not None
        number = int(self.near.matches(signature)[0])
        if (at := bisect_right(self._firsts, number) - 1) < 0:
            return None
        row, documents = number - self._firsts[at], self._claimed[at][1]
        return self._spill.get(documents, row, row + 1)[0] if row < documents.count else None
