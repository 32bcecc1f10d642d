"""The start of each source's first training documents, for the report."""

from contextlib import suppress
from dataclasses import replace
from itertools import islice

import numpy as np

from tokenmill.audit.report.html import Sample
from tokenmill.mixing.layout import Layout
from tokenmill.parts.cache import PartCache
from tokenmill.plan.plan import Plan
from tokenmill.tokenizer.reference import decode_few

SAMPLES = 48
SAMPLE_TOKENS = 200


def take_samples(plan: Plan, layout: Layout) -> list[Sample]:
    tokenizer, cache, files = plan.tokenizer, PartCache(plan.cache), layout.files
    stages = reversed(layout.splits["train"])
    firsts = {name: chosen[0] for stage in stages for name, chosen in stage.chosen.items() if chosen}
    each = min(max(SAMPLES // len(firsts), 1), 3)
    tables = (layout.spill.get(firsts[name].documents, 0, each) for name in layout.ledgers if name in firsts)
    width = np.dtype(tokenizer.dtype).itemsize
    samples, heads = [], []
    for part, start, length, file, place in islice((row for table in tables for row in table.tolist()), SAMPLES):
        first, last = start + tokenizer.specials - 1, start + min(length - 1, SAMPLE_TOKENS)
        with suppress(OSError):  # pruned since it was packed
            data = cache.data(layout.parts[part].receipt.key).read(first * width, last * width)
            heads.append(np.frombuffer(data, tokenizer.dtype).tolist())
            row, byte = (place, None) if place >= 0 else (None, ~place)
            samples.append(Sample(files[file][0], files[file][1].name, row, byte, "…" * (length - 1 > SAMPLE_TOKENS)))
    return [
        replace(sample, text=text + sample.text)
        for sample, text in zip(samples, decode_few(tokenizer, heads), strict=True)
    ]
