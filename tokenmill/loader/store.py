"""TokenStore: a build's documents by index."""

import json
import operator
import os
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np

from tokenmill.errors import TokenmillError
from tokenmill.format.arrays import StoredArray
from tokenmill.format.codec import TextCodec
from tokenmill.format.files import BuildFiles, find_manifest, no_build, pin_sized, split_name
from tokenmill.format.manifest import MANIFEST, PIECE, TOKENSTORE_FIELDS, TOKENSTORE_FORMAT
from tokenmill.format.splits import Masks, masks_of
from tokenmill.loader.opening import unless_recipe
from tokenmill.storage.pinned import Array, PinnedFolder

_TOKENIZER = "tokenizer.json"


@dataclass(frozen=True)
class _Documents:
    count: int
    total: int  # tokens, without padding
    tokens: StoredArray
    offsets: StoredArray
    vocab_size: int
    eos: int
    bos: int | None
    build: BuildFiles | None = None
    pieces: tuple[StoredArray, StoredArray, int] | None = None  # their order by document, and a row's size
    masks: Masks | None = None


def _open_build(folder: PinnedFolder, manifest: bytes, split: str) -> _Documents:
    build = BuildFiles(folder, manifest, tokens_only=True)
    split, record = build.split_name(split), build.split(split)
    special: dict[str, Any] = build.manifest["special_ids"]
    pieces = None
    if packing := build.manifest["packing"]:
        order = build.array(f"{split}.piece_order.bin", "<u8")
        pieces = build.array(f"{split}.pieces.bin", PIECE), order, packing["row_tokens"]
    return _Documents(
        count=record["documents"],
        total=record["tokens"] - record["padding"],
        tokens=build.tokens(split),
        offsets=build.array(f"{split}.offsets.bin", "<u8"),
        vocab_size=build.manifest["vocab_size"],
        eos=special["eos"],
        bos=special.get("bos"),
        build=build,
        pieces=pieces,
        masks=masks_of(build, split),
    )


def _open_tokenstore(folder: PinnedFolder, manifest: bytes, split: str) -> _Documents:
    fields = json.loads(manifest)
    for key, expected in TOKENSTORE_FIELDS.items():
        if fields[key] != expected:
            raise TokenmillError(f'{folder.url}: {MANIFEST} has {key} "{fields[key]}", not "{expected}".')
    split = split_name(split, list(fields["splits"]), folder.url)
    count, total = (operator.index(fields["splits"][split][key]) for key in ("sentences", "stored_tokens"))
    sizes = {f"{split}.tokens.bin": 2 * total, f"{split}.offsets.bin": 8 * (count + 1)}
    tokens, offsets = pin_sized(folder, sizes, manifest)
    return _Documents(
        count=count,
        total=total,
        tokens=StoredArray([tokens], "<u2"),
        offsets=StoredArray([offsets], "<u8"),
        vocab_size=operator.index(fields["vocab_size"]),
        eos=operator.index(fields["special_ids"]["eos"]),
        bos=operator.index(fields["special_ids"]["bos"]),
    )


def _is_tokenstore(manifest: bytes) -> bool:
    try:
        return TOKENSTORE_FORMAT.encode() in manifest and json.loads(manifest)["format"] == TOKENSTORE_FORMAT
    except (ValueError, KeyError, TypeError):
        return False


def _joined(parts: list[Array]) -> Array:
    whole = parts[0] if len(parts) == 1 else np.concatenate(parts)
    whole.flags.writeable = False
    return whole


class TokenStore:
    """The documents of one split, as read-only arrays of ids with their BOS and EOS.

    Opening checks the manifest, the file sizes and the ends of the offsets. Each document is checked as it
    is read: its offsets, its boundary tokens and the range of its ids.
    """

    def __init__(self, build: str | os.PathLike[str], split: str = "train") -> None:
        self._folder, manifest = find_manifest(unless_recipe(build))
        if manifest is None:
            raise no_build(self._folder.url)
        self._name = f'split "{split}" of {self._folder.url}'
        self._closed = False
        opener = _open_tokenstore if _is_tokenstore(manifest) else _open_build
        try:
            self._documents = documents = opener(self._folder, manifest, split)
        except (KeyError, TypeError, AttributeError) as error:
            raise self._damaged(f"{MANIFEST} lacks a field or has a wrong one ({error})") from None
        offsets, count = documents.offsets, documents.count
        if len(offsets) != count + 1:
            raise self._damaged(f"it has {len(offsets):,} offsets for {count:,} documents")
        if (ends := (offsets.read(0, 1)[0], offsets.read(count, count + 1)[0])) != (0, documents.total):
            raise self._damaged(f"its offsets run from {ends[0]} to {ends[1]}, not 0 to {documents.total}")
        if not all(0 <= id < documents.vocab_size for id in (documents.eos, documents.bos or 0)):
            raise self._damaged(f"a special id is outside the vocabulary of {documents.vocab_size}")

    @property
    def vocab_size(self) -> int:
        return self._documents.vocab_size

    @property
    def eos(self) -> int:
        return self._documents.eos

    @property
    def bos(self) -> int | None:
        return self._documents.bos

    def __len__(self) -> int:
        return self._documents.count

    def __iter__(self) -> Iterator[Array]:
        return (self[index] for index in range(len(self)))

    def _places(self, index: int) -> tuple[int, list[tuple[int, int]]]:
        """Return a document's number from 0, and the token ranges that hold it."""
        if self._closed:
            raise TokenmillError(f"the TokenStore of {self._name} is closed.")
        documents, index = self._documents, operator.index(index)
        if not -documents.count <= index < documents.count:
            raise IndexError(f"there is no document {index}: the split has {documents.count:,}")
        index %= documents.count
        start, end = documents.offsets.read(index, index + 2, mapped=True).tolist()
        if not start + 1 + (self.bos is not None) < end <= documents.total:
            raise self._damaged(f"document {index} has the offsets {start} and {end}")
        return index, self._pieces(index, end - start, *documents.pieces) if documents.pieces else [(start, end)]

    def __getitem__(self, index: int) -> Array:
        index, places = self._places(index)
        ids = _joined([self._documents.tokens.read(start, end, mapped=True) for start, end in places])
        if ids[-1] != self.eos:
            raise self._damaged(f"document {index} ends with {ids[-1]}, not the EOS {self.eos}")
        if self.bos is not None and ids[0] != self.bos:
            raise self._damaged(f"document {index} starts with {ids[0]}, not the BOS {self.bos}")
        if (largest := int(ids.max())) >= self.vocab_size:
            raise self._damaged(f"document {index} holds {largest}, outside a vocabulary of {self.vocab_size}")
        return ids

    def mask(self, index: int) -> Array:
        """Return whether each of a document's ids is trained as a target. With no masks in the build, all are."""
        masks, (_, places) = self._documents.masks, self._places(index)
        return _joined([masks.read(start, end) if masks else np.ones(end - start, bool) for start, end in places])

    def _pieces(
        self, index: int, length: int, pieces: StoredArray, order: StoredArray, row_tokens: int
    ) -> list[tuple[int, int]]:
        def piece(rank: int) -> tuple[int, int, int, int]:
            at = int(order.read(rank, rank + 1, mapped=True)[0])
            *before, found = pieces.read(max(at - 1, 0), at + 1, mapped=True).tolist()
            if found[0] % row_tokens and not any(found[0] == start + size for start, _, _, size in before):
                raise self._damaged(f"piece {at} starts neither a row nor where the one before it ends")
            return found

        parts: list[tuple[int, int]] = []
        have = 0
        try:
            # Every document has a piece, so only the extra pieces can push this one's first along.
            ranks = range(index, index + len(order) - len(self) + 1)
            rank = index + bisect_left(ranks, index, key=lambda rank: piece(rank)[1])
            while have < length:
                position, document, start, size = piece(rank + len(parts))
                if (document, start) != (index, have) or position + size > len(self._documents.tokens):
                    break
                parts.append((position, position + size))
                have += size
        except IndexError:
            have = -1
        if have != length:
            raise self._damaged(f"the pieces of document {index} do not add up to its {length} tokens")
        return parts

    def _damaged(self, what: str) -> TokenmillError:
        return TokenmillError(f"{self._name} is damaged: {what}. Copy it again, or rebuild it.")

    @cached_property
    def _codec(self) -> TextCodec:
        build = self._documents.build
        tokenizer = build.read(_TOKENIZER) if build else self._folder.read(_TOKENIZER)
        if tokenizer is None:
            raise TokenmillError(f"{self._folder.url} has no {_TOKENIZER}. Put its tokenizer there.")
        return TextCodec(tokenizer, (self.eos, self.bos))

    def encode(self, text: str) -> list[int]:
        """Return the ids of `text` as the builder would give them, without BOS and EOS."""
        return self._codec.encode(text)

    def decode(self, ids: Sequence[int] | Array) -> str:
        """Return the text of `ids`, without a BOS at the start or an EOS at the end."""
        values = np.asarray(ids, np.int64)
        if len(outside := values[(values < 0) | (values >= self.vocab_size)]):
            raise TokenmillError(f"cannot decode {outside[0]}: ids run from 0 to {self.vocab_size - 1}.")
        if len(values) and values[-1] == self.eos:
            values = values[:-1]
        return self._codec.decode(values[1:] if len(values) and values[0] == self.bos else values)

    def close(self) -> None:
        """Let go of the files. Documents already handed out stay valid."""
        self._closed = True
        self._folder.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
