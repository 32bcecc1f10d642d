"""`tokenmill inspect`: the manifest for people, decoded samples with their origin, and what each rule dropped."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
from rich.console import Group, RenderableType

from tokenmill.audit.opening import open_named
from tokenmill.audit.report import facts
from tokenmill.audit.report.facts import amount
from tokenmill.audit.report.summary import summary
from tokenmill.audit.terminal import indented, labelled, line, quotation, table
from tokenmill.audit.tracing.traced import TracedDocument, legend, quoted_whole, whole_documents
from tokenmill.errors import TokenmillError, redact, suggest
from tokenmill.filters import MEANINGS
from tokenmill.format.files import BuildFiles
from tokenmill.format.manifest import Excerpt, Manifest, SourceRecord, ThresholdRecord, sources_of
from tokenmill.format.provenance import Provenance
from tokenmill.format.splits import SplitReader
from tokenmill.format.text import count, percent, place, plural, size
from tokenmill.recipe.quality import RULE_SETS, thresholds

#: Reasons under which there is nothing to show but a count.
_UNEXAMPLED = {"unused": "The budget was met before those rows, so no rule has judged them."}


def _reason(manifest: Manifest, typed: str) -> str:
    """Parse the reason that `--dropped` names. A threshold gets its rule set before it."""
    reason = typed.strip().lower().replace("-", "_").replace(" ", "_")
    limits = {t.name: f"{t.rule_set}.{t.name}" for t in thresholds({rule_set: {} for rule_set in RULE_SETS})}
    used = [key for source in manifest["sources"].values() for key in source["dropped"]]
    known = list(dict.fromkeys([*used, *MEANINGS, *limits.values()]))
    if (found := limits.get(reason, reason)) in known:
        return found
    advice = suggest(reason, [*known, *limits])
    if not advice.startswith("Did"):
        advice = f"This build has: {', '.join(dict.fromkeys(used))}." if used else "This build dropped nothing."
    raise TokenmillError(f'there is no reason "{typed}". {advice}')


def _of_source(manifest: Manifest, name: str, reason: str) -> dict[str, Any]:
    source = manifest["sources"][name]
    limits = [each for each in source.get("thresholds", []) if reason in (each["rule_set"], facts.threshold_key(each))]
    one = limits[0] if limits and "." in reason else None
    examples = [
        {"reason": key, **example}
        for key in dict.fromkeys([reason, *map(facts.threshold_key, limits)])
        for example in source.get("examples", {}).get(key, [])
    ]
    documents = one["dropped"] if one else source["dropped"].get(reason, 0)
    tokens = one["dropped_tokens"] if one else source.get("dropped_tokens", {}).get(reason)
    return {
        "documents": documents,
        "tokens": tokens if documents else 0,
        "bytes": source.get("dropped_bytes", {}).get(reason),
        "rows_read": source["rows_read"],
        "thresholds": limits,
        "examples": examples,
    }


def dropped_record(manifest: Manifest, typed: str, sources: list[str]) -> dict[str, Any]:
    """Return one reason's counts by source, with all their examples."""
    reason = _reason(manifest, typed)
    by_source = {name: _of_source(manifest, name, reason) for name in sources}
    examples = [example for each in by_source.values() for example in each.pop("examples")]
    total = sum(each["documents"] for each in by_source.values())
    return {"reason": reason, "documents": total, "sources": by_source, "examples": examples}


def dropped_text(manifest: Manifest, record: dict[str, Any]) -> RenderableType:
    reason = record["reason"]
    meaning = f": {MEANINGS[reason]}" if reason in MEANINGS else ""
    parts: list[RenderableType] = [line(reason + meaning, "bold")]
    for name, counts in record["sources"].items():
        if counts["documents"] or counts["thresholds"]:
            examples = [example for example in record["examples"] if example["source"] == name]
            parts += ["", *_source(name, manifest["sources"][name], reason, counts, examples)]
    if not record["documents"]:
        parts.append(line("No document was dropped for this reason."))
    return Group(*parts)


def _source(
    name: str, source: SourceRecord, reason: str, counts: dict[str, Any], examples: list[Any]
) -> Iterator[RenderableType]:
    text = amount(counts["tokens"], counts["bytes"])
    share = percent(counts["documents"], counts["rows_read"])
    yield line(
        f"{name}: {counts['documents']:,} of {plural(counts['rows_read'], 'row')} ({share}){', ' * bool(text)}{text}"
    )
    if counts["thresholds"]:
        yield indented(thresholds_table(counts["thresholds"]))
    if reason == "language" and source.get("languages"):
        yield line(f"found: {facts.languages(source)}", "dim")
    yield ""
    limits = {facts.threshold_key(each): each for each in counts["thresholds"]}
    for example in examples:
        yield from _example(example, limits.get(example["reason"]))
    if reason == "bad_row" and not examples:
        yield from map(line, source["bad_rows"])
    elif counts["documents"] and not examples:
        old = "" if "examples" in source else " An earlier release made it, which kept none."
        yield line(_UNEXAMPLED.get(reason, "The build holds no example of these." + old), "dim")


def thresholds_table(limits: list[ThresholdRecord]) -> RenderableType:
    headers = ["threshold", "limit", "documents", "tokens", "measures"]
    rows = (
        [
            each["name"],
            facts.figure(each["limit"]),
            f"{each['dropped']:,}",
            f"{each['dropped_tokens']:,}",
            each["meaning"],
        ]
        for each in limits
    )
    return table(headers, rows, numbers=headers[1:4])


def _address(excerpt: Excerpt) -> str:
    return f"{excerpt['source']}: {place(excerpt['file'], excerpt['row'], excerpt['byte'])}"


def _example(example: Any, threshold: ThresholdRecord | None) -> Iterator[RenderableType]:
    yield line(_address(example), "bold")
    details = [plural(example["tokens"], "token")] if "tokens" in example else []
    if threshold and isinstance(example.get("value"), int | float):
        side = "below" if threshold["bound"] == "min" else "above"
        limit = f"{example['reason']}: {facts.figure(threshold['limit'])}"
        details.append(f"{facts.figure(example['value'], beside=threshold['limit'])} is {side} {limit}")
    elif "value" in example:
        details.append(f"{example['reason']}: {example['value'] or 'unknown'}")
    yield from [line(", ".join(details), "dim")] * bool(details)
    yield quotation(example["text"])
    if match := example.get("match"):
        yield indented(Group(line(f"matched {_address(match)}", "cyan"), quotation(match["text"])))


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
    """Yield the first documents of each source."""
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
