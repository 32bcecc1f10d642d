"""Warnings that the names of a source's files give grounds for."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import islice, pairwise

from tokenmill.format.text import plural, size
from tokenmill.plan.plan import Plan
from tokenmill.plan.warnings.warning import Surprise, accepting
from tokenmill.recipe.model import Source
from tokenmill.sources.folders.strays import stray_files
from tokenmill.sources.origins.hub import hub_surprises
from tokenmill.sources.units import InputFile

LARGE_TEXT_BYTES = 1 << 20
_SHARD = re.compile(r"(.*?)(\d{1,9})[-_]of[-_](\d{1,9})", re.IGNORECASE)
_NUMBER = re.compile(r"\d+")


def _some(names: Sequence[str], total: int | None = None) -> str:
    more = (total or len(names)) - len(names[:3])
    return ", ".join(names[:3]) + (f" and {more:,} more" if more else "")


def _stray(name: str, files: Sequence[InputFile]) -> Iterator[Surprise]:
    found = stray_files(files)
    said = [f"{plural(len(own), noun)} ({_some([file.name for file in own])})" for noun, own in found.items()]
    if said:
        yield accepting(
            "stray-files",
            name,
            f'source "{name}": {" and ".join(said)} will go into training. To pick files, give path a glob or a '
            "list, as in data/train*; validation_split takes a held-out one.",
        )


def _shards(name: str, files: Sequence[InputFile]) -> Iterator[Surprise]:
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
        yield accepting("missing-shards", name, f'source "{name}": {"; ".join(said[:3])}. Fetch them, or narrow path.')


def _order(name: str, files: Sequence[InputFile]) -> Iterator[Surprise]:
    alike: dict[str, list[InputFile]] = defaultdict(list)
    for file in files:
        alike[_NUMBER.sub("#", file.name)].append(file)
    for own in alike.values():
        numbers = [[int(each[:100]) for each in _NUMBER.findall(file.name)] for file in own]
        for at, (left, right) in enumerate(pairwise(numbers)):
            if left > right and own[at].name < own[at + 1].name:
                shown = ", ".join(file.name for file in own[max(at - 1, 0) : at + 2])
                text = f"its {plural(len(own), 'numbered file')} are read by name, not by number: {shown}."
                yield accepting("file-order", name, f'source "{name}": {text} A list of paths in path sets the order.')
                return


def is_one_document(source: Source, files: Sequence[InputFile]) -> bool:
    return len(files) == 1 and files[0].format == "text" and not source.separator


def of_files(plan: Plan) -> Iterator[Surprise]:
    for name, inputs in plan.sources.items():
        source = plan.recipe.sources[name]
        files = list(dict.fromkeys(file for unit in inputs.units for file in unit.files))
        for code, text in hub_surprises(source, files, inputs.left_out):
            yield Surprise(code, name, f'source "{name}": {text}')
        # A file that the recipe names by itself was meant.
        named = {*source.path, *(file.name for unit in inputs.validation_units for file in unit.files)}
        found = [file for file in files if file.name not in named]
        if not plan.recipe.shuffle:
            yield from _order(name, found)
        found.sort(key=lambda file: file.name)
        yield from () if source.hub else _stray(name, found)
        yield from _shards(name, sorted(files, key=lambda file: file.name)) if found else ()
        if is_one_document(source, files) and (plan.curriculum.held or files[0].size >= LARGE_TEXT_BYTES):
            yield accepting(
                "one-document",
                name,
                f'source "{name}": {files[0].name} ({size(files[0].size)}) is one document, so none of it can be '
                'shuffled or held out apart. Set separator to cut it, as in separator: "\\n\\n".',
            )
