"""Ready-made ids as documents. The bytes of their tokens, with one BOS and EOS, stand where a text would."""

from contextlib import suppress
from itertools import chain
from typing import Any

import numpy as np
import orjson
import pyarrow as pa

from tokenmill.format.documents import copy_runs
from tokenmill.recipe.model import TokenShape
from tokenmill.sources.arrays import is_list, item_counts, python_values, stored_numbers
from tokenmill.tokenizer.utf8 import as_binary, framed

#: In a source with masks, each token takes 32 bits, and this one says whether it is trained.
TRAINED = np.uint32(1 << 31)


def as_documents(tokens: np.ndarray, offsets: np.ndarray, shape: TokenShape, mask: Any = True) -> pa.LargeBinaryArray:
    """Wrap documents that have their BOS and EOS."""
    if shape.masks:
        return as_binary(tokens.astype(np.uint32) | TRAINED * mask, offsets)
    return as_binary(tokens.astype(shape.dtype, copy=False), offsets)


def out_of_range(tokens: np.ndarray, shape: TokenShape) -> np.ndarray:
    """Return the places of the ids that the tokenizer does not have."""
    if tokens.max(initial=0) < shape.vocab_size and (tokens.dtype.kind == "u" or tokens.min(initial=0) >= 0):
        return np.empty(0, np.int64)
    return np.flatnonzero((tokens < 0) | (tokens >= shape.vocab_size))


def unknown_id(found: int, shape: TokenShape) -> str:
    return f"it has the id {found:,}, and the tokenizer's ids end at {shape.vocab_size - 1:,}"


def with_own_ends(tokens: np.ndarray, offsets: np.ndarray, shape: TokenShape) -> pa.LargeBinaryArray:
    """Give each document exactly the recipe's BOS and EOS, whatever it had of them. Padding with the EOS goes too."""
    tokens, starts, ends = tokens.astype(shape.dtype, copy=False), offsets[:-1].copy(), offsets[1:].copy()
    rows = np.flatnonzero(starts < ends)
    firsts = tokens[starts[rows]]
    starts[rows] += (firsts == shape.eos) | (firsts == shape.bos)
    while len(rows := rows[(starts[rows] < ends[rows]) & (tokens[ends[rows] - 1] == shape.eos)]):
        ends[rows] -= 1
    has_bos = shape.bos is not None
    has_them = (starts == offsets[:-1] + has_bos).all() and (ends == offsets[1:] - 1).all()
    if has_them and (not has_bos or (firsts == shape.bos).all()):
        return as_documents(tokens, offsets, shape)
    edges = np.append(0, np.cumsum(ends - starts))
    whole = framed(copy_runs(tokens, starts, ends - starts), edges, shape.bos, shape.eos)
    return as_documents(whole, edges + np.arange(len(edges)) * (1 + has_bos), shape)


def _listed(cell: Any) -> list[int] | None:
    """Return a cell's ids, or None if it holds something else. A CSV file spells the list out."""
    if isinstance(cell, str | bytes):
        with suppress(ValueError):
            cell = orjson.loads(cell or "[]")
    if cell is None or cell == []:
        return []
    is_sound = isinstance(cell, list) and set(map(type, cell)) == {int} and -1 << 63 <= min(cell) <= max(cell) < 1 << 63
    return cell if is_sound else None


def of_column(column: Any, shape: TokenShape, bad: dict[int, str]) -> pa.LargeBinaryArray:
    """Turn a column of lists of ids into documents, and note the rows that hold anything else."""
    items = column.flatten() if isinstance(column, pa.Array) and is_list(column.type) else None
    if items is not None and pa.types.is_integer(items.type) and not items.null_count:
        tokens, counts = stored_numbers(items), item_counts(column)
    else:
        cells = list(map(_listed, column if isinstance(column, list) else python_values(column)))
        bad |= {row: "its ids are not a list of whole numbers" for row, cell in enumerate(cells) if cell is None} | bad
        tokens = np.fromiter(chain.from_iterable(filter(None, cells)), np.int64)
        counts = np.array([len(cell or ()) for cell in cells], np.int64)
    offsets, wrong = np.append(0, np.cumsum(counts, dtype=np.int64)), out_of_range(tokens, shape)
    rows, firsts = np.unique(np.searchsorted(offsets, wrong, "right") - 1, return_index=True)
    for row, found in zip(rows.tolist(), tokens[wrong[firsts]].tolist(), strict=True):
        bad.setdefault(row, f"{unknown_id(found, shape)}. Set tokenizer to the one that made it")
    return with_own_ends(tokens, offsets, shape)
