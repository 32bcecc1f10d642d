"""Find what is doubtful about a recipe, and stop the build or warn. docs/recipe.md lists the findings."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import NamedTuple

from tokenmill.errors import TokenmillError, redact
from tokenmill.format.text import plural, size
from tokenmill.inputs.units import LARGE_TEXT_BYTES, InputFile
from tokenmill.plan.plan import Plan, TrialOptions
from tokenmill.recipe.curriculum import stage_name
from tokenmill.recipe.model import Source

#: Only the user can know whether these are meant. `accept` lifts each.
STOPS = (
    *("counts", "earlier-inputs", "empty-rows", "eos", "hub-formats", "lost-text", "missing-shards"),
    *("one-document", "special-tokens", "unknown-tokens", "unread-column", "unread-tokens"),
)
#: The build is what was asked for.
NEWS = (
    *(
        "accelerator",
        "empty-column",
        "empty-split",
        "empty-stage",
        "epochs",
        "hub-lines",
        "mostly-dropped",
        "no-training",
    ),
    *("no-validation", "shares", "uint32", "unused-source"),
)
#: `accept` takes these too. With `stray-files`, a folder is read whole. The others change nothing.
OTHER_CODES = ("stray-files", "bos", "changed-text", "file-order", "repeated-header", "white-space")
CODES = (*STOPS, *NEWS, *OTHER_CODES)


class BuildWarning(NamedTuple):
    code: str
    source: str | None
    text: str  # it names the key that settles it
    stops: bool = False

    def __str__(self) -> str:
        subject = f'source "{self.source}": ' if self.source else ""
        return f"[{self.code}] {subject}{self.text} If that is meant, set accept: [{self.code}]."


def stop(code: str, source: str | None, text: str) -> BuildWarning:
    return BuildWarning(code, source, text, stops=True)


#: Counts of up to this size were probably meant as weights or percentages.
LIKELY_WEIGHT = 100


def _tokenizer(plan: Plan) -> Iterator[BuildWarning]:
    tokenizer, has_plain_text = plan.tokenizer, plan.recipe.has_plain_text
    if has_plain_text and tokenizer.ends_turns:
        yield stop(
            "eos",
            None,
            f"the EOS in the config of {tokenizer.name}, id {tokenizer.eos}, ends a chat's turns, and no other token "
            "is known to end plain documents. Under tokenizer, set eos to the one that its base model uses.",
        )
    if plan.dtype == "uint32" and plan.recipe.dtype == "auto":
        yield BuildWarning(
            "uint32",
            None,
            "the tokens are uint32. nanoGPT, and other code that assumes uint16, would misread them without an error. "
            "If yours reads them, set dtype: uint32.",
        )


def of_settings(plan: Plan) -> Iterator[BuildWarning]:
    for name in plan.recipe.sources:
        if name not in plan.sources:
            yield BuildWarning("unused-source", name, "it is in no stage, so it was not read.")
    yield from _tokenizer(plan)
    for index, stage in enumerate(plan.recipe.listed_stages):
        counts = {name: amount for name, amount in stage.mix.items() if amount}
        if len(counts) > 1 and all(isinstance(each, int) and each <= LIKELY_WEIGHT for each in counts.values()):
            asked = ", ".join(f"{name}: {amount}" for name, amount in counts.items())
            yield stop(
                "counts",
                None,
                f'stage "{stage_name(stage, index)}" mixes {asked}. Those are counts of tokens. '
                "Shares end in %, and the stage's tokens gives their total.",
            )


_SHARD = re.compile(r"(.*?)(\d{1,9})[-_]of[-_](\d{1,9})", re.IGNORECASE)


def _some(names: Sequence[str], total: int | None = None) -> str:
    more = (total or len(names)) - len(names[:3])
    return ", ".join(names[:3]) + (f" and {more:,} more" if more else "")


def _shards(name: str, files: Sequence[InputFile]) -> Iterator[BuildWarning]:
    sets: dict[str, dict[int, dict[int, re.Match[str]]]] = defaultdict(lambda: defaultdict(dict))
    for file in files:
        if match := _SHARD.match(file.name):
            sets[match[1]][int(match[3])][int(match[2])] = match
    said = []
    for totals in sets.values():
        if len(totals) > 1:
            examples = [next(iter(shards.values())).string for shards in totals.values()]
            said.append(
                f"there are {'two' if len(totals) == 2 else len(totals)} sets of shards, as in {_some(examples)}"
            )
        for total, shards in totals.items():
            if len(shards) < total:
                first = int(total in shards)  # some tools count from 1
                like = next(iter(shards.values()))
                missing = islice((number for number in range(first, first + total) if number not in shards), 3)
                names = [f"{like[1]}{number:0{len(like[2])}}{like.string[like.end(2) :]}" for number in missing]
                said.append(
                    f"{total - len(shards):,} of {plural(total, 'shard')} missing: {_some(names, total - len(shards))}"
                )
    if said:
        yield stop("missing-shards", name, f"{'; '.join(said[:3])}. Fetch them, or narrow path.")


def _hub(name: str, given: Source, files: Sequence[InputFile], left_out: Sequence[str]) -> Iterator[BuildWarning]:
    if left_out:
        path = left_out[0].removeprefix(f"{given.hub}/")
        yield stop(
            "hub-formats",
            name,
            f"{len(left_out):,} of its split's files, such as {left_out[0]}, are not read: a Hub split is read in "
            f"its commonest format. To read one, add a source with path: hf://datasets/{given.hub}@main/{path}.",
        )
    if not given.separator and any(file.option("by_line") for file in files):
        yield BuildWarning(
            "hub-lines",
            name,
            "each line of its text files is a document, as on the Hub. "
            'Set separator to what lies between its documents, or to "\\n" to keep the lines.',
        )


def of_files(plan: Plan) -> Iterator[BuildWarning]:
    for name, inputs in plan.sources.items():
        source = plan.recipe.sources[name]
        files = sorted({file for unit in inputs.units for file in unit.files}, key=lambda file: file.name)
        if source.hub:
            yield from _hub(name, source, files, inputs.left_out)
        if any(file.name not in source.path for file in files):  # files that the recipe names were meant
            yield from _shards(name, files)
        if len(files) == 1 and files[0].format == "text" and not source.separator and files[0].size >= LARGE_TEXT_BYTES:
            yield stop(
                "one-document",
                name,
                f"{files[0].name} ({size(files[0].size)}) would be one document, so none of it could be shuffled or "
                'held out apart. Set separator to cut it, as in separator: "\\n\\n".',
            )


def unaccepted(plan: Plan, found: Iterable[BuildWarning]) -> list[BuildWarning]:
    """Leave out the warnings that the recipe accepts.

    A manifest that is built again has settled them all, and lists too few files to judge.
    """
    recipe = plan.recipe
    return [
        each._replace(text=redact(each.text))
        for each in (() if plan.loaded.pinned else found)
        if each.code not in recipe.accept and not (each.source and each.code in recipe.sources[each.source].accept)
    ]


def plan_warnings(plan: Plan) -> list[BuildWarning]:
    """Return those that need no row to be read."""
    return unaccepted(plan, chain(of_settings(plan), of_files(plan)))


def stops_among(plan: Plan, warnings: Iterable[BuildWarning]) -> list[str]:
    return [str(each) for each in warnings if each.stops and not isinstance(plan.options, TrialOptions)]


def refuse_if_strict(plan: Plan, warnings: Iterable[BuildWarning | str]) -> None:
    if plan.options.strict and (texts := list(map(str, warnings))):
        heading = f"--strict allows no warning, and {plan.loaded.name} has {plural(len(texts), 'warning')}:"
        raise TokenmillError("\n- ".join([heading, *texts]))
