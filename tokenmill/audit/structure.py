"""Check that a split's indices and tokens fit together, as docs/format.md lays them out."""

from collections.abc import Callable, Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tokenmill.format.arrays import ranges, runs
from tokenmill.format.manifest import MANIFEST, sources_of
from tokenmill.format.provenance import Provenance
from tokenmill.format.splits import INDEX_BLOCK, Pieces, SplitReader, take
from tokenmill.storage.pinned import Array


def _first(wrong: Array) -> int | None:
    return int(wrong.argmax()) if wrong.any() else None


def index_problem(split: SplitReader) -> str | None:
    """Return the first fault in the indices. Each check relies on those before it, so only the first is sought."""
    checks = (_offsets, _provenance, *((_pieces, _piece_order) if split.packed else ()), _spans)
    return next((problem for check in checks for problem in check(split)), None)


def _offsets(split: SplitReader) -> Iterator[str]:
    name, documents = f"{split.name}.offsets.bin", split.record["documents"]
    if len(split.offsets) != documents + 1:
        yield f"{name} has {len(split.offsets):,} offsets for {documents:,} documents."
    tokens = split.record["tokens"] - split.record["padding"]
    if (split.offset(0), split.offset(documents)) != (0, tokens):
        yield f"{name} runs from {split.offset(0)} to {split.offset(documents)}, and not from 0 to {tokens}."
    shortest = 2 + (split.build.manifest["special_ids"]["bos"] is not None)
    for low, high in ranges(0, documents, INDEX_BLOCK):
        offsets = split.offsets.read(low, high + 1)
        wrong = (offsets[1:] > tokens) | (np.diff(offsets.astype(np.int64)) < shortest)
        if (at := _first(wrong)) is not None:
            yield f"{name}: document {low + at} cannot run from {offsets[at]} to {offsets[at + 1]}."


def _provenance(split: SplitReader) -> Iterator[str]:
    rows, documents = len(Provenance(split.build, split.name)), split.record["documents"]
    if rows != documents:
        yield f"{split.name}.docs.parquet has {rows:,} rows for {documents:,} documents."


def _pieces(split: SplitReader) -> Iterator[str]:
    packing = split.build.manifest["packing"]
    assert packing is not None
    name, row = f"{split.name}.pieces.bin", packing["row_tokens"]
    edges = [shard["tokens"] for shard in split.record["shards"]] + [s["end"] for s in split.record["spans"]]
    if any(edge % row for edge in edges):
        yield f"{MANIFEST}: a stage or shard of {split.name} does not end on the edge of a row."
    end = 0
    for low, high in ranges(0, len(split.pieces), INDEX_BLOCK):
        pieces = Pieces.of(split.pieces.read(low, high))
        ends = pieces.position + pieces.length
        before = np.concatenate([[end], ends[:-1]])
        placed = (pieces.position == before) | (pieces.position == -(-before // row) * row)
        inside = (pieces.position % row + pieces.length <= row) & (ends <= split.record["tokens"])
        known = (pieces.document >= 0) & (pieces.document < split.record["documents"]) & (pieces.length > 0)
        if (at := _first(~(placed & inside & known))) is not None:
            yield f"{name}: piece {low + at} is out of place, or belongs to no document."
        lengths = split.lengths(pieces.document)
        if (at := _first((lengths <= row) & (pieces.length != lengths))) is not None:
            yield f"{name}: document {pieces.document[at]} fits in a row, but is not one whole piece."
        if (at := _first(pieces.start + pieces.length > lengths)) is not None:
            yield f"{name}: piece {low + at} runs past the end of its document."
        end = int(ends[-1])


def _piece_order(split: SplitReader) -> Iterator[str]:
    """Check that the pieces, in this order, give every token of every document once."""
    names = f"{split.name}.piece_order.bin and {split.name}.pieces.bin"
    if len(split.piece_order) != len(split.pieces):
        yield f"{names} differ in length."
    covered = 0
    for low, high in ranges(0, len(split.pieces), INDEX_BLOCK):
        if split.piece_order.read(low, high).max() >= len(split.pieces):
            yield f"{names} disagree: the first names a piece that is not there."
        pieces = split.ordered_pieces(low, high)
        starts = take(split.offsets, pieces.document).astype(np.int64) + pieces.start
        if (at := _first(starts != covered + np.cumsum(pieces.length) - pieces.length)) is not None:
            yield f"{names} lose or repeat tokens at document {pieces.document[at]}."
        covered += int(pieces.length.sum())
    if covered != split.offset(split.record["documents"]):
        yield f"{names} leave out the last documents."


def _spans(split: SplitReader) -> Iterator[str]:
    position = document = 0
    for span in split.record["spans"]:
        last = document + span["documents"]
        if (
            (span["start"], span["first_document"]) != (position, document)
            or not document <= last <= split.record["documents"]
            or span["end"] - position - span["padding"] != split.offset(last) - split.offset(document)
            or span["end"] - position - span["padding"] != sum(span["delivered"].values())
        ):
            yield f'{MANIFEST}: "{span["name"]}" in {split.name} does not match {split.name}.offsets.bin.'
        position, document = span["end"], last
    if (position, document) != (split.record["tokens"], split.record["documents"]):
        yield f"{MANIFEST}: the spans of {split.name} do not cover it."


def token_problem(
    split: SplitReader,
    start: int,
    tokens: Array,
    pieces: Pieces,
    lengths: Array,
    may_hold_eos: Callable[[Array], Array] | None,
) -> str | None:
    """Return the first fault in the tokens from position `start`. `lengths` are those of the pieces' documents.

    `may_hold_eos` tells the documents whose text can give the EOS. It is None when any text can.
    """
    manifest = split.build.manifest
    eos, bos = manifest["special_ids"]["eos"], manifest["special_ids"]["bos"]
    if tokens.max() >= manifest["vocab_size"]:
        at = int(np.argmax(tokens >= manifest["vocab_size"]))
        return f"token {start + at} is {tokens[at]}, outside the {manifest['vocab_size']:,} ids."
    firsts = pieces.position - start
    ends = firsts + pieces.length
    is_eos = np.zeros(len(tokens), bool)
    is_eos[ends[pieces.start + pieces.length == lengths] - 1] = True
    gaps = np.concatenate([[0], ends])
    is_eos[runs(gaps, np.append(firsts, len(tokens)) - gaps)] = True
    if bos is not None:
        heads = firsts[pieces.start == 0]
        if (head := _first(tokens[heads] != bos)) is not None:
            return f"token {start + heads[head]} starts a document, and is not the BOS."
        is_eos[heads] = bos == eos
    misplaced = is_eos & (tokens != eos)
    if may_hold_eos and len(inside := np.flatnonzero((tokens == eos) & ~is_eos)):
        misplaced[inside] = ~may_hold_eos(pieces.document[np.searchsorted(ends, inside, "right")])
    if (wrong := _first(misplaced)) is None:
        return None
    if is_eos[wrong]:
        return f"token {start + wrong} ends a document or pads a row, and is not the EOS."
    return f"token {start + wrong} is an EOS inside a document."


def rendered_documents(split: SplitReader) -> Callable[[Array], Array]:
    """Return a test for the documents that may hold special tokens: conversations, and `special_tokens: parse`."""
    sources = sources_of(split.build.manifest, split.name)
    return documents_from(split, [name for name, each in sources.items() if each.get("parsed") or each.get("masked")])


def documents_from(split: SplitReader, names: list[str]) -> Callable[[Array], Array]:
    """Return a test for the documents that come from one of these sources. It keeps a bit for each."""
    if not names:
        return lambda documents: np.zeros(len(documents), bool)
    bits, first = np.zeros(split.record["documents"] // 8 + 1, np.uint8), 0
    for batch in Provenance(split.build, split.name, ["source"]).batches(0, split.record["documents"]):
        found = pc.indices_nonzero(pc.is_in(batch["source"].cast(pa.string()), pa.array(names)))
        numbers = first + found.to_numpy().astype(np.int64)
        np.bitwise_or.at(bits, numbers >> 3, (1 << (numbers & 7)).astype(np.uint8))
        first += len(batch)
    return lambda documents: (bits[documents >> 3] >> (documents & 7) & 1).astype(bool)
