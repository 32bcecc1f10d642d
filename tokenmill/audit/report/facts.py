"""A manifest's figures in words, shared by the terminal and the HTML report."""

from collections.abc import Iterator
from dataclasses import dataclass

from tokenmill.filters import MEANINGS, RULES
from tokenmill.format.manifest import (
    EvaluationRecord,
    Manifest,
    SourceRecord,
    Span,
    ThresholdRecord,
)
from tokenmill.format.text import count, percent, plural, size

EXAMPLES = 3
LANGUAGES = 8


def asked(tokens: int | None) -> str:
    return "all" if tokens is None else count(tokens)


def drops(source: SourceRecord) -> list[str]:
    """List a source's dropped rows by reason, the largest first."""
    ordered = sorted(source["dropped"].items(), key=lambda pair: -pair[1])
    return [f"{rows:,} {reason}" for reason, rows in ordered if rows] or ["none"]


def bytes_per_token(source: SourceRecord) -> str:
    return f"{source['bytes_per_token']:.2f}" if source["bytes_per_token"] else "-"


def threshold_key(threshold: ThresholdRecord) -> str:
    return f"{threshold['rule_set']}.{threshold['name']}"


def figure(number: float, beside: float | None = None) -> str:
    """Format a signal or a limit, with digits enough to tell it from the figure `beside` it."""
    if number == int(number):
        return f"{int(number):,}"
    digits = next((n for n in range(3, 9) if float(f"{number:.{n}g}") != beside), 9)
    return f"{number:.{digits}g}" if abs(number) < 999 else f"{number:,.1f}"


def used(source: SourceRecord) -> str:
    """Say how much of a source's usable text is in train. Its `epochs` are passes over the chosen documents alone."""
    if source["epochs"] > 1:
        return f"{source['epochs']:.2f} epochs"
    if not (chosen := source["kept"].get("train", 0)):
        return "none"
    # No rule has judged the unused rows, so as many of them are taken to be usable as of the others.
    unused, kept = source["dropped"].get("unused", 0), sum(source["kept"].values())
    judged = kept + sum(source["dropped"].get(rule.reason, 0) for rule in RULES if rule.reason != "served")
    share = chosen / (chosen + unused * kept / judged)
    whole = source.get("read_whole", source["asked"] is None)
    if whole and share == 1:
        return "all the rest" if source["dropped"].get("served") else "all of it"
    if (share := float(f"{share * (1 if whole else _share_opened(source)):.2g}")) == 1:
        return "a part"
    return f"{'about' if whole else 'at most'} {percent(share)}"


def _share_opened(source: SourceRecord) -> float:
    """Return the share of a source's stored bytes that was read. The last unit may have been left halfway."""
    opened = sum(
        sum(source["inputs"][index]["size"] for index in unit["inputs"])
        if unit["end"] is None
        else unit["end"] - unit["start"]
        for unit in source["units"] + source["validation_units"]
    )
    return min(opened / source["bytes"], 1) if source.get("bytes") else 1


def share_of_stage(span: Span, source: str) -> str:
    share = percent(span["delivered"][source], span["end"] - span["start"] - span["padding"])
    first, last = span.get("ramp", {}).get(source, (0, 0))
    return share if first == last else f"{share} ({percent(first)} -> {percent(last)})"


def languages(source: SourceRecord) -> str:
    found = sorted(source.get("languages", {}).items(), key=lambda pair: -pair[1])
    shown = [f"{documents:,} {code or 'unknown'}" for code, documents in found[:LANGUAGES]]
    return ", ".join(shown) + f" and {len(found) - LANGUAGES:,} more" * (len(found) > LANGUAGES)


def served(manifest: Manifest) -> tuple[list[str], list[list[str]]]:
    """Return the headers and rows of a table of what earlier runs served of each source, and what they left."""
    rows = [
        [
            name,
            f"{record['documents']:,}",
            count(record["tokens"]),
            count(record["left"]) + " or more" * (not record["read_whole"]),
            count(source["delivered"].get("train", 0)),
        ]
        for name, source in manifest["sources"].items()
        if (record := source.get("served"))
    ]
    earlier = manifest["after"]["served"] if "after" in manifest else {}
    rows += [
        [name, f"{record['documents']:,}", count(record["tokens"]), count(record["left"]) + " or more", "-"]
        for name, record in earlier.items()
        if name not in manifest["sources"]
    ]
    return ["source", "rows served", "tokens served", "tokens left", "in this build"], rows


def tokenizer(manifest: Manifest) -> str:
    record = manifest["tokenizer"]
    revision = f" at {record['revision'][:12]}" if record["revision"] else ""
    special = [f"{name.upper()} {id_}" for name, id_ in manifest["special_ids"].items() if id_ is not None]
    return ", ".join([record["name"] + revision, f"{manifest['vocab_size']:,} ids", *special])


def overview(manifest: Manifest) -> Iterator[tuple[str, str]]:
    """Yield labelled lines on the build as a whole."""
    if manifest["smoke"]:
        yield "smoke", "a trial of the recipe at small budgets, not for training"
    yield "tokenizer", tokenizer(manifest)
    yield "encoder", f"{', '.join(manifest['tokenizer']['encoders'])}; stored as {manifest['dtype']}"
    if template := manifest.get("chat_template"):
        yield "template", f"{template['name']} ({template['sha256'][:12]})"
    if after := manifest.get("after"):
        run = "a run on" if after["state"] else "the whole of"
        tokens, left = (sum(each[key] for each in after["served"].values()) for key in ("tokens", "left"))
        extent = f", which was served {count(tokens)} of its {count(tokens + left)} tokens" if after["state"] else ""
        yield "after", f"{run} {after['build']} ({after['id'][:12]}){extent}"
    if carried := manifest.get("splits_from"):
        gone = [name for name in carried["sources"] if name not in manifest["sources"]]
        others = f", which also had {', '.join(_some(gone, len(gone)))}" if gone else ""
        yield "held out", f"as in {carried['build']} ({carried['id'][:12]}){others}"
    if dedup := manifest["recipe"].get("dedup"):
        exact, near = (
            sum(source["dropped"].get(reason, 0) for source in manifest["sources"].values())
            for reason in ("duplicate", "near_duplicate")
        )
        similar = f", {near:,} of them near, at a similarity of {dedup['near']:g}" if isinstance(dedup, dict) else ""
        yield "duplicates", f"{plural(exact + near, 'document')} dropped{similar}"
    else:
        rate = manifest["duplicate_rate"]
        advice = "; `dedup: exact` drops them" if rate >= 0.01 else ""
        yield "duplicates", f"about {percent(rate)} of documents{advice}"
    if packing := manifest["packing"]:
        train = manifest["splits"]["train"]
        padding = percent(train["padding"], train["tokens"])
        yield (
            "packing",
            f"rows of {packing['row_tokens']:,} tokens, {padding} padding; "
            f"{plural(packing['cut_documents'], 'document')} cut, "
            f"against {packing['cut_by_concatenation']:,} by plain concatenation",
        )


def _some(items: list[str], total: int) -> list[str]:
    shown = items[:EXAMPLES]
    return [*shown, f"and {total - len(shown):,} more"] if shown and total > len(shown) else shown


def notices(manifest: Manifest) -> Iterator[tuple[str, list[str]]]:
    """Yield a sentence, with examples, on each thing that was repaired, skipped or dropped for overlap."""
    for name, source in manifest["sources"].items():
        if source["repaired"]:
            yield f"{name}: a lone surrogate became U+FFFD in {plural(source['repaired'], 'row')}", []
        if redacted := source.get("notes", {}).get("redacted"):
            yield f"{name}: addresses redacted in {plural(redacted['count'], 'row')}", []
        for rank, (score, _) in source.get("cutoffs", {}).items():
            if rank.endswith("%") and "100%" not in rank:
                yield f"{name}: the {rank} ends at a score of {figure(score)}", []
        if repeated := source.get("repeated"):
            yield f"{name}: repeat adds {count(repeated)} tokens", []
        if bad := source["dropped"].get("bad_row"):
            yield f"{name}: {plural(bad, 'bad row')} skipped", _some(source["bad_rows"], bad)
        if files := source["left_out"]:
            yield f"{name}: {plural(len(files), 'file')} left out", _some(files, len(files))
    for evaluation in manifest["evaluations"]:
        examples = [f'{hit["source"]}, {hit["file"]}: "{hit["words"]}"' for hit in evaluation["examples"]]
        yield _overlap(evaluation), _some(examples, evaluation["dropped"])


def _overlap(evaluation: EvaluationRecord) -> str:
    unchecked = f", {evaluation['too_short']:,} too short to check" if evaluation["too_short"] else ""
    return (
        f"evaluation set {evaluation['name']}: {plural(evaluation['dropped'], 'document')} dropped "
        f"({plural(evaluation['items'], 'item')}{unchecked}; runs of {evaluation['ngram']} words)"
    )


@dataclass(frozen=True)
class Loss:
    reason: str
    rows: int
    amount: str  # of their text, where the manifest has it
    left: int  # rows, after this reason and those before it


def amount(tokens: int | None, text_bytes: int | None) -> str:
    """Format an amount of text. What was dropped before it was encoded has only bytes."""
    known = [f"{count(tokens)} tokens" if tokens else "", size(text_bytes) if text_bytes else ""]
    return " and ".join(filter(None, known))


def losses(source: SourceRecord) -> list[Loss]:
    found, left = [], source["rows_read"]
    for reason in {**MEANINGS, **source["dropped"]}:
        if rows := source["dropped"].get(reason):
            left -= rows
            text = amount(source.get("dropped_tokens", {}).get(reason), source.get("dropped_bytes", {}).get(reason))
            found.append(Loss(reason, rows, text, left))
    return found


def kept_amount(source: SourceRecord) -> str:
    """Describe how much of a source was kept, counting each document once."""
    train = source["delivered"].get("train", 0)
    return amount(
        sum(source["delivered"].values()) - train + round(train / max(source["epochs"], 1)) - source.get("repeated", 0),
        None,
    )
