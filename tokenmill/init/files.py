"""Draft the sources for a file, a folder or a glob: one for each way in which its files are read."""

import codecs
import glob
import os
import posixpath
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import Any

from tokenmill.concurrency import in_parallel
from tokenmill.errors import TokenmillError
from tokenmill.format.output import BUILD_FILE
from tokenmill.init.columns import EXTRACTED, GuessedKeys, guess_of
from tokenmill.init.draft import DraftSource, some
from tokenmill.inputs.files import open_stream
from tokenmill.inputs.folders import TOKENIZER_FILES, is_data, is_note, stray_files
from tokenmill.inputs.listing import UnknownFormat, list_paths
from tokenmill.inputs.units import COMPRESSIONS, LARGE_TEXT_BYTES, InputFile, Listing, kind_of
from tokenmill.recipe.model import Input
from tokenmill.sources.faults import blamed_on
from tokenmill.sources.reading import Reading
from tokenmill.sources.rows import DEFAULT_TEXT, MAX_DOCUMENT_BYTES
from tokenmill.storage.location import Location, home

_ENDING = re.compile(rf"\.\w+(\.({'|'.join(COMPRESSIONS)}))?$", re.IGNORECASE)


def ending(name: str) -> str:
    """Return all of a name's extensions, such as `.jsonl.gz`."""
    return found[0] if (found := _ENDING.search(name)) else ""


def _globs(name: str) -> Iterator[str]:
    """Yield globs that match a name, the widest first."""
    yield f"*{ending(name)}"
    if (stem := re.split(r"\d", name, maxsplit=1)[0]) not in ("", name):
        yield f"{glob.escape(stem)}*{ending(name)}"


def _cover(folder: str, wanted: Sequence[str], unwanted: Sequence[str], top: bool = False) -> list[str]:
    """Return patterns that match the `wanted` paths below the folder, and none of the `unwanted`."""
    if not unwanted:
        return [folder]
    endings, in_the_way = sorted({ending(name) for name in wanted}), {ending(name) for name in unwanted}
    if top and any("/" in name for name in wanted) and in_the_way.isdisjoint(endings):
        return [posixpath.join(folder, f"**/*{each}") for each in endings]
    own: dict[str, tuple[list[str], list[str]]] = defaultdict(lambda: ([], []))  # by subfolder, or "" for none
    for side, names in enumerate((wanted, unwanted)):
        for name in names:
            step, slash, rest = name.partition("/")
            own[step if slash else ""][side].append(rest or step)
    here, others = own.pop("", ([], []))
    matched: dict[str, list[str]] = defaultdict(list)
    clear: dict[str, bool] = {}
    for name in here:
        for each in _globs(name):
            if each not in clear:
                clear[each] = not any(fnmatchcase(other, each) for other in [*others, *own])
        matched[next(filter(clear.get, _globs(name)), name)].append(name)
    paths = [posixpath.join(folder, pattern if names[1:] else names[0]) for pattern, names in matched.items()]
    return paths + [path for step, sides in own.items() if sides[0] for path in _cover(f"{folder}/{step}", *sides)]


def numbered_paths(names: list[str]) -> list[str]:
    """Return patterns for local files whose names differ in their numbers alone."""
    pattern = re.sub(r"\d+", "*", glob.escape(names[0]))
    return [pattern] if sorted(glob.glob(pattern)) == sorted(names) else names


def paths_for(
    typed: str, root: str, wanted: Sequence[str], every: Collection[str], listed: Callable[[list[str]], set[str]]
) -> list[str]:
    """Return the `path` of a source that reads the wanted files.

    The files are named by their paths below `root`. `listed` gives those that a source of some paths would read.
    """
    unwanted = sorted({*every} - {*wanted})
    for paths in ([typed], _cover(root, wanted, unwanted, top=True)):
        with suppress(TokenmillError):
            if listed(paths) == {*wanted}:
                return paths
    return [f"{root}/{name}" for name in wanted]


#: Of more files than this, those with like names are taken to be alike.
OPENED_LOCAL, OPENED_REMOTE = 200, 16
END_OF_TEXT = "<|endoftext|>"
#: What a compressed text is taken to unpack to, for each byte.
UNPACKED = 4
FIRST_BYTES = 4096
LONG_DOCUMENT_BYTES = 50_000


def _listed(paths: Sequence[str], forced: Mapping[str, str]) -> Listing:
    return list_paths(paths, Input.model_validate(forced), os.getcwd(), [home()])


def _format_keys(typed: Sequence[str]) -> dict[str, str]:
    """Tell the format by the largest file's start, where no name tells it, as with `wiki.train.raw`."""
    files = _listed(typed, {"format": "parquet"}).files  # any format lists them all, and this one opens none
    largest = max(files, key=lambda file: file.size)
    with blamed_on(as_text := replace(largest, format="text"), Reading()), open_stream(as_text, []) as stream:
        start = stream.read(FIRST_BYTES).removeprefix(codecs.BOM_UTF8)
    if start.startswith(b"WARC/1."):
        return {"format": "warc"}
    if start.startswith(b"PAR1"):
        return {"format": "parquet"}
    if b"\0" in start or start.startswith(b"%PDF"):
        raise TokenmillError(
            f"{largest.name} is not text, JSON, CSV, Parquet or Arrow, nor is any file beside it. "
            "Extract their text, and name those files."
        )
    return {"format": "json" if re.match(rb'\s*(\[\s*)?{\s*"', start) else "text"}


def _with_format(typed: Sequence[str]) -> tuple[Listing, dict[str, str]]:
    with suppress(UnknownFormat):
        listing = _listed(typed, {})
        if not (listing.left_out and all(is_note(file.name) for file in listing.files)):
            return listing, {}
    return _listed(typed, forced := _format_keys(typed)), forced


def family(name: str) -> str:
    return re.sub(r"\d+", "#", name)


def _guesses(files: Sequence[InputFile]) -> dict[InputFile, GuessedKeys]:
    most = OPENED_LOCAL if Location(files[0].url).is_local else OPENED_REMOTE
    likenesses: list[Callable[[str], Any]] = [str, family, lambda name: (posixpath.dirname(name), ending(name))]
    like = next((each for each in likenesses if len({each(file.name) for file in files}) <= most), ending)
    largest = {like(file.name): file for file in sorted(files, key=lambda file: file.size)}
    guesses = dict(zip(largest, in_parallel(guess_of, list(largest.values()), 4), strict=True))
    return {file: guesses[like(file.name)] for file in files}


def _separator(files: Sequence[InputFile], encoding: str) -> tuple[dict[str, str], list[str]]:
    """Guess a separator for plain text, where a file seems to hold many documents."""
    if not all(file.format == "text" and not file.is_page for file in files):
        return {}, []
    largest, reading = max(files, key=lambda file: file.size), Reading(encoding=encoding)
    with blamed_on(largest, reading), open_stream(largest, []) as stream:
        start = stream.read(LARGE_TEXT_BYTES)
    text = start.decode(reading.codec, "replace").replace("\r\n", "\n")
    if END_OF_TEXT in text and all(map(is_data, files)):
        return {"separator": END_OF_TEXT}, []
    too_large = largest.size * (UNPACKED if largest.compression else 1) > MAX_DOCUMENT_BYTES
    if len(files) == 1 and LONG_DOCUMENT_BYTES <= len(start) < LARGE_TEXT_BYTES:
        return {}, ['It is one document. To shuffle it and hold some out, cut it, as with separator: "\\n\\n".']
    if len(start) < LARGE_TEXT_BYTES or (len(files) > 1 and not too_large):
        return {}, []
    separator = next((each for each in ("\n\n\n", "\n\n") if text.count(each) >= 10), "\n")
    return {"separator": separator}, ["A guess: set separator to what lies between its documents."]


def _are_repositories(files: Sequence[InputFile]) -> bool:
    """Tell whether the files lie in several folders that are each a checkout."""
    folders = {file.url.removesuffix(file.order_name) + file.order_name.partition("/")[0] for file in files}
    return sum(os.path.exists(f"{folder}/.git") for folder in folders) > 1


def _is_ours(file: InputFile, names: set[str]) -> bool:
    """Recognise a recipe, or a file of a build or of a tokenizer."""
    folder, leaf = posixpath.split(file.name)
    if leaf.endswith((".yaml", ".yml")) and Location(file.url).is_local:
        return len({*re.findall(rb"(?m)^(tokenizer|sources):", Location(file.url).read(0, 1 << 16))}) == 2
    if posixpath.join(folder, "tokenizer.json") not in names:
        return False
    return bool(BUILD_FILE.fullmatch(leaf) or leaf in (*TOKENIZER_FILES, "vocab.txt"))


def _chosen(listing: Listing, keep_notes: bool) -> tuple[dict[InputFile, GuessedKeys], list[str]]:
    """Return the files to train on, and comments on the rest."""
    names = {*listing.left_out, *(file.name for file in listing.files)}
    if not (files := [file for file in listing.files if not _is_ours(file, names)]):
        raise TokenmillError(
            f"{listing.files[0].name} is a recipe, or part of a build. Name the files that hold your text."
        )
    files = [file for file in files if keep_notes or not is_note(file.name)] or files
    guesses = _guesses(files)
    has_documents = any(guess.sure and not guess.fault for guess in guesses.values())
    usable = [file for file, each in guesses.items() if not each.fault and (each.is_prose or not has_documents)]
    strays = stray_files(usable)
    if not usable:
        raise TokenmillError(guesses[max(files, key=lambda file: file.size)].fault)
    stray = {file for own in strays.values() for file in own}
    kept = {file: guesses[file] for file in usable if file not in stray or len(stray) == len(usable)}
    left = {f"{noun}s": [file for file in own if file not in kept] for noun, own in strays.items()}
    left["files in which no text was found"] = [file for file in files if file not in kept and file not in stray]
    named = {why: [file.name for file in own] for why, own in left.items()}
    named["files in no format that is read"] = [name for name in listing.left_out if not kind_of(name)[0]]
    return kept, [f"Left out, as {why}: {some(own)}." for why, own in named.items() if own]


def _by_keys(guesses: dict[InputFile, GuessedKeys]) -> list[list[InputFile]]:
    """Group the files by the keys that they need.

    With no `text` key, one source reads plain text and the usual columns together.
    """
    groups: dict[str, list[InputFile]] = defaultdict(list)
    for file, guess in guesses.items():
        keys = {key: value for key, value in guess.keys.items() if key != "text" or value not in DEFAULT_TEXT}
        groups[repr(keys).lower()].append(file)
    return list(groups.values())


def _paths(
    typed: Sequence[str], listing: Listing, files: list[InputFile], recipe: Location, forced: Mapping[str, str]
) -> list[str]:
    first = listing.files[0]
    if typed[1:]:
        return numbered_paths([file.name for file in files])
    if first.url == Location.of(typed[0]).url:
        return [*typed]
    root, root_url = first.name.removesuffix(first.order_name), first.url.removesuffix(first.order_name)
    # The recipe is not there yet, and a folder that holds it would then read it.
    inside = [recipe.url.removeprefix(root_url)] if recipe.url.startswith(root_url) else []
    notes = [name.removeprefix(root) for name in listing.left_out if is_note(name)]

    def read_by(paths: list[str]) -> set[str]:
        takes_recipe = any(recipe.url.startswith(Location.of(path).url + "/") for path in paths)
        return {file.url.removeprefix(root_url) for file in _listed(paths, forced).files} | {*inside * takes_recipe}

    every = [*(file.order_name for file in listing.files), *inside, *notes]
    return paths_for(typed[0], root.removesuffix("/") or ".", [file.order_name for file in files], every, read_by)


def file_sources(typed: Sequence[str], name: str, recipe: Location) -> list[DraftSource]:
    """Draft the sources for some files.

    `typed` is one path, or some numbered files. `recipe` is where the recipe will be, which may be among them.
    """
    listing, forced = _with_format(typed)
    guesses, comments = _chosen(listing, keep_notes=not forced)
    sources = []
    for files in (groups := _by_keys(guesses)):
        guess = next((guesses[file] for file in files if guesses[file].keys), guesses[files[0]])
        if len({repr(guesses[file].keys).lower() for file in files if guesses[file].keys}) > 1:
            guess = replace(guess, keys={key: value for key, value in guess.keys.items() if key != "text"})
        cut, questions = _separator(files, guess.keys.get("encoding", "utf-8"))
        own = name if len(groups) == 1 else f"{name}_{re.split(r'[./0-9]', files[0].order_name)[0]}"
        said = [*filter(None, [guess.comment]), *questions]
        said += [EXTRACTED] if any(file.is_page for file in files) and EXTRACTED not in said else []
        cut |= {"split_by": "folder"} if _are_repositories(files) and "split_by" not in guess.keys else {}
        said += comments if files is groups[0] else []
        sources.append(
            DraftSource(own, {"path": _paths(typed, listing, files, recipe, forced)} | forced | guess.keys | cut, said)
        )
    return sources
