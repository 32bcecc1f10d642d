"""Turn a web page's bytes into text, and its HTML into its main text. The libraries are in the `clean` extra."""

import re
from importlib import import_module
from threading import Lock
from typing import Any

import numpy as np

from tokenmill.errors import needs_clean

# An extractor's time grows with a page's tags times their depth, and with the square of one tag's attributes.
# Limits on those, unlike a clock, drop the same pages on every machine.
MAX_PAGE_BYTES = 8 << 20
MAX_TAGS = 50_000
MAX_DEPTH = 256
MAX_TAGS_TIMES_DEPTH = 2_000_000
MAX_ATTRIBUTES = 5_000
_CROWDED_TAG = re.compile(rb"""<[a-zA-Z][^\s>]*+\s++(?:(?:"[^"]*+"|'[^']*+'|[^\s>"'])++\s++){%d}""" % MAX_ATTRIBUTES)
#: These libraries' modules import each other, so two threads that both begin can be handed one that is half made.
_IMPORTING = Lock()


def library(name: str) -> Any:
    try:
        with _IMPORTING:
            return import_module(name)
    except ImportError:
        raise needs_clean(
            "reading web pages", name.partition(".")[0], " To keep HTML as it is, set extract: none."
        ) from None


def page_text(body: bytes, charset: str | None) -> str:
    """Decode a page by the charset that came with it. With none, it is UTF-8 or else what it says or seems to be."""
    encodings = library("resiliparse.parse.encoding")
    if told := charset and encodings.map_encoding_to_html5(charset.strip("\"'"), fallback_utf8=False):
        return body.decode(told, "replace").removeprefix("\ufeff")
    return encodings.bytes_to_str(body, "utf-8", "replace", [encodings.detect_encoding(body, from_html_meta=True)])


def _parsed(page: bytes) -> Any:
    """Return a page's tree, or None if the page is past a limit."""
    tags = np.flatnonzero(np.frombuffer(page, np.uint8) == ord("<"))
    long_tags = tags[np.diff(tags, append=len(page)) > 2 * MAX_ATTRIBUTES].tolist()
    if len(page) > MAX_PAGE_BYTES or len(tags) > MAX_TAGS or any(_CROWDED_TAG.match(page, at) for at in long_tags):
        return None
    tree = library("resiliparse.parse.html").HTMLTree.parse(page.decode())
    depth = min(MAX_DEPTH, MAX_TAGS_TIMES_DEPTH // max(len(tags), 1))
    return None if len(tags) > depth and tree.document.query_selector(">".join("*" * (depth + 1))) else tree


def main_text(page: bytes, precise: bool) -> str | None:
    """Return a page's main text, which may be empty, or None if the page is past a limit."""
    if (tree := _parsed(page)) is None:
        return None
    if precise:
        return library("trafilatura").extract(page.decode()) or ""
    extract = library("resiliparse.extract.html2text").extract_plain_text
    return extract(tree, main_content=True, alt_texts=False, list_bullets=False)
