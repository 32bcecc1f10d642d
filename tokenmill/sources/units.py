"""Cut a source's files into units, from their listed sizes alone, and put the units in order."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tokenmill.digest import salt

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


@dataclass(frozen=True, slots=True)
class Unit:
    """Whole files, or the rows of one file whose line or row group starts within `start` to `end`."""

    files: tuple[InputFile, ...]
    start: int = 0
    end: int | None = None

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files) if self.end is None else self.end - self.start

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


def cut_units(files: Sequence[InputFile], encoding: str) -> list[Unit]:
    """The units in file order."""
    grouping = sum(file.size < SMALL_FILE_BYTES for file in files) > UNGROUPED_FILES
    units: list[Unit] = []
    group: list[InputFile] = []
    for file in files:
        small = grouping and file.size < SMALL_FILE_BYTES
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
