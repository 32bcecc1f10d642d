"""A document's text, with its trained tokens between two marks that no text can forge."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import groupby, pairwise
from os.path import commonprefix

import numpy as np

from tokenmill.storage.pinned.folder import Array

OPEN, CLOSE = "⟦", "⟧"
TRAINED = re.compile(f"{OPEN}[^{OPEN}{CLOSE}]*{CLOSE}")
LEGEND = f"{OPEN} and {CLOSE} enclose the trained tokens."
#: What a brief text keeps: so many stretches, and of each its ends, where a wrong mask would show.
BRIEF_STRETCHES, BRIEF_HEAD, BRIEF_TAIL = 9, 200, 100

_MOST_BEHIND = 8  # stretches; a character has at most four bytes
_SPELLED = str.maketrans({mark: mark.encode("unicode_escape").decode() for mark in (OPEN, CLOSE)})

Decode = Callable[[list[list[int]]], list[str]]


@dataclass(frozen=True)
class Stretch:
    """Tokens `start` to `end` of a document, which are all trained or all not."""

    start: int
    end: int
    trained: bool
    text: str


def stretches(ids: Array, mask: Array, decode: Decode, cuts: Iterable[int] = ()) -> list[Stretch]:
    """A document, cut wherever its mask changes, and at `cuts`."""
    changes = np.flatnonzero(mask[1:] != mask[:-1]) + 1
    edges = sorted({0, len(ids), *changes.tolist(), *cuts})
    texts = _texts(ids, edges, decode)
    return [Stretch(*span, bool(mask[span[0]]), text) for span, text in zip(pairwise(edges), texts, strict=True)]


def _texts(ids: Array, edges: list[int], decode: Decode) -> list[str]:
    """Each is decoded behind what precedes it: a decoder may drop a first token's space, and tokens may share a
    character. That character goes to the stretch that ends it.
    """
    alone = decode([ids[start:end].tolist() for start, end in pairwise(edges)])
    spans, whole = [], 0  # the last edge that splits no character
    for index in range(1, len(alone)):
        context = edges[max(whole, index - _MOST_BEHIND)]
        spans += [(context, edges[index]), (context, edges[index + 1])]
        whole = whole if alone[index - 1].endswith("\N{REPLACEMENT CHARACTER}") else index
    texts, decoded = alone[:1], iter(decode([ids[start:end].tolist() for start, end in spans]))
    for before, both in zip(decoded, decoded, strict=True):
        shared = len(commonprefix([before, both]))  # noqa: RUF071
        unfinished = len(before) - shared
        for index in range(len(texts) - 1, max(len(texts) - _MOST_BEHIND, 0) - 1, -1):
            kept = max(len(texts[index]) - unfinished, 0)
            texts[index], unfinished = texts[index][:kept], unfinished - (len(texts[index]) - kept)
        texts.append(both[shared:])
    return texts


def _shortened(text: str) -> str:
    return text if len(text) <= BRIEF_HEAD + BRIEF_TAIL + 3 else f"{text[:BRIEF_HEAD]} … {text[-BRIEF_TAIL:]}"


def with_marks(parts: Sequence[Stretch], *, brief: bool) -> str:
    """A mark in the text itself is spelled out, as a control character is."""
    joined = [(trained, "".join(p.text for p in run)) for trained, run in groupby(parts, lambda p: p.trained)]
    shown = []
    for trained, text in joined:
        text = (_shortened(text) if brief else text).translate(_SPELLED)
        shown.append(OPEN + text + CLOSE if trained else text)
    if brief and len(shown) > BRIEF_STRETCHES:
        shown[BRIEF_STRETCHES // 2 : -(BRIEF_STRETCHES // 2)] = [" … "]
    return "".join(shown)


def marked(ids: Array, mask: Array, decode: Decode) -> str:
    """A whole document in brief, BOS and EOS included. `decode` takes several lists of ids at once."""
    return with_marks(stretches(ids, mask, decode), brief=True)
