"""Read a build's files and check them against the manifest's SHA-256 on the way."""

import hashlib
import shlex
from collections.abc import Callable, Iterator

from tokenmill.errors import TokenmillError, redact
from tokenmill.format.files import BuildFiles
from tokenmill.format.manifest import MANIFEST, Shard
from tokenmill.format.splits import ranges
from tokenmill.storage.pinned.folder import Array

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
