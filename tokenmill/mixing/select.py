"""Choose each split's documents: held-out texts first, then stage by stage, source by source."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tokenmill.concurrency import Threads
from tokenmill.errors import TokenmillError
from tokenmill.mixing.cursor import Cursor, Pick, Shared
from tokenmill.mixing.hash_set import HashSet
from tokenmill.mixing.ledger import SPLITS, Ledger
from tokenmill.mixing.sieve import Fate
from tokenmill.parts.columns.evaluations import Evaluations
from tokenmill.plan.plan import Plan
from tokenmill.plan.preflight import score_column
from tokenmill.recipe.curriculum import Ask
from tokenmill.steps.sidecars import Kind, Sidecars
from tokenmill.steps.stream import Stream
from tokenmill.storage.spill import Spill

#: Drops that say a row was usable, though another source or split had the better claim.
_OUTRANKED = ("held_out", "duplicate", "contaminated", "unused")


class Choice(NamedTuple):
    """The documents of a span."""

    name: str
    asked: dict[str, int | None]
    picks: dict[str, list[Pick]]


@dataclass(frozen=True)
class Selection:
    splits: dict[str, list[Choice]]
    shared: Shared
    ledgers: dict[str, Ledger]
    cursors: dict[str, Cursor]
    validation_cursors: dict[str, Cursor]


def _cursor(
    stream: Stream, shared: Shared, ledger: Ledger, evaluations: Evaluations | None, threads: Threads
) -> Cursor:
    scores = needles = None
    if column := score_column(stream.source):
        scores = Sidecars(stream, Kind(f"score {column}", "<f8", lambda batch: batch.scores, column), threads)
    if evaluations:
        find = evaluations.needles.find
        needles = Sidecars(stream, Kind(f"overlap {evaluations.key}", "<i4", lambda batch: find(batch.texts)), threads)
    return Cursor(stream, shared, ledger, scores, needles)


def _tokens(picks: list[Pick]) -> int:
    return sum(pick.tokens for pick in picks)


def _refuse_unusable(name: str, ledger: Ledger) -> None:
    if not +ledger.kept and not any(ledger.dropped[reason] for reason in _OUTRANKED):
        counts = ", ".join(f"{count:,} {reason}" for reason, count in (+ledger.dropped).items())
        raise TokenmillError(
            f'source "{name}" has no usable row ({counts or "its files are empty"}). '
            "Check its text, where and length limits."
        )


def _ran_dry(name: str, asked: int, lack: int, repeats_left: int, ledger: Ledger) -> TokenmillError:
    _refuse_unusable(name, ledger)
    has = ledger.first_epoch_tokens
    fix = f", or allow repeats with max_epochs: {math.ceil((ledger.delivered['train'] + lack) / has)}" if has else ""
    return TokenmillError(
        f'source "{name}" runs dry: it has {has:,} training tokens, and of the {asked:,} asked it is '
        f"{lack - repeats_left:,} short. Ask for fewer{fix}."
    )


def _train(plan: Plan, cursors: Mapping[str, Cursor], ledgers: Mapping[str, Ledger]) -> list[Choice]:
    choices = []
    for number, stage in enumerate(plan.curriculum.stages):
        picks = {}
        for name, ask in stage.asks.items():
            picks[name] = cursors[name].take(Fate.TRAIN, ask)
            if ask.tokens is not None and not ask.at_most and (lack := ask.tokens - _tokens(picks[name])) > 0:
                asked, later = plan.curriculum.counted(name), plan.curriculum.counted(name, number + 1)
                raise _ran_dry(name, asked, lack + later, cursors[name].repeats_left(), ledgers[name])
        choices.append(Choice(stage.name, {name: ask.tokens for name, ask in stage.asks.items()}, picks))
    return choices


def _weights(plan: Plan, streams: Mapping[str, Stream]) -> dict[str, int]:
    """What a single held-out count is divided by: each source's budget, or its size."""
    weights = {}
    for name, stream in streams.items():
        if (budget := plan.curriculum.budget(name)) is None:
            stream.fill(None)
        weights[name] = stream.usable if budget is None else budget
    return weights


def select(
    plan: Plan,
    streams: Mapping[str, Stream],
    validation_streams: Mapping[str, Stream],
    evaluations: Evaluations | None,
    spill: Spill,
    threads: Threads,
) -> Selection:
    recipe, curriculum = plan.recipe, plan.curriculum
    shared = Shared(
        spill,
        recipe.seed if recipe.shuffle else None,
        {Fate.VAL: HashSet(spill), Fate.TEST: HashSet(spill)},
        HashSet(spill) if recipe.dedup else None,
        evaluations.needles.sets if evaluations else np.empty(0, np.int64),
    )
    ledgers = {name: Ledger() for name in streams}
    cursors = {name: _cursor(stream, shared, ledgers[name], evaluations, threads) for name, stream in streams.items()}
    own = {name: Cursor(stream, shared, ledgers[name]) for name, stream in validation_streams.items()}
    counts = {fate: curriculum.counts(SPLITS[fate], _weights(plan, streams)) for fate in (Fate.VAL, Fate.TEST)}

    held: dict[Fate, dict[str, list[Pick]]] = {Fate.VAL: {}, Fate.TEST: {}}
    for name, cursor in own.items():
        held[Fate.VAL][name] = cursor.take(Fate.VAL, Ask(counts[Fate.VAL].get(name), at_most=True))
        cursor.hold_out_everything()
    for fate, picks in held.items():
        for name in (name for name in streams if name not in picks):
            picks[name] = cursors[name].take(fate, Ask(count := counts[fate].get(name, 0)))
            if _tokens(picks[name]) < count:
                _refuse_unusable(name, ledgers[name])
                key = "validation" if fate == Fate.VAL else "test"
                raise TokenmillError(
                    f'source "{name}" has {_tokens(picks[name]):,} tokens for {key}, {count - _tokens(picks[name]):,} '
                    f"short of the {count:,} asked. Ask for fewer, or give a share, as in {key}: 1%."
                )

    splits = {"train": _train(plan, cursors, ledgers)}
    for name, ledger in ledgers.items():
        _refuse_unusable(name, ledger)
    if not any(ledger.delivered["train"] for ledger in ledgers.values()):
        raise TokenmillError("no document is left to train on. Lower validation and test, or check decontaminate.")
    for fate, picks in held.items():
        if SPLITS[fate] in curriculum.held:
            splits[SPLITS[fate]] = [
                Choice(name, {name: counts[fate].get(name)}, {name: picks[name] + cursor.by_share[fate]})
                for name, cursor in cursors.items()
            ]
    return Selection(splits, shared, ledgers, cursors, own)
