"""`language`, and the rule sets of `quality`."""

from functools import partial

import numpy as np

from tokenmill.cleaning.quality import fails
from tokenmill.mixing.rules.rule import Candidates, Rule
from tokenmill.parts.columns.cleaning import LanguageColumn, SignalsColumn
from tokenmill.plan.plan import Plan
from tokenmill.recipe.model import Source
from tokenmill.recipe.quality import RULE_SETS, thresholds


def _foreign(documents: Candidates) -> np.ndarray | None:
    codes = documents.columns.get(LanguageColumn.name)
    return None if codes is None else ~np.isin(codes, [code.encode() for code in documents.source.language])


def _poor(rule_set: str, documents: Candidates) -> np.ndarray | None:
    if (signals := documents.columns.get(SignalsColumn.name)) is None:
        return None
    failed = [fails(signals, each) for each in thresholds(documents.source.quality) if each.rule_set == rule_set]
    return np.logical_or.reduce(failed) if failed else None


def _language(plan: Plan, source: Source) -> LanguageColumn | None:
    return LanguageColumn() if source.language else None


def _signals(plan: Plan, source: Source) -> SignalsColumn | None:
    return SignalsColumn() if source.quality else None


LANGUAGE = Rule("language", _foreign, _language)
QUALITY = tuple(Rule(name, partial(_poor, name), _signals) for name in RULE_SETS)
