"""Write down what a build is: its manifest, and samples for its report."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime
from itertools import groupby, islice
from typing import Any

import numpy as np

import tokenmill
from tokenmill.audit.report.html import Sample
from tokenmill.digest import digest
from tokenmill.errors import redact
from tokenmill.format.manifest import (
    FORMAT,
    FORMAT_VERSION,
    EvaluationRecord,
    InputRecord,
    Manifest,
    SourceRecord,
    UnitRecord,
)
from tokenmill.mixing.cursor import Cursor
from tokenmill.mixing.hashing import DistinctCounter
from tokenmill.mixing.select import Selection
from tokenmill.packing.pack import PackedSplit
from tokenmill.parts.columns.evaluations import Evaluations
from tokenmill.plan.plan import Plan
from tokenmill.sources.bad_rows import describe_places
from tokenmill.sources.units import InputFile
from tokenmill.tokenizer.reference import decode_few

MANY_EPOCHS = 4
SAMPLES = 48
SAMPLE_TOKENS = 200


def _units(cursor: Cursor | None, numbers: dict[InputFile, int]) -> list[UnitRecord]:
    records = []
    for _, group in groupby(cursor.stream.entries[: cursor.opened] if cursor else [], lambda entry: entry.unit):
        entries = list(group)
        unit = entries[0].job.unit
        inputs = [numbers.setdefault(file, len(numbers)) for file in unit.files]
        parts = [entry.part.receipt.index_checksum for entry in entries]
        records.append(UnitRecord(inputs=inputs, start=unit.start, end=unit.end, parts=parts))
    return records


def _input(file: InputFile) -> InputRecord:
    record = InputRecord(
        name=file.name,
        url=redact(file.url),
        size=file.size,
        identity=file.identity,
        order_name=file.order_name,
        format=file.format,
        compression=file.compression,
    )
    if file.options:
        record["options"] = file.options
    return record


def _source(plan: Plan, selection: Selection, name: str) -> SourceRecord:
    ledger, numbers = selection.ledgers[name], dict[InputFile, int]()
    units = _units(selection.cursors[name], numbers)
    validation_units = _units(selection.validation_cursors.get(name), numbers)
    places = describe_places([(file, place) for file, place, _ in ledger.bad_rows])
    return SourceRecord(
        asked=plan.curriculum.budget(name),
        delivered={split: ledger.delivered[split] for split in selection.splits},
        kept={split: ledger.kept[split] for split in selection.splits},
        dropped=dict(sorted((+ledger.dropped).items())),
        rows_read=ledger.rows_read,
        repaired=ledger.repaired,
        epochs=round(ledger.delivered["train"] / max(ledger.first_epoch_tokens, 1), 4),
        bytes_per_token=round(ledger.text_bytes / max(ledger.text_tokens, 1), 4),
        lengths=np.trim_zeros(ledger.lengths, "b").tolist(),
        duplicate_rate=ledger.distinct.duplicate_rate(),
        bad_rows=[f"{place}: {why}" for place, (_, _, why) in zip(places, ledger.bad_rows, strict=True)],
        left_out=plan.sources[name].left_out,
        revision=plan.sources[name].revision,
        inputs=list(map(_input, numbers)),
        units=units,
        validation_units=validation_units,
    )


def _evaluations(selection: Selection, evaluations: Evaluations) -> Iterator[EvaluationRecord]:
    shared, files = selection.shared, list(selection.shared.files)
    for number, record in enumerate(evaluations.records):
        filled = record.copy()
        filled["dropped"] = shared.contaminated[number]
        filled["examples"] = [
            {
                "source": files[file][0],
                "file": files[file][1].name,
                "words": evaluations.needles.words(needle).decode(),
            }
            for file, needle in shared.examples.get(number, [])
        ]
        yield filled


def _warnings(plan: Plan, manifest: Manifest, disagreed: bool) -> Iterator[str]:
    if disagreed:
        yield "gigatoken failed a spot check, so tokenizers made its parts again. It stays off for this tokenizer."
    for name in plan.recipe.sources:
        if (source := manifest["sources"].get(name)) is None:
            yield f'source "{name}" is in no stage, so it was not read.'
        elif source["asked"] != 0 and not source["delivered"]["train"]:
            yield f'source "{name}" gave no training document: all were held out, duplicates or contaminated.'
        elif source["epochs"] > MANY_EPOCHS:
            yield f'source "{name}" is repeated {source["epochs"]:.1f} times.'
    for name, split in manifest["splits"].items():
        if not split["tokens"]:
            yield f"{name} is empty: its share of so few documents came to none. Give a count of tokens."
    if manifest["dtype"] == "uint32":
        yield "the tokens are uint32. nanoGPT, and other code that assumes uint16, would misread them without an error."


def _redacted(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _redacted(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_redacted, value))
    return redact(value) if isinstance(value, str) else value


def make_manifest(
    plan: Plan,
    selection: Selection,
    packed: Mapping[str, PackedSplit],
    evaluations: Evaluations | None,
    disagreed: bool,
) -> Manifest:
    tokenizer = plan.tokenizer
    special_ids = {"eos": tokenizer.eos, "bos": tokenizer.bos}
    spans = {name: [(span["end"], span["hash"]) for span in split.record["spans"]] for name, split in packed.items()}
    everything = DistinctCounter()
    for ledger in selection.ledgers.values():
        everything.merge(ledger.distinct)
    manifest = Manifest(
        format=FORMAT,
        format_version=FORMAT_VERSION,
        status="complete",
        id=digest(plan.dtype, special_ids, spans),
        fingerprint=plan.fingerprint,
        name=plan.loaded.name,
        created=datetime.now(UTC).isoformat(timespec="seconds"),
        tokenmill=tokenmill.__version__,
        dtype="uint16" if plan.dtype == "uint16" else "uint32",
        vocab_size=tokenizer.vocab_size,
        special_ids=special_ids,
        tokenizer={
            "name": tokenizer.name,
            "revision": tokenizer.revision,
            "sha256": tokenizer.sha256,
            "encoders": sorted({entry.part.receipt.encoder for _, entry in selection.shared.parts}),
        },
        packing=packed["train"].packing,
        splits={name: split.record for name, split in packed.items()},
        files={name: file for split in packed.values() for name, (_, file) in split.files.items()},
        recipe=_redacted(plan.recipe.model_dump(mode="json")),
        recipe_folder=redact(plan.loaded.folder),
        smoke=plan.smoke,
        sources={name: _source(plan, selection, name) for name in selection.ledgers},
        duplicate_rate=everything.duplicate_rate(),
        evaluations=list(_evaluations(selection, evaluations)) if evaluations else [],
        warnings=[],
    )
    manifest["warnings"] = list(_warnings(plan, manifest, disagreed))
    return manifest


def take_samples(plan: Plan, selection: Selection) -> list[Sample]:
    """The start of each source's first training documents."""
    shared, tokenizer, files = selection.shared, plan.tokenizer, list(selection.shared.files)
    stages = reversed(selection.splits["train"])
    firsts = {name: picks[0] for stage in stages for name, picks in stage.picks.items() if picks}
    each = min(max(SAMPLES // len(firsts), 1), 3)
    tables = (shared.spill.get(firsts[name].documents, 0, each) for name in selection.ledgers if name in firsts)
    width = np.dtype(tokenizer.dtype).itemsize
    samples, heads = [], []
    for part, start, length, file, place in islice((row for table in tables for row in table.tolist()), SAMPLES):
        _, entry = shared.parts[part]
        first, last = start + tokenizer.specials - 1, start + min(length - 1, SAMPLE_TOKENS)
        with suppress(OSError):  # pruned since it was packed
            data = entry.job.cache.data(entry.part.receipt.key).read(first * width, last * width)
            heads.append(np.frombuffer(data, tokenizer.dtype).tolist())
            row, byte = (place, None) if place >= 0 else (None, ~place)
            samples.append(Sample(files[file][0], files[file][1].name, row, byte, "…" * (length - 1 > SAMPLE_TOKENS)))
    return [
        replace(sample, text=text + sample.text)
        for sample, text in zip(samples, decode_few(tokenizer, heads), strict=True)
    ]
