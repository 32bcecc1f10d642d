"""The tokens that a loader serves, with what is known about them."""

import hashlib
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from tokenmill.errors import TokenmillError, suggest
from tokenmill.format.arrays import StoredArray, runs
from tokenmill.format.files import BuildFiles
from tokenmill.format.manifest import PIECE, Span
from tokenmill.format.splits import DocumentSources, Masks, SplitReader, masks_of, take
from tokenmill.loader.ranges import merged
from tokenmill.storage.pinned import Array, PinnedFolder


@dataclass(frozen=True)
class StreamRequest:
    """What a loader asks of a build."""

    split: str
    source: str | None
    dtype: str | None
    boundaries: bool
    sources: bool
    mask_documents: Array = field(default_factory=merged)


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
    masks: Masks | None = None
    masked_documents: Array = field(default_factory=merged)  # the token ranges of those that the program named
    sources: list[str] = field(default_factory=list)
    document_sources: DocumentSources | None = None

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
        parts = {name: getattr(self, name) for name in ("tokens", "places", "masks", "document_sources")}
        held = replace(self, folder=None, **{n: part.in_memory() for n, part in parts.items() if part is not None})
        self.folder.close()
        return held


def build_stream(build: BuildFiles, request: StreamRequest) -> ServedTokens:
    """Open one split of a build, or one source's range of it."""
    split, source, manifest = build.split_name(request.split), request.source, build.manifest
    if request.dtype not in (None, manifest["dtype"]):
        raise TokenmillError(f"{build.url} holds {manifest['dtype']}, not {request.dtype}. Leave dtype out.")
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
    elif request.boundaries or request.sources:
        places = build.array(f"{split}.offsets.bin", "<u8")
    held_out = [] if split == "train" else [span["name"] for span in record["spans"]]  # perhaps another build's
    named = manifest.get("sources")  # not checked on opening, since no token depends on it
    sources = list(dict.fromkeys([*(named if isinstance(named, dict) else ()), *held_out]))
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
        masks=masks_of(build, split),
        masked_documents=_token_ranges(build, split, request.mask_documents),
        sources=sources,
        document_sources=DocumentSources(build, split, sources) if request.sources else None,
    )


def _token_ranges(build: BuildFiles, split: str, documents: Array) -> Array:
    """Return where the tokens of these ranges of documents lie."""
    if not len(documents):
        return documents
    reader = SplitReader(build, split)
    if (last := documents[-1, 1] - 1) >= (count := reader.record["documents"]):
        raise TokenmillError(
            f'mask_documents holds {last}, and split "{split}" of {build.url} has {count:,} documents, counted from 0. '
            "Each build numbers its own: take the numbers from `tokenmill trace`."
        )
    if not reader.packed:
        return merged(take(reader.offsets, documents.reshape(-1)))
    pieces = reader.pieces_of(runs(documents[:, 0], documents[:, 1] - documents[:, 0]).tolist())
    return merged(np.column_stack([pieces.position, pieces.position + pieces.length]))
