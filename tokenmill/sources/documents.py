"""Turn a reader's rows into documents: valid UTF-8 texts, with every other row counted under a reason."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tokenmill.sources.conditions import passes, scores
from tokenmill.sources.rows import EMPTY_COLUMN, MAX_DOCUMENT_BYTES, TOO_LARGE, WHITE_SPACE, Reading, Rows, undecodable
from tokenmill.tokenizer.utf8 import text_buffer

COLUMN_JOINER = b"\n\n"
BAD_ROWS_LISTED = 1000


class BadRow(NamedTuple):
    file: int  # index in the unit
    place: int
    why: str


class RowNote(NamedTuple):
    """Rows that are legal and seldom meant, with the first of them."""

    rows: int
    file: int  # index in the unit
    place: int
    detail: str


@dataclass
class Tally:
    """The rows that gave no document, those that needed a repair, and those that may deserve a warning."""

    dropped: Counter[str] = field(default_factory=Counter)
    bad_rows: list[BadRow] = field(default_factory=list)
    repaired: int = 0
    notes: dict[str, RowNote] = field(default_factory=dict)  # by kind

    def add(self, other: "Tally") -> None:
        self.dropped += other.dropped
        self.bad_rows += other.bad_rows[: BAD_ROWS_LISTED - len(self.bad_rows)]
        self.repaired += other.repaired
        for kind, note in other.notes.items():
            first = self.notes.get(kind)
            self.notes[kind] = first._replace(rows=first.rows + note.rows) if first else note


@dataclass(frozen=True)
class Documents:
    texts: pa.LargeBinaryArray
    files: np.ndarray  # index in the unit
    places: np.ndarray
    scores: np.ndarray  # empty unless the reading asks for them
    tally: Tally

    def __len__(self) -> int:
        return len(self.texts)

    @property
    def offsets(self) -> np.ndarray:
        """In bytes, documents + 1 of them, from 0."""
        return text_buffer(self.texts)[1]

    @property
    def text_bytes(self) -> int:
        return int(self.offsets[-1])

    def split(self, count: int) -> tuple["Documents", "Documents"]:
        first = Documents(self.texts[:count], self.files[:count], self.places[:count], self.scores[:count], self.tally)
        return first, Documents(
            self.texts[count:], self.files[count:], self.places[count:], self.scores[count:], Tally()
        )

    @staticmethod
    def none() -> "Documents":
        return Documents(
            pa.nulls(0, pa.large_binary()),
            np.empty(0, np.uint32),
            np.empty(0, np.int64),
            np.empty(0),
            Tally(),
        )

    @staticmethod
    def joined(batches: Sequence["Documents"]) -> "Documents":
        if len(batches) == 1:
            return batches[0]
        tally = Tally()
        for batch in batches:
            tally.add(batch.tally)
        return Documents(
            pa.concat_arrays([batch.texts for batch in batches]),
            np.concatenate([batch.files for batch in batches]),
            np.concatenate([batch.places for batch in batches]),
            np.concatenate([batch.scores for batch in batches]),
            tally,
        )


def _from_python(values: list[Any], bad: dict[int, str], repaired: set[int]) -> pa.LargeBinaryArray:
    if set(map(type, values)) <= {str, bytes, type(None)}:
        with suppress(UnicodeEncodeError):
            return pa.array(values, pa.large_binary())
    checked = []
    for index, value in enumerate(values):
        if isinstance(value, str):
            # JSON can spell half a surrogate pair, which UTF-8 cannot hold.
            checked.append(value.encode("utf-16", "surrogatepass").decode("utf-16", "replace"))
            if checked[-1] != value:
                repaired.add(index)
        else:
            checked.append("")
            if value is not None:
                bad.setdefault(index, f"its text is not a string: {repr(value)[:40]}. Put it in quotes")
    return pa.array(checked, pa.large_binary())


def _decoded(texts: pa.Array, encoding: str, bad: dict[int, str]) -> pa.LargeBinaryArray:
    """Arrow does not check a file's strings, and a binary column may hold anything."""
    if texts.type not in (pa.binary(), pa.large_binary(), pa.binary_view()):
        encoding = "utf-8"
    texts = texts.cast(pa.large_binary())
    with suppress(pa.ArrowInvalid):
        if encoding == "utf-8":
            texts.cast(pa.large_string())
            return texts
    decoded = []
    for index, value in enumerate(texts.to_pylist()):
        try:
            decoded.append(value and value.decode(encoding))
        except UnicodeDecodeError:
            decoded.append("")
            bad.setdefault(index, undecodable(encoding))
    return pa.array(decoded, pa.large_binary())


def _joined_columns(columns: list[pa.LargeBinaryArray]) -> pa.LargeBinaryArray:
    joined, empty = columns[0], pa.scalar(b"", pa.large_binary()) if len(columns) > 1 else None
    for column in columns[1:]:
        left, right = pc.fill_null(joined, empty), pc.fill_null(column, empty)
        both = pc.and_(pc.not_equal(left, empty), pc.not_equal(right, empty))
        joiner = pc.if_else(both, pa.scalar(COLUMN_JOINER, pa.large_binary()), empty)
        joined = pc.binary_join_element_wise(left, right, joiner)
    return joined


def _sizes(texts: pa.LargeBinaryArray) -> np.ndarray:
    sizes = np.diff(text_buffer(texts)[1])
    if texts.null_count:
        sizes[texts.is_null().to_numpy(zero_copy_only=False)] = 0
    return sizes


def _noted(
    columns: list[pa.LargeBinaryArray], kept: pa.LargeBinaryArray, keep: np.ndarray, reading: Reading
) -> Iterator[tuple[str, Sequence[int] | np.ndarray, str]]:
    """What the documents themselves show: a kind of note, its rows, and the first one's detail."""
    blank = pc.utf8_is_space(kept.view(pa.large_string()))  # it stops at each text's first other character
    if blank.true_count:
        yield WHITE_SPACE, np.flatnonzero(keep)[blank.to_numpy(zero_copy_only=False)], ""
    if len(columns) > 1:
        empty = np.array([_sizes(column) == 0 for column in columns]) & keep
        if len(lacking := np.flatnonzero(empty.any(axis=0))):
            yield EMPTY_COLUMN, lacking, reading.text[empty[:, lacking[0]].argmax()]


def documents_of(rows: Rows, files: np.ndarray, reading: Reading) -> Documents:
    """`files` is the index in the unit of each row's file."""
    bad = dict(rows.bad)
    repaired: set[int] = set()
    columns = [
        _from_python(column, bad, repaired) if isinstance(column, list) else _decoded(column, reading.encoding, bad)
        for column in rows.texts
    ]
    texts = _joined_columns(columns)
    sizes = _sizes(texts)
    wanted = np.ones(len(texts), bool)
    for comparison in reading.where if rows.values else ():
        wanted &= passes(comparison, rows.values[comparison.column], bad)
    bad |= dict.fromkeys(np.flatnonzero(wanted & (sizes > MAX_DOCUMENT_BYTES)).tolist(), TOO_LARGE)

    good = np.ones(len(texts), bool)
    good[list(bad)] = False
    filled = good & (sizes > 0)
    keep = filled & wanted
    counts = Counter(bad_row=len(bad), empty=int(good.sum() - filled.sum()), where=int(filled.sum() - keep.sum()))
    listed = [BadRow(int(files[index]), int(rows.places[index]), bad[index]) for index in sorted(bad)[:BAD_ROWS_LISTED]]
    kept = texts if keep.all() else texts.filter(keep)
    noted = list(_noted(columns, kept, keep, reading))
    for kind, details in rows.noted.items():
        if indices := [index for index in sorted(details) if good[index] and wanted[index]]:
            noted.append((kind, indices, details[indices[0]]))
    notes = {kind: RowNote(len(at), int(files[at[0]]), int(rows.places[at[0]]), detail) for kind, at, detail in noted}
    tally = Tally(+counts, listed, sum(bool(keep[index]) for index in repaired), notes)
    kept_scores = scores(rows.values[reading.score], reading.score)[keep] if reading.score and rows.values else None
    return Documents(
        kept,
        files[keep].astype(np.uint32),
        rows.places[keep],
        np.empty(0) if kept_scores is None else kept_scores,
        tally,
    )
