"""What a recipe will yield and cost, from the cache where it knows and from a small sample where it does not."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from math import ceil

import numpy as np

from tokenmill.plan.plan import Plan
from tokenmill.plan.warnings import plan_warnings
from tokenmill.plan.warnings.delivery import MANY_EPOCHS, MOST_ROWS
from tokenmill.run.estimate.yields import SourceYield, yields
from tokenmill.run.reading import CachedHead, cached_head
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


def _source(plan: Plan, name: str, head: CachedHead, found: SourceYield, counts: Mapping[str, int]) -> SourceEstimate:
    """`counts` are the tokens that each held-out split takes from it."""
    curriculum, usable, counted = plan.curriculum, found.usable, sum(counts.values())
    available = None if usable is None else max(usable - counted - found.seen, 0)
    train = available if (budget := curriculum.budget(name)) is None else budget
    read = min((train or 0) + counted + found.seen, usable or 1 << 62)
    train_share = 1 - float(curriculum.share("val") + curriculum.share("test"))
    stored = sum(file.size for file in found.files)
    needed = head.share_read(read / usable) if usable else 0
    to_read = 0 if head.exhausted else max(needed - head.stored_bytes / max(stored, 1), 0)
    whole = (usable or 0) - counted
    return SourceEstimate(
        name=name,
        files=len(found.files),
        stored_bytes=stored,
        available=available,
        exact=found.exact,
        train=train,
        held={split: each + int(read * curriculum.share(split) / train_share) for split, each in counts.items()},
        cached=read if head.exhausted else min(sum(part.trainable for part in head.parts), read),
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
    with Resources(plan) as resources:
        cached = {name: cached_head(plan, name, resources.lookups) for name in plan.sources}
    found = yields(plan, cached)
    budgets = {name: curriculum.budget(name) for name in found}
    weights = {name: found[name].usable or 0 if budget is None else budget for name, budget in budgets.items()}
    counts = {split: curriculum.counts(split, weights) for split in curriculum.held}
    sources = {
        name: _source(plan, name, head, found[name], {split: each.get(name, 0) for split, each in counts.items()})
        for name, head in cached.items()
    }
    if plan.current:
        warnings = plan.current[1]["warnings"]
    else:
        warnings = [*map(str, plan_warnings(plan))] + [
            each for source in sources.values() for each in _warnings(plan, source)
        ]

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
