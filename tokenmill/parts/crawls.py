"""The transforms for a crawl: leave out blocked domains, and put each page's main text in the place of its HTML."""

from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import orjson

from tokenmill.concurrency import check_stop
from tokenmill.digest import cache_key, checksum, digest
from tokenmill.inputs.units import Unit
from tokenmill.parts.cache import PartCache
from tokenmill.parts.redact import redacted
from tokenmill.plan.domains import are_blocked
from tokenmill.plan.side_files import SideFile
from tokenmill.sources.documents import Documents
from tokenmill.sources.pages import main_text
from tokenmill.sources.rows import IS_HTML, URL
from tokenmill.tokenizer.utf8 import binary_array


@dataclass(frozen=True)
class DomainBlock:
    lists: tuple[SideFile, ...]
    column: str

    def __call__(self, documents: Documents, unit: Unit) -> Documents:
        urls = documents.column(self.column)
        if not (blocked := np.flatnonzero(are_blocked(urls, self.lists)).tolist()):
            return documents
        texts = documents.texts.to_pylist()
        for index in blocked:
            texts[index] = urls[index].encode(errors="replace")  # to be shown as an example
        return replace(documents, texts=binary_array(texts)).without(dict.fromkeys(blocked, "blocked_domain"), {})


@dataclass(frozen=True)
class Extraction:
    """Extracts pages, and caches their text batch by batch, so that no other change extracts them again."""

    asked: str | None  # with none, only what a file's format calls a page is one
    redact: tuple[str, ...]  # what it hides must not reach the cache
    cache: PartCache = field(compare=False)

    @property
    def libraries(self) -> tuple[str, ...]:
        return ("resiliparse", "trafilatura", "lxml") if self.asked == "precise" else ("resiliparse",)

    @cached_property
    def _key(self) -> str:
        return cache_key(replace(self, asked=self.asked or "fast"))

    def _extracted(self, page: bytes) -> tuple[str | None, bool]:
        """Return a page's main text, or None past a limit, and whether anything in it was redacted."""
        check_stop()
        if not (text := main_text(page, self.asked == "precise")) or not self.redact:
            return text, False
        texts, changed = redacted(binary_array([text.encode()]), self.redact)
        return texts[0].as_py().decode(), bool(changed[0])

    def __call__(self, documents: Documents, unit: Unit) -> Documents:
        kinds = documents.column(IS_HTML)
        if not (pages := np.flatnonzero(kinds != "no" if self.asked else kinds == "yes").tolist()):
            return documents
        texts, key = documents.texts.to_pylist(), digest(self._key, checksum([documents.origins()[pages]]))
        if (stored := self.cache.extracted(key)) is None:
            self.cache.write_extracted(key, stored := orjson.dumps([self._extracted(texts[each]) for each in pages]))
        urls, dropped, hidden = documents.column(URL), {}, []
        for index, (text, is_redacted) in zip(pages, orjson.loads(stored), strict=True):
            if not text or text.isspace():
                dropped[index], text = "page_limit" if text is None else "no_main_text", urls[index] or ""
            texts[index] = text.encode()
            hidden += [index] * is_redacted
        documents = documents.noting("redacted", len(hidden), hidden[0]) if hidden else documents
        return replace(documents, texts=binary_array(texts)).without(dropped, {})
