"""What a recipe will cost, from the cache where it knows and from a small sample where it does not."""

from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import partial
from math import ceil
from typing import IO

import numpy as np

from tokenmill.concurrency import in_parallel
from tokenmill.errors import TokenmillError
from tokenmill.mixing.supply import Demand
from tokenmill.parts.job import Goal
from tokenmill.parts.slices import stored_bytes_read
from tokenmill.plan.plan import Plan
from tokenmill.plan.warnings import plan_warnings
from tokenmill.plan.warnings.delivery import MANY_EPOCHS
from tokenmill.recipe.model import Source
from tokenmill.run.reading import SourceReader, unit_jobs
from tokenmill.run.resources import Resources
from tokenmill.sources.documents import Documents
from tokenmill.sources.files import OPENED
from tokenmill.sources.read import read_unit
from tokenmill.sources.rows import Reading
from tokenmill.sources.units import InputFile, Unit
from tokenmill.storage.location import Location
from tokenmill.tokenizer.reference import Reference, plain_definition
from tokenmill.tokenizer.utf8 import text_buffer

#: Text read from one file, and the stored bytes sampled from one source, on disk and over a network.
FILE_TEXT_BYTES = 64 << 20
LOCAL_SAMPLE = 128 << 20
REMOTE_SAMPLE = 32 << 20
SAMPLE_FILES = 200
#: Of each batch that is read, this many stretches are encoded.
STRETCHES = 8
STRETCH_BYTES = 1024

Weigh = Callable[[Documents], np.ndarray]


@dataclass(frozen=True)
class SourceEstimate:
    name: str
    files: int
    stored_bytes: int
    available: int | None  # training tokens in one pass; None when the size is not known
    exact: bool  # the whole source is cached
    train: int | None
    held: dict[str, int]
    cached: int  # of the tokens needed
    passes: float | None
    download_bytes: int
    cache_bytes: int  # what the cache will grow by


@dataclass(frozen=True)
class Estimate:
    sources: dict[str, SourceEstimate]
    stages: list[tuple[str, dict[str, tuple[int | None, bool]]]]  # tokens by source, and whether that is exact
    output_bytes: int
    warnings: list[str]


def _batch_tokens(batch: Documents, source: Source, specials: int, reference: Reference) -> np.ndarray:
    """All the batch's tokens, and those within the length limits."""
    data, offsets = text_buffer(batch.texts)
    if not len(data):
        return np.zeros(2)
    starts = range(0, len(data), max(len(data) // STRETCHES, STRETCH_BYTES))
    texts = [data[start : start + STRETCH_BYTES].tobytes().decode(errors="ignore") for start in starts]
    rate = len(reference.encode(texts).tokens) / max(sum(len(text.encode()) for text in texts), 1)
    lengths = np.diff(offsets) * rate
    within = (lengths >= source.min_length) & (lengths <= (source.max_length or np.inf))
    return np.array([(lengths + specials).sum(), (lengths + specials)[within].sum()])


def _sample_file(file: InputFile, reading: Reading, weigh: Weigh, limit: int) -> tuple[np.ndarray, float]:
    """The tokens in the file's head, and the stored bytes that they take."""
    tokens, text_bytes, rows = np.zeros(2), 0, 0
    opened: list[IO[bytes]] = []
    OPENED.set(opened)
    with closing(read_unit(Unit((file,)), reading)) as batches:
        for batch in batches:
            tokens += weigh(batch)
            text_bytes, rows = text_bytes + batch.text_bytes, rows + len(batch) + batch.tally.dropped.total()
            if text_bytes >= limit or rows >= 4 << 20:
                return tokens, stored_bytes_read(Unit((file,)), batch, rows, opened)
    return tokens, file.size


def _rates(files: Sequence[InputFile], reading: Reading, weigh: Weigh) -> np.ndarray:
    """Tokens for each stored byte, from files spread evenly over the source."""
    local = Location(files[0].url).is_local
    typical = min(sum(file.size for file in files) / len(files), FILE_TEXT_BYTES / 3) + 1
    count = min(ceil((LOCAL_SAMPLE if local else REMOTE_SAMPLE) / typical), SAMPLE_FILES, len(files))
    chosen = [files[(2 * index + 1) * len(files) // (2 * count)] for index in range(count)]
    limit = FILE_TEXT_BYTES if local else FILE_TEXT_BYTES // 4
    samples = in_parallel(lambda file: _sample_file(file, reading, weigh, limit), chosen, 4)
    scaled = [tokens * file.size / max(stored, 1) for file, (tokens, stored) in zip(chosen, samples, strict=True)]
    return np.sum(scaled, axis=0) / max(sum(file.size for file in chosen), 1)


def _source(plan: Plan, reader: SourceReader, reference: Reference) -> tuple[int | None, np.ndarray, list[InputFile]]:
    """The source's usable tokens, its tokens for each stored byte, and its files."""
    files = sorted({file for job in reader.jobs for file in job.unit.files}, key=lambda file: file.name)
    if reader.exhausted or not (stored := sum(file.size for file in files)):
        return reader.usable if reader.exhausted else None, np.zeros(2), files
    try:
        source, specials = plan.recipe.sources[reader.source], plan.tokenizer.specials
        rates = _rates(
            files, Reading.of(source), partial(_batch_tokens, source=source, specials=specials, reference=reference)
        )
    except TokenmillError as error:
        raise type(error)(f'source "{reader.source}": {error}') from None
    rates[1] *= 1 - float(plan.curriculum.share("val") + plan.curriculum.share("test"))
    return max(int(rates[1] * stored), reader.usable), rates, files


def estimate(plan: Plan) -> Estimate:
    curriculum, reference = plan.curriculum, Reference(plan.tokenizer, plain_definition(plan.tokenizer))
    readers = {
        name: SourceReader(plan, name, unit_jobs(plan, name, False, True), Demand(None), Goal(None))
        for name in plan.sources
    }
    with Resources(plan) as resources:
        for reader in readers.values():
            with suppress(TokenmillError):  # a cached bad row, which a budget may never reach
                reader.from_cache(resources)
    found = {name: _source(plan, reader, reference) for name, reader in readers.items()}
    budgets = {name: curriculum.budget(name) for name in found}
    weights = {name: found[name][0] or 0 if budget is None else budget for name, budget in budgets.items()}
    counts = {split: curriculum.counts(split, weights) for split in curriculum.held}
    train_share = 1 - float(curriculum.share("val") + curriculum.share("test"))
    sources, warnings = {}, list(plan.current[1]["warnings"]) if plan.current else plan_warnings(plan)
    for name, (usable, rates, files) in found.items():
        reader, budget = readers[name], budgets[name]
        counted = sum(each.get(name, 0) for each in counts.values())
        available = None if usable is None else max(usable - counted, 0)
        train = available if budget is None else budget
        read = min((train or 0) + counted, usable or 1 << 62)
        held = {s: each.get(name, 0) + int(read * curriculum.share(s) / train_share) for s, each in counts.items()}
        stored = sum(file.size for file in files)
        # Units are read whole.
        to_read = min(
            ceil(max(read - reader.usable, 0) / (rates[1] or np.inf) * len(reader.jobs) / (stored or 1)),
            len(reader.jobs),
        )
        to_read_bytes = to_read * stored // len(reader.jobs)
        passes = None if train is None or not available else train / available
        sources[name] = SourceEstimate(
            name=name,
            files=len(files),
            stored_bytes=stored,
            available=available,
            exact=reader.exhausted,
            train=train,
            held=held,
            cached=min(reader.usable, read),
            passes=passes,
            download_bytes=0 if Location(files[0].url).is_local else to_read_bytes,
            cache_bytes=int(to_read_bytes * rates[0]) * np.dtype(plan.tokenizer.dtype).itemsize,
        )
        epochs = plan.recipe.sources[name].max_epochs
        if available is not None and (train or 1) > available * epochs and budget != 0:
            fix = f"Ask for fewer, or set max_epochs: {ceil(passes)}." if passes else "It has no usable row."
            warnings.append(f'source "{name}" {"will" if reader.exhausted else "is likely to"} run dry. {fix}')
        if (
            passes
            and passes > MANY_EPOCHS
            and not plan.current
            and "epochs" not in plan.recipe.accept + plan.recipe.sources[name].accept
        ):
            warnings.append(
                f'source "{name}" would be repeated {passes:.1f} times; more than {MANY_EPOCHS} adds little.'
            )

    stages = []
    for stage in curriculum.stages:
        mix: dict[str, tuple[int | None, bool]] = {}
        for name, ask in stage.asks.items():
            elsewhere = curriculum.counted(name)
            rest = None if (available := sources[name].available) is None else max(available - elsewhere, 0)
            mix[name] = (rest, sources[name].exact) if ask.tokens is None else (ask.tokens, True)
        stages.append((stage.name, mix))
    tokens = sum((source.train or 0) + sum(source.held.values()) for source in sources.values())
    return Estimate(sources, stages, tokens * np.dtype(plan.dtype).itemsize, warnings)
