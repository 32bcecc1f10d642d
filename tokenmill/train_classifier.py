"""Train a fastText classifier on good and bad examples, and measure it on some that it has not seen."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from heapq import nsmallest
from importlib.util import find_spec
from itertools import cycle, islice
from tempfile import TemporaryDirectory
from typing import Any

import xxhash

from tokenmill.concurrency import stoppably
from tokenmill.errors import TokenmillError, needs_clean
from tokenmill.init.start import draft_sources
from tokenmill.parts.transforms import transformed, transforms_for
from tokenmill.plan.make import make_plan
from tokenmill.plan.plan import Plan, TrialOptions
from tokenmill.plan.side_files import BAD, FASTTEXT, GOOD, LABEL, as_line, upload
from tokenmill.sources.faults import BadRowLimit
from tokenmill.sources.reading import Reading
from tokenmill.storage.location import Location, home
from tokenmill.storage.sync import replacing
from tokenmill.tokenizer.utf8 import strings

MOST_EXAMPLES = 50_000  # of each label
FEWEST_EXAMPLES = 10
EXAMPLE_CHARACTERS = 4_000
#: Of each label's text, about this much is read, in equal parts from up to so many units.
READ_BYTES, READ_UNITS = 1 << 30, 64
UNSEEN_ONE_IN = 10
#: A few examples need more passes than many.
UPDATES, EPOCHS = 100_000, (5, 100)
#: One thread, since with more the order of the updates, and so the model, would differ from run to run.
_SETTINGS = {"dim": 16, "wordNgrams": 2, "bucket": 1 << 19, "minCount": 2, "lr": 0.3, "thread": 1, "seed": 0}


@dataclass(frozen=True)
class LabelResult:
    trained: int
    unseen: int
    right: int  # of the unseen


def _lines(plan: Plan, source: str, room: int) -> Iterator[str]:
    given = plan.recipe.sources[source]
    bad_rows = BadRowLimit(given)
    units = sorted(plan.sources[source].units, key=lambda unit: unit.salt(0))
    share = room // min(len(units), READ_UNITS)
    for unit in units:
        read = 0
        with closing(transformed(unit, Reading.of(given), transforms_for(plan, source, render=False))) as batches:
            for batch in batches:
                bad_rows.check(unit, batch.tally, batch.members)
                yield from filter(None, (as_line(text[:EXAMPLE_CHARACTERS]) for text in strings(batch.texts)))
                if (read := read + batch.text_bytes) >= share:
                    break
        if (room := room - read) <= 0:
            return


def _luck(line: str) -> int:
    return xxhash.xxh3_64_intdigest(line.encode())


def _examples(paths: Sequence[str], model: Location) -> set[str]:
    """Return a fair sample of the inputs' distinct texts. They are read as `init` would have them read."""
    drafts = [draft for path in paths for draft in draft_sources([path], model)]
    sources = {f"{draft.name} {number}": draft.keys for number, draft in enumerate(drafts, 1)}
    recipe = {"tokenizer": "bytes", "sources": sources, "stages": "mixed", "packing": "concatenate"}
    plan, found = make_plan(recipe, TrialOptions(), for_writing=False, text_only=True), set[str]()
    for line in (line for source in sources for line in _lines(plan, source, READ_BYTES // len(sources))):
        found.add(line)
        if len(found) > MOST_EXAMPLES * 3 // 2:
            found = set(nsmallest(MOST_EXAMPLES, found, _luck))
    return set(nsmallest(MOST_EXAMPLES, found, _luck))


def _train(examples: dict[str, list[str]], folder: str) -> Any:
    """Train on the labels in turn. The one with fewer examples is repeated, so that neither is favoured."""
    import fasttext

    count = max(map(len, examples.values()))
    with open(path := f"{folder}/examples.txt", "w", encoding="utf-8") as file:
        for lines in islice(zip(*map(cycle, examples.values()), strict=True), count):
            file.writelines(f"{LABEL}{label} {line}\n" for label, line in zip(examples, lines, strict=True))
    epochs = min(max(UPDATES // (2 * count), EPOCHS[0]), EPOCHS[1])
    return stoppably(lambda: fasttext.train_supervised(path, epoch=epochs, verbose=0, **_SETTINGS))


def _save(model: Any, to: Location, folder: str) -> None:
    if to.is_local:
        with replacing(to.url, durable=True) as aside:
            model.save_model(aside)
        return
    model.save_model(path := f"{folder}/model.bin")
    upload(path, to)


def train_classifier(
    good: Sequence[str], bad: Sequence[str], to: Location, overwrite: bool, tell: Callable[[str], object]
) -> dict[str, LabelResult]:
    if not find_spec("fasttext"):
        raise needs_clean("train-classifier", FASTTEXT)
    if to.is_http or os.path.isdir(to.url):
        raise TokenmillError(f"--to takes a file to write, such as quality.bin, and {to} is not one.")
    if to.size() is not None and not overwrite:
        raise TokenmillError(f"{to} already exists. Name another file, or pass --overwrite.")
    found = {}
    for label, paths in ((GOOD, good), (BAD, bad)):
        tell(f"Reading the {label} examples")
        found[label] = _examples(paths, to)
    own = {label: sorted(lines - (found[GOOD] & found[BAD]), key=_luck) for label, lines in found.items()}
    for label, lines in own.items():
        if len(lines) < FEWEST_EXAMPLES:
            raise TokenmillError(
                f"--{label} has {len(lines)} distinct documents that the other side lacks, and needs "
                f"{FEWEST_EXAMPLES}. Give it more. A text file is one document."
            )
    unseen = {label: lines[: len(lines) // UNSEEN_ONE_IN] for label, lines in own.items()}
    trained = {label: lines[len(unseen[label]) :] for label, lines in own.items()}
    tell("Training")
    home().make_folder()
    with TemporaryDirectory(dir=home().url) as folder:
        _save(model := _train(trained, folder), to, folder)
    right = {
        label: sum(model.predict(line)[0] == (LABEL + label,) for line in lines) for label, lines in unseen.items()
    }
    return {label: LabelResult(len(trained[label]), len(unseen[label]), right[label]) for label in own}
