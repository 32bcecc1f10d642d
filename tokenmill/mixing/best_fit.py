"""Pack documents into rows of a fixed size, cutting only those that are longer than a row."""

from bisect import bisect_left, insort
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from tokenmill.format.manifest import PIECE
from tokenmill.tables.records import COPY, PADDING, ends, joined, reaching, token_count

#: Documents are packed a window at a time, so that none moves far from its place in the curriculum.
WINDOW_ROWS = 8192
WINDOW_DOCUMENTS = 1 << 19


class Packed(NamedTuple):
    pieces: np.ndarray  # by position; positions and documents count from the window's start
    piece_order: np.ndarray
    copies: np.ndarray  # the pieces and the padding


def windows(tables: Iterable[np.ndarray], row_tokens: int) -> Iterator[np.ndarray]:
    """Cut the documents into windows that are packed one by one.

    A short last window would pack badly, so it joins the one before.
    """
    size = WINDOW_ROWS * row_tokens
    held: list[np.ndarray] = []
    tokens = documents = 0
    for table in tables:
        held.append(table)
        tokens, documents = tokens + token_count(table), documents + len(table)
        while documents > 1 and (tokens >= 2 * size or (documents >= 2 * WINDOW_DOCUMENTS and tokens >= size // 16)):
            rest = joined(held)
            count = reaching(rest["length"], min(size, tokens // 2))
            yield rest[:count]
            held, tokens, documents = [rest[count:]], token_count(rest[count:]), documents - count
    if documents:
        yield joined(held)


def _best_fit_decreasing(lengths: np.ndarray, row_tokens: int) -> tuple[np.ndarray, np.ndarray]:
    """Return each piece's row, and each row's first piece. Equal pieces are placed a row's worth at a time."""
    order = np.argsort(-lengths, kind="stable")
    sizes, counts = np.unique(-lengths, return_counts=True)
    open_rows: dict[int, list[int]] = {}  # by the room left
    rooms: list[int] = []  # the keys of `open_rows`, sorted
    founders: list[int] = []
    rows, runs, placed = [], [], 0
    for size, left in zip((-sizes).tolist(), counts.tolist(), strict=True):
        while left:
            tightest = bisect_left(rooms, size)
            if tightest == len(rooms):
                row, room = len(founders), row_tokens
                founders.append(placed)
            else:
                room = rooms[tightest]
                row = open_rows[room].pop()
                if not open_rows[room]:
                    del open_rows[room], rooms[tightest]
            run = min(left, room // size)
            rows.append(row)
            runs.append(run)
            left, placed, room = left - run, placed + run, room - run * size
            if room not in open_rows:
                insort(rooms, room)
            open_rows.setdefault(room, []).append(row)
    row_of = np.empty(len(lengths), np.int64)
    row_of[order] = np.repeat(rows, runs)
    return row_of, order[founders]


def pack_rows(documents: np.ndarray, row_tokens: int) -> Packed:
    lengths = documents["length"].astype(np.int64)
    counts = -(-lengths // row_tokens)
    owner = np.repeat(np.arange(len(documents)), counts)
    start = (np.arange(len(owner)) - np.repeat(np.cumsum(counts) - counts, counts)) * row_tokens
    length = np.minimum(lengths[owner] - start, row_tokens)

    row_of, founders = _best_fit_decreasing(length, row_tokens)
    # A row stands where its largest piece stood, which keeps the order and the shares on average.
    row_of = np.argsort(np.argsort(founders))[row_of]
    order = np.argsort(row_of, kind="stable")
    padding = row_tokens - np.bincount(row_of, length).astype(np.int64)

    copies = np.zeros(len(order) + len(padding), COPY)
    slots = np.arange(len(order)) + row_of[order]  # each row's pieces, then its padding
    copies["part"] = PADDING
    copies["length"][np.cumsum(np.bincount(row_of) + 1) - 1] = padding
    copies["part"][slots] = documents["part"][owner[order]]
    copies["start"][slots] = documents["start"][owner[order]] + start[order]
    copies["length"][slots] = length[order]

    pieces = np.empty(len(order), PIECE)
    pieces["position"] = ends(copies)[slots] - length[order]
    pieces["document"], pieces["start"], pieces["length"] = owner[order], start[order], length[order]
    piece_order = np.empty(len(order), "<u8")
    piece_order[order] = np.arange(len(order))
    return Packed(pieces, piece_order, copies[copies["length"] > 0])
