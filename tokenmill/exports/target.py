"""Where an export writes: aside first, and under the real names only once every file is whole."""

import json
import os
from collections.abc import Container, Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from tokenmill.errors import TokenmillError
from tokenmill.format.manifest import MANIFEST
from tokenmill.storage.location import Location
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
