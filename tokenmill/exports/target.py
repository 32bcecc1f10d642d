"""What an export reads, in checked runs of whole documents, and the folder that it writes."""

import json
import os
import re
from collections.abc import Container, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from tokenmill.audit.terminal import advance
from tokenmill.errors import TokenmillError
from tokenmill.format.arrays import ranges
from tokenmill.format.files import BuildFiles, check_file
from tokenmill.format.manifest import MANIFEST
from tokenmill.format.splits import INDEX_BLOCK, Masks, Pieces, SplitReader, shard_chunks
from tokenmill.storage.location import Location
from tokenmill.storage.pinned import Array
from tokenmill.storage.s3 import abort_uploads, copy_object, unfinished_uploads
from tokenmill.storage.sync import TEMPORARY_SUFFIX, owner_is_dead, owner_name
from tokenmill.storage.writer import FileWriter

ASIDE_PREFIX = "incomplete-export-"
#: In the aside folder: the size of each file that is about to get its name.
_PLACING = f"placing{TEMPORARY_SUFFIX}"


def _clear_aside(aside: Location, names: Container[str]) -> None:
    if aside.is_s3:
        abort_uploads(unfinished_uploads(aside.parent, lambda path: path in names or path.startswith(aside.name)))
    aside.remove_folder()


def take_back_stopped_exports(folder: Location) -> None:
    """Remove what an export of this machine had written when it was killed."""
    for name in folder.children():
        if name.startswith(ASIDE_PREFIX) and owner_is_dead(name):
            sizes = json.loads((folder / name / _PLACING).read_if_present() or b"{}")
            for path, size in sizes.items():
                if ".." not in path.split("/") and (folder / path).size() == size:
                    (folder / path).remove()
            for inner in sorted({inner for path in sizes for inner in _folders_of(path)}, reverse=True):
                if folder.is_local:
                    with suppress(OSError):  # it holds something else too
                        os.rmdir((folder / inner).url)
            _clear_aside(folder / name, sizes)


def _folders_of(path: str) -> list[str]:
    return [path[:at] for at, letter in enumerate(path) if letter == "/"]


class Target:
    def __init__(self, folder: Location) -> None:
        self.folder = folder
        self.notes: dict[str, None] = {}  # for the user, in order and once each
        self._aside = folder / f"{ASIDE_PREFIX}{owner_name()}"
        self._written: dict[str, tuple[Location, FileWriter]] = {}
        self._placed: list[Location] = []
        self._new_folders: list[Location] = []
        self._note_new_folders(folder)

    def _note_new_folders(self, folder: Location) -> None:
        if folder.is_local and not os.path.lexists(folder.url):
            self._note_new_folders(folder.parent)
            self._new_folders.append(folder)

    def create(self, name: str, expected_bytes: int) -> FileWriter:
        # Numbered, so that a trainer's recursive glob cannot match a file that is still being written.
        aside = self._aside / f"{len(self._written)}{TEMPORARY_SUFFIX}"
        self._written[name] = aside, FileWriter(aside, expected_bytes)
        return self._written[name][1]

    def __contains__(self, name: str) -> bool:
        return name in self._written

    def commit(self) -> dict[str, int]:
        """Give the files their names, and return their sizes. The aside folder goes once the disk holds them all."""
        sizes = {name: writer.close()["bytes"] for name, (_, writer) in self._written.items()}
        for name in sizes:
            self._refuse_taken(name)
        (self._aside / _PLACING).write(json.dumps(sizes).encode(), durable=True)
        self.folder.sync_path()
        for name in sizes:
            if name.rpartition("/")[2] != MANIFEST:
                self._place(name, sizes[name])
        self._sync_names()
        for name in sizes:
            if name.rpartition("/")[2] == MANIFEST:  # it vouches for the others
                self._place(name, sizes[name])
                (self.folder / name).parent.sync_names()
        _clear_aside(self._aside, sizes)
        self.folder.sync_names()
        return sizes

    def _refuse_taken(self, name: str) -> None:
        if (final := self.folder / name).size() is not None:
            raise TokenmillError(f"{final} appeared during the export. Choose another folder with --to.")

    def _place(self, name: str, size: int) -> None:
        aside, final = self._written[name][0], self.folder / name
        self._refuse_taken(name)
        self._note_new_folders(final.parent)
        final.parent.make_folder()
        self._placed.append(final)
        if final.is_s3:
            copy_object(aside, final, size)
        else:
            aside.move_to(final)

    def _sync_names(self) -> None:
        for inner in {inner for name in self._written for inner in _folders_of(name)}:
            (self.folder / inner).sync_names()
        self.folder.sync_names()

    def abort(self) -> None:
        with suppress(Exception):  # the fault that led here is the one to report
            for placed in self._placed:
                placed.remove()
            _clear_aside(self._aside, ())  # last, since it marks the export as incomplete
            for folder in reversed(self._new_folders):
                os.rmdir(folder.url)


@dataclass(frozen=True)
class FileSet:
    """The place of one set of files: the target itself, or a stage's folder in it."""

    target: Target
    prefix: str

    def create(self, name: str, expected_bytes: int = 0) -> FileWriter:
        return self.target.create(self.prefix + name, expected_bytes)

    def write(self, name: str, data: bytes) -> None:
        with self.create(name) as file:
            file.write(data)

    def copy(self, name: str, chunks: Iterable[Any], expected_bytes: int) -> None:
        with self.create(name, expected_bytes) as file:
            for chunk in chunks:
                file.write(chunk)

    def note(self, text: str) -> None:
        self.target.notes[text] = None


UNPACK_TOKENS = 1 << 22


class TokenStream:
    """Hands out chunks of tokens, or of their mask, in runs of any length."""

    def __init__(self, chunks: Iterable[Array]) -> None:
        self._chunks = iter(chunks)
        self._held: Array = np.empty(0)

    def take(self, tokens: int) -> Iterator[Array]:
        while tokens:
            if not len(self._held):
                self._held = next(self._chunks)
            chunk, self._held = self._held[:tokens], self._held[tokens:]
            tokens -= len(chunk)
            yield chunk


@dataclass(frozen=True)
class Portion:
    """A split, or a stage of one. A split's stages share one stream, so read each in full and in order."""

    split: SplitReader
    first_document: int
    documents: int
    tokens: int  # without padding
    stream: TokenStream
    mask: TokenStream | None  # a bool for each token

    def offsets(self) -> Iterator[Array]:
        """Yield token offsets from the portion's start, in blocks. Each block begins with the last one's end."""
        base = self.split.offset(self.first_document)
        for low, high in ranges(self.first_document, self.first_document + self.documents, INDEX_BLOCK):
            yield self.split.offsets.read(low, high + 1).astype("<i8") - base

    def chunks(self) -> Iterator[Array]:
        return self.stream.take(self.tokens)


def file_name(name: str) -> str:
    """Make a user's name safe as one part of a path, and in a glob."""
    return re.sub(r"[^A-Za-z0-9_-]+", "_", name).strip("_-")[:60] or "tokens"


def portions_by_folder(build: BuildFiles, per_stage: bool) -> dict[str, list[Portion]]:
    """Return the portions that hold documents, by the prefix of their files: "" or a stage's folder and a slash."""
    folders: dict[str, list[Portion]] = {}
    for name, record in build.manifest["splits"].items():
        split = SplitReader(build, name)
        build.tokens(name)  # pins the shards together, and finds a missing one before anything is copied
        stream = TokenStream(_unpacked(split) if split.packed else _stored(split))
        mask = TokenStream(_mask(split, split.masks)) if split.masks else None
        stretches = {"": (0, record["documents"])}
        if per_stage and name == "train":
            digits = max(len(str(len(record["spans"]))), 2)
            stretches = {
                f"{number:0{digits}}-{file_name(span['name'])}/": (span["first_document"], span["documents"])
                for number, span in enumerate(record["spans"], 1)
            }
        for folder, (first, documents) in stretches.items():
            if documents:
                tokens = split.offset(first + documents) - split.offset(first)
                folders.setdefault(folder, []).append(Portion(split, first, documents, tokens, stream, mask))
    return folders


def _stored(split: SplitReader) -> Iterator[Array]:
    for shard in split.record["shards"]:
        for chunk in shard_chunks(split.build, shard):
            advance(chunk.nbytes)
            yield chunk


def _in_document_order(split: SplitReader) -> Iterator[Pieces]:
    for low, high in ranges(0, len(split.pieces), INDEX_BLOCK):
        pieces = split.ordered_pieces(low, high)
        cuts = np.flatnonzero(np.diff(np.cumsum(pieces.length) // UNPACK_TOKENS)) + 1
        yield from (pieces[start:end] for start, end in pairwise([0, *cuts, high - low]))


def _unpacked(split: SplitReader) -> Iterator[Array]:
    """Yield the documents of a packed split, whole and in order."""
    for shard in split.record["shards"]:  # the pieces are not read in the shards' order
        check_file(split.build, shard["file"], advance)
    for chunk in map(split.gather, _in_document_order(split)):
        advance(chunk.nbytes)
        yield chunk


def _mask(split: SplitReader, masks: Masks) -> Iterator[Array]:
    if split.packed:
        return (split.gather(pieces, masks) for pieces in _in_document_order(split))
    return (masks.read(*each) for each in ranges(0, split.record["tokens"], UNPACK_TOKENS))
