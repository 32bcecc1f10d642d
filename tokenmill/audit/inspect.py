"""`tokenmill inspect`: the manifest for people, and decoded samples with their origin."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
from rich.console import Group, RenderableType

from tokenmill.audit.dropped import dropped_record, dropped_text, thresholds_table
from tokenmill.audit.opening import open_named
from tokenmill.audit.report import facts
from tokenmill.audit.report.summary import summary
from tokenmill.audit.terminal import labelled, line, table
from tokenmill.audit.tracing.traced import TracedDocument, legend, quoted_whole, whole_documents
from tokenmill.errors import TokenmillError, redact, suggest
from tokenmill.format.files import BuildFiles
from tokenmill.format.manifest import Manifest, SourceRecord, sources_of
from tokenmill.format.provenance import Provenance
from tokenmill.format.splits import SplitReader
from tokenmill.format.text import count, size

#: How far into a stage to look for a source's samples.
SEARCHED_DOCUMENTS = 1_000_000


def inspect(
    path: str, split: str = "train", samples: int = 1, *, source: str | None = None, dropped: str | None = None
) -> RenderableType:
    with open_named(path) as build:
        manifest, names = build.manifest, _chosen(build, "train" if dropped is not None else split, source)
        if dropped is not None:
            return dropped_text(manifest, dropped_record(manifest, dropped, names))
        stored = size(sum(file["bytes"] for file in manifest["files"].values()))
        heading = [
            ("build", f"{manifest['name']}, at {redact(build.url)}"),
            ("made", f"{manifest['created']} by tokenmill {manifest['tokenmill']}"),
            ("files", f"{len(manifest['files']):,}, {stored} in all"),
        ]
        shown = [name for name in manifest["sources"] if source in (None, name)]
        blocks = [labelled(heading), summary(manifest, source), _stages(manifest, shown), _inputs(manifest, shown)]
        blocks += [block for name in shown if source for block in _cleaning(manifest["sources"][name])]
        parts: list[RenderableType] = [Group(block, "") for block in blocks]
        documents = _samples(SplitReader(build, split), names, samples)
        parts += [*legend(documents), *(part for document in documents for part in quoted_whole(document))]
        if samples and not documents:
            parts.append(line(f"{build.split_name(split)} has no documents{f' of {source}' if source else ''}."))
    return Group(*parts)


def inspect_record(
    path: str, split: str = "train", samples: int = 1, *, source: str | None = None, dropped: str | None = None
) -> dict[str, Any]:
    """Return the manifest for `--json`, with decoded documents as its `samples`."""
    with open_named(path) as build:
        manifest, names = build.manifest, _chosen(build, "train" if dropped is not None else split, source)
        if dropped is not None:
            return dropped_record(manifest, dropped, names)
        sources = {
            name: {key: value for key, value in record.items() if key not in ("units", "validation_units")}
            for name, record in manifest["sources"].items()
            if source in (None, name)
        }
        documents = [asdict(document) for document in _samples(SplitReader(build, split), names, samples)]
        return {"build": redact(build.url), **manifest, "sources": sources, "samples": documents}


def _chosen(build: BuildFiles, split: str, source: str | None) -> list[str]:
    known = list({**build.manifest["sources"], **sources_of(build.manifest, build.split_name(split))})
    if source is not None and source not in known:
        raise TokenmillError(f'{build.url} has no source "{source}". {suggest(source, known)}')
    return known if source is None else [source]


def _stages(manifest: Manifest, names: list[str]) -> RenderableType:
    train = manifest["splits"]["train"]
    masked = "trained" in train
    rows = (
        [
            *(("", "") if number else (span["name"], str(span["start"]))),
            name,
            facts.asked(span["asked"].get(name)),
            count(span["delivered"][name]),
            *[count(span.get("trained", {}).get(name, 0))] * masked,
            facts.share_of_stage(span, name),
        ]
        for span in train["spans"]
        for number, name in enumerate(name for name in span["delivered"] if name in names)
    )
    headers = ["stage", "starts at", "source", "asked", "delivered", *["trained"] * masked, "share"]
    return table(headers, rows, numbers=["starts at", *headers[3:]])


def _inputs(manifest: Manifest, names: list[str]) -> RenderableType:
    rows = (
        [
            name,
            f"{len(source['inputs']):,}" + (f" of {source['files']:,}" if source.get("unread") else ""),
            size(sum(record["size"] for record in source["inputs"])),
            facts.used(source),
            facts.bytes_per_token(source),
            source["revision"] or "-",
        ]
        for name, source in manifest["sources"].items()
        if name in names
    )
    headers = ["source", "files read", "their size", "used", "bytes per token", "revision"]
    return table(headers, rows, numbers=headers[1:5])


def _cleaning(source: SourceRecord) -> Iterator[RenderableType]:
    if source.get("languages"):
        yield labelled([("languages", facts.languages(source))])
    if source.get("thresholds"):
        yield thresholds_table(source["thresholds"])


def _samples(split: SplitReader, names: list[str], each: int) -> list[TracedDocument]:
    return whole_documents(split, list(_sampled(split, names, each)), count_rows=False)


def _sampled(split: SplitReader, names: list[str], each: int) -> Iterator[int]:
    """The first documents of each source."""
    provenance = Provenance(split.build, split.name)
    taken: Counter[str] = Counter()
    for span in split.record["spans"]:
        first = span["first_document"]
        sources = [name for name in names if span["delivered"].get(name) and taken[name] < each]
        last = first + min(span["documents"], SEARCHED_DOCUMENTS)
        for batch in provenance.batches(first, last) if sources else ():
            column = batch["source"].cast(pa.string())
            for name in sources:
                found = pc.indices_nonzero(pc.equal(column, name))[: each - taken[name]].to_pylist()
                taken[name] += len(found)
                yield from (first + index for index in found)
            first += len(batch)
            if all(taken[name] == each for name in sources):
                break
