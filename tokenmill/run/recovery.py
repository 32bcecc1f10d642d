"""Send sources back to their tasks when parts that they gave cannot be trusted."""

from collections.abc import Mapping
from dataclasses import replace

from tokenmill.concurrency import in_parallel
from tokenmill.errors import TransientError
from tokenmill.mixing.supply import Shortfall, SourceParts
from tokenmill.parts.cache import DamagedPart, PartCache
from tokenmill.plan.plan import Plan
from tokenmill.tokenizer.resolve import is_accelerated

MAX_REPAIRS = 8


def after_disagreement(sources: Mapping[str, SourceParts]) -> Shortfall | None:
    """A spot check is a sample: one failure puts all the accelerator's parts in doubt."""
    if not any(source.disagreed for source in sources.values()):
        return None
    again = {
        name: replace(source, disagreed=True)
        for name, source in sources.items()
        if any(is_accelerated(part.receipt.encoder) for part in source.all_parts)
    }
    return Shortfall(again, dict.fromkeys(again, "gigatoken failed a spot check")) if again else None


def after_damage(plan: Plan, sources: Mapping[str, SourceParts], damage: DamagedPart) -> Shortfall:
    """What took one part, such as a prune or a power cut, has seldom spared the rest. So all are checked."""
    cache = PartCache(plan.cache)
    receipts = {part.receipt.key: part.receipt for source in sources.values() for part in source.all_parts}
    whole = in_parallel(cache.is_whole, receipts.values(), 4)
    damaged = frozenset(key for key, is_whole in zip(receipts, whole, strict=True) if not is_whole)
    again = {
        name: replace(source, repairs=source.repairs + 1)
        for name, source in sources.items()
        if any(part.receipt.key in damaged or part.receipt.key == damage.args[0] for part in source.all_parts)
    }
    if any(source.repairs > MAX_REPAIRS for source in again.values()):
        raise TransientError(f"parts keep going missing from {cache.root}, or cannot be read back. Check that storage.")
    return Shortfall(again, dict.fromkeys(again, "a cached part is damaged or gone"), damaged)
