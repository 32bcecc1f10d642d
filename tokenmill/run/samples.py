"""Each source's first training documents, for the report."""

from contextlib import suppress
from functools import partial
from itertools import islice

import numpy as np

from tokenmill.audit.report.html import DRAWN_SIGNALS, Sample
from tokenmill.audit.terminal import marked
from tokenmill.mixing.layout import Layout
from tokenmill.mixing.ledger import JUST_DROPPED
from tokenmill.packing.excerpts import cached_tokens, excerpts
from tokenmill.parts.cache import DamagedPart, PartCache
from tokenmill.plan.plan import Plan
from tokenmill.sources.documents import EXAMPLE_CHARACTERS
from tokenmill.tokenizer.reference import decode_few

SAMPLES = 48
#: Marking loads a decoder twice for each, so only a source's first conversation is marked, and no long one.
MARKED_TOKENS = 1 << 17


def _marked(plan: Plan, layout: Layout, part: int, start: int, length: int) -> str | None:
    with suppress(DamagedPart):  # pruned since it was packed
        if length <= MARKED_TOKENS and len(ids := cached_tokens(plan, layout, part, start, start + length)) == length:
            bits = PartCache(plan.cache).mask(layout.parts[part].receipt)[start // 8 : (start + length) // 8 + 1]
            mask = np.unpackbits(bits, bitorder="little")[start % 8 :][:length].astype(bool)
            return marked(ids, mask, partial(decode_few, plan.tokenizer))
    return None


def take_samples(plan: Plan, layout: Layout) -> list[Sample]:
    stages = reversed(layout.splits["train"])
    firsts = {name: chosen[0] for stage in stages for name, chosen in stage.chosen.items() if chosen}
    each = min(max(SAMPLES // len(firsts), 1), 3)
    counts = {name: 1 if plan.recipe.sources[name].masked else each for name in layout.ledgers if name in firsts}
    tables = (layout.spill.get(firsts[name].documents, 0, count) for name, count in counts.items())
    documents = list(islice((row for table in tables for row in table), SAMPLES))
    samples = []
    for document, found in zip(documents, excerpts(plan, layout, documents), strict=True):
        text = _marked(plan, layout, *document.item()[:3]) if plan.recipe.sources[found["source"]].masked else None
        address = found["source"], found["file"], found["row"], found["byte"]
        samples.append(Sample(*address, text or found["text"], marked=bool(text)))
    return samples + _near_thresholds(plan, layout)


def _near_thresholds(plan: Plan, layout: Layout) -> list[Sample]:
    """Return the document on each side of each threshold that drops any."""
    nearest = [
        (key, side, each)
        for ledger in islice((each for each in layout.ledgers.values() if each.losses.thresholds), DRAWN_SIGNALS)
        for (key, side), each in ledger.losses.nearest.items()
        if (key, JUST_DROPPED) in ledger.losses.nearest
    ]
    texts = excerpts(plan, layout, [each.document for _, _, each in nearest], EXAMPLE_CHARACTERS)
    return [
        Sample(found["source"], found["file"], found["row"], found["byte"], found["text"], near=(key, side, each.value))
        for (key, side, each), found in zip(nearest, texts, strict=True)
    ]
