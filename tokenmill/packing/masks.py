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
        self._sources = {each.part: name for span in spans for name, own in span.chosen.items() for each in own}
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
        lengths = copies["length"].astype(np.int64)
        bits, targets = np.repeat(copies["part"] != PADDING, lengths), np.cumsum(lengths) - lengths
        order = np.argsort(copies["part"], kind="stable")
        parts, firsts = np.unique(copies["part"][order], return_index=True)
        for part, own in zip(parts.tolist(), np.split(order, firsts[1:]), strict=True):
            if (source := self._sources.get(part)) in self._masked:
                at = runs(copies["start"][own].astype(np.int64), lengths[own])
                found = self._of_part(part)[at >> 3] >> (at & 7).astype(np.uint8) & 1
                bits[runs(targets[own], lengths[own])] = found
                trained[source] += int(np.count_nonzero(found))
            elif source is not None:
                trained[source] += int(lengths[own].sum())
        waiting = np.append(self._odd, bits)
        whole, self._odd = np.split(waiting, [len(waiting) // 8 * 8])
        self._writer.write(np.packbits(whole, bitorder="little"))
        return bits

    def close(self) -> dict[str, tuple[Location, StoredFile]]:
        self._writer.write(np.packbits(self._odd, bitorder="little"))
        return {self._location.name: (self._location, self._writer.close())}
