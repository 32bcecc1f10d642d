"""The `Rule` that a filter declares, the documents that it judges, and the texts that were chosen before them."""

from bisect import bisect_right
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from tokenmill.parts.columns import AnyColumn, NamedColumns
from tokenmill.plan.plan import Plan
from tokenmill.recipe.model import Source
from tokenmill.tables.hashing import HashSet, widened
from tokenmill.tables.records import Destination, Spill, SpilledArray, Table

if TYPE_CHECKING:
    from tokenmill.filters.dedup.index import NearIndex


@dataclass(frozen=True)
class Candidates:
    """Consecutive documents of one source, in the order in which they are taken."""

    source: Source
    specials: int  # the tokens of each length that are not text
    columns: NamedColumns
    outcomes: np.ndarray  # after the rules so far
    claims: "Claims | None"  # None in a source's own tasks, which see no other source

    @property
    def kept(self) -> np.ndarray:
        return self.outcomes < len(Destination)

    @property
    def training(self) -> np.ndarray:
        return self.outcomes == Destination.train


@dataclass(frozen=True)
class Rule:
    reason: str  # under which the manifest counts its drops
    meaning: str  # of that reason, for the report
    #: Which to drop, or None when the rule does not apply. It may look at a document and at those before it.
    drops: Callable[[Candidates], np.ndarray | None]
    #: The column that it needs beside the parts of the source with this name, if any.
    column: Callable[[Plan, str], AnyColumn | None] = lambda plan, source: None
    #: Whether a row that it drops was usable, and only lost to another source, split or set.
    outranks: bool = False
    #: Whether it looks at training documents alone, so that a dataset's own validation split needs no column for it.
    training_only: bool = False


class Claims:
    def __init__(self, plan: Plan, spill: Spill) -> None:
        recipe = plan.recipe
        # A share goes by the origin, or by the group. Where two of those may have the same text, each split
        # holds its texts, unless dedup does.
        used = {name: recipe.sources[name] for name in plan.sources}
        transforms = plan.goes_by_tokens or any(
            each.transforms or each.split_by or each.shape or plan.extracts(name, unseen=True)
            for name, each in used.items()
        )
        shares = any(map(plan.curriculum.share, ("val", "test")))
        self.holds_shares = transforms and shares and not recipe.dedup
        #: The origins and texts that each split has taken.
        self.held = {split: HashSet(spill) for split in Destination if split or self.holds_shares}
        #: The groups that val and test have taken, in order.
        self.groups: dict[Destination, np.ndarray] = {}
        self.chosen = HashSet(spill) if recipe.dedup else None
        self.near: NearIndex | None = None
        self.near_served: NearIndex | None = None
        if recipe.similarity:
            from tokenmill.filters.dedup import index

            self.near = index.NearIndex(spill, recipe.similarity)
            self.near_served = index.NearIndex(spill, recipe.similarity) if plan.after else None
        self._spill = spill
        self._claimed: list[
            tuple[SpilledArray, SpilledArray]
        ] = []  # hashes and documents, to name what a duplicate matched
        self._firsts: list[int] = []  # their numbers in `near`

    def hold(self, split: Destination, hashes: np.ndarray, origins: np.ndarray) -> None:
        """Keep these documents' texts, as read and as transformed, out of the other splits."""
        self.held[split].add(widened(np.append(hashes["high"], origins[origins != hashes["high"]])))

    def is_held(self, split: Destination, hashes: np.ndarray, origins: np.ndarray) -> np.ndarray:
        found = self.held[split].contains(widened(hashes["high"]))
        changed = np.flatnonzero(origins != hashes["high"])
        found[changed] |= self.held[split].contains(widened(origins[changed]))
        return found

    def hold_groups(self, split: Destination, groups: np.ndarray) -> None:
        if len(groups):
            self.groups[split] = np.union1d(self.groups.get(split, groups[:0]), groups)

    def has_group(self, split: Destination, groups: np.ndarray) -> np.ndarray:
        return self.groups[split].take(np.searchsorted(self.groups[split], groups), mode="clip") == groups

    def claim(self, table: Table) -> None:
        if self.chosen is None or not len(table["hash"]):
            return
        self.chosen.add(table["hash"])
        self._claimed.append((self._spill.put(table["hash"]["high"]), self._spill.put(table["document"])))
        if self.near is not None:
            self._firsts.append(len(self.near))
            self.near.add(table["signature"])

    def keep_away_from(self, signatures: np.ndarray) -> None:
        """Register held-out documents that are not in the layout, so that near copies stay out."""
        if self.near is not None:
            self.near.add(signatures)

    def exact_matches(self, highs: list[int]) -> dict[int, np.ndarray]:
        """Find the chosen document that has each of a few texts, by the high half of its hash."""
        found, wanted = {}, np.array(highs, np.uint64)
        for stored, documents in self._claimed if highs else ():
            for row in np.flatnonzero(np.isin(claimed := self._spill.get(stored), wanted)).tolist():
                found[int(claimed[row])] = self._spill.get(documents, row, row + 1)[0]
        return found

    def near_match(self, signature: np.ndarray) -> np.ndarray | None:
        """Find the chosen document that one signature matches, if it is in the layout."""
        assert self.near is not None
        number = int(self.near.matches(signature)[0])
        if (at := bisect_right(self._firsts, number) - 1) < 0:
            return None
        row, documents = number - self._firsts[at], self._claimed[at][1]
        return self._spill.get(documents, row, row + 1)[0] if row < documents.count else None
