"""What a rule is, and what it gets to see."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from tokenmill.filters.claims import Claims
from tokenmill.parts.columns import AnyColumn, NamedColumns
from tokenmill.plan.plan import Plan
from tokenmill.recipe.model import Source
from tokenmill.tables.records import Destination


@dataclass(frozen=True)
class Candidates:
    """Consecutive documents of one source, in the order in which they are taken."""

    source: Source
    specials: int  # the tokens of each length that are not text
    columns: NamedColumns
    fates: np.ndarray  # after the rules so far
    claims: Claims | None  # None in a source's own tasks, which see no other source

    @property
    def kept(self) -> np.ndarray:
        return self.fates < len(Destination)

    @property
    def training(self) -> np.ndarray:
        return self.fates == Destination.train


@dataclass(frozen=True)
class Rule:
    reason: str  # one of format/reasons.py
    #: Which to drop, or None when the rule does not apply. It may look at a document and at those before it.
    drops: Callable[[Candidates], np.ndarray | None]
    #: The column that it needs beside a source's parts, if any.
    column: Callable[[Plan, Source], AnyColumn | None] = lambda plan, source: None
    #: Whether a row that it drops was usable, and only lost to another source, split or set.
    outranks: bool = False
    #: Whether it looks at training documents alone, so that a dataset's own validation split needs no column for it.
    training_only: bool = False
