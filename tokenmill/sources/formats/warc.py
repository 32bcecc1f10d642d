"""WARC and WET: a row for each record. Pages and plain texts are documents, and the others are counted."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from tokenmill.inputs.files import open_stream
from tokenmill.inputs.units import InputFile
from tokenmill.sources.pages import MAX_PAGE_BYTES, library, page_text
from tokenmill.sources.reading import Reading
from tokenmill.sources.rows import IS_HTML, URL, Rows, batched, choose_columns

COLUMNS = ("text", "url", "date")
_IS_HTML = {"text/html": "yes", "application/xhtml+xml": "yes", "text/plain": "no"}
_CHECKED_DIGESTS = ("sha1:", "sha256:", "md5:")
_DAMAGED = "its bytes do not match its WARC-Block-Digest. Get the file again"


class _Record(NamedTuple):
    text: str  # of a record that is no document, its URL, to be shown as an example
    url: str
    date: str
    is_html: str = "no"
    dropped: str | None = None
    is_damaged: bool = False


def _block(record: Any, number: int) -> bytes | None:
    """Read a record's bytes, unless there are too many. FastWARC does not notice a file that is cut short."""
    stated = record.content_length
    block = record.reader.read() if stated <= MAX_PAGE_BYTES else None
    found = record.consume() if block is None else len(block)
    if found != stated or not record.headers.get("Content-Length"):
        raise EOFError(f"it stops in the middle of record {number}")
    return block


def _content(record: Any, block: bytes) -> tuple[str, str | None, bytes] | str:
    """Return a record's media type, charset and body, or why it has none."""
    if not record.is_http:
        media_type, _, parameters = record.headers.get("Content-Type", "").partition(";")
        return media_type, parameters.partition("=")[2].strip() or None, block
    try:
        record.parse_http(auto_decode="all")
        if not 200 <= (record.http_headers.status_code or 0) < 206:
            return "http_status"
        return record.http_content_type or "", record.http_charset, record.reader.read(MAX_PAGE_BYTES + 1)
    except OSError:  # the fault is the web server's, since the block is whole
        return "undecodable"


def _record(record: Any, number: int) -> _Record:
    url = record.headers.get("WARC-Target-URI", "").strip("<>")
    bare, block = _Record(url, url, record.headers.get("WARC-Date", "")), _block(record, number)
    kind = record.headers.get("WARC-Type", "").lower()
    if kind not in ("response", "conversion") and not (kind == "resource" and url.startswith("http")):
        return bare._replace(dropped="not_a_page")
    if block is None:
        return bare._replace(dropped="page_limit")
    record.set_bytes_content(block)  # a body that cannot be decoded then leaves the file's own stream unharmed
    if record.headers.get("WARC-Block-Digest", "").startswith(_CHECKED_DIGESTS) and not record.verify_block_digest():
        return bare._replace(is_damaged=True)
    if isinstance(content := _content(record, block), str):
        return bare._replace(dropped=content)
    media_type, charset, body = content
    if not (is_html := _IS_HTML.get(media_type.strip().lower())):
        return bare._replace(dropped="not_text")
    if len(body) > MAX_PAGE_BYTES:
        return bare._replace(dropped="page_limit")
    return bare._replace(text=page_text(body, charset), is_html=is_html)


def read(file: InputFile, start: int, end: int | None, reading: Reading) -> Iterator[Rows]:
    texts, values = choose_columns(reading, COLUMNS, COLUMNS)
    if end == 0:
        return
    with open_stream(file) as stream:
        stored = library("fastwarc.warc").ArchiveIterator(stream, parse_http=False, stream_detect=False)
        records = (_record(record, number) for number, record in enumerate(stored))
        for places, batch in batched((record, len(record.text)) for record in records):
            columns = {name: [getattr(each, name) for each in batch] for name in (*COLUMNS, "is_html")}
            yield Rows(
                places,
                [columns[name] for name in texts],
                {wanted: columns[name] for wanted, name in values.items()},
                bad={index: _DAMAGED for index, each in enumerate(batch) if each.is_damaged},
                own={IS_HTML: columns["is_html"], URL: columns["url"]},
                dropped={index: each.dropped for index, each in enumerate(batch) if each.dropped},
            )
