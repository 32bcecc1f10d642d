"""A manifest's figures in words, shared by the terminal and the HTML report."""

from collections.abc import Iterator

from tokenmill.format.manifest import EvaluationRecord, Manifest, SourceRecord
from tokenmill.format.text import count, percent, plural

EXAMPLES = 3


def asked(tokens: int | None) -> str:
    return "all" if tokens is None else count(tokens)


def drops(source: SourceRecord) -> str:
    return ", ".join(f"{rows:,} {reason}" for reason, rows in source["dropped"].items() if rows) or "none"


def tokenizer(manifest: Manifest) -> str:
    record = manifest["tokenizer"]
    revision = f" at {record['revision'][:12]}" if record["revision"] else ""
    special = [f"{name.upper()} {id_}" for name, id_ in manifest["special_ids"].items() if id_ is not None]
    return ", ".join([record["name"] + revision, f"{manifest['vocab_size']:,} ids", *special])


def overview(manifest: Manifest) -> Iterator[tuple[str, str]]:
    """Labelled lines on the build as a whole."""
    if manifest["smoke"]:
        yield "smoke", "a trial of the recipe at small budgets, not for training"
    yield "tokenizer", tokenizer(manifest)
    yield "encoder", f"{', '.join(manifest['tokenizer']['encoders'])}; stored as {manifest['dtype']}"
    if manifest["recipe"].get("dedup"):
        dropped = sum(source["dropped"].get("duplicate", 0) for source in manifest["sources"].values())
        yield "duplicates", f"{plural(dropped, 'document')} dropped"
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
    """What was repaired, skipped or dropped for overlap: a sentence each, with its examples."""
    for name, source in manifest["sources"].items():
        if source["repaired"]:
            yield f"{name}: a lone surrogate became U+FFFD in {plural(source['repaired'], 'row')}", []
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
