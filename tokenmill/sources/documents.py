"""Turn a reader's rows into documents: valid UTF-8 texts, with every other row counted under a reason."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tokenmill.chat.conversation import Conversation, whole_characters
from tokenmill.format.documents import arrow_array
from tokenmill.sources.arrays import present, python_values, true_rows
from tokenmill.sources.chats import OWN_SOURCE, ChatRows, chat_rows, exchanges, is_conversation, listed_exchanges
from tokenmill.sources.ids import of_column
from tokenmill.sources.reading import Reading
from tokenmill.sources.rows import (
    CONVERSATION,
    EMPTY_COLUMN,
    MAX_DOCUMENT_BYTES,
    NO_TEXT,
    ORIGIN,
    REPEATED_HEADER,
    SORT_KEY,
    TOO_LARGE,
    UNREAD_COLUMN,
    Rows,
    undecodable,
)
from tokenmill.sources.scores import scores_of
from tokenmill.sources.where import passes
from tokenmill.tokenizer.utf8 import binary_array, run_hashes, text_buffer

COLUMN_JOINER = b"\n\n"
ITEM_JOINER = "\n\x1f\n"
BAD_ROWS_LISTED = 1000
EXAMPLES_KEPT = 5
EXAMPLE_CHARACTERS = 300


class RowText(NamedTuple):
    """A row that gave no document, with why it is bad, or else with the start of its text."""

    file: int  # index in the unit
    place: int
    text: str


def _file_order(row: RowText) -> tuple[int, int]:
    return row.file, max(row.place, ~row.place)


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
    bad_rows: list[RowText] = field(default_factory=list)
    repaired: int = 0
    notes: dict[str, RowNote] = field(default_factory=dict)  # by kind
    left_out: list[str] = field(default_factory=list)  # an archive's members that were not read
    examples: dict[str, list[RowText]] = field(default_factory=dict)  # by reason, the first few
    dropped_bytes: Counter[str] = field(default_factory=Counter)  # of text, by reason

    def add(self, other: "Tally") -> None:
        self.dropped += other.dropped
        self.dropped_bytes += other.dropped_bytes
        if other.bad_rows:
            self.bad_rows = sorted(self.bad_rows + other.bad_rows, key=_file_order)[:BAD_ROWS_LISTED]
        for reason, rows in other.examples.items():
            self.examples[reason] = sorted(self.examples.get(reason, []) + rows, key=_file_order)[:EXAMPLES_KEPT]
        self.repaired += other.repaired
        self.left_out += other.left_out[: BAD_ROWS_LISTED - len(self.left_out)]
        for kind, note in other.notes.items():
            first = self.notes.get(kind)
            self.notes[kind] = first._replace(rows=first.rows + note.rows) if first else note


def _tally_of(
    texts: pa.LargeBinaryArray,
    files: np.ndarray,
    places: np.ndarray,
    dropped: Mapping[str, np.ndarray],
    bad: Mapping[int, str],
) -> Tally:
    """Count the rows that were dropped. `dropped` has each reason's rows, in order."""
    listed = [RowText(int(files[index]), int(places[index]), bad[index]) for index in sorted(bad)[:BAD_ROWS_LISTED]]
    tally = Tally(+Counter(bad_row=len(bad)), listed)
    for reason, rows in dropped.items():
        if len(rows):
            tally.dropped[reason] += len(rows)
            tally.dropped_bytes += Counter({reason: int(_sizes(texts)[rows].sum())})
            tally.examples[reason] = [
                RowText(int(files[index]), int(places[index]), _start_of(texts[index]))
                for index in rows[:EXAMPLES_KEPT].tolist()
            ]
    return tally


def _by_reason(dropped: Mapping[int, str], bad: Mapping[int, str]) -> dict[str, np.ndarray]:
    reasons: dict[str, list[int]] = {}
    for index in sorted(dropped.keys() - bad.keys()):
        reasons.setdefault(dropped[index], []).append(index)
    return {reason: np.array(indices) for reason, indices in reasons.items()}


def _start_of(text: pa.LargeBinaryScalar) -> str:
    head = memoryview(text.as_buffer() or b"")[: 4 * EXAMPLE_CHARACTERS]
    return str(head, "utf-8", "ignore")[:EXAMPLE_CHARACTERS]


@dataclass(frozen=True)
class Documents:
    texts: pa.LargeBinaryArray  # of a conversation, what it says
    files: np.ndarray  # index in the unit
    places: np.ndarray
    tally: Tally = field(default_factory=Tally)
    members: Mapping[int, str] = field(default_factory=dict)  # in an archive, the names that `files` stand for
    fields: Mapping[str, np.ndarray] = field(default_factory=dict)  # the reading's columns, and those in rows.py

    def __len__(self) -> int:
        return len(self.texts)

    @property
    def offsets(self) -> np.ndarray:
        """The offsets of the texts in bytes, from 0 to the end of the last."""
        return text_buffer(self.texts)[1]

    @property
    def text_bytes(self) -> int:
        return int(self.offsets[-1])

    @property
    def conversations(self) -> list[Conversation]:
        """Plain text has none."""
        return list(self.fields.get(CONVERSATION, ()))

    def origins(self, hashes: bytes | None = None) -> np.ndarray:
        """Return a hash of each text as it was read. `hashes` are those of the texts as they are, if they are known."""
        if (given := self.fields.get(ORIGIN)) is not None and given.all():
            return given.astype(np.uint64)
        own = np.frombuffer(hashes or run_hashes(*text_buffer(self.texts)), "<u8")[::2]
        return own if given is None else np.where(given, given, own).astype(np.uint64)

    def with_field(self, name: str, values: Any) -> "Documents":
        return replace(self, fields={**self.fields, name: _cells(values)})

    def some(self, rows: slice | np.ndarray, tally: Tally) -> "Documents":
        texts = self.texts[rows] if isinstance(rows, slice) else self.texts.filter(arrow_array(rows))
        fields = {name: values[rows] for name, values in self.fields.items()}
        return Documents(texts, self.files[rows], self.places[rows], tally, self.members, fields)

    def split(self, count: int) -> tuple["Documents", "Documents"]:
        return self.some(slice(count), self.tally), self.some(slice(count, None), Tally())

    def column(self, name: str) -> np.ndarray:
        """Return one of `fields`. Where a document's file gives none, its value is None."""
        return self.fields[name] if name in self.fields else np.full(len(self), None)

    def noting(self, kind: str, rows: int, first: int, detail: str = "") -> "Documents":
        tally = Tally(notes={kind: RowNote(rows, int(self.files[first]), int(self.places[first]), detail)})
        tally.add(self.tally)
        return replace(self, tally=tally)

    def without(self, dropped: Mapping[int, str], bad: Mapping[int, str]) -> "Documents":
        """Remove some documents, and tally them.

        By index, `dropped` gives a reason, and `bad` says why the row is bad.
        """
        if not dropped and not bad:
            return self
        tally = _tally_of(self.texts, self.files, self.places, _by_reason(dropped, bad), bad)
        tally.add(self.tally)
        keep = np.ones(len(self), bool)
        keep[[*dropped, *bad]] = False
        return self.some(keep, tally)

    @staticmethod
    def none() -> "Documents":
        return Documents(binary_array([]), np.empty(0, np.uint32), np.empty(0, np.int64))

    @staticmethod
    def joined(batches: Sequence["Documents"]) -> "Documents":
        if len(batches) == 1:
            return batches[0]
        tally = Tally()
        for batch in batches:
            tally.add(batch.tally)
        filled = list(filter(len, batches))
        names = {name for batch in filled for name in batch.fields}
        return Documents(
            pa.concat_arrays([batch.texts for batch in batches]),
            np.concatenate([batch.files for batch in batches]),
            np.concatenate([batch.places for batch in batches]),
            tally,
            {number: name for batch in batches for number, name in batch.members.items()},
            {name: np.concatenate([batch.column(name) for batch in filled]) for name in names},
        )


def _from_python(values: list[Any], bad: dict[int, str], repaired: set[int]) -> pa.LargeBinaryArray:
    kinds = set(map(type, values))
    if kinds <= {bytes}:
        return binary_array(values)
    if kinds <= {str, bytes, type(None)}:
        with suppress(UnicodeEncodeError):
            return binary_array([value.encode() if isinstance(value, str) else value or b"" for value in values])
    checked = []
    for index, value in enumerate(values):
        if isinstance(value, str):
            checked.append(whole_characters(value))
            if checked[-1] != value:
                repaired.add(index)
        else:
            checked.append("")
            if value is not None:
                fix = OWN_SOURCE if is_conversation(value) else "Put it in quotes"
                bad.setdefault(index, f"its text is not a string: {repr(value)[:40]}. {fix}")
    return binary_array([text.encode() for text in checked])


def _decoded(texts: pa.Array, encoding: str, bad: dict[int, str]) -> pa.LargeBinaryArray:
    """Decode texts, and note the bad ones.

    Arrow does not check a file's strings, and a binary column may hold anything.
    """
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
            decoded.append((value or b"").decode(encoding).encode())
        except UnicodeError:
            decoded.append(b"")
            bad.setdefault(index, undecodable(encoding))
    return binary_array(decoded)


def _joined_columns(columns: list[pa.LargeBinaryArray]) -> pa.LargeBinaryArray:
    joined = columns[0]
    for column in columns[1:]:
        empty, between = binary_array([b"", COLUMN_JOINER])
        left, right = pc.coalesce(joined, empty), pc.coalesce(column, empty)
        both = pc.and_(pc.not_equal(left, empty), pc.not_equal(right, empty))
        joiner = pc.if_else(both, between, empty)
        joined = pc.binary_join_element_wise(left, right, joiner)
    return joined


def _sizes(texts: pa.LargeBinaryArray) -> np.ndarray:
    sizes = np.diff(text_buffer(texts)[1])
    if texts.null_count:
        sizes[~present(texts)] = 0
    return sizes


def _are_blank(texts: pa.LargeBinaryArray) -> np.ndarray:
    return true_rows(pc.utf8_is_space(texts.view(pa.large_string())))  # it stops at a text's first other character


def _noted(
    columns: list[pa.LargeBinaryArray], keep: np.ndarray, reading: Reading
) -> Iterator[tuple[str, Sequence[int] | np.ndarray, str]]:
    """Yield the notes that the documents call for: each one's kind, its rows, and the first row's detail."""
    if len(columns) > 1:
        empty = np.array([_sizes(column) == 0 for column in columns]) & keep
        if len(lacking := np.flatnonzero(empty.any(axis=0))):
            names = (reading.prompt[0], reading.columns[-1]) if reading.prompt else reading.columns
            yield EMPTY_COLUMN, lacking, names[empty[:, lacking[0]].argmax()]


def _pieces(cell: Any) -> Iterator[str | bytes]:
    if isinstance(cell, dict | list):
        for inner in cell.values() if isinstance(cell, dict) else cell:
            yield from _pieces(inner)
    elif cell not in (None, ""):
        yield cell if isinstance(cell, str | bytes) else str(cell)


def _items(rows: Rows, reading: Reading) -> list[Any]:
    """Join the columns of each row of an evaluation set, and the texts in their lists, with `ITEM_JOINER`."""
    columns = [each if isinstance(each, list) else python_values(each, reading.encoding) for each in rows.texts]
    pieces = [list(_pieces(list(cells))) for cells in zip(*columns, strict=True)]
    return [
        ITEM_JOINER.join(each.decode(reading.encoding) if isinstance(each, bytes) else each for each in own)
        for own in pieces
    ]


def _wanted(rows: Rows, reading: Reading, chats: ChatRows | None, bad: dict[int, str]) -> np.ndarray:
    wanted = np.ones(len(rows.places), bool)
    for comparison in reading.where if rows.values else ():
        if chats and comparison.column.strip().casefold() in [each.strip().casefold() for each in reading.messages]:
            met = passes(comparison, chats.texts.view(pa.large_string()), bad)
            met[list(chats.faults)] = True  # what such a row says is not known
            wanted &= met
        else:
            wanted &= passes(comparison, rows.values[comparison.column], bad, rows.typed)
    return wanted


def _cells(column: Any) -> np.ndarray:
    """Return a column as Python's values. A short float keeps its shortest spelling, so that 0.7 stays 0.7."""
    if isinstance(column, np.ndarray):
        return column
    if isinstance(column, pa.Array):
        column = python_values(column.cast(pa.string()).cast(pa.float64()) if column.type == pa.float32() else column)
    return np.fromiter(column, object, len(column))


def documents_of(rows: Rows, files: np.ndarray, reading: Reading) -> Documents:
    """Turn rows into documents. `files` is the index in the unit of each row's file."""
    bad, row_notes = dict(rows.bad), rows.noted
    repaired: set[int] = set()
    if chats := chat_rows(rows, reading) if reading.templated else None:
        columns, repaired, row_notes = [chats.texts], chats.repaired, row_notes | {UNREAD_COLUMN: chats.unread}
    elif reading.shape:
        columns = [of_column(rows.texts[0], reading.shape, bad)] if reading.ids else rows.texts
    elif reading.as_items and reading.text:
        columns = [_from_python(_items(rows, reading), bad, repaired)]
    else:
        columns = [
            _from_python(each, bad, repaired) if isinstance(each, list) else _decoded(each, reading.encoding, bad)
            for each in rows.texts
        ]
    if len(reading.prompt) > 1:
        columns = [_joined_columns(columns[:-1]), columns[-1]]
    texts = _joined_columns(columns)
    sizes, wanted = _sizes(texts), _wanted(rows, reading, chats, bad)
    faults = dict.fromkeys(np.flatnonzero(sizes > MAX_DOCUMENT_BYTES).tolist(), TOO_LARGE)
    faults |= chats.faults if chats else listed_exchanges(columns) if reading.prompt else {}
    bad = {index: why for index, why in faults.items() if wanted[index]} | bad

    good, header = np.ones(len(texts), bool), np.zeros(len(texts), bool)
    filled = sizes > 0 if chats or reading.shape else (sizes > 0) & ~_are_blank(texts)
    header[list(row_notes.get(REPEATED_HEADER, ()))] = True
    bad = {index: why for index, why in bad.items() if not header[index]}
    good[[*bad, *rows.dropped]], filled[list(faults)] = False, True
    good &= ~header
    filled &= good
    keep = filled & wanted
    dropped = {
        "empty": np.flatnonzero(good & ~filled),
        "where": np.flatnonzero(filled & ~wanted),
        REPEATED_HEADER: np.flatnonzero(header),
    }
    quoted = binary_array([b""] * len(texts)) if reading.shape and not keep.all() else texts
    tally = _tally_of(quoted, files, rows.places, dropped | _by_reason(rows.dropped, bad), bad)
    noted = list(_noted(columns, keep, reading))
    if len(textless := np.flatnonzero(good & wanted & ~filled)):
        noted.append((NO_TEXT, textless, ""))
    for kind, details in row_notes.items():
        if indices := [index for index in sorted(details) if good[index] and wanted[index]]:
            noted.append((kind, indices, details[indices[0]]))
    notes = {kind: RowNote(len(at), int(files[at[0]]), int(rows.places[at[0]]), detail) for kind, at, detail in noted}
    fields = rows.own | {name: rows.values[name] for name in reading.fields if rows.values}
    if reading.score and rows.values:
        fields[SORT_KEY] = scores_of(rows.values[reading.score], reading.score)
    if chats or (reading.prompt and keep.any()):
        fields[CONVERSATION] = chats.conversations if chats else exchanges(*columns)
    tally = replace(tally, repaired=sum(bool(keep[index]) for index in repaired), notes=notes)
    fields = {name: _cells(column) for name, column in fields.items()}
    whole = Documents(texts, files.astype(np.uint32), rows.places, tally, fields=fields)
    return whole if keep.all() else whole.some(keep, tally)
