"""`tokenmill inspect --dropped`: what a rule dropped, by examples. It reads the manifest alone."""

from collections.abc import Iterator
from typing import Any

from rich.console import Group, RenderableType

from tokenmill.audit.report import facts
from tokenmill.audit.report.facts import amount
from tokenmill.audit.terminal import indented, line, quotation, table
from tokenmill.errors import TokenmillError, suggest
from tokenmill.filters import MEANINGS
from tokenmill.format.manifest import Excerpt, Manifest, SourceRecord, ThresholdRecord
from tokenmill.format.text import percent, place, plural
from tokenmill.recipe.quality import RULE_SETS, thresholds

#: Reasons under which there is nothing to show but a count.
_UNEXAMPLED = {"unused": "The budget was met before those rows, so no rule has judged them."}


def _reason(manifest: Manifest, typed: str) -> str:
    """A reason, or a threshold with its rule set before it."""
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
    """The counts by source, and all their examples."""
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
