"""Tell whether a file is its manifest's, without reading all of a large one.

On S3 a published file is labelled with its SHA-256, which settles it. Other files, and copies that lost the label,
are judged by their bytes: all of them where that is cheap, and otherwise a sample.
"""

import hashlib
from collections.abc import Iterable, Mapping

from tokenmill.concurrency import check_stop, in_parallel
from tokenmill.format.manifest import MANIFEST, Manifest
from tokenmill.storage.location import SAMPLE_BYTES, Location, modified_at, sample_of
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
    """Tell whether a file is the one that a manifest lists.

    Without `samples`, the answer is certain. With them, a large file that has none gets the benefit of the doubt.
    """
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
