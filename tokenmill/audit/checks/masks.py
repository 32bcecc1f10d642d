"""Check that a split's mask fits its tokens and its manifest."""

from collections import Counter
from collections.abc import Iterator

import numpy as np

from tokenmill.audit.checks.structure import documents_from
from tokenmill.format.manifest import MANIFEST, sources_of
from tokenmill.format.search import runs
from tokenmill.format.splits import TOKEN_BLOCK, SplitReader, ranges


def mask_problem(split: SplitReader) -> str | None:
    """The first fault, in a split whose indices are sound."""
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
