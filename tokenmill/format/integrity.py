"""Check a build's files against its manifest: by a few samples, or by SHA-256 as they are read.

On S3 a published file is labelled with its SHA-256, which settles it. Other files, and copies that lost the label,
are judged by their bytes: all of them where that is cheap, and otherwise a sample.
"""

import hashlib
import shlex
from collections.abc import Callable, Iterable, Iterator, Mapping

from tokenmill.concurrency import check_stop, in_parallel
from tokenmill.errors import TokenmillError, redact
from tokenmill.format.files import BuildFiles
from tokenmill.format.manifest import MANIFEST, Manifest, Shard
from tokenmill.format.splits import ranges
from tokenmill.storage.location import SAMPLE_BYTES, Location, modified_at, sample_of
from tokenmill.storage.pinned.folder import Array
from tokenmill.storage.s3 import size_and_label
from tokenmill.storage.writer import StoredFile

#: Files that together hold no more than this are hashed whole.
CHEAP_BYTES = 16 << 20


def take_samples(files: Iterable[tuple[Location, StoredFile]]) -> dict[str, str]:
    """A manifest's `samples`. A file no larger than a sample needs none."""
    large = {file["sha256"]: (at, file["bytes"]) for at, file in files if file["bytes"] > SAMPLE_BYTES}
    return dict(zip(large, in_parallel(lambda each: sample_of(*each), large.values()), strict=True))


def _sha256(location: Location, size: int) -> str:
    digest = hashlib.sha256()
    for start in range(0, size, CHEAP_BYTES):
        check_stop()
        digest.update(location.read(start, min(start + CHEAP_BYTES, size)))
    return digest.hexdigest()


def belongs(location: Location, file: StoredFile, samples: Mapping[str, str] | None = None) -> bool:
    """Without `samples`, the answer is certain. With them, a large file that has none gets the benefit of the doubt."""
    size, label = (size_and_label(location) if location.is_s3 else (location.size(), None)) or (None, None)
    if size != file["bytes"]:
        return False
    if label:
        return label == file["sha256"]
    if samples is None or size <= SAMPLE_BYTES:
        return _sha256(location, size) == file["sha256"]
    return file["sha256"] not in samples or sample_of(location, size) == samples[file["sha256"]]


def holds_its_files(folder: Location, manifest: Manifest) -> bool:
    """A file that is newer than the manifest is read whole, which costs less than building it again."""
    entries, files = folder.entries(), manifest["files"]
    if any(name not in entries or entries[name]["size"] != file["bytes"] for name, file in files.items()):
        return False
    cheap, published = sum(file["bytes"] for file in files.values()) <= CHEAP_BYTES, modified_at(entries[MANIFEST])

    def is_own(name: str) -> bool:
        whole = cheap or modified_at(entries[name]) > published
        return belongs(folder / name, files[name], None if whole else manifest.get("samples", {}))

    return all(in_parallel(is_own, files, 4 if folder.is_local else 16))


READ_BYTES = 16 << 20


class Damaged(TokenmillError):
    """A file is not the one that was published."""

    def __init__(self, build: BuildFiles, name: str) -> None:
        self.problem = f"{name} is damaged: its SHA-256 is not the manifest's."
        super().__init__(f"{build.url}: {self.problem} In a copy, copy that file again. {how_to_rebuild(build)}")


def how_to_rebuild(build: BuildFiles) -> str:
    return f"Rebuild with: tokenmill build {shlex.quote(redact(f'{build.url}/{MANIFEST}'))}"


def _checked(build: BuildFiles, name: str, sha256: str) -> Iterator[Array]:
    """The file in chunks, with `Damaged` raised in place of the last one."""
    file, digest = build.file(name), hashlib.sha256()
    for start, end in ranges(0, file.size, READ_BYTES):
        chunk = file.read(start, end)
        digest.update(chunk.data)
        if end == file.size and digest.hexdigest() != sha256:
            raise Damaged(build, name)
        yield chunk


def check_file(build: BuildFiles, name: str, on_bytes: Callable[[int], None] = lambda _: None) -> None:
    for chunk in _checked(build, name, build.manifest["files"][name]["sha256"]):
        on_bytes(len(chunk))


def shard_chunks(build: BuildFiles, shard: Shard) -> Iterator[Array]:
    """A shard's tokens. Damage shows only at the last chunk, so read them all before trusting any."""
    dtype = "<u2" if build.manifest["dtype"] == "uint16" else "<u4"
    return (chunk.view(dtype) for chunk in _checked(build, shard["file"], shard["sha256"]))
