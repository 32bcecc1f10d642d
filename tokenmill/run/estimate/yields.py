"""What the rules would leave of each source, judged on a sample by the rules themselves."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tokenmill.errors import TokenmillError
from tokenmill.mixing.claims import Claims
from tokenmill.mixing.history.recall import likely_served, served_by_source
from tokenmill.mixing.rules.lengths import EMPTY, TOO_LONG, TOO_SHORT
from tokenmill.mixing.sieve import FATES, Sieve
from tokenmill.mixing.tables.records import DOCUMENT, Destination
from tokenmill.mixing.tables.untaken import rows_of
from tokenmill.plan.plan import Plan
from tokenmill.run.estimate.sampling import Drawn, Sampler
from tokenmill.run.reading import CachedHead
from tokenmill.sources.units import InputFile
from tokenmill.storage.spill import Spill
from tokenmill.tokenizer.reference import Reference, plain_definition

_BY_LENGTH = {rule.reason for rule in (EMPTY, TOO_SHORT, TOO_LONG)}


class SourceYield(NamedTuple):
    files: list[InputFile]
    usable: int | None  # tokens for a budget or a count; None when the size is not known
    exact: bool
    encoded: int  # tokens, the dropped ones too
    dropped: dict[str, int]  # tokens, by reason
    seen: int  # of the usable: those that earlier builds hold out, or that their runs were served
    conversation: str | None


def _fates(sieve: Sieve, sample: Sequence[Drawn], claims: Claims) -> tuple[Counter[str], Counter[str]]:
    """The whole source's tokens by fate, and those of the rows that are never encoded."""
    encoded, unencoded = Counter[str](), Counter[str]()
    for columns, before, weight in sample:
        fates, kept = sieve.judge(columns, Destination.train, claims)
        if claims.chosen is not None:
            claims.claim(rows_of({**columns, "document": np.zeros(len(kept), DOCUMENT)}, np.flatnonzero(kept)))
        tokens = np.bincount(fates, columns["length"]) * weight
        encoded += Counter(dict(zip(FATES, map(round, tokens.tolist()), strict=False)))
        unencoded += Counter({reason: round(each * weight) for reason, each in before.items()})
    return encoded, unencoded


def _yield(sampler: Sampler, head: CachedHead, claims: Claims, seen: int) -> SourceYield:
    plan, given = sampler.plan, sampler.plan.recipe.sources[sampler.source]
    files = sorted(
        {file for unit in plan.sources[sampler.source].units for file in unit.files}, key=lambda file: file.name
    )
    sized = any(file.size for file in files)
    sample = sampler.of_parts(head.parts) if head.exhausted else None
    sample = sampler.of_files(files) if sample is None and sized else sample
    tokens, unencoded = _fates(Sieve(given, plan.tokenizer.specials), sample or (), claims)
    encoded, kept = tokens.total(), tokens.pop(Destination.train.name, 0)
    judged = kept + sum(each for reason, each in tokens.items() if reason not in _BY_LENGTH)
    cached = round(sum(part.usable for part in head.parts) * (kept / judged if judged else 1))
    measured = all(part.measured for part in head.parts) or not sampler.columns
    exact = head.exhausted and measured and not (plan.recipe.dedup or plan.recipe.carries_splits)
    usable: int | None
    if head.exhausted:
        usable = sum(part.trainable for part in head.parts) if exact else cached
    else:
        shares = plan.curriculum.share("val") + plan.curriculum.share("test")
        usable = max(int(kept * (1 - shares)), cached) if sized else None
    conversation = sampler.conversation() if given.masked else None
    return SourceYield(files, usable, exact, encoded, dict((tokens + unencoded).most_common()), seen, conversation)


def yields(plan: Plan, heads: dict[str, CachedHead]) -> dict[str, SourceYield]:
    """The samples claim their texts in the recipe's order, so only duplicates within them are foreseen."""
    reference, claims = Reference(plan.tokenizer, plain_definition(plan.tokenizer)), Claims(plan, Spill())
    earlier, served = plan.after or plan.splits_from, served_by_source(plan.after) if plan.after else {}
    found = {}
    for name, head in heads.items():
        seen = likely_served(earlier, served, name) if earlier else 0
        try:
            found[name] = _yield(Sampler(plan, name, reference), head, claims, seen)
        except TokenmillError as error:
            raise error.reworded(f'source "{name}": {error}') from None
    return found
