"""Open a build's files, each held against the manifest."""

import hashlib
import json
import os
import shlex
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self

import numpy as np

from tokenmill.errors import TokenmillError, redact, suggest
from tokenmill.format.arrays import StoredArray, each_file, ranges
from tokenmill.format.manifest import LATEST, MANIFEST, Split, parse_manifest
from tokenmill.format.output import CHEAP_BYTES
from tokenmill.storage.location import SAMPLE_BYTES, Location, is_url, sample_spans
from tokenmill.storage.pinned import Array, PinnedFile, PinnedFolder, VersionCheck, replaced
from tokenmill.storage.pinned.disk import DiskFolder
from tokenmill.storage.pinned.remote import RemoteFolder

#: As a `spread`, it keeps a sample's ranges out of a remote file's cache.
_SCATTERED = 1 << 62


class OwnFile:
    def __init__(self, file: PinnedFile, sha256: str, *, whole: bool, sample: str | None) -> None:
        self.url, self.size, self.remote = file.url, file.size, file.remote
        self._file, self._sha256, self._whole, self._sample = file, sha256, whole, sample
        self._checked = False

    def label(self) -> str | None:
        return self._file.label()

    def _belongs(self) -> bool:
        if label := self.label():
            return label == self._sha256
        if self._whole:
            return hashlib.sha256(self._file.read(0, self.size).data).hexdigest() == self._sha256
        if self._sample is None:
            return True
        starts, ends = np.array(sample_spans(self.size)).T
        rows = self._file.gather(starts, int(ends[0] - starts[0]), _SCATTERED)
        return hashlib.sha256(rows.tobytes()).hexdigest() == self._sample

    def checked(self) -> PinnedFile:
        if not self._checked and not self._belongs():
            raise TokenmillError(
                f"{self.url} is not the file that its manifest describes: it is damaged, or belongs to another build. "
                "Copy the build again, or rebuild it."
            )
        self._checked = True
        return self._file

    def read(self, start: int, end: int) -> Array:
        return self.checked().read(start, end)

    def view(self, start: int, end: int) -> Array:
        return self.checked().view(start, end)

    def gather(self, starts: Array, length: int, spread: int) -> Array:
        return self.checked().gather(starts, length, spread)


#: Further shards are checked when they are first read, so that thousands of them open as fast as a few.
CHECKED_ON_OPENING = 16
_SPLIT_ALIASES = {"val": "validation", "validation": "val"}


def find_manifest(path: str | os.PathLike[str], sharers: int = 1) -> tuple[PinnedFolder, bytes | None]:
    """Find the folder that `path` means, through latest.json if need be, and its manifest if it has one.

    `sharers` counts the builds that are read together, and so share the limit on open files.
    """
    url = resolve(path)
    parent, _, name = url.rpartition("/")
    folder = open_folder(parent or "/" if name in (MANIFEST, LATEST) else url, sharers)
    if name != LATEST and (manifest := folder.read(MANIFEST)) is not None:
        return folder, manifest
    if name == MANIFEST or (latest := folder.read(LATEST)) is None:
        return folder, None
    try:
        newest = open_folder(folder.url + "/" + json.loads(latest)["path"], sharers)
    except (ValueError, KeyError, TypeError):
        raise TokenmillError(f"{folder.url}/{LATEST} is damaged. Give the folder of one build.") from None
    if (manifest := newest.read(MANIFEST)) is None:
        raise TokenmillError(f"{folder.url}/{LATEST} names {newest.url}, which holds no build.")
    return newest, manifest


def no_build(url: str) -> TokenmillError:
    return TokenmillError(f"there is no build at {url}: no {MANIFEST}. Make one with `tokenmill build`.")


def open_build(path: str | os.PathLike[str], *, own_files_only: bool = True) -> "BuildFiles":
    """Open a build by its folder, its manifest.json, or the folder that holds latest.json.

    A caller that hashes all that it reads turns `own_files_only` off, and names any damage itself.
    """
    folder, manifest = find_manifest(path)
    if manifest is None:
        raise no_build(folder.url)
    return BuildFiles(folder, manifest, own_files_only=own_files_only)


def split_name(split: str, known: Sequence[str], url: str) -> str:
    """Return the name under which `split` is stored: val and validation are one split."""
    for name in (split, _SPLIT_ALIASES.get(split, split)):
        if name in known:
            return name
    raise TokenmillError(f'{url} has no split "{split}". {suggest(str(split), known)}')


def pin_sized(folder: PinnedFolder, sizes: dict[str, int], manifest: bytes, sampled: bool = True) -> list[PinnedFile]:
    """Pin files that `manifest` describes, and check their sizes."""
    pinned = folder.pin(list(sizes), VersionCheck(MANIFEST, manifest), sampled)
    # A publish changes the manifest before any other file, so if it still stands, none has touched these.
    if (now := folder.read(MANIFEST)) != manifest:
        if now is not None and b'"publishing"' in now:
            parse_manifest(now, folder.url)
        raise replaced(folder.url)
    files = []
    for (name, size), file in zip(sizes.items(), pinned, strict=True):
        if file is None or file.size != size:
            found = "is missing" if file is None else f"has {file.size:,} bytes"
            raise TokenmillError(
                f"{folder.url}/{name} {found}, and the manifest says {size:,} bytes. "
                "Copy the build again, or rebuild it."
            )
        files.append(file)
    return files


class BuildFiles:
    """The files of one build. After a new publish, a read gives this build's bytes or an error."""

    def __init__(
        self, folder: PinnedFolder, manifest: bytes, *, tokens_only: bool = False, own_files_only: bool = True
    ) -> None:
        self.url = folder.url
        self.manifest = parse_manifest(manifest, folder.url, tokens_only=tokens_only)
        self.folder = folder
        self._manifest_bytes, self._own_files_only = manifest, own_files_only
        self._pinned: dict[str, PinnedFile] = {}

    def _pin(self, sizes: dict[str, int]) -> list[PinnedFile]:
        if new := {name: size for name, size in sizes.items() if name not in self._pinned}:
            files = pin_sized(self.folder, new, self._manifest_bytes, "samples" in self.manifest)
            pinned = dict(zip(new, files, strict=True))
            self._pinned.update(self._own(pinned) if self._own_files_only else pinned)
        return [self._pinned[name] for name in sizes]

    def _own(self, pinned: dict[str, PinnedFile]) -> dict[str, OwnFile]:
        """Wrap the files in checks that they are this build's.

        A manifest with no samples is held to their labels alone.
        """
        samples, cheap = self.manifest.get("samples"), sum(file.size for file in pinned.values()) <= CHEAP_BYTES
        own = {}
        for name, file in pinned.items():
            whole = samples is not None and (cheap or file.size <= SAMPLE_BYTES)
            sha256 = self.manifest["files"][name]["sha256"] if name in self.manifest["files"] else ""
            own[name] = OwnFile(file, sha256, whole=whole, sample=(samples or {}).get(sha256))
        files = list(own.values())
        each_file(OwnFile.checked, files[:CHECKED_ON_OPENING], files)
        return own

    def file(self, name: str) -> PinnedFile:
        if name not in self.manifest["files"]:
            raise TokenmillError(f"{self.url}: the manifest lists no file {name}.")
        return self._pin({name: self.manifest["files"][name]["bytes"]})[0]

    def split(self, split: str) -> Split:
        return self.manifest["splits"][self.split_name(split)]

    def split_name(self, split: str) -> str:
        return split_name(split, list(self.manifest["splits"]), self.url)

    def read(self, name: str) -> bytes:
        """Read a whole file."""
        if name == MANIFEST:
            return self._manifest_bytes
        file = self.file(name)
        return file.read(0, file.size).tobytes()

    def array(self, name: str, dtype: Any) -> StoredArray:
        return StoredArray([self.file(name)], dtype)

    def tokens(self, split: str) -> StoredArray:
        """Open a split's tokens, across its shards."""
        record, dtype = self.split(split), self.manifest["dtype"]
        width = 2 if dtype == "uint16" else 4
        sizes = {shard["file"]: shard["tokens"] * width for shard in record["shards"]}
        return StoredArray(self._pin(sizes), dtype)

    def close(self) -> None:
        self.folder.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


READ_BYTES = 16 << 20


class DamagedFile(TokenmillError):
    """A file is not the one that was published."""

    def __init__(self, build: BuildFiles, name: str) -> None:
        self.problem = f"{name} is damaged: its SHA-256 is not the manifest's."
        super().__init__(f"{build.url}: {self.problem} In a copy, copy that file again. {how_to_rebuild(build)}")


def how_to_rebuild(build: BuildFiles) -> str:
    return f"Rebuild with: tokenmill build {shlex.quote(redact(f'{build.url}/{MANIFEST}'))}"


def checked_chunks(build: BuildFiles, name: str, sha256: str) -> Iterator[Array]:
    """Yield the file in chunks, with `DamagedFile` raised in place of the last one."""
    file, digest = build.file(name), hashlib.sha256()
    for start, end in ranges(0, file.size, READ_BYTES):
        chunk = file.read(start, end)
        digest.update(chunk.data)
        if end == file.size and digest.hexdigest() != sha256:
            raise DamagedFile(build, name)
        yield chunk


def check_file(build: BuildFiles, name: str, on_bytes: Callable[[int], None] = lambda _: None) -> None:
    for chunk in checked_chunks(build, name, build.manifest["files"][name]["sha256"]):
        on_bytes(len(chunk))


def resolve(path: str | os.PathLike[str]) -> str:
    """Return a URL as given, or an absolute path, so that a later change of directory does no harm."""
    if not isinstance(path, str | os.PathLike):
        raise TokenmillError(f"expected the path or URL of a build, and got {type(path).__name__}.")
    return Location.of(path).url


def open_folder(url: str, sharers: int = 1) -> PinnedFolder:
    return RemoteFolder(url) if is_url(url) else DiskFolder(url, sharers)
