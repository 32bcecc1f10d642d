"""Write down what a build is: its manifest."""

from collections.abc import Iterator, Mapping
from datetime import UTC, datetime
from itertools import groupby

import numpy as np

from tokenmill.digest import digest
from tokenmill.errors import redact, without_credentials
from tokenmill.format.manifest import (
    FORMAT,
    FORMAT_VERSION,
    Contamination,
    EvaluationRecord,
    InputRecord,
    Manifest,
    NoteRecord,
    SourceRecord,
    UnitRecord,
)
from tokenmill.mixing.hashing import DistinctCounter
from tokenmill.mixing.layout import Layout
from tokenmill.mixing.ledger import Ledger
from tokenmill.packing.pack import PackedSplit
from tokenmill.parts.columns.overlap import needles_of
from tokenmill.parts.job import Part
from tokenmill.plan.evaluations import EvaluationSets
from tokenmill.plan.plan import Plan
from tokenmill.plan.warnings import build_warnings
from tokenmill.recipe.stored import stored_recipe
from tokenmill.sources.bad_rows import describe_places
from tokenmill.sources.units import InputFile, Unit
from tokenmill.version import VERSION


def _units(opened: list[tuple[Unit, Part]], numbers: dict[InputFile, int]) -> list[UnitRecord]:
    records = []
    for _, group in groupby(opened, lambda pair: pair[1].unit):
        (unit, *_), own = zip(*group, strict=True)
        inputs = [numbers.setdefault(file, len(numbers)) for file in unit.files]
        parts = [part.receipt.index_checksum for part in own]
        records.append(UnitRecord(inputs=inputs, start=unit.start, end=unit.end, parts=parts))
    return records


def _input(file: InputFile) -> InputRecord:
    record = InputRecord(
        name=file.name,
        url=without_credentials(file.url),
        size=file.size,
        identity=file.identity,
        order_name=file.order_name,
        format=file.format,
        compression=file.compression,
    )
    if file.options:
        record["options"] = file.options
    return record


def _notes(ledger: Ledger) -> dict[str, NoteRecord]:
    wholes = {"unknown_token": ledger.text_tokens, "lost_text": ledger.text_bytes}
    examples = describe_places([(file, place) for _, file, place, _ in ledger.notes.values()])
    return {
        kind: NoteRecord(count=count, of=wholes.get(kind, ledger.rows_read), example=example, detail=detail)
        for (kind, (count, _, _, detail)), example in zip(ledger.notes.items(), examples, strict=True)
    }


def _source(plan: Plan, layout: Layout, name: str) -> SourceRecord:
    ledger, numbers = layout.ledgers[name], dict[InputFile, int]()
    units = _units(ledger.opened, numbers)
    validation_units = _units(ledger.opened_for_validation, numbers)
    places = describe_places([(file, place) for file, place, _ in ledger.bad_rows])
    return SourceRecord(
        asked=plan.curriculum.budget(name),
        delivered={split: ledger.delivered[split] for split in layout.splits},
        kept={split: ledger.kept[split] for split in layout.splits},
        dropped=dict(sorted((+ledger.dropped).items())),
        rows_read=ledger.rows_read,
        repaired=ledger.repaired,
        epochs=round(ledger.delivered["train"] / max(ledger.first_epoch_tokens, 1), 4),
        bytes_per_token=round(ledger.text_bytes / max(ledger.text_tokens, 1), 4),
        lengths=np.trim_zeros(ledger.lengths, "b").tolist(),
        duplicate_rate=ledger.distinct.duplicate_rate(),
        bad_rows=[f"{place}: {why}" for place, (_, _, why) in zip(places, ledger.bad_rows, strict=True)],
        left_out=list(dict.fromkeys(plan.sources[name].left_out + ledger.left_out)),
        revision=plan.sources[name].revision,
        inputs=list(map(_input, numbers)),
        units=units,
        validation_units=validation_units,
        notes=_notes(ledger),
    )


def _evaluations(layout: Layout, sets: EvaluationSets) -> Iterator[EvaluationRecord]:
    needles, files = needles_of(sets), layout.files
    for number, record in enumerate(sets.records):
        examples = [
            Contamination(source=files[file][0], file=files[file][1].name, words=needles.words(needle).decode())
            for file, needle in layout.overlaps.examples.get(number, [])
        ]
        dropped = layout.overlaps.dropped[number]
        yield record | {"too_short": needles.too_short[number], "dropped": dropped, "examples": examples}


def make_manifest(
    plan: Plan,
    layout: Layout,
    packed: Mapping[str, PackedSplit],
) -> Manifest:
    tokenizer = plan.tokenizer
    special_ids = {"eos": tokenizer.eos, "bos": tokenizer.bos}
    spans = {name: [(span["end"], span["hash"]) for span in split.record["spans"]] for name, split in packed.items()}
    everything = DistinctCounter()
    for ledger in layout.ledgers.values():
        everything.merge(ledger.distinct)
    manifest = Manifest(
        format=FORMAT,
        format_version=FORMAT_VERSION,
        status="complete",
        id=digest(plan.dtype, special_ids, spans),
        fingerprint=plan.fingerprint,
        name=plan.loaded.name,
        created=datetime.now(UTC).isoformat(timespec="seconds"),
        tokenmill=VERSION,
        dtype="uint16" if plan.dtype == "uint16" else "uint32",
        vocab_size=tokenizer.vocab_size,
        special_ids=special_ids,
        tokenizer={
            "name": tokenizer.name,
            "revision": tokenizer.revision,
            "sha256": tokenizer.sha256,
            "encoders": sorted({part.receipt.encoder for part in layout.parts}),
        },
        packing=packed["train"].packing,
        splits={name: split.record for name, split in packed.items()},
        files={name: file for split in packed.values() for name, (_, file) in split.files.items()},
        recipe=stored_recipe(plan.recipe),
        recipe_folder=redact(plan.loaded.folder),
        smoke=plan.smoke,
        sources={name: _source(plan, layout, name) for name in layout.ledgers},
        duplicate_rate=everything.duplicate_rate(),
        evaluations=list(_evaluations(layout, plan.evaluation_sets)) if plan.evaluation_sets else [],
        warnings=[],
    )
    disagreed = any(source.disagreed for source in layout.sources.values())
    return manifest | {"warnings": build_warnings(plan, manifest, disagreed)}
