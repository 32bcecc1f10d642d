"""Write a split's mask: a bit for each token, in the order of the tokens."""

from collections import Counter
from contextlib import ExitStack

import numpy as np

from tokenmill.format.masks import MASK_SUFFIX
from tokenmill.format.search import runs
from tokenmill.mixing.layout import Layout, SpanDocuments
from tokenmill.mixing.tables.records import PADDING
from tokenmill.parts.cache import PartCache
from tokenmill.plan.plan import Plan
from tokenmill.storage.location import Location
from tokenmill.storage.spill import Spill, Stored
from tokenmill.storage.writing.writer import FileWriter, StoredFile


class MaskWriter:
    def __init__(self, plan: Plan, layout: Layout, split: str, staging: Location, stack: ExitStack) -> None:
        self._cache, self._layout, self._spill = PartCache(plan.cache), layout, Spill()
        stack.callback(self._spill.close)
        self._location = staging / f"{split}{MASK_SUFFIX}"
        self._writer = stack.enter_context(FileWriter(self._location))
        self._masked = {name for name in plan.sources if plan.recipe.sources[name].masked}
        spans = layout.splits[split]
        chosen = ((name, each) for span in spans for name, own in span.chosen.items() for each in own)
        self._sources = {part: name for name, each in chosen for part in each.parts.tolist()}
        self._fetched: dict[int, Stored] = {}
        self._odd = np.empty(0, bool)  # the bits that do not fill a byte yet

    def has_masked(self, span: SpanDocuments) -> bool:
        return any(chosen and name in self._masked for name, chosen in span.chosen.items())

    def _of_part(self, part: int) -> np.ndarray:
        if part not in self._fetched:
            self._fetched[part] = self._spill.put(self._cache.mask(self._layout.parts[part].receipt))
        return self._spill.mapped(self._fetched[part])

    def add(self, copies: np.ndarray, trained: Counter[str]) -> np.ndarray:
        """The mask of these copies, whose trained tokens are counted by source. Raises DamagedPart."""
        starts, lengths = (copies[key].astype(np.int64) for key in ("start", "length"))
        # The whole bytes that hold each copy's bits are gathered first: an index for each token costs eight times more.
        sizes = ((starts & 7) + lengths + 7) >> 3
        targets = np.cumsum(sizes) - sizes
        packed = np.repeat(np.where(copies["part"] == PADDING, 0, 0xFF).astype(np.uint8), sizes)
        order = np.argsort(copies["part"], kind="stable")
        parts, firsts = np.unique(copies["part"][order], return_index=True)
        groups = list(zip(parts.tolist(), np.split(order, firsts[1:]), strict=True))
        for part, own in groups:
            if self._sources.get(part) in self._masked:
                packed[runs(targets[own], sizes[own])] = self._of_part(part)[runs(starts[own] >> 3, sizes[own])]
        stretches = np.column_stack([starts & 7, lengths, 8 * sizes - (starts & 7) - lengths]).ravel()
        bits = np.unpackbits(packed, bitorder="little").view(bool)
        bits &= (wanted := np.repeat(np.tile([False, True, False], len(copies)), stretches))
        before = np.append(0, np.cumsum(np.bitwise_count(np.packbits(bits)), dtype=np.int64))
        counts, bits = before[targets + sizes] - before[targets], bits[wanted]
        for part, own in groups:
            if part in self._sources:
                trained[self._sources[part]] += int(counts[own].sum())
        waiting = np.append(self._odd, bits)
        whole, self._odd = np.split(waiting, [len(waiting) // 8 * 8])
        self._writer.write(np.packbits(whole, bitorder="little"))
        return bits

    def close(self) -> dict[str, tuple[Location, StoredFile]]:
        self._writer.write(np.packbits(self._odd, bitorder="little"))
        return {self._location.name: (self._location, self._writer.close())}
