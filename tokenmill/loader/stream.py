"""The tokens that a loader serves, with what is known about them."""

import hashlib
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from tokenmill.errors import TokenmillError, suggest
from tokenmill.format.arrays import StoredArray
from tokenmill.format.files import BuildFiles
from tokenmill.format.manifest import PIECE, Span
from tokenmill.storage.pinned.folder import PinnedFolder


@dataclass(frozen=True)
class ServedTokens:
    name: str  # for messages
    tokens: StoredArray
    stretches: list[tuple[int, int]]  # the token ranges that no window may leave
    folder: PinnedFolder | None = None
    split: str | None = None
    build_id: str | None = None
    stages: list[Span] = field(default_factory=list)
    vocab_size: int | None = None
    padding_id: int = 0
    row_tokens: int | None = None
    places: StoredArray | None = None  # the pieces of packed rows, else the offsets

    @cached_property
    def id(self) -> str:
        """The build's id. Raw tokens have none, so theirs is a hash of their lengths and a sample of them."""
        if self.build_id is not None:
            return self.build_id
        width = min(len(self.tokens), 256)
        sample = self.tokens.gather(np.arange(64) * (len(self.tokens) - width) // 63, width)
        described = np.array(self.stretches, "<i8").tobytes() + sample.astype("<u4").tobytes()
        return hashlib.sha256(described).hexdigest()

    def in_memory(self) -> "ServedTokens":
        if self.folder is None:
            return self
        places = None if self.places is None else self.places.in_memory()
        held = replace(self, tokens=self.tokens.in_memory(), places=places, folder=None)
        self.folder.close()
        return held


def build_stream(build: BuildFiles, split: str, source: str | None, boundaries: bool) -> ServedTokens:
    """One split of a build, or one source's range of it."""
    split, manifest = build.split_name(split), build.manifest
    record, name = manifest["splits"][split], f'split "{split}" of {build.url}'
    stretch = (0, record["tokens"])
    if source is not None:
        if split == "train":
            raise TokenmillError("source= needs the val or test split: in train the sources are interleaved.")
        spans = {span["name"]: (span["start"], span["end"]) for span in record["spans"]}
        if source not in spans:
            raise TokenmillError(f'{name} has no source "{source}". {suggest(str(source), spans)}')
        stretch, name = spans[source], f'source "{source}" in {name}'
    tokens, packing, places = build.tokens(split), manifest["packing"], None
    if packing:
        places = build.array(f"{split}.pieces.bin", PIECE)
    elif boundaries:
        places = build.array(f"{split}.offsets.bin", "<u8")
    return ServedTokens(
        name=name,
        tokens=tokens,
        stretches=[stretch],
        folder=build.folder,
        split=split,
        build_id=manifest["id"],
        stages=record["spans"] if split == "train" else [],
        vocab_size=manifest["vocab_size"],
        padding_id=manifest["special_ids"]["eos"] or 0,
        row_tokens=packing["row_tokens"] if packing else None,
        places=places,
    )
