"""`.json` files: an array of objects, objects one after another, or JSON Lines under another name."""

import io
import json
import re
from collections.abc import Iterator
from typing import Any

from tokenmill.sources.files import open_stream
from tokenmill.sources.formats import jsonl
from tokenmill.sources.formats.records import TOO_DEEP, Fields, is_too_deep
from tokenmill.sources.rows import BATCH_BYTES, TOO_LARGE, Reading, Rows, batched
from tokenmill.sources.units import InputFile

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
                self.at, self.count = self.at + size, self.count + 1
                return value, size

    def __iter__(self) -> Iterator[tuple[Any, int]]:
        while self.peek():
            if not self.skip("["):
                yield self.value()
            elif not self.skip("]"):
                yield self.value()
                while self.skip(","):
                    yield self.value()
                if not self.skip("]"):
                    raise ValueError(f"the array stops after row {self.count - 1} with no closing bracket")


def read(file: InputFile, start: int, end: int | None, reading: Reading) -> Iterator[Rows]:
    with open_stream(file, []) as stream:
        head = io.TextIOWrapper(stream, reading.codec, errors="replace", newline="").read(1 << 16)
    if _ONE_LINE_OBJECT.match(head):
        yield from jsonl.read(file, start, end, reading)
        return
    with open_stream(file, [] if end == 0 else None) as stream:
        fields = None
        for places, values in batched(_Values(io.TextIOWrapper(stream, reading.codec, newline=""))):
            # An array of bare strings is an array of texts.
            records = [{"text": value} if isinstance(value, str) else value for value in values]
            bad = {index: why for index, record in enumerate(records) if (why := _fault(record))}
            records = [{} if index in bad or record is None else record for index, record in enumerate(records)]
            if fields is None and any(records):
                fields = Fields(records, reading)
            yield (fields.rows(records, places, bad) if fields else Rows(places, [[None] * len(places)], bad=bad))


def _fault(record: Any) -> str | None:
    if isinstance(record, dict):
        return TOO_DEEP if is_too_deep(record) else None
    return None if record is None else 'it is not a JSON object. Write each row as {"text": "..."}'
