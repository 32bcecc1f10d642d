"""Build a draft in a scratch folder, and write into it what that shows. Its parts stay cached for the real build."""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

from tokenmill.errors import TokenmillError
from tokenmill.format.manifest import SourceRecord
from tokenmill.format.text import plural
from tokenmill.init.draft import Draft, DraftSource
from tokenmill.plan.make import make_plan
from tokenmill.plan.plan import Options, TrialOptions
from tokenmill.plan.warnings import BuildWarning
from tokenmill.run.estimate import estimate
from tokenmill.run.status import Result

#: Inputs of up to this many stored bytes are built whole. Of larger ones, the trial is a smoke build.
WHOLE_BYTES = 8 << 20
#: With this many documents in each source, the default share of validation is sure to get some of each.
MANY_DOCUMENTS = 4000
#: A source with fewer has none to spare.
FEW_DOCUMENTS = 20
_ANY_NUMBER = 10**12

Builder = Callable[[dict[str, Any], Options], Result]


def _rounded(number: float) -> int:
    return max(int(float(f"{number:.1g}")), 1)


def _settled(source: DraftSource, record: SourceRecord, warnings: list[BuildWarning], scale: float) -> DraftSource:
    """`scale` is how many times the trial's rows the whole source has."""
    keys, comments = dict(source.keys), list(source.comments)
    if bad := record["dropped"].get("bad_row"):
        keys["on_bad_row"] = "skip"
        if (allowed := bad if scale == 1 else 2 * _rounded(bad * scale)) > source.source.max_bad_rows:
            keys["max_bad_rows"] = allowed
        comments.append(
            f"{bad:,} of {plural(record['rows_read'], 'row')} tried cannot be read: {record['bad_rows'][0]}."
        )
    for warning in warnings:
        if warning.code == "special-tokens":
            keys["special_tokens"] = "text"
            comments.append("Its text spells special tokens, which stay text. parse would make them the tokens.")
        else:
            keys["accept"] = sorted({*keys.get("accept", []), warning.code})
            comments.append(f"Check this: {warning.text}")
    return replace(source, keys=keys, comments=comments)


def _validations(documents: dict[str, float], tokens: dict[str, int]) -> Iterator[dict[str, Any]]:
    """The keys to try, best first. A share of a few documents may come to none."""
    if min(documents.values()) >= MANY_DOCUMENTS:
        yield {}
    counts = {name: _rounded(tokens[name] / 200) for name, each in documents.items() if each >= FEW_DOCUMENTS}
    if counts:
        yield {"validation": counts}


def tried(draft: Draft, build: Builder) -> Draft:
    """Raises what the build raises, where no key can settle it."""
    lenient = replace(draft, keys=draft.keys | {"validation": 0}).recipe(on_bad_row="skip", max_bad_rows=_ANY_NUMBER)
    plan = make_plan(lenient, TrialOptions(), for_writing=False)
    sizes = [unit.size or WHOLE_BYTES + 1 for inputs in plan.sources.values() for unit in inputs.units]
    whole = sum(sizes) <= WHOLE_BYTES

    def trial(recipe: dict[str, Any]) -> Result:
        with tempfile.TemporaryDirectory() as scratch:
            return build(recipe, TrialOptions(output=f"{scratch}/trial", smoke=not whole))

    try:
        result = trial(lenient)
    except TokenmillError:
        trial(draft.recipe())  # if its rows were all bad, this says why
        raise
    records, warnings, estimates = result.manifest["sources"], result.warnings, estimate(plan).sources
    sources, documents, tokens = [], {}, {}
    for source in draft.sources:
        record, available = records[name := source.name], estimates[name].available
        delivered, kept = max(record["delivered"]["train"], 1), record["kept"]["train"]
        tokens[name] = max(available or 0, delivered)
        documents[name] = kept * tokens[name] / delivered
        scale = 1 if whole else max(documents[name] / max(record["rows_read"], 1), 1.5)
        own = [each for each in warnings if each.source == name]
        sources.append(replace(_settled(source, record, own, scale), tokens=available))
    general = [each for each in warnings if not each.source]
    accepted = {"accept": sorted({each.code for each in general})} if general else {}
    draft = Draft(draft.keys | accepted, sources, draft.comments + [f"Check this: {each.text}" for each in general])

    for keys in _validations(documents, tokens):
        candidate = replace(draft, keys=draft.keys | keys)
        with suppress(TokenmillError):
            if not trial(candidate.recipe()).warnings:
                return candidate
    comment = "There are too few documents to hold any out for validation."
    return Draft(draft.keys | {"validation": 0}, draft.sources, [*draft.comments, comment])
