"""What an export reads: runs of whole documents, checked against the manifest on the way."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from tokenmill.audit.terminal import advance
from tokenmill.format.checksums import check_file, shard_chunks
from tokenmill.format.files import BuildFiles
from tokenmill.format.splits import INDEX_BLOCK, Masks, Pieces, SplitReader, ranges
from tokenmill.storage.pinned.folder import Array

UNPACK_TOKENS = 1 << 22


class TokenStream:
    """Hands out chunks of tokens, or of their mask, in runs of any length."""

    def __init__(self, chunks: Iterable[Array]) -> None:
        self._chunks = iter(chunks)
        self._held: Array = np.empty(0)

    def take(self, tokens: int) -> Iterator[Array]:
        while tokens:
            if not len(self._held):
                self._held = next(self._chunks)
            chunk, self._held = self._held[:tokens], self._held[tokens:]
            tokens -= len(chunk)
            yield chunk


@dataclass(frozen=True)
class Portion:
    """A split, or a stage of one. A split's stages share one stream, so read each in full and in order."""

    split: SplitReader
    first_document: int
    documents: int
    tokens: int  # without padding
    stream: TokenStream
    mask: TokenStream | None  # a bool for each token

    def offsets(self) -> Iterator[Array]:
        """Token offsets from the portion's start, in blocks. Each block begins with the last one's end."""
        base = self.split.offset(self.first_document)
        for low, high in ranges(self.first_document, self.first_document + self.documents, INDEX_BLOCK):
            yield self.split.offsets.read(low, high + 1).astype("<i8") - base

    def chunks(self) -> Iterator[Array]:
        return self.stream.take(self.tokens)


def file_name(name: str) -> str:
    """A user's name, made safe as one part of a path and in a glob."""
    return re.sub(r"[^A-Za-z0-9_-]+", "_", name).strip("_-")[:60] or "tokens"


def portions_by_folder(build: BuildFiles, per_stage: bool) -> dict[str, list[Portion]]:
    """The portions that hold documents, by the prefix of their files: "" or a stage's folder and a slash."""
    folders: dict[str, list[Portion]] = {}
    for name, record in build.manifest["splits"].items():
        split = SplitReader(build, name)
        build.tokens(name)  # pins the shards together, and finds a missing one before anything is copied
        stream = TokenStream(_unpacked(split) if split.packed else _stored(split))
        mask = TokenStream(_mask(split, split.masks)) if split.masks else None
        stretches = {"": (0, record["documents"])}
        if per_stage and name == "train":
            digits = max(len(str(len(record["spans"]))), 2)
            stretches = {
                f"{number:0{digits}}-{file_name(span['name'])}/": (span["first_document"], span["documents"])
                for number, span in enumerate(record["spans"], 1)
            }
        for folder, (first, documents) in stretches.items():
            if documents:
                tokens = split.offset(first + documents) - split.offset(first)
                folders.setdefault(folder, []).append(Portion(split, first, documents, tokens, stream, mask))
    return folders


def _stored(split: SplitReader) -> Iterator[Array]:
    for shard in split.record["shards"]:
        for chunk in shard_chunks(split.build, shard):
            advance(chunk.nbytes)
            yield chunk


def _in_document_order(split: SplitReader) -> Iterator[Pieces]:
    for low, high in ranges(0, len(split.pieces), INDEX_BLOCK):
        pieces = split.ordered_pieces(low, high)
        cuts = np.flatnonzero(np.diff(np.cumsum(pieces.length) // UNPACK_TOKENS)) + 1
        yield from (pieces[start:end] for start, end in pairwise([0, *cuts, high - low]))


def _unpacked(split: SplitReader) -> Iterator[Array]:
    """The documents of a packed split, whole and in order."""
    for shard in split.record["shards"]:  # the pieces are not read in the shards' order
        check_file(split.build, shard["file"], advance)
    for chunk in map(split.gather, _in_document_order(split)):
        advance(chunk.nbytes)
        yield chunk


def _mask(split: SplitReader, masks: Masks) -> Iterator[Array]:
    if split.packed:
        return (split.gather(pieces, masks) for pieces in _in_document_order(split))
    return (masks.read(*each) for each in ranges(0, split.record["tokens"], UNPACK_TOKENS))
