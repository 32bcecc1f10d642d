"""What every format's reader gives back, and how it picks its columns."""

import dataclasses
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from tokenmill.chat.messages import MEDIA_KEYS
from tokenmill.errors import TokenmillError
from tokenmill.sources.reading import Reading

#: Large enough that Python's share of the work vanishes. Larger batches cost page faults, and gain nothing.
BATCH_BYTES = 4 << 20
BATCH_ROWS = 1 << 15
MAX_DOCUMENT_BYTES = 64 << 20
TOO_LARGE = f"it is above the limit of {MAX_DOCUMENT_BYTES >> 20} MiB for one document. Cut it into shorter ones"
DEFAULT_TEXT = ("text", "content")
LIKELY_TEXT = (*DEFAULT_TEXT, "body")
TOOLS = "tools"
#: Columns that add to a conversation. Those that cannot be read are noted.
BESIDE_MESSAGES = (
    *(TOOLS, "functions", "system", "system_prompt", "history", "documents", "chat_template_kwargs"),
    *MEDIA_KEYS,
)
SURVEYED_COLUMNS = 200

# The columns that a format, the reading or a transform adds. No file's column is known by these names.
IS_HTML = " is html"  # "yes" or "no". Where it is absent, the recipe decides
URL = " url"
ORIGIN = " origin"  # a hash of the text as it was first read, where that may differ from the text
SORT_KEY = " sort key"  # the exact number of the reading's `score`
CONVERSATION = " conversation"
RENDERED = " rendered"  # the conversation as its encoder takes it

# The kinds of note, and what each one's detail is.
NO_TEXT = "no_text"  # rows with no text, for whatever reason; nothing
OTHER_KEY = "other_key"  # rows with no text under the chosen key; the key that held some
REPEATED_HEADER = "repeated_header"  # rows that are a CSV header again, which are dropped; nothing
UNCUT = "uncut"  # large text files in which the separator never occurs; the separator
EMPTY_COLUMN = "empty_column"  # documents that lack one of several text columns; that column
UNREAD_COLUMN = "unread_column"  # conversations with an image or the like beside them; its column


class ColumnError(TokenmillError):
    """The recipe names a column that the file cannot supply."""


class NoTextColumn(ColumnError):
    """The missing column is one for the documents themselves."""


def undecodable(encoding: str) -> str:
    return f"it is not valid {encoding.upper()}. Set encoding to the file's own, such as cp1252 or utf-16"


@dataclass
class Rows:
    """A batch. A place is a row number, or `~byte` for a line whose number is not known."""

    places: np.ndarray
    texts: list[pa.Array] | list[list[Any]]  # Arrow columns, or Python values that have yet to be checked
    values: dict[str, Any] = dataclasses.field(default_factory=dict)
    bad: dict[int, str] = dataclasses.field(default_factory=dict)  # why, by index in the batch
    noted: dict[str, dict[int, str]] = dataclasses.field(default_factory=dict)  # by kind of note: details, by index
    typed: bool = False  # whether the values are cells as typed, where every digit of a fraction counts
    beside: dict[str, Any] = dataclasses.field(default_factory=dict)  # of `BESIDE_MESSAGES`, those that the file has
    own: dict[str, Any] = dataclasses.field(default_factory=dict)  # columns that the format gives unasked
    dropped: dict[int, str] = dataclasses.field(default_factory=dict)  # by index, why a row is no document


def match_column(wanted: str, names: Collection[str]) -> str | None:
    """Find a column by name. Letter case and spaces round it count only where they tell two columns apart."""
    near = [name for name in names if name == wanted] or [
        name for name in names if name.strip().casefold() == wanted.strip().casefold()
    ]
    if len(near) > 1:
        raise ColumnError(f'has {len(near)} columns called "{wanted}": {", ".join(near)}. Rename or name one.')
    return near[0] if near else None


def listed(names: Collection[str]) -> str:
    return ", ".join(name[:40] for name in list(names)[:30]) or "none"


def _lack(reading: Reading, wanted: str, name: str | None, names: Collection[str], text_names: Collection[str]) -> str:
    lack = f'has no column "{wanted}"' if name is None else f'has no text in its column "{name}"'
    if reading.templated:
        keys = "messages to one" if wanted in reading.messages else "user, assistant, system and history to some"
        return f"{lack}. Its columns: {listed(names)}. Set {keys} of them."
    if reading.ids:
        return f"{lack}. Its columns: {listed(names)}. Set ids to one of them."
    if reading.prompt:
        fix = "Set prompt and completion to two of them."
    else:
        likely = next((each for each in text_names if each.lower() in LIKELY_TEXT), None)
        fix = f"Set text: {likely}." if likely else "Set text to one of them."
    return f"{lack}. Its text columns: {listed(text_names)}. {fix}"


def beside_names(reading: Reading) -> dict[str, str]:
    """Return the names that the columns of `BESIDE_MESSAGES` would have, beside those that the recipe names."""
    if not reading.templated:
        return {}
    outer, dot, _ = reading.columns[0].rpartition(".")
    taken = {name.strip().lower() for name in reading.columns}
    wanted = (each for each in BESIDE_MESSAGES if each != "history" or (reading.user and not reading.history))
    return {each: outer + dot + each for each in wanted if (outer + dot + each).lower() not in taken}


def beside_columns(reading: Reading, names: Collection[str]) -> dict[str, str]:
    """Return the file's own names for those that it has."""
    return {each: name for each, full in beside_names(reading).items() if (name := match_column(full, names))}


def choose_columns(
    reading: Reading, names: Collection[str], text_names: Collection[str]
) -> tuple[list[str], dict[str, str]]:
    """Return the file's own names for the text columns, and for each of `reading.values`."""
    if reading.every_column:
        counts = Counter(iter(names))
        if not (own := [name for name in counts if counts[name] == 1 and name.strip()][:SURVEYED_COLUMNS]):
            raise ColumnError("has no named column.")
        return own[:1], {name: name for name in own}
    texts = [match_column(wanted, names) for wanted in reading.columns or DEFAULT_TEXT]
    if not reading.columns:
        texts = [next(filter(None, texts), None)]
    for wanted, name in zip(reading.columns or DEFAULT_TEXT, texts, strict=False):
        any_type = reading.templated or reading.ids or (reading.as_items and reading.text)
        if name is None or not (name in text_names or any_type):
            raise NoTextColumn(_lack(reading, wanted, name, names, text_names))
    values = {wanted: match_column(wanted, names) for wanted in reading.values}
    for wanted, name in values.items():
        if name is None:
            raise ColumnError(f'has no column "{wanted}", which the recipe names. Its columns: {listed(names)}.')
    return [str(name) for name in texts], {wanted: str(name) for wanted, name in values.items()}


def batched(sized: Iterable[tuple[Any, int]]) -> Iterator[tuple[np.ndarray, Sequence[Any]]]:
    """Yield the items in batches, with their row numbers. The rows before a fault are yielded before it is raised."""
    items: list[Any] = []
    first = size = 0
    try:
        for item, item_size in sized:
            items.append(item)
            size += item_size
            if size >= BATCH_BYTES or len(items) == BATCH_ROWS:
                yield np.arange(first, first + len(items)), items
                first, items, size = first + len(items), [], 0
    except Exception:
        if items:
            yield np.arange(first, first + len(items)), items
        raise
    if items:
        yield np.arange(first, first + len(items)), items
