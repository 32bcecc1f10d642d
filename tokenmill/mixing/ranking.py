"""Find a source's cut-offs for `keep` and `repeat`, from a fair sample of its scores."""

from concurrent.futures import Executor
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from tokenmill.filters import DocumentFilter, columns_for
from tokenmill.filters.score import SCORED, TIMES, Cutoff, cutoffs_of, merged, scored
from tokenmill.mixing.supply import SourceParts
from tokenmill.parts.cache import PartCache
from tokenmill.parts.job import columns_in_turn
from tokenmill.plan.plan import Plan
from tokenmill.tables.records import Destination

BINS = 40


class Ranking(NamedTuple):
    cutoffs: dict[str, Cutoff]
    edges: list[float]  # of the report's histogram


def _with_gaps_filled(samples: list[np.ndarray]) -> list[np.ndarray]:
    """Spread the samples of a sorted source over the scores between them.

    Where no two parts' scores overlap, the source is sorted. Each then stands for the scores halfway to the next.
    """
    samples.sort(key=lambda each: each["score"].min())
    if len(samples) < 3 or any(low["score"].max() >= high["score"].min() for low, high in pairwise(samples)):
        return samples
    middles, filled = [np.median(each["score"]) for each in samples], np.zeros((len(samples), BINS), SCORED)
    places = np.arange(len(samples))[:, None] + (np.arange(BINS) + 0.5) / BINS - 0.5
    filled["score"] = np.interp(places, np.arange(len(samples)), middles)
    filled["tokens"] = [[each["tokens"].sum() / BINS] for each in samples]
    return list(filled)


def _sample(plan: Plan, supply: SourceParts, lookups: Executor) -> np.ndarray:
    """Return the scores of the first wave, or of every wave where the recipe has the source read to its end."""
    waves = supply.waves if supply.demand.tokens is None else supply.waves[:1]
    timed = [each for wave in waves for each in wave.parts]
    needed = columns_for(plan, supply.source)
    tables = columns_in_turn(PartCache(plan.cache), [each.part for each in timed], needed, lookups)
    # It holds nothing out, and with `TIMES` there it ranks nothing.
    document_filter = DocumentFilter(plan.recipe.sources[supply.source], plan.tokenizer.specials)
    kept = (
        (each, document_filter.judge({**each, TIMES: each["length"]}, Destination.train, None)[1]) for each in tables
    )
    samples = (
        scored(columns, columns["length"] * usable * float(part.share_before(waves[-1].end)))
        for part, (columns, usable) in zip(timed, kept, strict=True)
    )
    is_whole = waves[-1].last or all(each.end == 1 and not each.start for each in timed)
    return merged(samples if is_whole else _with_gaps_filled(list(filter(len, samples))))


def ranking_of(plan: Plan, supply: SourceParts, lookups: Executor) -> Ranking | None:
    source = plan.recipe.sources[supply.source]
    if not source.score:
        return None
    sample = _sample(plan, supply, lookups)
    low, high = np.quantile(sample["score"], [0.001, 0.999]) if len(sample) else (0, 1)
    edges = np.linspace(low, high if high > low else low + max(abs(low), 1), BINS + 1).tolist()
    if pinned := plan.loaded.pinned:  # which lists only the files that were needed for the documents
        stored = pinned["sources"][supply.source].get("cutoffs", {})
        return Ranking({rank: Cutoff(*cutoff) for rank, cutoff in stored.items()}, edges)
    return Ranking(cutoffs_of(source.ranks, sample), edges)
