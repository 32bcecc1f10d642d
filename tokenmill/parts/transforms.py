"""Change documents before they are encoded. Each transform is in the key of the part."""

import re
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, Protocol

import numpy as np
import orjson

from tokenmill.chat.conversation import Conversation
from tokenmill.chat.template import ChatTemplate
from tokenmill.concurrency import check_stop
from tokenmill.digest import cache_key, checksum, digest
from tokenmill.errors import TokenmillError
from tokenmill.inputs.units import Unit
from tokenmill.parts.cache import PartCache
from tokenmill.parts.redact import redacted
from tokenmill.plan.domains import are_blocked
from tokenmill.plan.modules import UserCode
from tokenmill.plan.plan import Plan
from tokenmill.plan.side_files import SideFile
from tokenmill.plan.uses import Uses
from tokenmill.sources.documents import Documents, RowText, Tally
from tokenmill.sources.faults import describe_places
from tokenmill.sources.pages import main_text
from tokenmill.sources.read import read_unit
from tokenmill.sources.reading import Reading
from tokenmill.sources.rows import (
    CONVERSATION,
    IS_HTML,
    MAX_DOCUMENT_BYTES,
    ORIGIN,
    RENDERED,
    TOO_LARGE,
    UNREAD_COLUMN,
    URL,
)
from tokenmill.tokenizer.resolve import Tokenizer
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


_LIKE_AN_ADDRESS = re.compile(r"(?<![\w.+:@-])(?=[\w.+:-]*(@|\d[.:-]\d|\d{6}))[\w.+:@-]+")


class RowFault(Exception):
    """The user's function failed on a document. The arguments are its index in the batch, and what happened."""


@contextmanager
def naming_rows(documents: Documents, unit: Unit) -> Iterator[None]:
    try:
        yield
    except RowFault as fault:
        index, what = fault.args
        place = unit.file(int(documents.files[index]), documents.members), int(documents.places[index])
        raise TokenmillError(f"{describe_places([place])[0]}: {what}.") from None


def call_on_row(code: UserCode, function: Callable[..., Any], index: int, text: str, /, **columns: Any) -> Any:
    check_stop()
    try:
        return function(text, **columns)
    except (Exception, SystemExit) as error:
        raise RowFault(index, f"{code.key}: {code} raised {code.explain(error)}") from None


def _changed(documents: Documents, texts: Any, conversations: list[Conversation]) -> Documents:
    return replace(documents.with_field(CONVERSATION, conversations) if conversations else documents, texts=texts)


@dataclass(frozen=True)
class UserFunction:
    code: UserCode

    def _checked(self, function: Callable[..., Any], documents: Documents, index: int, text: str) -> str | None:
        values = (documents.column(column)[index] for column in self.code.columns)
        result = call_on_row(self.code, function, index, text, **dict(zip(self.code.keywords, values, strict=True)))
        if not isinstance(result, str | None):
            what = f"returned a value of type {type(result).__name__}. Return text, or None to drop the document"
            raise RowFault(index, f"map: {self.code} {what}")
        return result

    def __call__(self, documents: Documents, unit: Unit) -> Documents:
        function, modules = self.code.load()
        with naming_rows(documents, unit), modules.recording():
            return self._mapped(function, documents)

    def _mapped(self, function: Callable[..., Any], documents: Documents) -> Documents:
        texts, conversations = documents.texts.to_pylist(), documents.conversations
        dropped: dict[int, str] = {}
        bad: dict[int, str] = {}
        for index, text in enumerate(texts):
            change = partial(self._checked, function, documents, index)
            try:
                if not conversations:
                    result = change(text.decode())
                elif changed := conversations[index].with_texts(change):
                    conversations[index], result = changed, changed.text()
                else:
                    result = None
                encoded = (result or "").encode()
            except UnicodeEncodeError:
                raise RowFault(index, f"map: {self.code} returned half a surrogate pair, which is not text") from None
            if len(encoded) > MAX_DOCUMENT_BYTES:
                bad[index] = f"after map, {TOO_LARGE}"
            elif encoded:
                texts[index] = encoded
            else:  # it keeps its text, to be shown as an example
                dropped[index] = "map"
        return _changed(documents, binary_array(texts), conversations).without(dropped, bad)


def used_by(transforms: Iterable[object]) -> Uses:
    """Return what the user's functions among these have used so far, in this process."""
    functions = [each for each in transforms if isinstance(each, UserFunction)]
    return {use: state for function in functions for use, state in function.code.used().items()}


@dataclass(frozen=True)
class Redaction:
    kinds: tuple[str, ...]

    def _texts(self, texts: Iterable[str]) -> list[str]:
        done = redacted(binary_array([text.encode(errors="replace") for text in texts]), self.kinds)[0]
        return [text.decode() for text in done.to_pylist()]

    def _in_messages(self, conversations: Sequence[Conversation]) -> list[Conversation]:
        """Redact every string. One walk gathers them for the kernel, and a second puts back those that changed."""
        said: dict[str, str] = {}
        for each in conversations:
            each.with_all_strings(lambda text: said.setdefault(text, text))
        changed = {old: new for old, new in zip(said, self._texts(said), strict=True) if new != old}
        return [
            each.with_all_strings(lambda text: changed.get(text, text)) if changed else each for each in conversations
        ]

    def in_quotes(self, tally: Tally) -> Tally:
        """Redact what is quoted of rows that gave no document. A quote may end inside an address."""
        if not tally.bad_rows and not tally.examples:
            return tally

        def hidden(rows: list[RowText]) -> list[RowText]:
            return [row._replace(text=_LIKE_AN_ADDRESS.sub("…", self._texts([row.text])[0])) for row in rows]

        examples = {reason: hidden(rows) for reason, rows in tally.examples.items()}
        return replace(tally, bad_rows=hidden(tally.bad_rows), examples=examples)

    def __call__(self, documents: Documents, unit: Unit) -> Documents:
        if URL in documents.fields:
            documents = documents.with_field(URL, self._texts(url or "" for url in documents.fields[URL]))
        conversations = self._in_messages(documents.conversations) if documents.conversations else []
        if conversations:
            texts = binary_array([each.text().encode() for each in conversations])
            changed = np.array([new != old for new, old in zip(conversations, documents.conversations, strict=True)])
        else:
            texts, changed = redacted(documents.texts, self.kinds)
        if not changed.any():
            return documents
        noted = documents.noting("redacted", int(changed.sum()), int(changed.argmax()))
        return _changed(noted, texts, conversations)


@dataclass(frozen=True)
class Rendering:
    template: ChatTemplate | None
    tokenizer: Tokenizer
    train_on: str

    def __call__(self, documents: Documents, unit: Unit) -> Documents:
        from tokenmill.chat.render import render_all

        rendered, dropped, bad = render_all(documents.conversations, self.template, self.tokenizer, self.train_on)
        grounded = [index for index, each in enumerate(documents.conversations) if each.documents is not None]
        if grounded and self.template and "documents" not in self.template.text:
            documents = documents.noting(UNREAD_COLUMN, len(grounded), grounded[0], "documents")
        return documents.with_field(RENDERED, rendered).without(dropped, bad)


class Transform(Protocol):
    """Changes documents before they are encoded.

    It is a frozen dataclass that is sent to workers. Its name and fields are in the key of the parts: see `cache_key`.
    """

    def __call__(self, documents: Documents, unit: Unit) -> Documents: ...


def transforms_for(plan: Plan, source: str, render: bool = True) -> tuple[Transform, ...]:
    """Return a source's transforms. `redact` follows `map`, so that it sees what a function has added."""
    given, tools = plan.recipe.sources[source], plan.tools[source]
    transforms: list[Transform] = (
        [DomainBlock(tools.blocked, given.block_domains.column)] if given.block_domains else []
    )
    if plan.extracts(source, unseen=True) and not (given.is_chat or given.shape):
        transforms.append(Extraction(given.extract, tuple(given.redact), PartCache(plan.cache)))
    if tools.map:
        transforms.append(UserFunction(tools.map))
    if given.redact:
        transforms.append(Redaction(tuple(given.redact)))
    if given.is_chat and render:
        transforms.append(Rendering(plan.template if given.templated else None, plan.tokenizer, given.train_on))
    return tuple(transforms)


def apply(transforms: Sequence[Transform], documents: Documents, unit: Unit) -> Documents:
    if transforms:
        documents = documents.with_field(ORIGIN, documents.origins())
    for transform in transforms:
        documents = transform(documents, unit) if len(documents) else documents
    for redaction in (each for each in transforms if isinstance(each, Redaction)):
        documents = replace(documents, tally=redaction.in_quotes(documents.tally))
    return documents


def transformed(unit: Unit, reading: Reading, transforms: Sequence[Transform]) -> Generator[Documents, None, None]:
    with closing(read_unit(unit, reading)) as batches:
        yield from (apply(transforms, batch, unit) for batch in batches)
