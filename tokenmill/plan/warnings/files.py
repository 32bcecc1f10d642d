"""Warnings that the names of a source's files give grounds for."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import islice

from tokenmill.format.text import plural, size
from tokenmill.plan.plan import Plan
from tokenmill.plan.warnings.warning import BuildWarning, stop
from tokenmill.recipe.model import Source
from tokenmill.sources.units import LARGE_TEXT_BYTES, InputFile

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
