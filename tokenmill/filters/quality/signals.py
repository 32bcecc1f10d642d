"""Measure texts for the quality rules: one set of signals serves all of them.

The rules are those of Gopher (Rae et al. 2021) and FineWeb (Penedo et al. 2024).
"""

from itertools import pairwise

import numpy as np
import pyarrow as pa

from tokenmill.filters.quality.counts import COUNTS, character_kinds, decode
from tokenmill.filters.quality.lines import (
    LONGEST_RUN,
    LONGEST_TOP,
    SLOTS,
    count_lines,
    count_marks,
    count_repeated_blocks,
    count_repeated_runs,
)
from tokenmill.filters.quality.thresholds import SIGNALS
from tokenmill.filters.quality.words import count_words, cut_words
from tokenmill.tokenizer.utf8 import text_buffer

#: A longer text is counted in stretches of at most this many bytes, which bounds the memory.
STRETCH = 1 << 20
_BATCH = 1 << 18


def signals_of(texts: pa.LargeBinaryArray) -> np.ndarray:
    data, offsets = text_buffer(texts)
    data.flags.writeable = False  # or numba would compile for both kinds of array
    signals = np.zeros(len(texts), SIGNALS)
    long = np.flatnonzero(np.diff(offsets) > STRETCH)
    # Each text weighs a little more than its bytes, so that a batch of empty ones is bounded too.
    batches = np.flatnonzero(np.diff((offsets[:-1] + 16 * np.arange(len(texts))) // _BATCH)) + 1
    for first, last in pairwise(np.unique(np.r_[0, batches, long, long + 1, len(texts)])):
        if offsets[first + 1] - offsets[first] > STRETCH:
            counts = _count_long(data[offsets[first] : offsets[last]])
        else:
            counts = _count(data, offsets[first : last + 1])
        for name, value in _ratios(counts).items():
            signals[name][first:last] = value
    return signals


def _count_long(data: np.ndarray) -> dict[str, np.ndarray]:
    stretches, start = [], 0
    while start < len(data):
        end = min(start + STRETCH, len(data))
        if end < len(data):
            half = data[end - STRETCH // 2 : end].tobytes()
            if kept := half.rfind(b"\n") + 1 or half.rfind(b" ") + 1:
                end -= len(half) - kept
            else:
                end -= int(np.argmax(data[end : end - 4 : -1] & 0xC0 != 0x80))
        stretches.append(_count(data, np.array([start, end])))
        start = end
    return {
        name: (np.bitwise_or if name == "stop_words" else np.add).reduce([each[name] for each in stretches])
        for name in stretches[0]
    }


def _count(data: np.ndarray, offsets: np.ndarray) -> dict[str, np.ndarray]:
    texts = len(offsets) - 1
    room, largest = offsets[-1] - offsets[0] + texts, np.diff(offsets).max() + 1
    points, (kinds, held) = np.empty(room, np.uint32), np.empty((2, room), np.uint16)
    hashes, sizes = np.empty((2, room), np.uint64), np.empty((2, room), np.uint32)
    slots, (firsts, places, times) = np.empty(SLOTS * largest, np.uint32), np.empty((3, largest), np.uint32)
    bounds, listed = np.empty(texts + 1, np.int64), np.empty((2, texts + 1), np.int64)
    counts, runs = np.zeros(texts, COUNTS), np.zeros((texts, LONGEST_RUN + 1), np.int64)
    found = {name: counts[name] for name in COUNTS.names or ()} | {"runs": runs}

    decode(data, offsets, character_kinds(), points, kinds, bounds)
    count_marks(points, bounds, counts)
    count_lines(points, kinds, bounds, hashes, sizes, held, listed, counts)
    for row, block in enumerate(("lines", "paragraphs")):
        found[f"listed_{block}"], found[f"repeated_{block}"] = np.diff(listed[row]), np.zeros((texts, 3), np.int64)
        count_repeated_blocks(hashes[row], sizes[row], held, listed[row], slots, firsts, found[f"repeated_{block}"])
    cut_words(points, kinds[: bounds[-1]], sizes[0])
    count_words(points, kinds, bounds, hashes[0], sizes[0], held, counts)
    listed[0, 1:] = np.cumsum(counts["pieces"])
    count_repeated_runs(hashes[0], sizes[0], listed[0], slots, firsts, places, hashes[1], times, runs)
    return found


def _ratios(counts: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    def per(part: np.ndarray, whole: np.ndarray) -> np.ndarray:
        return part / np.maximum(whole, 1)

    chars, pieces, lines, written = (counts[name] for name in ("chars", "pieces", "lines", "written_lines"))
    same_lines, same_paragraphs, runs = (counts[name].T for name in ("repeated_lines", "repeated_paragraphs", "runs"))
    return {
        "words": counts["words"],
        "word_length": per(counts["word_chars"], counts["words"]),
        "hashes": per(counts["hashes"], pieces),
        "ellipses": per(counts["ellipses"], pieces),
        "bullet_lines": per(counts["bullet_lines"], lines),
        "ellipsis_lines": per(counts["ellipsis_lines"], lines),
        "alphabetic_words": per(counts["alphabetic"], pieces),
        "stop_words": np.bitwise_count(counts["stop_words"]),
        "duplicate_paragraphs": per(same_paragraphs[0], counts["listed_paragraphs"]),
        "duplicate_paragraph_chars": per(same_paragraphs[1], chars),
        "duplicate_lines": per(same_lines[0], counts["listed_lines"]),
        "duplicate_line_chars": per(same_lines[1], chars),
        **{f"top_{n}gram": per(runs[n], chars) for n in range(2, LONGEST_TOP + 1)},
        **{f"duplicate_{n}grams": per(runs[n], chars) for n in range(LONGEST_TOP + 1, LONGEST_RUN + 1)},
        "punctuated_lines": per(counts["punctuated_lines"], written),
        "short_lines": per(counts["short_lines"], written),
        "repeated_line_chars": per(same_lines[2], chars - counts["breaks"]),
        "line_breaks": per(counts["breaks"], pieces),
    }
