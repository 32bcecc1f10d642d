"""Text and code: one document a file, or cut at a separator. Line ends are read as `\\n`."""

import io
from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from tokenmill.inputs.files import open_stream
from tokenmill.inputs.units import LARGE_TEXT_BYTES, InputFile
from tokenmill.sources.pages import MAX_PAGE_BYTES, page_text
from tokenmill.sources.reading import Reading
from tokenmill.sources.rows import (
    BATCH_BYTES,
    IS_HTML,
    MAX_DOCUMENT_BYTES,
    TOO_LARGE,
    UNCUT,
    ColumnError,
    Rows,
    batched,
    undecodable,
)
from tokenmill.tokenizer.utf8 import binary_array


def _pieces(text: io.TextIOWrapper, separator: str | None) -> Iterator[tuple[str, bool]]:
    """Yield each piece, and whether it is a large file in which the separator never occurs."""
    rest, row = "", 0
    while block := text.read(max(BATCH_BYTES, len(rest))):
        *whole, rest = (rest + block).split(separator) if separator else [rest + block]
        yield from ((piece, False) for piece in whole)
        row += len(whole)
        if len(rest) > MAX_DOCUMENT_BYTES:
            raise OverflowError(f"row {row}: {TOO_LARGE}, or set a separator that occurs in the file")
    if not separator or rest.strip("\n"):
        yield rest, bool(separator) and not row and len(rest) >= LARGE_TEXT_BYTES


def read(file: InputFile, start: int, end: int | None, reading: Reading) -> Iterator[Rows]:
    if reading.is_chat:
        raise ColumnError(f'is plain text, and has no column "{reading.columns[0]}". Set format, as in format: jsonl.')
    if other := reading.score or next((name for name in reading.values if name.strip().lower() != "text"), None):
        raise ColumnError(f'is plain text, and has no column "{other}". Its rows have text, file and folder.')
    if end == 0:
        return
    with open_stream(file) as stream:
        if file.is_page and not reading.as_markup:
            page = page_text(stream.read(MAX_PAGE_BYTES + 1), None if reading.encoding == "utf-8" else reading.encoding)
            values = {name: [page] for name in reading.values}
            yield Rows(np.zeros(1, np.int64), [[page]], values, own={IS_HTML: ["yes"]})
            return
        text = io.TextIOWrapper(stream, reading.codec, errors="surrogateescape")
        for places, pieces in batched((piece, len(piece[0])) for piece in _pieces(text, reading.separator)):
            documents, bad = [], {}
            for index, (piece, _) in enumerate(pieces):
                try:
                    documents.append(piece.encode())
                except UnicodeEncodeError:
                    documents.append(b"")
                    bad[index] = undecodable(reading.encoding)
                if "\0" in piece and 3 * piece.count("\0") > len(piece) > 3:  # UTF-16 is valid UTF-8
                    bad[index] = "it is full of NUL bytes. Leave the file out, or set encoding, such as utf-16-le"
            values = (
                dict.fromkeys(reading.values, binary_array(documents).view(pa.large_string())) if reading.values else {}
            )
            yield Rows(places, [documents], values, bad, {UNCUT: {0: str(reading.separator)}} if pieces[0][1] else {})
