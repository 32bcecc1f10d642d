"""Choose, from a file's first rows, the keys that read it."""

import codecs
import re
from collections.abc import Mapping
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any

from tokenmill.errors import TokenmillError, TransientError
from tokenmill.init.draft import some
from tokenmill.inputs.files import open_stream
from tokenmill.inputs.hub import STREAMED
from tokenmill.inputs.units import ARCHIVES, InputFile
from tokenmill.sources.chats import conversation_columns, exchange_columns, split_conversations, text_columns
from tokenmill.sources.faults import blamed_on
from tokenmill.sources.formats.json_array import likely_field
from tokenmill.sources.read import head_of, rows_of
from tokenmill.sources.rows import LIKELY_TEXT, LISTED_EXCHANGE, ColumnError, Reading, listed

#: Shorter cells, in a column of no telling name, are more likely labels than documents.
PROSE_CHARACTERS = 40
NAME_CHARACTERS = 80
FEW_ROWS = 5  # a file of settings has one, which may hold a sentence
_CONTEXTS = ("input", "context")
_LETTER = re.compile(r"[^\W\d]")

Head = Mapping[str, list[Any]]


@dataclass(frozen=True)
class GuessedKeys:
    keys: dict[str, Any] = field(default_factory=dict)
    comment: str = ""  # the other choices
    characters: int = 0  # in the first rows of the chosen columns
    sure: bool = True  # the columns' names or shapes tell
    is_prose: bool = True
    fault: str = ""  # why the file cannot be a source


def _others(kind: str, names: list[str]) -> str:
    return f"Other columns with {kind}: {some(names, 8)}." if names else ""


def _listed_characters(cells: list[Any]) -> int:
    return sum(len(item) for cell in cells if isinstance(cell, list) for item in cell if isinstance(item, str))


def _of_head(head: Head, file: InputFile) -> GuessedKeys:
    sizes = text_columns(head)
    own = {name.strip().lower(): name for name in reversed(sizes)}
    with_words = [name for name in sizes if _LETTER.search("".join(map(str, head[name])))]  # a CSV's numbers are text
    by_size = sorted(with_words, key=lambda name: -sizes[name])
    likely = next((own[name] for name in LIKELY_TEXT if name in own), None)
    if chats := conversation_columns(head):
        if split_conversations(chats):
            return GuessedKeys(fault=f"{file.name} has messages in both prompt and completion. {LISTED_EXCHANGE}.")
        as_text = f" To take it as plain text, write text: {likely} in place of messages." if likely else ""
        return GuessedKeys(
            {"messages": chats[0]}, (_others("messages", chats[1:]) + as_text * (likely not in chats)).strip()
        )
    if likely:
        return GuessedKeys(
            {"text": likely}, _others("longer text", [name for name in by_size if sizes[name] > sizes[likely]])
        )
    if pair := exchange_columns(sizes):
        prompt, completion = pair
        if context := next((own[name] for name in _CONTEXTS if own.get(name) not in (None, *pair)), None):
            comment = f"Trained whole. prompt and completion would train only {completion}, but leave {context} out."
            return GuessedKeys({"text": [prompt, context, completion]}, comment)
        comment = f"Only {completion} is trained. To train on both, write text: [{prompt}, {completion}] instead. "
        rest = _others("text", [name for name in by_size if name not in pair])
        return GuessedKeys({"prompt": prompt, "completion": completion}, (comment + rest).strip())
    if not by_size:
        return GuessedKeys(sure=False, fault=f"{file.name} has no column of text. Its columns: {listed(head)}.")
    longest, *others = by_size
    if len(longest) > NAME_CHARACTERS and file.format in ("csv", "tsv"):
        fix = "Put a line above it that names the columns, such as label,text."
        return GuessedKeys(sure=False, fault=f"{file.name} seems to have no header: its first line holds text. {fix}")
    comment = f"A guess: {longest} is the longest. {_others('text', others)} text may list several." if others else ""
    is_prose = sizes[longest] >= PROSE_CHARACTERS * max(len(head[longest]), FEW_ROWS)
    if lists := [name for name, cells in head.items() if _listed_characters(cells) > sizes[longest]]:
        comment += f" Check this: there is more text in {some(lists)}, as lists. To train on one, save it joined."
    return GuessedKeys({"text": longest}, comment.strip(), sizes[longest], sure=False, is_prose=is_prose)


def _why_no_rows(file: InputFile, reading: Reading) -> str:
    with blamed_on(file, reading), closing(rows_of(file, 0, None, reading)) as batches:
        why = next((each for rows in islice(batches, 1) for each in rows.bad.values()), None)
    return f"{file.name} has no rows that can be read. Of its first: {why}." if why else f"{file.name} has no rows."


def _of_rows(file: InputFile, reading: Reading) -> GuessedKeys:
    head = head_of(file, reading)
    if not head:  # the members of an archive may be plain text
        return GuessedKeys() if file.format in ARCHIVES else GuessedKeys(sure=False, fault=_why_no_rows(file, reading))
    guess = _of_head(head, file)
    if file.format != "json" or reading.field or guess.sure or max(map(len, head.values())) > 1:
        return guess
    under = _under_a_key(file, reading)
    return under if under and (under.sure or under.characters > guess.characters) else guess


def _under_a_key(file: InputFile, reading: Reading) -> GuessedKeys | None:
    if file.format != "json" or not (key := likely_field(file, reading)):
        return None
    guess = _of_rows(file, replace(reading, field=key))
    return None if guess.fault else replace(guess, keys={"field": key} | guess.keys)


def _start_of(file: InputFile) -> bytes:
    with blamed_on(file, Reading()), open_stream(file, []) as stream:
        return stream.read(2)


def guess_of(file: InputFile) -> GuessedKeys:
    """Guess which keys a file needs. An encoding is set only where the file itself says it, with a byte-order mark."""
    reading = Reading()
    if file.format not in ("parquet", "arrow", STREAMED, *ARCHIVES):
        with suppress(TokenmillError):  # the reader has better words
            reading = Reading(encoding="utf-16") if _start_of(file) in (codecs.BOM_LE, codecs.BOM_BE) else reading
    try:
        guess = GuessedKeys() if file.format == "text" else _of_rows(file, reading)
    except ColumnError as error:
        guess = _under_a_key(file, reading) or GuessedKeys(sure=False, fault=str(error))
    except TokenmillError as error:
        if file.format != "json" or isinstance(error, TransientError):
            raise
        guess = GuessedKeys(sure=False, fault=str(error))  # settings often have comments
    return guess if reading == Reading() else replace(guess, keys={"encoding": reading.encoding} | guess.keys)
