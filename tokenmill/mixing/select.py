"""Choose each split's documents: held-out texts first, then stage by stage, source by source."""

import math
from collections.abc import Iterable, Mapping
from concurrent.futures import Executor
from dataclasses import replace

import numpy as np

from tokenmill.errors import TokenmillError
from tokenmill.filters import RULES
from tokenmill.filters.decontaminate import OverlapTally, ngram_index_of
from tokenmill.filters.rule import Claims
from tokenmill.format.text import count
from tokenmill.mixing.cursor import Selection, SourceCursor
from tokenmill.mixing.history import History
from tokenmill.mixing.layout import ChosenDocuments, InputTable, Layout, SpanDocuments, tokens_of
from tokenmill.mixing.ledger import Ledger, Losses
from tokenmill.mixing.ranking import ranking_of
from tokenmill.mixing.supply import Demand, Shortfall, SourceParts
from tokenmill.plan.plan import Plan
from tokenmill.recipe.curriculum import SourceBudget
from tokenmill.recipe.quality import RULE_SETS
from tokenmill.tables.records import Destination, Spill

_HELD = Destination.val, Destination.test


def _refuse_unusable(name: str, ledger: Ledger) -> None:
    usable = ["unused", *(rule.reason for rule in RULES if rule.outranks)]
    if not +ledger.kept and not any(ledger.dropped[reason] for reason in usable):
        counts = ", ".join(f"{rows:,} {reason}" for reason, rows in (+ledger.dropped).items())
        own = {"map": "map", "language": "language", "no_reply": "messages", "low_score": "keep", "no_score": "score"}
        own |= {"no_main_text": "extract", "blocked_domain": "block_domains"} | dict.fromkeys(RULE_SETS, "quality")
        keys = [*dict.fromkeys(key for reason, key in own.items() if ledger.dropped[reason])]
        keys += ["text", "where", "length limits"]
        raise TokenmillError(
            f'source "{name}" has no usable row ({counts or "its files are empty"}). '
            f"Check its {', '.join(keys[:-1])} and {keys[-1]}."
        )


def _ran_dry(name: str, asked: int, lack: int, repeats_left: int, ledger: Ledger) -> str:
    _refuse_unusable(name, ledger)
    has, served = ledger.first_epoch_tokens, ledger.served
    whole, wanted = has + ledger.dropped_tokens["served"], ledger.delivered["train"] + lack + served["passes"]
    fix = f", or allow repeats with max_epochs: {math.ceil(wanted / whole)}" if whole else ""
    lost = ", ".join(f"{tokens:,} {reason}" for reason, tokens in (+ledger.dropped_tokens).most_common())
    return (
        f'source "{name}" runs dry: it has {has:,} training tokens, and of the {asked:,} asked it is '
        f"{lack - repeats_left:,} short. Ask for fewer{fix}.{f' Tokens dropped: {lost}.' if lost else ''}"
    )


def _too_few_to_hold(name: str, split: Destination, asked: int, has: int, ledger: Ledger) -> str:
    _refuse_unusable(name, ledger)
    key = "validation" if split == Destination.val else "test"
    return (
        f'source "{name}" has {has:,} tokens for {key}, {asked - has:,} short of the {asked:,} asked. '
        f"Ask for fewer, or give a share, as in {key}: 1%."
    )


def _weights(plan: Plan, sources: Mapping[str, SourceParts]) -> dict[str, int]:
    """Return the weights that divide a single held-out count: each source's budget, or its size."""
    budgets = {name: plan.curriculum.budget(name) for name in sources}

    def size(name: str) -> int:
        given = plan.recipe.sources[name]
        cleaned = given.quality or given.language or given.score
        return sum(part.trainable if cleaned else part.usable for part in sources[name].parts)

    return {name: size(name) if budget is None else budget for name, budget in budgets.items()}


def _asking_more(supply: SourceParts, lacks: int, ledger: Ledger, certain: bool) -> SourceParts:
    """Raise a source's demand by the share that has survived so far, to at most three times what it has given."""
    has = supply.trainable
    survived = min(ledger.delivered.total() / has, 1) if has else 1
    more = min(1.1 * lacks / max(survived, 1e-9), 2 * has + lacks)
    return replace(supply, demand=Demand(supply.demand.tokens, has + math.ceil(more), len(supply.waves) + certain))


class _Chooser:
    """Chooses each span's documents.

    Past a source that lacks parts, it goes on only to learn what the others lack, so that rounds are few.
    """

    def __init__(self, selection: Selection, sources: Mapping[str, SourceParts]) -> None:
        self._selection, self._sources, self._curriculum = selection, sources, selection.plan.curriculum
        given = selection.plan.recipe.sources
        rankings = {name: ranking_of(selection.plan, each, selection.lookups) for name, each in sources.items()}
        self.ledgers = {name: Ledger(Losses(given[name], rankings[name])) for name in sources}
        self.cursors = {name: SourceCursor(selection, each, self.ledgers[name]) for name, each in sources.items()}
        self.lacking: dict[str, None] = {}  # in the order in which they fell short
        self.dry: dict[str, str] = {}

    def _take(self, name: str, split: Destination, ask: SourceBudget, last: bool = False) -> list[ChosenDocuments]:
        chosen = self.cursors[name].take(split, ask, last=last)
        if self.cursors[name].lacks:
            self.lacking[name] = None
        return chosen

    def held_out(self) -> dict[Destination, list[SpanDocuments]]:
        """Choose the held-out documents. Those that a share holds out are added as training takes its own."""
        weights = _weights(self._selection.plan, self._sources)
        counts = {split: self._curriculum.counts(split.name, weights) for split in _HELD}
        held: dict[Destination, dict[str, list[ChosenDocuments]]] = {split: {} for split in _HELD}
        for name, supply in self._sources.items():
            if supply.validation_waves:
                own = SourceCursor(self._selection, supply, self.ledgers[name], own_validation=True)
                ask = SourceBudget(counts[Destination.val].get(name), at_most=True)
                held[Destination.val][name] = own.take(Destination.val, ask, last=True)
                own.hold_out_everything()
        for split, chosen in held.items():
            for name in (name for name in self._sources if name not in chosen):
                chosen[name] = self._take(name, split, SourceBudget(asked := counts[split].get(name, 0)))
                if (has := tokens_of(chosen[name])) < asked and not self.lacking:
                    raise TokenmillError(_too_few_to_hold(name, split, asked, has, self.ledgers[name]))
        return {
            split: [
                SpanDocuments(name, {name: counts[split].get(name)}, {name: held[split][name]}, {})
                for name in self._sources
            ]
            for split in _HELD
            if split.name in self._curriculum.held
        }

    def training(self) -> list[SpanDocuments]:
        curriculum, spans = self._curriculum, []
        last_stage = {name: number for number, stage in enumerate(curriculum.stages) for name in stage.asks}
        for number, stage in enumerate(curriculum.stages):
            chosen = {}
            for name, ask in stage.asks.items():
                chosen[name] = self._take(name, Destination.train, ask, last_stage[name] == number)
                lack = 0 if ask.tokens is None or ask.at_most else ask.tokens - tokens_of(chosen[name])
                if lack > 0 and not self.lacking and name not in self.dry:
                    lack, repeats = lack + curriculum.counted(name, number + 1), self.cursors[name].repeats_left()
                    self.dry[name] = _ran_dry(name, curriculum.counted(name), lack, repeats, self.ledgers[name])
            spans.append(
                SpanDocuments(stage.name, {name: ask.tokens for name, ask in stage.asks.items()}, chosen, stage.ramp)
            )
        return spans

    def shortfall(self) -> Shortfall:
        """Say which sources need more parts. Only the first source that fell short is certain to need its next wave."""
        lacks = {name: self.cursors[name].lacks for name in self.lacking}
        sources = {
            name: _asking_more(self._sources[name], tokens, self.ledgers[name], certain=not number)
            for number, (name, tokens) in enumerate(lacks.items())
        }
        return Shortfall(sources, {name: f"it fell {count(tokens)} tokens short" for name, tokens in lacks.items()})


def _name_matches(ledgers: Iterable[Ledger], claims: Claims) -> None:
    lists = [examples for ledger in ledgers for examples in ledger.losses.examples.values()]
    exact = claims.exact_matches([each.high for examples in lists for each in examples if each.high is not None])
    for examples in lists:
        for index, each in enumerate(examples):
            if each.high in exact:
                examples[index] = each._replace(match=exact[each.high])
            elif each.signature is not None:
                examples[index] = each._replace(match=claims.near_match(each.signature))


def choose(
    plan: Plan, sources: Mapping[str, SourceParts], history: History | None, lookups: Executor
) -> Layout | Shortfall:
    """Choose the documents of each split and stage.

    It reads indexes and columns, and makes no part. Raises DamagedPart.
    """
    spill = Spill()
    claims = Claims(plan, spill)
    if history:
        for stored in history.signatures:
            claims.keep_away_from(history.spill.get(stored))
        for stored in history.served_signatures:
            assert claims.near_served is not None
            claims.near_served.add(history.spill.get(stored))
    overlaps = OverlapTally(
        ngram_index_of(plan.evaluation_sets).sets if plan.evaluation_sets else np.empty(0, np.int64)
    )
    selection = Selection(plan, spill, claims, overlaps, lookups, InputTable(spill), history)
    chooser = _Chooser(selection, sources)
    held, splits = chooser.held_out(), {"train": chooser.training()}
    if chooser.lacking:  # even if one has run dry: the error is to name all that do
        return chooser.shortfall()
    if chooser.dry:
        raise TokenmillError("\n".join(chooser.dry.values()))
    for name, ledger in chooser.ledgers.items():
        _refuse_unusable(name, ledger)
    if not any(ledger.delivered["train"] for ledger in chooser.ledgers.values()):
        if any(ledger.served["documents"] for ledger in chooser.ledgers.values()):
            raise TokenmillError(
                "no document is left to train on: the earlier runs were served them all. Give after the run's state, "
                "add a source, or ask for a count of tokens with max_epochs above 1."
            )
        raise TokenmillError(
            "no document is left to train on. Lower validation and test, or check decontaminate. "
            "A text file is one document, unless separator cuts it."
        )
    for split, spans in held.items():
        for span in spans:
            span.chosen[span.name] += chooser.cursors[span.name].by_share[split]
        splits[split.name] = spans
    _name_matches(chooser.ledgers.values(), claims)
    groups = {split.name: own for split, own in claims.groups.items()}
    return Layout(
        splits, spill, selection.parts, selection.files, chooser.ledgers, overlaps, dict(sources), history, groups
    )
