"""Where a build goes, and whether the files there now are their manifest's.

On S3 a published file is labelled with its SHA-256, which settles it. Other files, and copies that lost the label,
are judged by their bytes: all of them where that is cheap, and otherwise a sample.
"""

import hashlib
import json
import re
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime

from tokenmill.concurrency import check_stop, in_parallel
from tokenmill.errors import TokenmillError
from tokenmill.format.manifest import (
    CHAT_TEMPLATE,
    FORMAT,
    LATEST,
    MANIFEST,
    MASKED_VERSION,
    SERVED,
    SERVED_SIGNATURES,
    Manifest,
    parse_manifest,
)
from tokenmill.storage.location import SAMPLE_BYTES, Location, modified_at, sample_of
from tokenmill.storage.s3 import size_and_label
from tokenmill.storage.writer import StoredFile

_PLACEHOLDER = re.compile(r"\{(date|id)\}")
BUILD_FILE = re.compile(
    r"(train|val|test)(-\d+\.bin|\.(bin|(offsets|origins|sources|pieces|piece_order|mask|groups)\.bin|docs\.parquet))"
    r"|tokenizer\.json|report\.html|manifest\.json|chat_template\.jinja|served(\.signatures)?\.bin"
)
OPTIONAL_FILES = {
    CHAT_TEMPLATE,
    SERVED,
    SERVED_SIGNATURES,
    *(f"{split}.{kind}.bin" for split in ("train", "val", "test") for kind in ("mask", "groups")),
}


def owned_files(folder: Location) -> set[str]:
    """List the files that a tokenmill build, finished or not, has put in the folder."""
    with suppress(ValueError, KeyError, TypeError):
        manifest = json.loads((folder / MANIFEST).read_if_present() or b"")
        if manifest["format"] == FORMAT and manifest["format_version"] <= MASKED_VERSION:
            return {MANIFEST, *filter(BUILD_FILE.fullmatch, manifest["files"])}
    return set()


@dataclass(frozen=True)
class Output:
    root: Location
    pattern: str  # below the root, with placeholders; empty when the root is the build
    overwrite: bool

    @staticmethod
    def of(typed: str, folder: str, overwrite: bool, smoke: bool) -> "Output":
        if unknown := re.search(r"\{[^}]*\}", _PLACEHOLDER.sub("", typed)):
            raise TokenmillError(f"output has the placeholder {unknown[0]}; there are only {{date}} and {{id}}.")
        steps = typed.rstrip("/").split("/")
        fixed = next((index for index, step in enumerate(steps) if _PLACEHOLDER.search(step)), len(steps))
        root = Location.of("/".join(steps[:fixed]) or ("/" if fixed else "."), folder)
        pattern = "/".join(steps[fixed:])
        if smoke:
            inside = pattern or (not root.is_local and root.url.count("/") == 2)  # a bucket has no neighbour
            root, pattern = root / "smoke" if inside else Location(root.url + "-smoke"), ""
        return Output(root, pattern, overwrite)

    def __str__(self) -> str:
        return str(self.root / self.pattern if self.pattern else self.root)

    def place(self, manifest: Manifest) -> str:
        date = datetime.fromisoformat(manifest["created"]).date().isoformat()
        return self.pattern.replace("{date}", date).replace("{id}", manifest["id"])

    def current(self) -> tuple[Location, Manifest] | None:
        """Return the newest build here, if it is finished and all its files are its own."""
        with suppress(TokenmillError, OSError, ValueError, KeyError):
            place = json.loads((self.root / LATEST).read())["path"] if self.pattern else ""
            folder = self.root / place if place else self.root
            manifest = parse_manifest((folder / MANIFEST).read(), str(folder))
            if place == self.place(manifest) and holds_its_files(folder, manifest):
                return folder, manifest
        return None

    def refuse_foreign_files(self, folder: Location, writing: Collection[str] = ()) -> None:
        """Refuse a folder that holds a build's file names from another writer.

        A file that only some builds have is in the way only of those that are `writing` it.
        """
        spared = OPTIONAL_FILES - set(writing)

        def foreign() -> set[str]:
            return set(filter(BUILD_FILE.fullmatch, folder.children())) - owned_files(folder) - spared

        # Asked twice, since another build may publish between the listing and the manifest.
        if not self.overwrite and foreign() and (names := sorted(foreign())):
            raise TokenmillError(
                f"{folder} holds {', '.join(names[:5])}, which no tokenmill build wrote. "
                "Choose another output, or pass --overwrite to replace them."
            )


#: Files that together hold no more than this are hashed whole.
CHEAP_BYTES = 16 << 20


def take_samples(files: Iterable[tuple[Location, StoredFile]]) -> dict[str, str]:
    """Compute a manifest's `samples`. A file no larger than a sample needs none."""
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
    """Tell whether a folder still holds the manifest's own files.

    A file that is newer than the manifest is read whole, which costs less than building it again.
    """
    entries, files = folder.entries(), manifest["files"]
    if any(name not in entries or entries[name]["size"] != file["bytes"] for name, file in files.items()):
        return False
    cheap, published = sum(file["bytes"] for file in files.values()) <= CHEAP_BYTES, modified_at(entries[MANIFEST])

    def is_own(name: str) -> bool:
        whole = cheap or modified_at(entries[name]) > published
        return belongs(folder / name, files[name], None if whole else manifest.get("samples", {}))

    return all(in_parallel(is_own, files, 4 if folder.is_local else 16))
