"""gigatoken as a faster way to the reference's ids, trusted only as far as it has been checked.

Three checks stand between it and a build. A probe set decides whether it is used for a tokenizer at all. Each
character is tried on both encoders when it first appears, because their Unicode tables differ, and a document
with a character on which they disagree goes to the reference. And every part is spot-checked.
"""

import random
from concurrent.futures import Future
from functools import cache
from importlib.metadata import version
from itertools import count
from string import digits
from typing import Any
from unicodedata import category

import numpy as np
import orjson
import psutil
import pyarrow as pa

from tokenmill.tokenizer.config import byte_characters
from tokenmill.tokenizer.reference import Encoded, Reference
from tokenmill.tokenizer.resolve import Tokenizer
from tokenmill.tokenizer.utf8 import as_binary, binary_array, code_points, text_buffer

#: Its word cache only grows. An instance is replaced once the process has grown by this much for each of them.
CACHE_BYTES = 192 << 20
_MEASURED_EVERY = 8 << 20  # tokens

_UNSEEN, _AGREED, _DISPUTED = 0, 1, 2
_WORDS = (
    "the The HTTPServer don x naïve e\u0301 Straße İ ǅ ﬁ Ⅷ ² ٣ привет ελλάδα 中文 한국어 \u1112\u1161\u11ab ไทย हिन्दी"
)
_SIGNS = "😀 👩\u200d💻 \ufffd \ufeff 's 'S 't 're 'VE 'm 'll 'd ’s ' \" 0 12 345 6789012 3.14 ▁ Ġ . , ... / _ - => ##"
_SPACES = [*"   \t\n\r\v\f\x1c\x85\0\xa0\u2003\u2028\u2029\u3000\u200b", "  ", "    ", " " * 25, "\n\n", "\r\n"]
_FRAGMENTS = [*_WORDS.split(" "), *_SIGNS.split(" "), *_SPACES]
_SINGLE_DIGITS = {"type": "Digits", "individual_digits": True}


def _probe_set(definition: dict[str, Any]) -> list[str]:
    added = [token["content"] for token in definition.get("added_tokens") or []][:2000]
    choose = random.Random(0).choices
    return [
        *_FRAGMENTS,
        *("".join(choose(_FRAGMENTS, k=12)) for _ in range(400)),
        *(f"{token}a {token} b{token}{token}\n" for token in added),
        *(run * 3000 for run in ("^", " ", "\n", "a", "7", "ab ", "é")),
    ]


def _trial(point: int) -> str:
    """Return text in which a character's class (letter, digit, space, mark) and normal form decide the tokens."""
    return "{0}'s {0}  {0}1{0}.e{0}\u0301\u0323".format(chr(point))


@cache
def _numerals() -> np.ndarray:
    """Mark the code points that are numerals beyond ASCII. Unicode has none above its second plane."""
    marks = np.zeros(0x110000, bool)
    marks[[point for point in range(0x80, 0x20000) if category(chr(point))[0] == "N"]] = True
    return marks


def _cut_at_numerals(texts: pa.LargeBinaryArray) -> tuple[pa.LargeBinaryArray, np.ndarray]:
    """Make each numeral beyond ASCII a piece of its own. Return the pieces, and the texts' offsets among them."""
    data, offsets = text_buffer(texts)
    at, points = code_points(data)
    found = np.flatnonzero(_numerals().take(points))
    ends = at[found] + 2 + (points[found] >= 0x800) + (points[found] >= 0x10000)
    edges = np.sort(np.concatenate([offsets, at[found], ends]))
    return as_binary(data, edges), np.searchsorted(edges, offsets)


def _survives_cuts(token: dict[str, Any]) -> bool:
    """Tell whether an added token is found just as before in text that is cut at numerals."""
    return not token.get("single_word") and not _numerals()[list(map(ord, token["content"]))].any()


def _with_digits_as_tokens(definition: dict[str, Any]) -> dict[str, Any] | None:
    """Rewrite a tokenizer that cuts text at each digit, as SmolLM2's does, into a shape that gigatoken takes.

    An added token cuts text in the same way. Other numerals are not one token each, so `_cut_at_numerals` cuts there.
    """
    match definition.get("pre_tokenizer"), definition.get("normalizer"):
        case {"pretokenizers": [first, {"type": "ByteLevel", "add_prefix_space": False} as rest]}, None:
            vocab = definition["model"]["vocab"]
            has_digits = all(digit in vocab for digit in digits)
            if first == _SINGLE_DIGITS and has_digits and all(map(_survives_cuts, definition["added_tokens"])):
                plain = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized", "special"), False)
                added = [{"id": vocab[digit], "content": digit, **plain} for digit in digits]
                return definition | {"pre_tokenizer": rest, "added_tokens": [*definition["added_tokens"], *added]}
    return None


def _with_every_byte(definition: dict[str, Any], first_id: int) -> dict[str, Any]:
    """Give placeholder ids to the bytes that a vocabulary lacks. A text that yields one goes to the reference."""
    model = definition["model"]
    lacking = [each for each in byte_characters() if each not in model["vocab"]]
    return definition | {"model": model | {"vocab": model["vocab"] | dict(zip(lacking, count(first_id)))}}


class _Instance:
    """A gigatoken tokenizer, for one thread at a time: a shared one would make the threads take turns."""

    def __init__(self, definition: bytes) -> None:
        import gigatoken

        self.library = gigatoken.Tokenizer.from_json(definition)
        self.library.encode_batch([b" "], parallel=False)  # the first call builds its tables
        self._tokens, self._least_resident = 0, float("inf")

    def has_outgrown(self, new_tokens: int, limit: int) -> bool:
        """Tell whether the word cache is too large.

        The cache does not tell its size, so the process's growth stands for it.
        """
        self._tokens += new_tokens
        if self._tokens < _MEASURED_EVERY:
            return False
        self._tokens, resident = 0, psutil.Process().memory_info().rss
        self._least_resident = min(self._least_resident, resident)
        return resident - self._least_resident > limit


class Accelerator:
    def __init__(self, tokenizer: Tokenizer, definition: dict[str, Any], reference: Future[Reference]) -> None:
        """Load gigatoken. Raises when gigatoken is missing, refuses the tokenizer, or fails the probe."""
        self.name = f"gigatoken {version('gigatoken')}"
        self._dtype, self._instances = tokenizer.dtype, 1
        # With the specials left out, their text stays text.
        ordinary = [token for token in definition.get("added_tokens") or [] if not token["special"]]
        own, self._vocab_size = definition | {"added_tokens": ordinary}, tokenizer.vocab_size
        rewritten = _with_digits_as_tokens(own)
        self._is_rewritten = rewritten is not None
        self._json = orjson.dumps(_with_every_byte(rewritten, self._vocab_size) if rewritten else own)
        # The last one back is the first one out, so that a thread tends to get its own, still warm.
        self._idle = [_Instance(self._json)]
        self._reference = reference.result()
        self._verdicts = np.zeros(0x110000, np.uint8)
        if self.disagreements(_probe_set(definition)):
            raise ValueError("it fails the probe set")
        self._try_characters(np.arange(0x800))
        disputed = np.flatnonzero(self._verdicts == _DISPUTED)
        if len(disputed) and disputed[0] < 0x80:
            raise ValueError("it differs on ASCII")
        # Characters of one and two bytes are settled now, so most text needs only a glance.
        self._lowest_lead = 0xC0 | int(disputed[0]) >> 6 if len(disputed) else 0xE0

    def _encode(self, texts: pa.LargeBinaryArray) -> tuple[Encoded, list[int]]:
        """Return the ids, and the texts that gave a placeholder."""
        pieces, firsts = _cut_at_numerals(texts) if self._is_rewritten else (texts, slice(None))
        try:
            instance = self._idle.pop()
        except IndexError:
            instance, self._instances = _Instance(self._json), self._instances + 1
        # gigatoken could read an Awkward array where it lies, but unwrapping one costs it more than this copy.
        layout = instance.library.encode_batch(pieces.to_pylist(), parallel=False).layout
        if instance.has_outgrown(len(layout.content), CACHE_BYTES * self._instances):
            self._instances -= 1
        else:
            self._idle.append(instance)
        ids, offsets = np.asarray(layout.content.data), np.asarray(layout.offsets.data)[firsts]
        placeholders = np.flatnonzero(ids >= self._vocab_size) if self._is_rewritten else offsets[:0]
        return Encoded(ids.astype(self._dtype), offsets), (np.searchsorted(offsets, placeholders, "right") - 1).tolist()

    def disagreements(self, texts: list[str]) -> list[int]:
        ours, lacking = self._encode(binary_array([text.encode() for text in texts]))
        theirs = self._reference.encode(texts)
        if all(map(np.array_equal, ours, theirs)):
            return []
        checked = sorted(set(range(len(texts))) - set(lacking))
        return [index for index in checked if not np.array_equal(ours.document(index), theirs.document(index))]

    def _try_characters(self, points: np.ndarray) -> None:
        verdicts = np.full(len(points), _AGREED, np.uint8)
        verdicts[self.disagreements([_trial(point) for point in points.tolist()])] = _DISPUTED
        self._verdicts[points] = verdicts

    def _disputed(self, texts: pa.LargeBinaryArray) -> list[int]:
        data, offsets = text_buffer(texts)
        if data.max(initial=0) < self._lowest_lead:
            return []
        at, points = code_points(data, self._lowest_lead)
        if (verdicts := self._verdicts.take(points)).min() == verdicts.max() == _AGREED:
            return []
        if len(unseen := np.unique(points[verdicts == _UNSEEN])):
            self._try_characters(unseen)
        return np.unique(np.searchsorted(offsets, at[self._verdicts[points] == _DISPUTED], "right") - 1).tolist()

    def encode(self, texts: pa.LargeBinaryArray) -> Encoded:
        encoded, lacking = self._encode(texts)
        if not (disputed := sorted({*lacking, *self._disputed(texts)})):
            return encoded
        documents = np.split(encoded.tokens, encoded.offsets[1:-1])
        redone = self._reference.encode([texts[index].as_py().decode() for index in disputed])
        for order, index in enumerate(disputed):
            documents[index] = redone.document(order)
        return Encoded.of(documents, self._dtype)
