"""`tokenmill verify`: check every file of a build, and that no two splits share a document."""

import json
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import combinations
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from tokenmill.audit.opening import open_named
from tokenmill.audit.structure import documents_from, index_problem, rendered_documents, token_problem
from tokenmill.audit.terminal import advance, working
from tokenmill.concurrency import in_parallel
from tokenmill.errors import TokenmillError, redact
from tokenmill.format.arrays import ranges, runs
from tokenmill.format.files import BuildFiles, DamagedFile, check_file, how_to_rebuild
from tokenmill.format.manifest import MANIFEST, sources_of
from tokenmill.format.splits import TOKEN_BLOCK, Pieces, SplitReader, shard_chunks
from tokenmill.format.text import one_line, plural, size
from tokenmill.storage.location import Location
from tokenmill.storage.pinned import Array


def is_reserved(tokenizer_json: bytes, token_id: int) -> bool:
    """Tell whether no text can encode to this id. A recipe's EOS may be an ordinary token, like a line feed."""
    settings = json.loads(tokenizer_json)
    model = settings["model"]
    return token_id != model.get("unk_id") and any(
        token["id"] == token_id and token["content"] != model.get("unk_token")
        for token in settings.get("added_tokens") or []
    )


def is_lossless(tokenizer_json: bytes) -> bool:
    """Tell whether different texts are sure to get different tokens. What is not recognised counts as lossy."""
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
    """Hash each piece as a sum over its tokens and their positions, so that a document's hash is its pieces' sum."""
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


def mask_problem(split: SplitReader) -> str | None:
    """Return the first fault in the masks of a split whose indices are sound."""
    return next((problem for check in (_size, _bits, _totals) for problem in check(split)), None)


def _size(split: SplitReader) -> Iterator[str]:
    name, tokens = f"{split.name}.mask.bin", split.record["tokens"]
    stored = split.build.array(name, np.uint8)
    if len(stored) != -(-tokens // 8):
        yield f"{name} has {len(stored):,} bytes, which is not a bit for each of {tokens:,} tokens."
    if tokens % 8 and stored.read(len(stored) - 1, len(stored))[0] >> tokens % 8:
        yield f"{name} trains a token past the end of {split.name}."


def _bits(split: SplitReader) -> Iterator[str]:
    assert split.masks
    name, sources = f"{split.name}.mask.bin", sources_of(split.build.manifest, split.name)
    is_plain = documents_from(split, [source for source, record in sources.items() if not record.get("masked")])
    for span in split.record["spans"]:
        trained = 0
        for start, end in ranges(span["start"], span["end"], TOKEN_BLOCK):
            mask, pieces = split.masks.read(start, end), split.pieces_at(start, end)
            before = np.concatenate([[0], np.cumsum(mask)])
            firsts = pieces.position - start
            counts = before[firsts + pieces.length] - before[firsts]
            if counts.sum() != before[-1]:
                padding = np.setdiff1d(np.flatnonzero(mask), runs(firsts, pieces.length))
                yield f"{name}: token {start + padding[0]} pads a row, and is trained."
            if (partial := is_plain(pieces.document) & (counts != pieces.length)).any():
                yield f"{name}: document {pieces.document[partial][0]} is plain text, and is not trained whole."
            trained += int(before[-1])
        if trained != (said := sum(span.get("trained", {}).values())):
            yield f'{name} trains {trained:,} tokens of "{span["name"]}", and {MANIFEST} says {said:,}.'


def _totals(split: SplitReader) -> Iterator[str]:
    by_span = sum((Counter(span.get("trained", {})) for span in split.record["spans"]), Counter[str]())
    sources = sources_of(split.build.manifest, split.name)
    by_source = Counter({name: source.get("trained", {}).get(split.name, 0) for name, source in sources.items()})
    if by_span != by_source or by_span.total() != split.record["trained"]:
        yield f"{MANIFEST}: the trained tokens of {split.name} do not add up."


#: Tokens checked at a time: few enough for the hash's 64-bit columns to stay in the processor's cache.
CHECK_TOKENS = 1 << 18


@dataclass(frozen=True)
class VerifiedBuild:
    summary: str
    warnings: list[str]


def verify(path: str) -> VerifiedBuild:
    """Check a build, and raise TokenmillError with every problem found."""
    with (
        open_named(path, own_files_only=False) as build,
        TemporaryDirectory(prefix="tokenmill-verify-") as scratch,
        working("verifying", stored := sum(file["bytes"] for file in build.manifest["files"].values())),
    ):
        manifest = build.manifest
        shards = {shard["file"] for split in manifest["splits"].values() for shard in split["shards"]}
        faults = in_parallel(lambda name: _file_problem(build, name, name not in shards), manifest["files"], 4)
        problems = {name: fault for name, fault in zip(manifest["files"], faults, strict=True) if fault}

        filled = {name: split["documents"] for name, split in manifest["splits"].items() if split["documents"]}
        buckets = 1 + sum(filled.values()) // BUCKET_DOCUMENTS
        compared = filled if len(filled) > 1 else {}
        hashes = {name: DocumentHashes(Path(scratch), name, buckets) for name in compared}
        eos = manifest["special_ids"]["eos"] or 0
        reserved = "tokenizer.json" not in problems and is_reserved(build.read("tokenizer.json"), eos)
        for name in manifest["splits"]:
            problems.update(_split_problems(build, name, set(problems), hashes.get(name), reserved))

        found = list(problems.values())
        shared = [] if found else list(_shared_documents(build, list(hashes.values())))
        if shared and is_lossless(build.read("tokenizer.json")):
            found = shared
        if found:
            again = f". If it is a copy, copy {'that file' if len(found) == 1 else 'those files'} again"
            heading = f"{build.url} has {plural(len(found), 'problem')}{again if problems else ''}:"
            lines = [heading, *(f"- {problem}" for problem in found), how_to_rebuild(build)]
            raise TokenmillError("\n".join(map(one_line, lines)))

    trained = [split["trained"] for split in manifest["splits"].values() if "trained" in split]
    masks = f", masks with {plural(sum(trained), 'trained token')}" if trained else ""
    return VerifiedBuild(
        f"{redact(build.url)} is intact: {plural(len(manifest['files']), 'file')}, {size(stored)}, "
        f"{plural(sum(filled.values()), 'document')}{masks}.",
        [f"{fact} This tokenizer can give different texts the same tokens." for fact in shared],
    )


def _file_problem(build: BuildFiles, name: str, read: bool) -> str | None:
    try:
        actual, expected = (Location(build.url) / name).size(), build.manifest["files"][name]["bytes"]
    except OSError as error:
        return f"{name} cannot be read: {error}."
    if actual is None:
        return f"{name} is missing."
    if actual != expected:
        return f"{name} is damaged: it has {actual:,} bytes, and the manifest says {expected:,}."
    try:
        if read:
            check_file(build, name, advance)
    except DamagedFile as damage:
        return damage.problem
    return None


def _split_problems(
    build: BuildFiles, name: str, damaged: set[str], hashes: DocumentHashes | None, eos_reserved: bool
) -> Iterator[tuple[str, str]]:
    """Yield problems by file. Every shard gets its checksum; its tokens are judged only against sound indices."""
    split = None
    if damaged.isdisjoint(f"{name}.{x}" for x in ("offsets.bin", "docs.parquet", "pieces.bin", "piece_order.bin")):
        split = SplitReader(build, name)
        if problem := index_problem(split):
            split = None
            yield name, problem
        elif "trained" in split.record and (mask := f"{name}.mask.bin") not in damaged:
            yield from [(mask, problem)] if (problem := mask_problem(split)) else ()
    if damaged.isdisjoint(shard["file"] for shard in build.split(name)["shards"]):
        build.tokens(name)  # pins the shards with one listing, and not with requests for each
    end, may_hold_eos = 0, rendered_documents(split) if split and eos_reserved else None
    for shard in build.split(name)["shards"]:
        position, end, problem = end, end + shard["tokens"], None
        try:
            for chunk in shard_chunks(build, shard) if shard["file"] not in damaged else ():
                if split and not problem:
                    problem = _tokens_problem(split, position, chunk, hashes, may_hold_eos)
                position += len(chunk)
                advance(chunk.nbytes)
        except DamagedFile as damage:
            yield shard["file"], damage.problem
        else:
            if problem:
                yield shard["file"], f"{shard['file']}: {problem}"


def _tokens_problem(
    split: SplitReader,
    position: int,
    chunk: Array,
    hashes: DocumentHashes | None,
    may_hold_eos: Callable[[Array], Array] | None,
) -> str | None:
    for low, high in ranges(0, len(chunk), CHECK_TOKENS):
        start, tokens = position + low, chunk[low:high]
        pieces = split.pieces_at(start, position + high)
        lengths = split.lengths(pieces.document)
        if problem := token_problem(split, start, tokens, pieces, lengths, may_hold_eos):
            return problem
        if hashes:
            unpadded = tokens[runs(pieces.position - start, pieces.length)] if split.packed else tokens
            hashes.add(unpadded, pieces, lengths)
    return None


def _shared_documents(build: BuildFiles, hashes: list[DocumentHashes]) -> Iterator[str]:
    for one, other, documents, (here, there) in overlaps(hashes):
        # Two equal 64-bit hashes are not proof among billions of documents.
        (left,) = SplitReader(build, one).documents([here])
        (right,) = SplitReader(build, other).documents([there])
        if np.array_equal(left, right):
            yield (
                f"{one} and {other} overlap in {plural(documents, 'document')}: "
                f"document {here} of {one} has the same tokens as document {there} of {other}."
            )
