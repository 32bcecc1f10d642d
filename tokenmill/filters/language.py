"""Keep the documents that are in a source's `language`."""

import re
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import pyarrow as pa

from tokenmill.filters.rule import Candidates, Rule
from tokenmill.parts.columns import Column
from tokenmill.plan.plan import Plan
from tokenmill.recipe.quality import LANGUAGES
from tokenmill.sources.documents import Documents
from tokenmill.tokenizer.utf8 import text_buffer

#: A code of `LANGUAGES`, or b"" where none was found.
CODE_DTYPE = np.dtype("S3")

#: A long text is judged by this many excerpts, evenly spread, so that a menu or a licence at one end cannot decide.
_EXCERPTS = 8
_EXCERPT_BYTES = 150
#: A text that is mixed, or mostly tables or code, gets a longer look.
_EXCERPTS_IN_DOUBT = 48
_CLEAR_PERCENT = 70

_PROSE_BYTES = 64 << 10
#: A fenced block, or a line of ASCII that is indented, ends as a statement does, or starts with a keyword.
_CODE = re.compile(
    rb"^[ \t]*(```|~~~)(?s:.*?)(?:\1|\Z)"
    rb"|^(?:(?:\t|  |#|//|(?:import|from|def|class|return) )[\t -~]*|[\t -~]*[;{})\]])\r?$",
    re.MULTILINE,
)
_CODES = {code: code for code in LANGUAGES} | {"iw": "he", "jw": "jv", "zh-Hant": "zh"}
_NONCHARACTERS = "".join(chr(plane << 16 | low) for plane in range(17) for low in (0xFFFE, 0xFFFF))
_REFUSED = re.compile(f"[\x00-\x08\x0b\x0e-\x1f\x7f-\x9f\ufdd0-\ufdef{_NONCHARACTERS}]")


def languages_of(texts: pa.LargeBinaryArray) -> np.ndarray:
    data, offsets = text_buffer(texts)
    view = data.data
    return np.array([_language(view[start:end]) for start, end in pairwise(offsets.tolist())], CODE_DTYPE)


def _language(text: memoryview) -> str:
    """Detect a text's language. Code reads as English, so where there is much of it, the prose round it decides."""
    code, percent = _likeliest(text)
    if code in ("", "en") or percent < _CLEAR_PERCENT:
        head = text[:_PROSE_BYTES].tobytes()
        prose = head if head.isascii() and b"```" not in head else _CODE.sub(b"", head)
        if 4 * len(prose) < 3 * len(head):
            return _likeliest(memoryview(prose))[0] or code
    return code


def _likeliest(text: memoryview) -> tuple[str, int]:
    code, percent = _detected(_sample(text, _EXCERPTS))
    if (not code or percent < _CLEAR_PERCENT) and len(text) > _EXCERPTS * _EXCERPT_BYTES:
        return _detected(_sample(text, _EXCERPTS_IN_DOUBT))
    return code, percent


def _sample(text: memoryview, excerpts: int) -> bytes:
    if len(text) <= excerpts * _EXCERPT_BYTES:
        return text.tobytes()
    middles = (len(text) * odd // (2 * excerpts) for odd in range(1, 2 * excerpts, 2))
    return b" ".join([text[middle - _EXCERPT_BYTES // 2 : middle + _EXCERPT_BYTES // 2] for middle in middles])


def _detected(sample: bytes) -> tuple[str, int]:
    """Return the language of the largest part, and that part's size.

    CLD2's best effort would name one for base64 too.
    """
    import pycld2

    text = sample.decode(errors="ignore")  # an excerpt may end inside a character
    try:
        found = pycld2.detect(text, isPlainText=True)
    except pycld2.error:
        found = pycld2.detect(_REFUSED.sub(" ", text), isPlainText=True)
    _, code, percent, _ = found[2][0]
    return _CODES.get(code, ""), percent


@dataclass(frozen=True)
class LanguageColumn(Column):
    name = "language"
    dtype = np.dtype(CODE_DTYPE)
    libraries = ("pycld2",)

    def values(self, documents: Documents) -> np.ndarray:
        return languages_of(documents.texts)


def _foreign(documents: Candidates) -> np.ndarray | None:
    codes = documents.columns.get(LanguageColumn.name)
    return None if codes is None else ~np.isin(codes, [code.encode() for code in documents.source.language])


def _column(plan: Plan, source: str) -> LanguageColumn | None:
    return LanguageColumn() if plan.recipe.sources[source].language else None


LANGUAGE = Rule("language", "in another language, or in none", _foreign, _column)
