"""Drop documents whose signals fail the thresholds of `quality`."""

from dataclasses import dataclass
from functools import partial

import numpy as np

from tokenmill.filters.quality.thresholds import SIGNALS, fails
from tokenmill.filters.rule import Candidates, Rule
from tokenmill.parts.columns import Column
from tokenmill.plan.plan import Plan
from tokenmill.recipe.quality import RULE_SETS, thresholds
from tokenmill.sources.documents import Documents


@dataclass(frozen=True)
class SignalsColumn(Column):
    name = "signals"
    dtype = SIGNALS

    def values(self, documents: Documents) -> np.ndarray:
        from tokenmill.filters.quality.signals import signals_of

        return signals_of(documents.texts)


def _poor(rule_set: str, documents: Candidates) -> np.ndarray | None:
    if (signals := documents.columns.get(SignalsColumn.name)) is None:
        return None
    failed = [fails(signals, each) for each in thresholds(documents.source.quality) if each.rule_set == rule_set]
    return np.logical_or.reduce(failed) if failed else None


def _signals(plan: Plan, source: str) -> SignalsColumn | None:
    return SignalsColumn() if plan.recipe.sources[source].quality else None


QUALITY = tuple(Rule(name, f"fails a threshold of {name}", partial(_poor, name), _signals) for name in RULE_SETS)
