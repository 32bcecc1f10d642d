"""What a recipe will yield and cost, from the cache where it knows and from a small sample where it does not."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from math import ceil

import numpy as np

from tokenmill.errors import TokenmillError
from tokenmill.mixing.supply import Demand
from tokenmill.parts.job import Goal
from tokenmill.plan.plan import Plan
from tokenmill.plan.warnings import plan_warnings
from tokenmill.plan.warnings.delivery import MANY_EPOCHS, MOST_ROWS
from tokenmill.run.estimate.yields import SourceYield, yields
from tokenmill.run.reading import SourceReader, unit_jobs
from tokenmill.run.resources import Resources
from tokenmill.storage.location import Location


@dataclass(frozen=True)
class SourceEstimate:
    name: str
    files: int
    stored_bytes: int
    available: int | None  # training tokens in one pass, after every rule; None when the size is not known
    exact: bool
    train: int | None
    held: dict[str, int]
    cached: int  # of the tokens needed
    passes: float | None  # those of earlier runs too
    download_bytes: int
    cache_bytes: int  # what the cache will grow by
    dropped: dict[str, int]  # of the whole source's tokens, by reason
    seen: int  # tokens that earlier builds hold out, or that their runs were served
    conversation: str | None  # the first, with its trained tokens marked

    @property
    def whole(self) -> int:
        return sum(self.dropped.values()) + (self.available or 0) + self.seen + sum(self.held.values())


@dataclass(frozen=True)
class Estimate:
    sources: dict[str, SourceEstimate]
    stages: list[tuple[str, dict[str, tuple[int | None, bool]]]]  # tokens by source, and whether that is exact
    output_bytes: int
    warnings: list[str]


def _source(plan: Plan, reader: SourceReader, found: SourceYield, counts: Mapping[str, int]) -> SourceEstimate:
    """`counts` are the tokens that each held-out split takes from its head."""
    curriculum, usable, counted = plan.curriculum, found.usable, sum(counts.values())
    available = None if usable is None else max(usable - counted - found.seen, 0)
    train = available if (budget := curriculum.budget(reader.source)) is None else budget
    read = min((train or 0) + counted + found.seen, usable or 1 << 62)
    train_share = 1 - float(curriculum.share("val") + curriculum.share("test"))
    stored, units = sum(file.size for file in found.files), len(reader.jobs)
    cached_units = sum(part.receipt.last for part in reader.parts)
    to_read = max(ceil(units * read / usable) - cached_units, 0) / units if usable else 0  # units are read whole
    whole = (usable or 0) - counted
    return SourceEstimate(
        name=reader.source,
        files=len(found.files),
        stored_bytes=stored,
        available=available,
        exact=found.exact,
        train=train,
        held={split: each + int(read * curriculum.share(split) / train_share) for split, each in counts.items()},
        cached=read if reader.exhausted else min(sum(part.trainable for part in reader.parts), read),
        passes=None if train is None or whole <= 0 else (train + found.seen) / whole,
        download_bytes=0 if Location(found.files[0].url).is_local else int(to_read * stored),
        cache_bytes=int(to_read * found.encoded) * np.dtype(plan.tokenizer.dtype).itemsize,
        dropped=found.dropped,
        seen=found.seen,
        conversation=found.conversation,
    )


def _warnings(plan: Plan, source: SourceEstimate) -> Iterator[str]:
    given, name, passes = plan.recipe.sources[source.name], f'source "{source.name}"', source.passes
    accepted = plan.recipe.accept + given.accept
    too_few = passes > given.max_epochs if passes else source.available == 0
    if too_few and plan.curriculum.budget(source.name) != 0:
        fix = f"Ask for fewer, or set max_epochs: {ceil(passes)}." if passes else "It has no usable row."
        yield f"{name} {'will' if source.exact else 'is likely to'} run dry. {fix}"
    elif passes and passes > MANY_EPOCHS and "epochs" not in accepted:
        yield f"{name} would be repeated {passes:.1f} times; more than {MANY_EPOCHS} adds little."
    for reason, tokens in source.dropped.items():
        if tokens >= MOST_ROWS * source.whole and "mostly-dropped" not in accepted:
            yield f"{name} would lose nine tenths of its tokens or more to {reason}."


def estimate(plan: Plan) -> Estimate:
    curriculum = plan.curriculum
    readers = {
        name: SourceReader(plan, name, unit_jobs(plan, name, False, True), Demand(None), Goal(None))
        for name in plan.sources
    }
    with Resources(plan) as resources:
        for reader in readers.values():
            with suppress(TokenmillError):  # a cached bad row, which a budget may never reach
                reader.from_cache(resources)
    found = yields(plan, readers)
    budgets = {name: curriculum.budget(name) for name in found}
    weights = {name: found[name].usable or 0 if budget is None else budget for name, budget in budgets.items()}
    counts = {split: curriculum.counts(split, weights) for split in curriculum.held}
    sources = {
        name: _source(plan, reader, found[name], {split: each.get(name, 0) for split, each in counts.items()})
        for name, reader in readers.items()
    }
    if plan.current:
        warnings = plan.current[1]["warnings"]
    else:
        warnings = plan_warnings(plan) + [each for source in sources.values() for each in _warnings(plan, source)]

    stages = []
    for stage in curriculum.stages:
        mix: dict[str, tuple[int | None, bool]] = {}
        for name, ask in stage.asks.items():
            elsewhere = curriculum.counted(name)
            rest = None if (available := sources[name].available) is None else max(available - elsewhere, 0)
            mix[name] = (rest, sources[name].exact) if ask.tokens is None else (ask.tokens, True)
        stages.append((stage.name, mix))
    tokens = sum((source.train or 0) + sum(source.held.values()) for source in sources.values())
    if earlier := plan.splits_from:
        tokens += sum(earlier.manifest["splits"][split]["tokens"] for split in earlier.held_out)
    return Estimate(sources, stages, tokens * np.dtype(plan.dtype).itemsize, warnings)
