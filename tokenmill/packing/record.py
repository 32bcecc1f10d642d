"""Write down what a build is: its manifest, with excerpts of some documents."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from heapq import nsmallest
from itertools import groupby
from typing import Any, cast

import numpy as np

from tokenmill.concurrency import in_parallel
from tokenmill.digest import digest, library_version
from tokenmill.errors import redact, without_credentials
from tokenmill.filters import columns_for
from tokenmill.filters.decontaminate import ngram_index_of
from tokenmill.format.manifest import (
    FORMAT,
    AfterRecord,
    Contamination,
    DroppedExample,
    EvaluationRecord,
    Excerpt,
    InputRecord,
    Manifest,
    SourceRecord,
    Split,
    SplitsFromRecord,
    TemplateRecord,
    UnitRecord,
    sources_of,
    version_for,
)
from tokenmill.inputs.units import InputFile, Unit
from tokenmill.mixing.layout import Layout
from tokenmill.mixing.ledger import Ledger
from tokenmill.packing.pack import PackedSplit
from tokenmill.parts.cache import PartCache
from tokenmill.parts.columns import stored_uses
from tokenmill.parts.job import Part
from tokenmill.parts.transforms import transforms_for
from tokenmill.plan.plan import EvaluationSets, Plan
from tokenmill.plan.tools import hashes_of
from tokenmill.plan.uses import Uses
from tokenmill.recipe.load import stored_recipe
from tokenmill.sources.documents import EXAMPLE_CHARACTERS
from tokenmill.sources.faults import describe_places
from tokenmill.tables.hashing import DistinctCounter
from tokenmill.tokenizer.reference import decode_few
from tokenmill.version import BYTES_VERSION, VERSION

HEAD_TOKENS = 200


def excerpt(source: str, file: InputFile, place: int, text: str) -> Excerpt:
    row, byte = (place, None) if place >= 0 else (None, ~place)
    return Excerpt(source=source, file=file.name, row=row, byte=byte, text=text)


def cached_tokens(plan: Plan, layout: Layout, part: int, start: int, end: int) -> np.ndarray:
    width = np.dtype(plan.tokenizer.dtype).itemsize
    with suppress(OSError):  # pruned since it was packed
        data = PartCache(plan.cache).data(layout.parts[part].receipt.key).read(start * width, end * width)
        return np.frombuffer(data, plan.tokenizer.dtype, len(data) // width)
    return np.empty(0, plan.tokenizer.dtype)


def excerpts(plan: Plan, layout: Layout, documents: Sequence[Any], characters: int | None = None) -> list[Excerpt]:
    """Decode the start of each `DOCUMENT` record. A text that is cut ends in an ellipsis."""
    rows, skipped = [each.item() for each in documents], plan.tokenizer.specials - 1

    def head(row: tuple[int, ...]) -> list[int]:
        part, start, length, *_ = row
        return cached_tokens(plan, layout, part, start + skipped, start + min(length - 1, HEAD_TOKENS)).tolist()

    heads = in_parallel(head, rows, 1 if plan.cache.is_local else 16)
    found = []
    for (_, _, length, file, place, _), text in zip(
        rows, decode_few(plan.tokenizer, heads) if rows else (), strict=True
    ):
        is_cut = length - 1 > HEAD_TOKENS or text[:characters] != text
        found.append(excerpt(*layout.files[file], place, text[:characters] + "…" * is_cut))
    return found


def _unencoded(source: str, ledger: Ledger) -> dict[str, list[DroppedExample]]:
    """Return examples of the rows that were dropped before encoding."""
    return {
        reason: [cast(DroppedExample, excerpt(source, *row)) for row in rows]
        for reason, rows in ledger.examples.items()
    }


def dropped_examples(plan: Plan, layout: Layout) -> dict[str, dict[str, list[DroppedExample]]]:
    """Return examples of dropped documents by source, and then by reason."""
    dropped = [
        (name, reason, each)
        for name, ledger in layout.ledgers.items()
        for reason, examples in ledger.losses.examples.items()
        for each in examples
        if ledger.dropped[reason.partition(".")[0]]
    ]
    documents = [document for _, _, each in dropped for document in (each.document, each.match) if document is not None]
    texts = iter(excerpts(plan, layout, documents, EXAMPLE_CHARACTERS))
    found = {name: _unencoded(name, each) for name, each in layout.ledgers.items()}
    for name, reason, each in dropped:
        example = cast(DroppedExample, {**next(texts), "tokens": int(each.document["length"])})
        if each.value is not None:
            example["value"] = each.value
        if each.match is not None:
            example["match"] = next(texts)
        found[name].setdefault(reason, []).append(example)
    return found


UNREAD_LISTED = 1000


def _units(opened: list[tuple[Unit, Part]], numbers: dict[InputFile, int]) -> list[UnitRecord]:
    records = []
    for _, group in groupby(sorted(opened, key=lambda pair: pair[1].order), lambda pair: pair[1].unit):
        (unit, *_), own = zip(*group, strict=True)
        inputs = [numbers.setdefault(file, len(numbers)) for file in unit.files]
        parts = [part.receipt.index_checksum for part in own]
        records.append(
            UnitRecord(
                inputs=inputs, start=unit.start, end=unit.end, sampled=unit.sampled, lane=[*unit.lane], parts=parts
            )
        )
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


def _extent(plan: Plan, name: str, read: Collection[InputFile], read_whole: bool) -> dict[str, Any]:
    """Record how much of the source there is. A manifest that is built again pins only the files that were read."""
    if pinned := plan.loaded.pinned:
        return {
            key: each
            for key, each in pinned["sources"][name].items()
            if key in ("files", "bytes", "unread", "read_whole")
        }
    inputs = plan.sources[name]
    files = {file for unit in inputs.units + inputs.validation_units for file in unit.files}
    unread = nsmallest(UNREAD_LISTED, (file.name for file in files if file not in read))
    return {"files": len(files), "bytes": sum(file.size for file in files), "unread": unread, "read_whole": read_whole}


def _by_its_keys(
    plan: Plan, name: str, ledger: Ledger, splits: Mapping[str, Split], read_whole: bool
) -> dict[str, Any]:
    """Record the fields that only some sources have."""
    given, losses = plan.recipe.sources[name], ledger.losses
    own = {split: each for split, each in splits.items() if "trained" in each}
    optional = {
        "thresholds": list(losses.records.values()),
        "languages": dict(losses.languages.most_common()),
        "trained": {split: sum(span["trained"].get(name, 0) for span in each["spans"]) for split, each in own.items()},
        "masked": given.masked,
        "parsed": given.special_tokens == "parse" or bool(given.shape),
        "cutoffs": losses.ranking and {rank: list(cutoff) for rank, cutoff in losses.ranking.cutoffs.items()},
        "repeated": ledger.repeated,
        "split_by": given.split_by,
        "fim": list(plan.tools[name].markers or ()),
        "served": plan.after
        and {key: ledger.served[key] for key in ("documents", "tokens", "left")} | {"read_whole": read_whole},
    }
    return {key: value for key, value in optional.items() if value} | hashes_of(plan.tools[name])


def _source(
    plan: Plan, layout: Layout, name: str, splits: Mapping[str, Split], examples: dict[str, list[DroppedExample]]
) -> SourceRecord:
    ledger, numbers = layout.ledgers[name], dict[InputFile, int]()
    units = _units(ledger.opened, numbers)
    validation_units = _units(ledger.opened_for_validation, numbers)
    places = describe_places([(file, place) for file, place, _ in ledger.bad_rows])
    record = SourceRecord(
        asked=plan.curriculum.budget(name),
        delivered={split: ledger.delivered[split] for split in layout.splits},
        kept={split: ledger.kept[split] for split in layout.splits},
        dropped=dict(sorted((+ledger.dropped).items())),
        rows_read=ledger.rows_read,
        repaired=ledger.repaired,
        epochs=round(ledger.delivered["train"] / max(ledger.first_epoch_tokens, 1), 4),
        bytes_per_token=0
        if plan.recipe.sources[name].shape
        else round(ledger.text_bytes / max(ledger.text_tokens, 1), 4),
        lengths=np.trim_zeros(ledger.lengths, "b").tolist(),
        duplicate_rate=ledger.distinct.duplicate_rate(),
        bad_rows=[f"{place}: {why}" for place, (_, _, why) in zip(places, ledger.bad_rows, strict=True)],
        left_out=list(dict.fromkeys(plan.sources[name].left_out + ledger.left_out)),
        revision=plan.sources[name].revision,
        inputs=list(map(_input, numbers)),
        units=units,
        validation_units=validation_units,
        notes=ledger.note_records(),
        dropped_tokens=dict(sorted((+ledger.dropped_tokens).items())),
        dropped_bytes=dict(sorted((+ledger.dropped_bytes).items())),
        examples=examples,
    )
    supply = layout.sources[name]
    extent = _extent(plan, name, numbers, supply.exhausted and len(ledger.opened) == len(supply.parts))
    return cast(
        SourceRecord, record | extent | _by_its_keys(plan, name, ledger, splits, extent.get("read_whole", False))
    )


def _lineage(plan: Plan, layout: Layout) -> dict[str, Any]:
    """Record the template and the earlier builds that this one needs."""
    found: dict[str, Any] = {}
    if template := plan.template:
        found["chat_template"] = TemplateRecord(
            name=template.name, sha256=template.sha256, variables=template.variables
        )
    if earlier := plan.splits_from:
        sources = {name: each | {"examples": {}} for name, each in sources_of(earlier.manifest, "val").items()}
        found["splits_from"] = SplitsFromRecord(build=redact(earlier.url), id=earlier.manifest["id"], sources=sources)
    if (earlier := plan.after) and layout.history:
        served = layout.history.by_source
        found["after"] = AfterRecord(
            build=redact(earlier.url),
            id=earlier.manifest["id"],
            state=earlier.state,
            addresses=earlier.has_addresses,
            served=served,
        )
    return found


def _evaluations(layout: Layout, sets: EvaluationSets) -> Iterator[EvaluationRecord]:
    ngram_index, files = ngram_index_of(sets), layout.files
    for number, record in enumerate(sets.records):
        examples = [
            Contamination(source=files[file][0], file=files[file][1].name, words=ngram_index.words(entry).decode())
            for file, entry in layout.overlaps.examples.get(number, [])
        ]
        dropped = layout.overlaps.dropped[number]
        yield record | {"too_short": ngram_index.too_short[number], "dropped": dropped, "examples": examples}


def _uses(plan: Plan, layout: Layout) -> Uses:
    """Gather the files and libraries that the fingerprint cannot know. Where parts disagree, one is stale."""
    uses: Uses = {}
    for name, source in layout.sources.items():
        columns = columns_for(plan, name)
        tools = (*columns, *transforms_for(plan, name))
        uses |= {f"library {each}": library_version(each) for tool in tools for each in getattr(tool, "libraries", ())}
        for part in source.all_parts:
            for own in (
                part.receipt.uses,
                *(stored_uses(PartCache(plan.cache), part.receipt, each) for each in columns),
            ):
                uses |= {use: state if uses.get(use, state) == state else "" for use, state in own.items()}
    return uses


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
    own, examples = {name: packed[name].record for name in layout.splits}, dropped_examples(plan, layout)
    manifest = Manifest(
        format=FORMAT,
        format_version=version_for(split.record for split in packed.values()),
        status="complete",
        id=digest(plan.dtype, special_ids, spans),
        fingerprint=plan.fingerprint,
        name=plan.loaded.name,
        created=datetime.now(UTC).isoformat(timespec="seconds"),
        tokenmill=VERSION,
        bytes_version=BYTES_VERSION,
        uses=_uses(plan, layout),
        dtype="uint16" if plan.dtype == "uint16" else "uint32",
        vocab_size=tokenizer.vocab_size,
        special_ids=special_ids,
        tokenizer={
            "name": tokenizer.name,
            "revision": tokenizer.revision,
            "sha256": tokenizer.sha256,
            "own_eos": tokenizer.own_eos,
            "encoders": sorted({part.receipt.encoder for each in layout.ledgers.values() for _, part in each.opened}),
        },
        packing=packed["train"].packing,
        splits={name: split.record for name, split in packed.items()},
        files={name: file for split in packed.values() for name, (_, file) in split.files.items()},
        recipe=stored_recipe(plan.recipe),
        recipe_folder=redact(plan.loaded.folder),
        smoke=plan.smoke,
        sources={name: _source(plan, layout, name, own, examples[name]) for name in layout.ledgers},
        duplicate_rate=everything.duplicate_rate(),
        evaluations=list(_evaluations(layout, plan.evaluation_sets)) if plan.evaluation_sets else [],
        warnings=[],
    )
    return cast(Manifest, manifest | _lineage(plan, layout))
