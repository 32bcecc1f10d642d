"""Put a span's chosen documents in their final order, a bounded table at a time."""

from collections.abc import Iterator, Sequence
from itertools import groupby

import numpy as np

from tokenmill.digest import salt
from tokenmill.mixing.cursor import Pick
from tokenmill.mixing.hashing import permutation
from tokenmill.mixing.interleave import Strand, interleave
from tokenmill.mixing.records import joined
from tokenmill.mixing.select import Choice
from tokenmill.mixing.sorting import sorted_by_key
from tokenmill.recipe.model import Recipe
from tokenmill.storage.spill import Spill

#: A span is shuffled in windows of about this size, which its sources divide by their shares. The parts of
#: one window are all that packing has open, so reads stay nearly sequential.
WINDOW_TOKENS = 128 << 20
WINDOW_DOCUMENTS = 2 << 20
#: So that a source with a small share still mixes several parts.
MIN_WINDOW_TOKENS = 32 << 20


def _windows(picks: Sequence[Pick], share: float) -> Iterator[list[Pick]]:
    """Of about equal size. No window holds two epochs, so no document comes again before all have come."""
    most_tokens = max(share * WINDOW_TOKENS, MIN_WINDOW_TOKENS)
    for _, group in groupby(picks, lambda pick: pick.epoch):
        epoch = list(group)
        loads = [max(pick.tokens / most_tokens, pick.documents.count / (share * WINDOW_DOCUMENTS)) for pick in epoch]
        ends = np.cumsum(loads)
        numbers = ((ends - np.array(loads) / 2) * np.ceil(ends[-1]) / ends[-1]).astype(int)
        for _, window in groupby(zip(numbers.tolist(), epoch, strict=True), lambda pair: pair[0]):
            yield [pick for _, pick in window]


def _keyed(
    picks: Sequence[Pick], share: float, spill: Spill, seed: int | None
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Tables of documents, shuffled when there is a seed, each with its scores or else its lengths."""
    for number, window in enumerate([[pick] for pick in picks] if seed is None else _windows(picks, share)):
        documents = joined([spill.get(pick.documents) for pick in window])
        scores = [spill.get(pick.scores) for pick in window if pick.scores]
        order = slice(None) if seed is None else permutation(len(documents), salt(seed, number))
        documents = documents if isinstance(order, slice) else documents.take(order)
        yield np.concatenate(scores)[order] if scores else documents["length"], documents


def lay_out(choice: Choice, split: str, number: int, recipe: Recipe, spill: Spill) -> Iterator[np.ndarray]:
    """The `number`-th span of a split. It depends on no other span."""
    total = sum(pick.tokens for picks in choice.picks.values() for pick in picks)
    seed = salt("layout", recipe.seed, split, number) if recipe.shuffle else None
    strands = []
    for name, picks in choice.picks.items():
        if tokens := sum(pick.tokens for pick in picks):
            keyed = _keyed(picks, tokens / total, spill, seed)
            if split == "train" and (order_by := recipe.sources[name].order_by):
                sign = -1.0 if order_by.startswith("-") else 1.0
                tables = sorted_by_key(_signed(keyed, sign), spill)
            else:
                tables = (documents for _, documents in keyed)
            strands.append(Strand(tables, tokens, sum(pick.documents.count for pick in picks)))
    return interleave(strands)


def _signed(keyed: Iterator[tuple[np.ndarray, np.ndarray]], sign: float) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    return ((sign * keys, documents) for keys, documents in keyed)
