"""Cut a source's files into units, from their names and sizes alone, and deal the units into lanes.

A large source is read along all its lanes at once, so that any budget comes from all over it.
"""

import json
import re
from bisect import bisect_right
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate, groupby
from typing import Any, NamedTuple

from tokenmill.digest import salt

COMPRESSIONS = {"gz": "gzip", "gzip": "gzip", "zst": "zstd", "zstd": "zstd", "bz2": "bz2", "xz": "xz"}

_TEXT = """txt text md markdown mdx rst adoc org tex bib log srt vtt html htm xhtml xml css scss yaml yml toml ini cfg
py pyi pyx c h cc cpp cxx hpp hh cu cuh cs java kt scala go rs swift m mm js mjs jsx ts tsx vue rb php pl pm
lua r jl hs ml ex exs erl clj lisp el dart zig f90 s asm v sv sh bash zsh ps1 bat sql proto cmake lean"""

FORMATS = dict.fromkeys(_TEXT.split(), "text") | {
    "parquet": "parquet",
    "pq": "parquet",
    "parq": "parquet",
    "arrow": "arrow",
    "feather": "arrow",
    "ipc": "arrow",
    "jsonl": "jsonl",
    "ndjson": "jsonl",
    "json": "json",
    "csv": "csv",
    "tsv": "tsv",
    "warc": "warc",
    "wet": "warc",
    "idx": "tokens",
    "tar": "tar",
    "zip": "zip",
}
ARCHIVES = ("tar", "zip")
#: The format of a build's folder, until the plan has put its shards in its place.
BUILD = "build"
_SHORT_TARS = {"tgz": "gzip", "tzst": "zstd", "tbz": "bz2", "tbz2": "bz2", "txz": "xz"}


def kind_of(name: str) -> tuple[str | None, str | None]:
    """Return the format and the compression that a file's name tells, with None for either that it does not."""
    extensions = name.lower().rpartition("/")[2].split(".")[1:]
    if extensions and extensions[-1] in _SHORT_TARS:
        return "tar", _SHORT_TARS[extensions[-1]]
    compression = COMPRESSIONS[extensions.pop()] if extensions and extensions[-1] in COMPRESSIONS else None
    return FORMATS.get(extensions[-1]) if extensions else None, compression


_PAGE = re.compile(rf"\.x?html?(\.({'|'.join(COMPRESSIONS)}))?$", re.IGNORECASE)

#: A source of up to this many stored bytes is read whole, whatever its budget.
WHOLE_SOURCE_BYTES = 128 << 20
LANES = 64
#: With fewer streams than this, their heads are no fair sample. So a larger share is read to its end.
FEWEST_STREAMS = 32
#: Parquet is compressed, so that both hold some tens of MB of text.
RANGE_BYTES = {"parquet": 16 << 20, "jsonl": 32 << 20, "tokens": 32 << 20}
#: Up to this many small files stay units of their own, so that adding one redoes nothing else.
UNGROUPED_FILES = 256
SMALL_FILE_BYTES = 4 << 20
GROUP_BYTES = 16 << 20
#: What opening a file weighs, in bytes. It keeps a group of tiny files to about a thousand.
FILE_WEIGHT = 16 << 10
#: A text file of this size is seldom meant as one document.
LARGE_TEXT_BYTES = 1 << 20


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

    @property
    def is_page(self) -> bool:
        return self.format == "text" and bool(_PAGE.search(self.order_name))

    def option(self, key: str, default: Any = None) -> Any:
        return json.loads(self.options).get(key, default) if self.options else default

    def with_options(self, **more: Any) -> "InputFile":
        options = json.loads(self.options or "{}") | more
        return replace(self, options=json.dumps(options, sort_keys=True) if options else "")


def member_file(archive: InputFile, path: str) -> InputFile:
    """Describe an archive's member as an input. It has the archive's URL."""
    kind, compression = kind_of(path)
    return replace(
        archive,
        name=f"{archive.name}/{path}",
        order_name=f"{archive.order_name}/{path}",
        format=archive.option("format", kind),
        compression=compression,
    )


class Lane(NamedTuple):
    """Neighbouring units that are read one after another."""

    number: int = -1  # this one holds the units that are read to their ends
    size: int = 0  # in stored bytes


@dataclass(frozen=True, slots=True)
class Unit:
    """Whole files, or the rows of one file whose line or row group starts within `start` to `end`."""

    files: tuple[InputFile, ...]
    start: int = 0
    end: int | None = None
    sampled: bool = False  # its first parts are small, since a budget may need no more of it
    lane: Lane = field(default=Lane(), compare=False)

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files) if self.end is None else self.end - self.start

    @property
    def has_urls(self) -> bool:
        return any(file.format == "warc" for file in self.files)

    def file(self, number: int, members: Mapping[int, str]) -> InputFile:
        """Return the file that a document's or a bad row's number stands for. An archive's are its members' numbers."""
        stored = self.stored_file(number)
        return member_file(stored, members[number]) if stored.format in ARCHIVES else stored

    def stored_file(self, number: int) -> InputFile:
        return self.files[0 if self.files[0].format in ARCHIVES else number]

    def salt(self, seed: int) -> int:
        return salt(seed, self.files[-1].order_name, self.start)


def _ranges(file: InputFile, encoding: str, most: int) -> Iterator[Unit]:
    step = min(RANGE_BYTES.get(file.format, 0), most)
    if not step or file.size <= step or file.compression or (file.format == "jsonl" and encoding != "utf-8"):
        yield Unit((file,))
        return
    count = -(-file.size // step)
    for index in range(count):
        yield Unit((file,), file.size * index // count, file.size * (index + 1) // count)


def cut_units(files: Sequence[InputFile], encoding: str, most: int = 1 << 62) -> list[Unit]:
    """Return the units in file order. Ranges and groups of files hold about `most` bytes or fewer."""
    group_bytes, small_bytes = min(GROUP_BYTES, most), min(SMALL_FILE_BYTES, most // 4)
    # An archive is always a unit of its own, since its documents are numbered by member.
    small = [file.size < small_bytes and file.format not in ARCHIVES for file in files]
    grouping = sum(small) > UNGROUPED_FILES
    units: list[Unit] = []
    group: list[InputFile] = []
    for file, is_small in zip(files, small, strict=True):
        grouped = grouping and is_small
        if grouped:
            group.append(file)
        # Whether a file ends its group depends on it alone, so an edit redoes only that group.
        if group and (not grouped or salt(file.order_name) % group_bytes < file.size + FILE_WEIGHT):
            units.append(Unit(tuple(group)))
            group = []
        if not grouped:
            units.extend(_ranges(file, encoding, most))
    return [*units, Unit(tuple(group))] if group else units


def source_units(files: Sequence[InputFile], encoding: str, finer: bool = True) -> list[Unit]:
    """Cut a source. With `finer`, a large one gets a unit for each lane where its formats allow."""
    total = sum(file.size for file in files)
    if total <= WHOLE_SOURCE_BYTES:
        return cut_units(files, encoding)
    # A power of two, so that a source must double before its cached parts are cut anew.
    most = 1 << (total // LANES).bit_length() - 1
    units = cut_units(files, encoding, most) if finer else cut_units(files, encoding)
    return [replace(unit, sampled=0 < unit.size <= total // FEWEST_STREAMS) for unit in units]


def in_lanes(units: Sequence[Unit], seed: int | None, lanes: int) -> list[Unit]:
    """Deal the units into lanes of about equal size. Each lane starts at a seeded place, and wraps."""
    total = sum(unit.size for unit in units) or 1
    arranged = [unit for unit in units if lanes > 1 and not unit.sampled]
    dealt = [unit for unit in units if lanes == 1 or unit.sampled]
    ends = accumulate(unit.size for unit in dealt)
    numbers = [min((end - unit.size // 2) * lanes // total, lanes - 1) for unit, end in zip(dealt, ends, strict=True)]
    for number, pairs in groupby(zip(numbers, dealt, strict=True), lambda pair: pair[0]):
        own = [unit for _, unit in pairs]
        edges = list(accumulate(unit.size for unit in own))
        lane = Lane(number, edges[-1])
        first = 0 if seed is None else bisect_right(edges, salt("lane", seed, number) % max(lane.size, 1))
        arranged += [replace(unit, lane=lane) for unit in own[first:] + own[:first]]
    return arranged


@dataclass
class Listing:
    files: list[InputFile] = field(default_factory=list)
    left_out: list[str] = field(default_factory=list)
    revision: str | None = None
