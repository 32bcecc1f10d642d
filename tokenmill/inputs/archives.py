"""An archive's members, chosen as a folder's files are, each opened for its own format's reader."""

import io
from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import fields, replace
from functools import cached_property
from itertools import islice, pairwise
from typing import IO, cast

from tokenmill.errors import TokenmillError
from tokenmill.inputs.archive_formats import ArchiveEntry, tar_content, tar_entries, zip_entries
from tokenmill.inputs.files import OpenMember, open_stored, stored_head
from tokenmill.inputs.folders import (
    DATASET_NOTES,
    INFO,
    check_member,
    format_of,
    formats_of,
    is_hidden,
    is_note,
    is_table,
    leaf_of,
    may_be_stray,
    saved_extras,
    stray_files,
)
from tokenmill.inputs.ranges import BLOCK_BYTES, BLOCKS_HELD, ByteRange
from tokenmill.inputs.units import ARCHIVES, InputFile, member_file

#: This much of a member stays in memory, for a reader that looks at it twice.
HELD_BYTES = 4 << 20
#: A tar has no directory. Where a member's outcome depends on the others, this much of it is looked through.
SURVEY_BYTES = 64 << 20
#: A name that comes twice is noticed among this many members.
NAMES_REMEMBERED = 1 << 20

Verdict = tuple[ArchiveEntry, str | None]  # its format; None if it is left out


def _opener(entry: ArchiveEntry) -> Callable[[], IO[bytes]]:
    assert entry.content
    content = entry.content()
    held = ByteRange(content, entry.start, entry.size).read(HELD_BYTES)
    if len(held) == entry.size:
        return lambda: io.BytesIO(held)

    def read_at(position: int, size: int) -> bytes:
        near = held[position : position + size]
        return near + content(entry.start + position + len(near), size - len(near)) if len(near) < size else near

    return lambda: cast(IO[bytes], ByteRange(read_at, 0, entry.size))


def _formats(archive: InputFile, entries: Iterable[ArchiveEntry]) -> dict[str, str | None]:
    """Return the format of each member.

    Of members that are all known. The notes are read in their stored order, which costs one pass.
    """
    paths: dict[str, int] = {}
    notes = {}
    for entry in entries:
        check_member(archive.name, entry.path)
        if not is_hidden(entry.path):
            paths[entry.path] = entry.size
            if entry.content and leaf_of(entry.path) in DATASET_NOTES:
                notes[entry.path] = b"" if leaf_of(entry.path) == INFO else _opener(entry)().read(HELD_BYTES)
    try:
        extras = saved_extras(archive.name, paths, notes.__getitem__, "train")
    except (KeyError, TypeError) as error:
        raise ValueError(f"its saved dataset lacks {error}") from None
    formats = formats_of(paths, extras, archive.option("format"))
    if archive.option("for_training"):
        files = [InputFile(path, "", paths[path], "", path, kind, None) for path, kind in formats.items() if kind]
        formats |= {file.name: None for own in stray_files(files).values() for file in own}
    return formats


class _TarChoice:
    """Chooses a tar's members as they come.

    Most members are judged by their names alone, so most tars are read once.
    """

    def __init__(self, archive: InputFile, entries: Callable[[], Iterator[ArchiveEntry]]) -> None:
        self._archive, self._entries = archive, entries

    def _head(self) -> Iterator[ArchiveEntry]:
        saved = False
        for entry in self._entries():
            saved = saved or leaf_of(entry.path) in DATASET_NOTES
            yield entry
            if entry.start + entry.size > SURVEY_BYTES:
                if saved:
                    raise self._too_large()
                return

    def _too_large(self) -> TokenmillError:
        return TokenmillError(
            f"{self._archive.name} holds a saved dataset, and a tar of more than {SURVEY_BYTES >> 20} MiB cannot "
            "say in time which files are its rows. Unpack it, and name the folder."
        )

    @cached_property
    def _surveyed(self) -> dict[str, str | None]:
        return _formats(self._archive, self._head())

    @cached_property
    def _names(self) -> list[ArchiveEntry]:
        """A few of the members that the survey kept."""
        kept = (entry for entry in self._head() if self._surveyed.get(entry.path))
        return [replace(entry, content=None) for entry in islice(kept, 16)]

    def __iter__(self) -> Iterator[Verdict]:
        forced, tables = self._archive.option("format"), False
        for entry in self._entries():
            check_member(self._archive.name, entry.path)
            if is_hidden(path := entry.path):
                continue
            kind, saved = format_of(path, forced), leaf_of(path) in DATASET_NOTES
            doubtful = self._archive.option("for_training") and may_be_stray(path)
            if saved or doubtful or is_note(path) or kind in ("arrow", "parquet", "json"):
                surveyed = self._surveyed
                if path in surveyed:
                    kind = surveyed[path]
                elif saved and entry.start <= SURVEY_BYTES:
                    continue
                elif saved:
                    raise self._too_large()
                elif is_note(path) and (tables or is_table(forced)):
                    kind = None
                elif doubtful and kind:  # it is judged beside the members at the head
                    kind = _formats(self._archive, [*self._names, replace(entry, content=None)])[path]
            tables = tables or is_table(kind)
            yield entry, kind


def _name_order(entry: ArchiveEntry) -> tuple[list[str], str]:
    """A folder's files and then its subfolders, as `datasets` reads a zip."""
    return entry.path.split("/")[:-1], entry.path


def _is_read_forwards(archive: InputFile) -> bool:
    """Tell whether an archive is read front to back, so that a remote one can be fetched in large blocks."""
    if archive.format != "zip" or not archive.option("sorted") or archive.size <= BLOCK_BYTES * (BLOCKS_HELD - 1):
        return True
    with open_stored(archive) as stored:
        order = list(map(_name_order, zip_entries(stored, stored_head(archive, stored), archive.name)))
    return sum(later < earlier for earlier, later in pairwise(order)) <= archive.size // BLOCK_BYTES


def _verdicts(archive: InputFile, stored: IO[bytes]) -> Iterable[Verdict]:
    head = stored_head(archive, stored)
    if archive.format == "tar":
        content = tar_content(stored, head, stored.seek(0, io.SEEK_END))
        return _TarChoice(archive, lambda: tar_entries(content))
    if archive.compression:
        raise TokenmillError(f"{archive.name} is a zip inside {archive.compression}. Unpack it to a plain zip.")
    entries = zip_entries(stored, head, archive.name)
    formats = _formats(archive, entries)
    if archive.option("sorted"):
        entries.sort(key=_name_order)
    return [(entry, formats[entry.path]) for entry in entries if entry.path in formats]


def _opened(archive: InputFile, entry: ArchiveEntry) -> OpenMember:
    named = replace(member_file(archive, entry.path), size=entry.size)
    keys = {each.name: getattr(named, each.name) for each in fields(named)}
    return OpenMember(**keys, archive=archive, open=_opener(entry))


def members(archive: InputFile, head_only: bool) -> Generator[tuple[str, OpenMember | None], None, None]:
    """Yield each member's path, and the member unless it is left out.

    It can be read until the next one is asked for.
    """
    seen: set[int] = set()
    left_out = None
    with open_stored(archive, [(0, archive.size)] if not head_only and _is_read_forwards(archive) else []) as stored:
        for entry, kind in _verdicts(archive, stored):
            if kind is None or entry.content is None:
                left_out = left_out or entry.path
                yield entry.path, None
                continue
            if kind in ARCHIVES:
                raise TokenmillError(
                    f"{archive.name} holds another archive, {entry.path}, and an archive in an archive is not read. "
                    "Unpack the outer one, and name the folder."
                )
            if hash(entry.path) in seen:
                raise TokenmillError(
                    f"{archive.name} holds {entry.path} twice, as when a newer copy is appended. "
                    "Unpack it, which keeps the last, and name the folder."
                )
            if len(seen) < NAMES_REMEMBERED:
                seen.add(hash(entry.path))
            yield entry.path, _opened(archive, entry)
    if not seen and not archive.option("beside_data"):
        hint = f"To read files such as {left_out}, set format." if left_out else "Leave it out."
        raise TokenmillError(f"no files to read in {archive.name}. {hint}")
