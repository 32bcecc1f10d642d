"""Where an export writes: aside first, and under the real names only once every file is whole."""

import os
import uuid
from contextlib import suppress
from dataclasses import dataclass

from tokenmill.errors import TokenmillError
from tokenmill.storage.atomic import TEMPORARY_SUFFIX
from tokenmill.storage.location import Location
from tokenmill.storage.writer import FileWriter

ASIDE_PREFIX = "incomplete-export-"


class Target:
    def __init__(self, folder: Location) -> None:
        self.folder = folder
        self.notes: dict[str, None] = {}  # for the user, in order and once each
        self._aside = folder / f"{ASIDE_PREFIX}{uuid.uuid4().hex[:12]}"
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
        """Give the files their names, and return their sizes."""
        for name, (aside, _) in self._written.items():
            final = self.folder / name
            if final.size() is not None:
                raise TokenmillError(f"{final} appeared during the export. Choose another folder with --to.")
            self._note_new_folders(final.parent)
            final.parent.make_folder()
            self._placed.append(final)
            aside.move_to(final)
        self._aside.remove_folder()
        return {name: writer.close()["bytes"] for name, (_, writer) in self._written.items()}

    def abort(self) -> None:
        with suppress(Exception):  # the fault that led here is the one to report
            for placed in self._placed:
                placed.remove()
            self._aside.remove_folder()  # last, since it marks the export as incomplete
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

    def note(self, text: str) -> None:
        self.target.notes[text] = None
