"""Copy an earlier build's val or test, byte for byte."""

from collections.abc import Iterator

from tokenmill.concurrency import check_stop
from tokenmill.format.checksums import READ_BYTES, Damaged
from tokenmill.format.files import BuildFiles
from tokenmill.format.splits import ranges
from tokenmill.packing.pack import PackedSplit
from tokenmill.plan.earlier import EarlierBuild
from tokenmill.storage.location import Location
from tokenmill.storage.pinned.folder import Array
from tokenmill.storage.writing.writer import staged


def _chunks(build: BuildFiles, name: str) -> Iterator[Array]:
    file = build.file(name)
    for start, end in ranges(0, file.size, READ_BYTES):
        check_stop()
        yield file.read(start, end)


def carry_split(earlier: EarlierBuild, split: str, staging: Location) -> PackedSplit:
    files = {}
    with earlier.open() as build:
        for name in earlier.files_of(split):
            expected = earlier.manifest["files"][name]
            files[name] = staged(staging / name, _chunks(build, name), expected["bytes"])
            if files[name][1]["sha256"] != expected["sha256"]:
                raise Damaged(build, name)
    return PackedSplit(earlier.manifest["splits"][split], files, None)
