"""Estimate what a recipe will yield and cost, from the cache where it knows and else from a sample."""

from collections import Counter
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import partial
from math import ceil
from typing import IO, NamedTuple, TypeVar

import numpy as np

from tokenmill.audit.terminal import marked
from tokenmill.concurrency import in_parallel
from tokenmill.errors import TokenmillError
from tokenmill.filters import OUTCOMES, DocumentFilter, columns_for
from tokenmill.filters.dedup import SignatureColumn
from tokenmill.filters.language import LanguageColumn
from tokenmill.filters.lengths import EMPTY, TOO_LONG, TOO_SHORT
from tokenmill.filters.quality import SignalsColumn
from tokenmill.filters.rule import Claims
from tokenmill.filters.score import LOW_SCORE, TIMES, ScoreColumn, ranked
from tokenmill.inputs.files import OPENED
from tokenmill.inputs.units import InputFile, Unit
from tokenmill.mixing.history import likely_served, served_by_source
from tokenmill.parts.cache import DamagedPart, PartCache
from tokenmill.parts.columns import Column, NamedColumns, cached_columns, reading_for, text_hashes
from tokenmill.parts.encoders import Tokens, encoder_of
from tokenmill.parts.job import Part
from tokenmill.parts.slices import stored_bytes_read
from tokenmill.parts.transforms import naming_rows, transformed, transforms_for
from tokenmill.plan.plan import Plan
from tokenmill.plan.warnings import plan_warnings
from tokenmill.run.reading import CachedHead, cached_head
from tokenmill.run.resources import Resources
from tokenmill.run.warnings import MANY_EPOCHS, MOST_ROWS
from tokenmill.sources.documents import Documents
from tokenmill.sources.reading import Reading
from tokenmill.storage.location import Location
from tokenmill.tables.records import DOCUMENT, Destination, Spill, rows_of
from tokenmill.tokenizer.reference import Reference, decode_few, plain_definition
from tokenmill.tokenizer.utf8 import text_buffer

#: Text and rows read from one file, and the stored bytes sampled from one source, on disk and over a network.
FILE_TEXT_BYTES = 64 << 20
FILE_ROWS = 4 << 20
CRAWL_ROWS = 200
LOCAL_SAMPLE = 128 << 20
REMOTE_SAMPLE = 32 << 20
#: A source whose text must be transformed or measured is sampled so many times less.
COSTLY = 8
SAMPLE_FILES = 200
SAMPLE_PARTS = 16
#: Of each batch of plain text, this many stretches are encoded.
STRETCHES = 8
STRETCH_BYTES = 1024

#: The reasons under which a dropped row's own text is counted.
_WITH_TEXT = ("where", "map", "no_reply", "empty", "repeated_header")
_Item = TypeVar("_Item")


class DocumentSample(NamedTuple):
    """A sample of documents. Those of plain files have estimated lengths."""

    columns: NamedColumns
    unencoded: Counter[str]  # the tokens that rows dropped before encoding would have had, by reason
    weight: float  # how many times as much the whole source holds


def _spread(items: Sequence[_Item], count: int) -> list[_Item]:
    count = min(count, len(items))
    return [items[(2 * index + 1) * len(items) // (2 * count)] for index in range(count)]


def _unencoded(dropped_bytes: Mapping[str, int], tokens: float, text_bytes: int) -> Counter[str]:
    sizes = {reason: size for reason, size in dropped_bytes.items() if reason in _WITH_TEXT}
    return Counter({reason: round(size * tokens / max(text_bytes, 1)) for reason, size in sizes.items()})


@dataclass(frozen=True)
class Sampler:
    plan: Plan
    source: str
    reference: Reference

    @property
    def columns(self) -> list[Column]:
        of_text = LanguageColumn | SignalsColumn | SignatureColumn | ScoreColumn
        return [each for each in columns_for(self.plan, self.source) if isinstance(each, of_text)]

    def _read(self, unit: Unit) -> closing[Generator[Documents, None, None]]:
        reading = reading_for(Reading.of(self.plan.recipe.sources[self.source]), self.columns)
        return closing(transformed(unit, reading, transforms_for(self.plan, self.source)))

    def _encode(self, batch: Documents) -> Tokens:
        return encoder_of(self.plan, self.source).encode(batch, self.plan.tokenizer, False, False)

    def _lengths(self, batch: Documents) -> np.ndarray:
        if batch.conversations or self.plan.recipe.sources[self.source].shape:
            return self._encode(batch).batch.lengths
        data, offsets = text_buffer(batch.texts)
        starts = range(0, len(data), max(len(data) // STRETCHES, STRETCH_BYTES))
        texts = [data[start : start + STRETCH_BYTES].tobytes().decode(errors="ignore") for start in starts]
        rate = len(self.reference.encode(texts).tokens) / max(sum(len(text.encode()) for text in texts), 1)
        return np.diff(offsets) * rate + self.plan.tokenizer.specials

    def _measured(self, batch: Documents) -> dict[str, np.ndarray]:
        columns = {each.name: each.values(batch) for each in self.columns} | {"length": self._lengths(batch)}
        if self.plan.recipe.dedup:
            columns["hash"] = text_hashes(batch.texts)
        return columns

    def _head(self, file: InputFile, fraction: int) -> DocumentSample | None:
        """Sample the head of a file, weighted to stand for all of it."""
        unit, batches, dropped, text_bytes, rows, stored = Unit((file,)), [], Counter[str](), 0, 0, file.size
        extracts = self.plan.extracts(self.source)
        opened: list[IO[bytes]] = []
        OPENED.set(opened)
        with self._read(unit) as read:
            for batch in read:
                with naming_rows(batch, unit):
                    batches += [self._measured(batch)] if len(batch) else []
                dropped += Counter() if extracts else batch.tally.dropped_bytes  # HTML says little of its text
                text_bytes, rows = text_bytes + batch.text_bytes, rows + len(batch) + batch.tally.dropped.total()
                if text_bytes >= FILE_TEXT_BYTES // fraction or rows >= (
                    CRAWL_ROWS if extracts else FILE_ROWS // fraction
                ):
                    stored = stored_bytes_read(unit, batch, rows, opened)
                    break
        if not batches:
            return None
        columns = {name: np.concatenate([each[name] for each in batches]) for name in batches[0]}
        return DocumentSample(
            columns, _unencoded(dropped, columns["length"].sum(), text_bytes), file.size / max(stored, 1)
        )

    def of_files(self, files: Sequence[InputFile]) -> list[DocumentSample]:
        """Sample from files spread evenly over the source."""
        local = Location(files[0].url).is_local
        given = self.plan.recipe.sources[self.source]
        fraction = COSTLY if self.columns or given.transforms or self.plan.extracts(self.source) else 1
        stored = sum(file.size for file in files)
        typical = min(stored / len(files), FILE_TEXT_BYTES / fraction / 3) + 1
        chosen = _spread(
            files, min(ceil((LOCAL_SAMPLE if local else REMOTE_SAMPLE) / fraction / typical), SAMPLE_FILES)
        )
        heads = in_parallel(partial(self._head, fraction=fraction if local else 4 * fraction), chosen, 4)
        scale = stored / max(sum(file.size for file in chosen), 1)
        return [each._replace(weight=each.weight * scale) for each in heads if each]

    def of_parts(self, parts: Sequence[Part]) -> list[DocumentSample] | None:
        """Sample from all the parts of a source, or return None if they lack a column."""
        chosen, drawn = _spread(parts, SAMPLE_PARTS), []
        weight = sum(part.receipt.tokens for part in parts) / max(sum(part.receipt.tokens for part in chosen), 1)
        with suppress(DamagedPart):
            for receipt, notes, *_ in chosen:
                columns = cached_columns(PartCache(self.plan.cache), receipt, self.columns)
                if any(each.name not in columns for each in self.columns):
                    return None
                drawn.append(
                    DocumentSample(columns, _unencoded(notes.dropped_bytes, receipt.tokens, receipt.text_bytes), weight)
                )
            return drawn
        return None

    def conversation(self) -> str | None:
        """Render the source's first conversation, with its trained tokens marked."""
        with self._read(self.plan.sources[self.source].units[0]) as read:
            if (batch := next(filter(len, read), None)) is None:
                return None
        encoded, mask, _ = self._encode(batch)
        assert mask is not None
        first = slice(encoded.lengths[0])
        return marked(encoded.tokens[first], mask[first], partial(decode_few, self.plan.tokenizer))


_BY_LENGTH = {rule.reason for rule in (EMPTY, TOO_SHORT, TOO_LONG)}


class SourceYield(NamedTuple):
    files: list[InputFile]
    usable: int | None  # tokens for a budget or a count; None when the size is not known
    exact: bool
    encoded: int  # tokens, the dropped ones too
    dropped: dict[str, int]  # tokens, by reason
    seen: int  # of the usable: those that earlier builds hold out, or that their runs were served
    conversation: str | None


def _tokens_by_outcome(
    document_filter: DocumentFilter, sample: Sequence[DocumentSample], claims: Claims
) -> tuple[Counter[str], Counter[str]]:
    """Estimate the whole source's tokens by outcome, and those of the rows that are never encoded."""
    encoded, unencoded = Counter[str](), Counter[str]()
    for columns, before, weight in sample:
        columns = ranked(document_filter.source, columns, None)
        outcomes, kept = document_filter.judge(columns, Destination.train, claims)
        if claims.chosen is not None:
            claims.claim(rows_of({**columns, "document": np.zeros(len(kept), DOCUMENT)}, np.flatnonzero(kept)))
        tokens = (
            np.bincount(outcomes, columns["length"] * np.where(kept, columns.get(TIMES, 1), 1).astype(int)) * weight
        )
        encoded += Counter(dict(zip(OUTCOMES, map(round, tokens.tolist()), strict=False)))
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
    tokens, unencoded = _tokens_by_outcome(DocumentFilter(given, plan.tokenizer.specials), sample or (), claims)
    encoded, kept = tokens.total(), tokens.pop(Destination.train.name, 0)
    judged = kept + sum(each for reason, each in tokens.items() if reason not in _BY_LENGTH)
    cached = round(sum(part.usable for part in head.parts) * (kept / judged if judged else 1))
    measured = all(part.measured for part in head.parts) or not sampler.columns
    exact = (
        head.exhausted
        and measured
        and not (plan.recipe.dedup or plan.recipe.carries_splits or given.ranks or given.split_by)
    )
    usable: int | None
    if head.exhausted:
        usable = sum(part.trainable for part in head.parts) if exact else cached
    else:
        shares = plan.curriculum.share("val") + plan.curriculum.share("test")
        usable = max(int(kept * (1 - shares)), cached) if sized else None
    conversation = sampler.conversation() if given.masked else None
    return SourceYield(files, usable, exact, encoded, dict((tokens + unencoded).most_common()), seen, conversation)


def yields(plan: Plan, heads: dict[str, CachedHead]) -> dict[str, SourceYield]:
    """Estimate what each source yields.

    The samples claim their texts in the recipe's order, so only duplicates within them are foreseen.
    """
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
    """Estimate one source. `counts` are the tokens that each held-out split takes from it."""
    curriculum, usable, counted = plan.curriculum, found.usable, sum(counts.values())
    available = None if usable is None else max(usable - counted - found.seen, 0)
    available = available and min(available, plan.recipe.sources[name].unique_tokens or available)
    train = available if (budget := curriculum.budget(name)) is None else budget
    read = min((train or 0) + counted + found.seen, usable or 1 << 62)
    train_share = 1 - float(curriculum.share("val") + curriculum.share("test"))
    stored = sum(file.size for file in found.files)
    needed = head.share_read(read / usable) if usable else 0
    to_read = 0 if head.exhausted else max(needed - head.stored_bytes / max(stored, 1), 0)
    whole = (available or 0) + found.seen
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
        if tokens >= MOST_ROWS * source.whole and reason != LOW_SCORE.reason and "mostly-dropped" not in accepted:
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
