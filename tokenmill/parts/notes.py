"""What is known of a part's rows besides its receipt: the names of an archive's members, and grounds for warnings.

It is a file of its own, since a build holds every receipt in memory and an archive may have many members.
"""

import json
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import groupby
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tokenmill.inputs.folders import is_data
from tokenmill.inputs.units import Unit
from tokenmill.parts.cache import Index
from tokenmill.sources.arrays import true_rows
from tokenmill.sources.documents import Documents, RowNote, Tally
from tokenmill.tokenizer.encoder import CheckedTokenizer
from tokenmill.tokenizer.utf8 import text_buffer

#: Of each batch, this much text is looked at for characters that the tokenizer loses.
LOSS_SAMPLE_BYTES = 32 << 10
_SEPARATOR = re.compile(r"end|eos|</s>", re.IGNORECASE)


@dataclass(frozen=True)
class PartNotes:
    rows: dict[str, RowNote] = field(default_factory=dict)  # by kind
    left_out: list[str] = field(default_factory=list)
    members: dict[int, str] = field(default_factory=dict)
    examples: dict[str, list[Any]] = field(default_factory=dict)  # of rows that gave no document: file, place, text
    dropped_bytes: dict[str, int] = field(default_factory=dict)

    def to_bytes(self) -> bytes:
        return json.dumps(
            [self.rows, self.left_out, list(self.members.items()), self.examples, self.dropped_bytes]
        ).encode()

    @staticmethod
    def of(data: bytes) -> "PartNotes":
        rows, left_out, members, *dropped = json.loads(data)
        return PartNotes({kind: RowNote(*note) for kind, note in rows.items()}, left_out, dict(members), *dropped)

    def brief(self, also_files: Iterable[int]) -> "PartNotes":
        """Return the notes with only the members that its examples, and those files, name."""
        named = {*also_files, *(note.file for note in self.rows.values())}
        named |= {file for rows in self.examples.values() for file, _, _ in rows}
        return replace(self, members={number: self.members[number] for number in named & self.members.keys()})


def _note(documents: Documents, count: int, first: int, detail: str) -> RowNote:
    return RowNote(count, int(documents.files[first]), int(documents.places[first]), detail)


@cache
def _patterns(spellings: tuple[str, ...]) -> list[str]:
    """Return a pattern for the spellings of each first character. RE2 skips quickly to a fixed one."""
    return ["|".join(map(re.escape, own)) for _, own in groupby(sorted(spellings), lambda each: each[0])]


def _rows_matching(documents: Documents, pattern: str) -> np.ndarray:
    return true_rows(pc.match_substring_regex(documents.texts.view(pa.large_string()), pattern))


def _spelled_specials(documents: Documents, spellings: tuple[str, ...]) -> RowNote | None:
    patterns = _patterns(spellings)
    if not len(found := np.flatnonzero(np.any([_rows_matching(documents, each) for each in patterns], axis=0))):
        return None
    example = re.search("|".join(patterns), documents.texts[found[0]].as_py().decode())
    return _note(documents, len(found), found[0], example[0] if example else "")


def _lost_text(documents: Documents, lost_among: Callable[[set[str]], set[str]]) -> RowNote | None:
    """Note the bytes of text that the tokenizer would lose, scaled up from the batch's head."""
    data, offsets = text_buffer(documents.texts)
    head = data[:LOSS_SAMPLE_BYTES].tobytes().decode(errors="ignore")
    if not (lost := lost_among(set(head))):
        return None
    size = sum(head.count(character) * len(character.encode()) for character in lost)
    at = min(map(head.index, lost))
    first = int(np.searchsorted(offsets, len(head[:at].encode()), "right")) - 1
    return _note(documents, size * len(data) // len(head.encode()), first, head[at])


def _indented(documents: Documents) -> RowNote | None:
    found = np.flatnonzero(_rows_matching(documents, r"\n(\t|  )[ \t]*\S"))
    return _note(documents, len(found), found[0], "") if len(found) else None


def text_notes(
    documents: Documents, unit: Unit, spellings: tuple[str, ...], encoder: CheckedTokenizer, has_separator: bool
) -> Tally:
    """Note what the encoder would spell out or lose."""
    found = {
        "spelled_special": (spelled := _spelled_specials(documents, spellings) if spellings else None),
        "lost_text": _lost_text(documents, encoder.lost_among) if encoder.tokenizer.loses_text else None,
        "lost_indent": _indented(documents) if encoder.erases_indents else None,
    }
    if spelled and not has_separator and _SEPARATOR.search(spelled.detail):
        file = unit.file(spelled.file, documents.members)
        found["spelled_separator"] = spelled if file.format == "text" and is_data(file) else None
    return Tally(notes={kind: note for kind, note in found.items() if note})


def unknown_tokens(runs: Iterable[np.ndarray], unknown: int, index: Index) -> Tally:
    """Count the unknown tokens in a part, given as consecutive runs."""
    tally, start = Tally(), 0
    for tokens in runs:
        if count := int(np.count_nonzero(found := tokens == unknown)):
            first = 0 if tally.notes else np.searchsorted(np.cumsum(index.lengths), start + found.argmax(), "right")
            tally.add(
                Tally(notes={"unknown_token": RowNote(count, int(index.files[first]), int(index.places[first]), "")})
            )
        start += len(tokens)
    return tally
