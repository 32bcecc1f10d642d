"""`.json` files: an array of objects, perhaps under a key; objects one after another; or JSON Lines.

Python's decoder parses each value. ijson would refuse the NaN that `json.dump` writes.
"""

import io
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import Any

from tokenmill.concurrency import check_stop
from tokenmill.inputs.files import open_stream
from tokenmill.inputs.units import InputFile
from tokenmill.sources.formats import jsonl
from tokenmill.sources.formats.records import TOO_DEEP, Fields, is_too_deep
from tokenmill.sources.reading import Reading
from tokenmill.sources.rows import BATCH_BYTES, TOO_LARGE, ColumnError, Rows, batched, listed

_SPACE = re.compile(r"[ \t\r\n]*")
_ONE_LINE_OBJECT = re.compile(r'\s*\{ ?"[^\n]*(\}[ \t\r]*\n|\Z)')


class _Values:
    """Parses one value at a time from a stream of any length."""

    def __init__(self, text: io.TextIOWrapper) -> None:
        self._text, self._decoder = text, json.JSONDecoder()
        self.buffer, self.at, self.count = text.read(BATCH_BYTES), 0, 0

    def _read_more(self) -> bool:
        held = len(self.buffer) - self.at
        if held > jsonl.MAX_LINE_BYTES:
            raise OverflowError(f"row {self.count}: {TOO_LARGE}")
        more = self._text.read(max(BATCH_BYTES, min(held, jsonl.MAX_LINE_BYTES - held + 1)))
        self.buffer, self.at = self.buffer[self.at :] + more, 0
        return bool(more)

    def peek(self) -> str:
        while True:
            self.at = _SPACE.match(self.buffer, self.at).end()  # type: ignore[union-attr]
            if self.at < len(self.buffer) or not self._read_more():
                return self.buffer[self.at : self.at + 1]

    def skip(self, mark: str) -> bool:
        found = self.peek() == mark
        self.at += found
        return found

    def value(self) -> tuple[Any, int]:
        self.peek()
        while True:
            try:
                value, end = self._decoder.raw_decode(self.buffer, self.at)
            except RecursionError:
                raise OverflowError(f"row {self.count}: {TOO_DEEP}") from None
            except json.JSONDecodeError as error:
                may_go_on = error.msg.startswith("Unterminated") or error.pos > len(self.buffer) - 16
                if may_go_on and self._read_more():
                    continue
                raise ValueError(f"row {self.count} is not valid JSON: {error.msg}") from None
            size = end - self.at
            if end < len(self.buffer) or not self._read_more():  # a number may go on past the buffer
                self.at += size
                return value, size

    def _items(self, closer: str) -> Iterator[None]:
        """Stop at each item inside a bracket, for the caller to read it."""
        if self.skip(closer):
            return
        yield
        while self.skip(","):
            yield
        if not self.skip(closer):
            what = "array" if closer == "]" else "object"
            raise ValueError(f"the {what} stops after row {self.count - 1} with no closing bracket")

    def keys(self) -> Iterator[str]:
        """Stop at each value inside an object, for the caller to read it."""
        for _ in self._items("}"):
            if self.peek() != '"' or not isinstance(key := self.value()[0], str) or not self.skip(":"):
                raise ValueError(f"an object near row {self.count} is not valid JSON")
            yield key

    def pass_over(self, levels: int = 2) -> None:
        """Skip a value of any size, as long as its parts are not huge."""
        check_stop()
        if levels and self.peek() in ("[", "{"):
            for _ in self._items("]") if self.skip("[") else self.keys() if self.skip("{") else ():
                self.pass_over(levels - 1)
        else:
            self.value()

    def _row(self) -> tuple[Any, int]:
        row = self.value()
        self.count += 1
        return row

    def rows(self) -> Iterator[tuple[Any, int]]:
        while self.peek():
            yield from (self._row() for _ in self._items("]")) if self.skip("[") else [self._row()]

    def rows_under(self, field: str) -> Iterator[tuple[Any, int]]:
        """Yield the items of the next object's array under a key, which may be nested as in `a.b`."""
        if not self.skip("{"):
            raise ColumnError(f'has no object to hold "{field}". Change field, or remove it.')
        names: list[str] = []
        found = False
        for key in self.keys():
            names += [key][: 30 - len(names)]
            whole = key.casefold() == field.casefold()
            if not whole and not field.casefold().startswith(key.casefold() + "."):
                self.pass_over()
                continue
            if found:
                raise ColumnError(f'has the key "{key}" twice. Rename one.')
            found = True
            if not whole:
                yield from self.rows_under(field[len(key) + 1 :])
            elif self.skip("["):
                yield from (self._row() for _ in self._items("]"))
            else:
                raise ColumnError(f'has no array under "{key}". Set field to the key of an array of rows.')
        if not found:
            raise ColumnError(f'has no key "{field}". Its keys: {listed(names)}. Set field to one of them.')

    def keys_of_rows(self, levels: int = 2) -> Iterator[str]:
        """Yield the keys of an object that hold an array of objects or texts."""
        for key in self.keys():
            if self.skip("["):
                for number, _ in enumerate(self._items("]")):
                    if not number and self.peek() in ("{", '"'):
                        yield key
                    self.value()
            elif levels and self.skip("{"):
                yield from (f"{key}.{inner}" for inner in self.keys_of_rows(levels - 1))
            else:
                self.pass_over()


def _is_json_lines(file: InputFile, reading: Reading) -> bool:
    with open_stream(file, []) as stream:
        head = io.TextIOWrapper(stream, reading.codec, errors="replace", newline="").read(1 << 16)
    with suppress(ValueError, RecursionError):
        text = head.lstrip()
        if text[json.JSONDecoder().raw_decode(text)[1] :].lstrip(" \t").startswith("{"):
            return False  # one object follows another, perhaps for gigabytes
    return bool(_ONE_LINE_OBJECT.match(head))


def _all_rows(values: _Values, field: str | None) -> Iterator[tuple[Any, int]]:
    while values.peek():
        yield from values.rows_under(field) if field else values.rows()


def _read_values(file: InputFile, end: int | None, reading: Reading) -> Iterator[Rows]:
    with open_stream(file, [] if end == 0 else None) as stream:
        fields, text = None, io.TextIOWrapper(stream, reading.codec, newline="")
        for places, values in batched(_all_rows(_Values(text), reading.field)):
            # An array of bare strings is an array of texts.
            records = [{"text": value} if isinstance(value, str) else value for value in values]
            bad = {index: why for index, record in enumerate(records) if (why := _fault(record))}
            records = [{} if index in bad or record is None else record for index, record in enumerate(records)]
            if fields is None and any(records):
                fields = Fields(records, reading)
            yield (fields.rows(records, places, bad) if fields else Rows(places, [[None] * len(places)], bad=bad))


def likely_field(file: InputFile, reading: Reading) -> str | None:
    """Return the key of the first array of objects in the file's first object, or else of texts."""
    keys = []
    with open_stream(file, []) as stream, suppress(ValueError, OverflowError):
        values = _Values(io.TextIOWrapper(stream, reading.codec, newline=""))
        for key in values.keys_of_rows() if values.skip("{") else ():
            if values.peek() == "{":
                return key
            keys.append(key)
    return next(iter(keys), None)


def read(file: InputFile, start: int, end: int | None, reading: Reading) -> Iterator[Rows]:
    as_lines = not reading.field and _is_json_lines(file, reading)
    batches = jsonl.read(file, start, end, reading) if as_lines else _read_values(file, end, reading)
    try:
        yield from islice(batches, 1)
    except (ColumnError, OverflowError) as error:
        if reading.field or not (key := likely_field(file, reading)):
            raise
        fault = error if isinstance(error, ColumnError) else "is one object, too large to be a row."
        kind = type(error) if isinstance(error, ColumnError) else ColumnError
        raise kind(f'{fault} If its rows are the array under "{key}", set field: {key}.') from None
    yield from batches


def _fault(record: Any) -> str | None:
    if isinstance(record, dict):
        return TOO_DEEP if is_too_deep(record) else None
    return None if record is None else 'it is not a JSON object. Write each row as {"text": "..."}'
