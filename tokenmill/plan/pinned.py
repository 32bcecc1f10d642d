"""Find the tokenizer and the units that a manifest pins, to make the same build again."""

import glob
import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import takewhile

from tokenmill.chat.template import ChatTemplate, resolve_template, stored_template
from tokenmill.concurrency import in_parallel
from tokenmill.errors import TokenmillError
from tokenmill.format.manifest import CHAT_TEMPLATE, InputRecord, SourceRecord, UnitRecord
from tokenmill.inputs.hub import PINNED
from tokenmill.inputs.units import InputFile, Lane, Unit
from tokenmill.inputs.web import look_up
from tokenmill.recipe.load import LoadedRecipe
from tokenmill.recipe.model import TokenizerChoice
from tokenmill.storage.location import Location
from tokenmill.tokenizer.config import FILE
from tokenmill.tokenizer.resolve import Tokenizer, resolve_tokenizer


def _is_there(location: Location, size: int | None) -> bool:
    """Tell whether an input is still there. A pattern is there when its fixed folders are."""
    found = location.size()
    if found is None and size is None:
        steps = location.url.split("/")
        folder = Location("/".join(takewhile(lambda step: not glob.has_magic(step), steps)))
        return folder.size() is not None or (not folder.is_local and bool(folder.children()))
    return size in (None, found)


@dataclass(frozen=True)
class MovedInputs:
    """The folders of `--inputs`."""

    folders: Sequence[Location]

    def __call__(self, location: Location, size: int | None = None) -> Location:
        """Find a moved file by the longest end of its path that is in one of the folders.

        Otherwise it has not moved.
        """
        steps = location.url.split("://")[-1].strip("/").split("/")
        for start in range(len(steps) if self.folders else 0):
            for folder in self.folders:
                if _is_there(candidate := folder / "/".join(steps[start:]), size):
                    return candidate
        return location


def tokenizer(loaded: LoadedRecipe) -> Tokenizer:
    """Load a manifest's tokenizer: the build's own copy if that is whole, or else the one that the recipe names."""
    assert loaded.pinned and loaded.pinned_at
    record, special = loaded.pinned["tokenizer"], loaded.pinned["special_ids"]
    bos = False if special["bos"] is None else special["bos"]
    choice = TokenizerChoice(path=record["name"], revision=record["revision"], eos=special["eos"], bos=bos)
    copy = (loaded.pinned_at / FILE).read_if_present() or b""
    whole = hashlib.sha256(copy).hexdigest() == record["sha256"]
    resolved = resolve_tokenizer(choice, loaded.folder, copy if whole else None)
    if resolved.sha256 != record["sha256"]:
        raise TokenmillError(
            f"{record['name']} has changed since the build. Put the build's {FILE} beside its manifest."
        )
    return resolved


def template(loaded: LoadedRecipe, tokenizer: Tokenizer) -> ChatTemplate:
    """Load a manifest's template: the build's own copy if that is whole, or else the one that the recipe names."""
    assert loaded.pinned and loaded.pinned_at
    record, copy = loaded.pinned["chat_template"], (loaded.pinned_at / CHAT_TEMPLATE).read_if_present() or b""
    if hashlib.sha256(copy).hexdigest() == record["sha256"]:
        return stored_template(record["name"], copy.decode(), record["variables"])
    choice = loaded.recipe.tokenizer.model_copy(update={"revision": tokenizer.revision})
    if (found := resolve_template(choice, loaded.folder, tokenizer)).sha256 != record["sha256"]:
        raise TokenmillError(
            f"{record['name']} has changed since the build. Put the build's {CHAT_TEMPLATE} beside its manifest."
        )
    return found


def _as_it_is_now(record: InputRecord, moved: MovedInputs) -> InputFile:
    """Find an input again.

    A copy of a file has a new identity and the same texts, so only the texts can tell: see `check_part`.
    """
    file = InputFile(**record)
    if file.url.startswith(PINNED):
        return file
    file = replace(file, url=moved(Location(file.url), file.size).url)
    try:
        size, identity = look_up(Location(file.url)) or (None, "")
    except FileNotFoundError:
        raise TokenmillError(
            f"{Location(file.url)} is gone{', and no folder of --inputs has it at its size' * bool(moved.folders)}. "
            "Put it back, name the folder that has it now with --inputs, or build from the recipe."
        ) from None
    if size != file.size:
        raise TokenmillError(f"{file.name} has changed since the build. Put it back, or build from the recipe.")
    return replace(file, identity=identity)


def inputs(
    loaded: LoadedRecipe, source: str, moved: MovedInputs
) -> tuple[list[Unit], list[Unit], list[str], str | None]:
    """Return a source's units, its validation units, the files left out and its revision."""
    assert loaded.pinned
    record = loaded.pinned["sources"][source]
    files = in_parallel(partial(_as_it_is_now, moved=moved), record["inputs"])

    def units(records: list[UnitRecord]) -> list[Unit]:
        return [
            Unit(
                tuple(files[n] for n in each["inputs"]),
                each["start"],
                each["end"],
                each["sampled"],
                Lane(*each["lane"]),
            )
            for each in records
        ]

    return units(record["units"]), units(record["validation_units"]), record["left_out"], record["revision"]


def check_part(record: SourceRecord, unit: Unit, as_pinned: bool) -> None:
    """Name the input behind a part that does not hold the texts which the manifest pins."""
    if not as_pinned:
        before = {each["url"]: each["identity"] for each in record["inputs"]}
        names = [file.name for file in unit.files if before.get(file.url) != file.identity] or [unit.files[0].name]
        raise TokenmillError(
            f"{' or '.join(names[:5])} has changed since the build. Put it back, or build from the recipe."
        )
