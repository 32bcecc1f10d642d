"""Cut a source's files into units, from their listed sizes alone, and put the units in order."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from tokenmill.digest import salt
from tokenmill.sources.kinds import ARCHIVES, kind_of

#: Parquet is compressed, so that both hold some tens of MB of text.
RANGE_BYTES = {"parquet": 16 << 20, "jsonl": 32 << 20}
#: Up to this many small files stay units of their own, so that adding one redoes nothing else.
UNGROUPED_FILES = 256
SMALL_FILE_BYTES = 4 << 20
GROUP_BYTES = 16 << 20
#: What opening a file weighs, in bytes. It keeps a group of tiny files to about a thousand.
FILE_WEIGHT = 16 << 10


@dataclass(frozen=True, slots=True)
class InputFile:
    name: str  # for people
    url: str
    size: int
    identity: str  # changes when the content does
    order_name: str  # the path below the pattern's fixed prefix: the same wherever the data is moved
    format: str
    compression: str | None
    options: str = ""  # JSON: how this file is read, where its folder or its dataset's card has a say

    def option(self, key: str, default: Any = None) -> Any:
        return json.loads(self.options).get(key, default) if self.options else default

    def with_options(self, **more: Any) -> "InputFile":
        options = json.loads(self.options or "{}") | more
        return replace(self, options=json.dumps(options, sort_keys=True) if options else "")


def member_file(archive: InputFile, path: str) -> InputFile:
    """How an archive's member is named and read. It lies where the archive does."""
    kind, compression = kind_of(path)
    return replace(
        archive,
        name=f"{archive.name}/{path}",
        order_name=f"{archive.order_name}/{path}",
        format=archive.option("format", kind),
        compression=compression,
    )


@dataclass(frozen=True, slots=True)
class Unit:
    """Whole files, or the rows of one file whose line or row group starts within `start` to `end`."""

    files: tuple[InputFile, ...]
    start: int = 0
    end: int | None = None

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files) if self.end is None else self.end - self.start

    def file(self, number: int, members: Mapping[int, str]) -> InputFile:
        """The file that a document's or a bad row's number stands for. An archive's are its members' numbers."""
        stored = self.stored_file(number)
        return member_file(stored, members[number]) if stored.format in ARCHIVES else stored

    def stored_file(self, number: int) -> InputFile:
        return self.files[0 if self.files[0].format in ARCHIVES else number]

    def salt(self, seed: int) -> int:
        return salt(seed, self.files[-1].order_name, self.start)


def _ranges(file: InputFile, encoding: str) -> Iterator[Unit]:
    step = RANGE_BYTES.get(file.format)
    if not step or file.size <= step or file.compression or (file.format == "jsonl" and encoding != "utf-8"):
        yield Unit((file,))
        return
    count = -(-file.size // step)
    for index in range(count):
        yield Unit((file,), file.size * index // count, file.size * (index + 1) // count)


def _ends_group(file: InputFile) -> bool:
    """Depends on this file alone, so that a new or edited file redoes only its own group."""
    return salt(file.order_name) % GROUP_BYTES < file.size + FILE_WEIGHT


def _is_small(file: InputFile) -> bool:
    """An archive is always a unit of its own, since its documents are numbered by member."""
    return file.size < SMALL_FILE_BYTES and file.format not in ARCHIVES


def cut_units(files: Sequence[InputFile], encoding: str) -> list[Unit]:
    """The units in file order."""
    grouping = sum(map(_is_small, files)) > UNGROUPED_FILES
    units: list[Unit] = []
    group: list[InputFile] = []
    for file in files:
        small = grouping and _is_small(file)
        if small:
            group.append(file)
        if group and (not small or _ends_group(file)):
            units.append(Unit(tuple(group)))
            group = []
        if not small:
            units.extend(_ranges(file, encoding))
    return [*units, Unit(tuple(group))] if group else units


def shuffled(units: Sequence[Unit], seed: int) -> list[Unit]:
    """Corpora come sorted by crawl or topic, so their first files would be a biased sample."""
    return sorted(units, key=lambda unit: unit.salt(seed))
