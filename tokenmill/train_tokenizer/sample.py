"""Draw the text to train on, in the recipe's mix, and set a little aside to measure on."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from math import inf
from typing import IO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tokenmill.filters.rule import Claims
from tokenmill.plan.plan import Plan
from tokenmill.sources.arrays import mask_array
from tokenmill.storage.spill import Spill
from tokenmill.tokenizer.utf8 import binary_array, text_buffer
from tokenmill.train_tokenizer.stock import LOTS, SourceText
from tokenmill.train_tokenizer.trainer import SEPARATOR

#: What a budget's token is taken to be, beside a source that gives all it has.
TOKEN_BYTES = 4
#: The sample is drawn from twice its size of text, and from no less than this.
LEAST_READ = 256 << 20
UNSEEN_SHARE, UNSEEN_BYTES = 0.02, 1 << 20

#: Hears what is being done, and how many bytes of how many are behind.
Tell = Callable[[str, int, int | None], object]


@dataclass(frozen=True)
class SourceSample:
    trained_bytes: int
    unseen: list[str]


@dataclass(frozen=True)
class TextSample:
    sources: dict[str, SourceSample]
    #: The source that had no more to give, where others had.
    limited_by: str | None
    is_full: bool  # as large as was asked

    @property
    def trained_bytes(self) -> int:
        return sum(each.trained_bytes for each in self.sources.values())


def _unseen_lots(stock: SourceText) -> int:
    """How many of the first lots are set aside. Never all the text."""
    ends = np.cumsum(stock.lots)
    last = int(np.searchsorted(ends, min(UNSEEN_SHARE * stock.size, UNSEEN_BYTES)))
    return last + 1 if ends[last] <= stock.size / 2 else last


def _offered(stock: SourceText) -> int:
    return int(stock.lots[_unseen_lots(stock) :].sum())


def _quotas(plan: Plan, stocks: Sequence[SourceText], most: int) -> tuple[list[int], str | None]:
    """The bytes that each gives, and the source that holds the others back, if one does.

    The mix is kept whatever it costs in size. A source is repeated only as far as the build would repeat it.
    """
    weights, once, limits = [], [], {}
    for stock in stocks:
        budget = plan.curriculum.budget(stock.source)
        weights.append(weight := _offered(stock) / stock.coverage if budget is None else budget * TOKEN_BYTES)
        once.append(passes := inf if stock.unread else _offered(stock) / weight)
        repeats = budget is not None and stock.coverage == 1
        limits[stock.source] = max(passes, min(passes * stock.given.max_epochs, 1)) if repeats else passes
    wanted, scarcest = min(most / sum(weights), max(once)), min(limits, key=limits.__getitem__)
    scale = min(wanted, limits[scarcest])
    return [round(scale * weight) for weight in weights], scarcest if scale < 0.95 * wanted else None


def _read(plan: Plan, most: int, tell: Tell) -> tuple[list[SourceText], list[int], str | None]:
    spill, budget = Spill(), plan.curriculum.budget
    claims = Claims(plan, spill)
    stocks = [SourceText(plan, name, claims, spill) for name in plan.sources if budget(name) != 0]
    guesses = {stock: (budget(stock.source) or 0) * TOKEN_BYTES or stock.likely_size for stock in stocks}
    goals = {stock: max(2 * most, LEAST_READ) * guess // sum(guesses.values()) + 1 for stock, guess in guesses.items()}
    while True:
        for stock, goal in goals.items():
            stock.read(goal, partial(_tell_reading, tell, stock.source, min(goal, stock.likely_size)))
        quotas, scarcest = _quotas(plan, stocks, most)
        pairs = zip(stocks, quotas, strict=True)
        if not (goals := {each: 2 * quota + 1 for each, quota in pairs if each.unread and _offered(each) < quota}):
            return stocks, quotas, scarcest


def _tell_reading(tell: Tell, source: str, likely: int, done: int) -> None:
    tell(f"Reading {source}", done, max(likely, done))


def _times(stock: SourceText, quota: int) -> np.ndarray:
    """How often each lot is trained on."""
    first, times = _unseen_lots(stock), np.zeros(LOTS, np.int64)
    passes, rest = divmod(max(quota, 1), _offered(stock))
    times[first:] = passes + (np.cumsum(stock.lots[first:]) - stock.lots[first:] < rest)
    return times


def _separated(texts: pa.LargeBinaryArray) -> np.ndarray:
    nothing, separator = binary_array([b"", SEPARATOR])
    return text_buffer(pc.binary_join_element_wise(texts, nothing, separator))[0]


def _set_aside(stock: SourceText) -> list[bytes]:
    first = _unseen_lots(stock)
    return [text for texts, lots in stock.pieces() for text in texts.filter(mask_array(lots < first)).to_pylist()]


def _write(
    stocks: Mapping[SourceText, int], specials: Sequence[str], file: IO[bytes], tell: Tell
) -> dict[str, SourceSample]:
    """Write the sample. A special token's spelling is cut out, so that no merge can make it a second time."""
    spellings = re.compile(b"|".join(re.escape(each.encode()) for each in sorted(specials, key=len, reverse=True)))
    aside = {stock: _set_aside(stock) for stock in stocks}
    doubtful, seen, sizes = {text for own in aside.values() for text in own}, set[bytes](), {}
    for stock, quota in stocks.items():
        times = _times(stock, quota)
        sizes[stock] = int(times @ stock.lots)
        for texts, lots in stock.pieces():
            seen |= doubtful.intersection(texts.filter(mask_array(times[lots] > 0)).to_pylist())
            for turn in range(times[lots].max(initial=0)):
                file.write(spellings.sub(SEPARATOR, _separated(texts.filter(mask_array(times[lots] > turn))).data))
            tell("Drawing the sample", file.tell(), sum(stocks.values()))
    return {
        stock.source: SourceSample(sizes[stock], [text.decode() for text in own if text not in seen])
        for stock, own in aside.items()
    }


def draw_sample(plan: Plan, most: int, specials: Sequence[str], file: IO[bytes], tell: Tell) -> TextSample:
    """Writes about `most` bytes at most to `file`, with the trainer's separator after each piece."""
    stocks, quotas, scarcest = _read(plan, most, tell)
    sources = _write(dict(zip(stocks, quotas, strict=True)), specials, file, tell)
    return TextSample(sources, scarcest, sum(quotas) + len(quotas) >= most)
