"""`tokenmill inspect`: the manifest for people, and decoded samples with their origin."""

from collections import Counter
from collections.abc import Iterator

import pyarrow as pa
import pyarrow.compute as pc
from rich.console import Group, RenderableType

from tokenmill.audit.excerpts import EXCERPT_CHARACTERS, quoted
from tokenmill.audit.report import facts
from tokenmill.audit.report.summary import summary
from tokenmill.audit.terminal import labelled, line, table
from tokenmill.audit.trace import documents_at
from tokenmill.errors import redact
from tokenmill.format.files import open_build
from tokenmill.format.manifest import Manifest
from tokenmill.format.provenance import Provenance
from tokenmill.format.splits import SplitReader
from tokenmill.format.text import clipped, count, percent, plural, size

#: How far into a stage to look for a source's samples.
SEARCHED_DOCUMENTS = 1_000_000


def inspect(path: str, split: str = "train", samples: int = 1) -> RenderableType:
    with open_build(path) as build:
        manifest, reader = build.manifest, SplitReader(build, split)
        stored = size(sum(file["bytes"] for file in manifest["files"].values()))
        heading = [
            ("build", f"{manifest['name']}, at {redact(build.url)}"),
            ("made", f"{manifest['created']} by tokenmill {manifest['tokenmill']}"),
            ("files", f"{len(manifest['files']):,}, {stored} in all"),
        ]
        blocks = [labelled(heading), summary(manifest), _stages(manifest), _inputs(manifest)]
        parts: list[RenderableType] = [Group(block, "") for block in blocks]
        if starts := reader.positions(list(_sampled(reader, samples))):
            for document in documents_at(reader, [(start, start + 1) for start in starts], count_rows=False):
                detail = f"{plural(document.length, 'token')} from position {document.position}"
                parts += quoted(document, detail, clipped(document.text, EXCERPT_CHARACTERS))
        elif samples:
            parts.append(line(f"{reader.name} has no documents."))
    return Group(*parts)


def _stages(manifest: Manifest) -> RenderableType:
    rows = (
        [
            *(("", "") if number else (span["name"], str(span["start"]))),
            name,
            facts.asked(span["asked"].get(name)),
            count(tokens),
            percent(tokens, span["end"] - span["start"] - span["padding"]),
        ]
        for span in manifest["splits"]["train"]["spans"]
        for number, (name, tokens) in enumerate(span["delivered"].items())
    )
    headers = ["stage", "starts at", "source", "asked", "delivered", "share"]
    return table(headers, rows, numbers=["starts at", *headers[3:]])


def _inputs(manifest: Manifest) -> RenderableType:
    rows = (
        [
            name,
            f"{len(source['inputs']):,}",
            size(sum(record["size"] for record in source["inputs"])),
            f"{source['bytes_per_token']:.2f}",
            source["revision"] or "-",
        ]
        for name, source in manifest["sources"].items()
    )
    headers = ["source", "files read", "their size", "bytes per token", "revision"]
    return table(headers, rows, numbers=headers[1:4])


def _sampled(split: SplitReader, each: int) -> Iterator[int]:
    """The first documents of each source."""
    provenance = Provenance(split.build, split.name)
    taken: Counter[str] = Counter()
    for span in split.record["spans"]:
        first = span["first_document"]
        sources = [name for name, tokens in span["delivered"].items() if tokens and taken[name] < each]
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
