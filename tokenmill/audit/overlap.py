"""Find the documents that two splits share."""

import json
from collections.abc import Iterator
from itertools import combinations
from pathlib import Path
from typing import Any

import numpy as np

from tokenmill.format.arrays import runs
from tokenmill.format.splits import Pieces
from tokenmill.storage.pinned.folder import Array


def is_reserved(tokenizer_json: bytes, token_id: int) -> bool:
    """Whether no text can encode to this id. A recipe's EOS may be an ordinary token, like a line feed."""
    settings = json.loads(tokenizer_json)
    model = settings["model"]
    return token_id != model.get("unk_id") and any(
        token["id"] == token_id and token["content"] != model.get("unk_token")
        for token in settings.get("added_tokens") or []
    )


def is_lossless(tokenizer_json: bytes) -> bool:
    """Whether different texts are sure to get different tokens. What is not recognised counts as lossy."""
    settings = json.loads(tokenizer_json)
    model, steps = settings["model"], list(_steps(settings.get("pre_tokenizer"), "pretokenizers"))
    if (
        model.get("type", "BPE" if "merges" in model else None) != "BPE"
        or any(_steps(settings.get("normalizer"), "normalizers"))
        or not all(map(_keeps_text, steps))
        or any(
            not token["special"] and (token["lstrip"] or token["rstrip"])
            for token in settings.get("added_tokens") or []
        )
    ):
        return False
    # BPE drops a byte that its vocabulary lacks, or makes it the unknown token.
    in_utf8 = {*range(0xF5)} - {0xC0, 0xC1}
    if any(step["type"] == "ByteLevel" for step in steps):
        hidden = [*range(0x21), *range(0x7F, 0xA1), 0xAD]
        return all(chr(256 + hidden.index(b) if b in hidden else b) in model["vocab"] for b in in_utf8)
    return bool(model.get("byte_fallback")) and all(f"<0x{b:02X}>" in model["vocab"] for b in in_utf8)


def _steps(step: dict[str, Any] | None, key: str) -> Iterator[dict[str, Any]]:
    if step and step["type"] == "Sequence":
        for inner in step[key]:
            yield from _steps(inner, key)
    elif step:
        yield step


def _keeps_text(step: dict[str, Any]) -> bool:
    if step["type"] == "ByteLevel":
        return not step.get("add_prefix_space")
    return step["type"] in ("Digits", "Split", "Punctuation") and step.get("behavior") != "Removed"


#: Documents whose hashes are in memory at a time.
BUCKET_DOCUMENTS = 1 << 20
_HASHED = np.dtype([("hash", "<u8"), ("document", "<i8")])


def piece_hashes(tokens: Array, pieces: Pieces) -> Array:
    """Sums over (token, place in the document), so that a document's hash is the sum of its pieces'."""
    mixed = runs(pieces.start, pieces.length).view(np.uint64)
    mixed <<= 32
    mixed |= tokens
    for multiplier in (0x9E3779B97F4A7C15, 0xD6E8FEB86659FD93):
        mixed *= np.uint64(multiplier)
        mixed ^= mixed >> 32
    return np.add.reduceat(mixed, np.cumsum(pieces.length) - pieces.length)


class DocumentHashes:
    """The hashes of one split's documents, spread over `buckets` files in `folder`."""

    def __init__(self, folder: Path, split: str, buckets: int) -> None:
        self.split = split
        self._paths = [folder / f"{split}-{bucket}" for bucket in range(buckets)]
        self._finished: list[Array] = []
        # Documents with pieces still to come: their numbers, their sums so far, and the tokens seen.
        self._open: tuple[Array, ...] = (np.empty(0, np.int64), np.empty(0, np.uint64), np.empty(0, np.int64))

    def add(self, tokens: Array, pieces: Pieces, lengths: Array) -> None:
        """Take the tokens of these pieces, whose documents have these lengths."""
        if not len(tokens):
            return
        new = (pieces.document, piece_hashes(tokens, pieces), pieces.length)
        numbers, hashes, counts = (np.concatenate(pair) for pair in zip(self._open, new, strict=True))
        documents, slot = np.unique(numbers, return_inverse=True)
        sums, seen = np.zeros(len(documents), np.uint64), np.zeros(len(documents), np.int64)
        np.add.at(sums, slot, hashes)
        np.add.at(seen, slot, counts)
        slot = slot[-len(lengths) :]
        whole = np.zeros(len(documents), bool)
        whole[slot] = seen[slot] == lengths
        self._open = (documents[~whole], sums[~whole], seen[~whole])
        records = np.empty(whole.sum(), _HASHED)
        records["hash"], records["document"] = sums[whole], documents[whole]
        self._finished.append(records)
        if len(self._finished) >= 1024 or sum(map(len, self._finished)) >= BUCKET_DOCUMENTS:
            self.flush()

    def flush(self) -> None:
        records, self._finished = np.concatenate([np.empty(0, _HASHED), *self._finished]), []
        buckets = (records["hash"] % len(self._paths)).astype(np.int64)
        edges = np.cumsum(np.bincount(buckets, minlength=len(self._paths)))[:-1]
        for path, bucket in zip(self._paths, np.split(records[np.argsort(buckets)], edges), strict=True):
            with path.open("ab") as file:
                file.write(bucket.tobytes())

    def buckets(self) -> Iterator[Array]:
        self.flush()
        return (np.fromfile(path, _HASHED) for path in self._paths)


def overlaps(splits: list[DocumentHashes]) -> Iterator[tuple[str, str, int, tuple[int, int]]]:
    """Yield each pair of splits that share documents: their names, how many, and one by its number in each."""
    for one, other in combinations(splits, 2):
        shared, examples = 0, []
        for left, right in zip(one.buckets(), other.buckets(), strict=True):
            common, here, there = np.intersect1d(left["hash"], right["hash"], return_indices=True)
            shared += len(common)
            if len(common):
                examples.append((int(left["document"][here[0]]), int(right["document"][there[0]])))
        if shared:
            yield one.split, other.split, shared, min(examples)
