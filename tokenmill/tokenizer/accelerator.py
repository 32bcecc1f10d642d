"""gigatoken as a faster way to the reference's ids, trusted only as far as it has been checked.

Three checks stand between it and a build. A probe set decides whether it is used for a tokenizer at all. Each
character is tried on both encoders when it first appears, because their Unicode tables differ, and a document
with a character on which they disagree goes to the reference. And every part is spot-checked.
"""

import random
from concurrent.futures import Future
from importlib.metadata import version
from typing import Any

import numpy as np
import orjson
import psutil
import pyarrow as pa

from tokenmill.tokenizer.reference import Encoded, Reference
from tokenmill.tokenizer.resolve import Tokenizer
from tokenmill.tokenizer.utf8 import code_points, text_buffer

#: Its word cache only grows. An instance is replaced once the process has grown by this much for each of them.
CACHE_BYTES = 192 << 20
_SETTLING_TOKENS = 12 << 20

_UNSEEN, _AGREED, _DISPUTED = 0, 1, 2
_FRAGMENTS = [
    *("the", "The", "HTTPServer", "don", "x", "naïve", "e\u0301", "Straße", "İ", "ǅ", "ﬁ", "Ⅷ", "²", "٣"),
    *(
        "привет",
        "ελλάδα",
        "中文",
        "한국어",
        "\u1112\u1161\u11ab",
        "ไทย",
        "हिन्दी",
        "😀",
        "👩\u200d💻",
        "\ufffd",
        "\ufeff",
    ),
    *("'s", "'S", "'t", "'re", "'VE", "'m", "'ll", "'d", "’s", "'", '"', "0", "12", "345", "6789012", "3.14"),
    *(
        " ",
        " ",
        " ",
        "  ",
        "    ",
        " " * 25,
        "\t",
        "\n",
        "\n\n",
        "\r\n",
        "\r",
        "\v",
        "\f",
        "\x1c",
        "\x85",
        "\0",
    ),
    *(
        "\xa0",
        "\u2003",
        "\u2028",
        "\u2029",
        "\u3000",
        "\u200b",
        "▁",
        "Ġ",
        ".",
        ",",
        "...",
        "/",
        "_",
        "-",
        "=>",
        "##",
    ),
]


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
    """Text in which a character's class (letter, digit, space, mark) and normal form decide the tokens."""
    return "{0}'s {0}  {0}1{0}.e{0}\u0301\u0323".format(chr(point))


def _as_awkward(texts: pa.LargeBinaryArray) -> Any:
    """gigatoken reads these where they lie."""
    from awkward import Array, contents, index

    data, offsets = text_buffer(texts)
    as_bytes = contents.NumpyArray(data, parameters={"__array__": "byte"})
    return Array(contents.ListOffsetArray(index.Index64(offsets), as_bytes, parameters={"__array__": "bytestring"}))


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
        if self._tokens < _SETTLING_TOKENS:
            return False
        resident = psutil.Process().memory_info().rss
        self._least_resident = min(self._least_resident, resident)
        return resident - self._least_resident > limit


class Accelerator:
    def __init__(self, tokenizer: Tokenizer, definition: dict[str, Any], reference: Future[Reference]) -> None:
        """Load gigatoken. Raises when gigatoken is missing, refuses the tokenizer, or fails the probe."""
        self.name = f"gigatoken {version('gigatoken')}"
        self._dtype, self._instances = tokenizer.dtype, 1
        # With the specials left out, their text stays text.
        ordinary = [token for token in definition.get("added_tokens") or [] if not token["special"]]
        self._json = orjson.dumps(definition | {"added_tokens": ordinary})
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

    def _encode(self, texts: Any) -> Encoded:
        try:
            instance = self._idle.pop()
        except IndexError:
            instance, self._instances = _Instance(self._json), self._instances + 1
        layout = instance.library.encode_batch(texts, parallel=False).layout
        if instance.has_outgrown(len(layout.content), CACHE_BYTES * self._instances):
            self._instances -= 1
        else:
            self._idle.append(instance)
        return Encoded(np.asarray(layout.content.data).astype(self._dtype), np.asarray(layout.offsets.data))

    def disagreements(self, texts: list[str]) -> list[int]:
        ours, theirs = self._encode([text.encode() for text in texts]), self._reference.encode(texts)
        if all(map(np.array_equal, ours, theirs)):
            return []
        return [
            index for index in range(len(texts)) if not np.array_equal(ours.document(index), theirs.document(index))
        ]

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

    def encode(self, texts: pa.LargeBinaryArray, as_bytes: list[bytes]) -> Encoded:
        encoded = self._encode(_as_awkward(texts))
        if not (disputed := self._disputed(texts)):
            return encoded
        documents = np.split(encoded.tokens, encoded.offsets[1:-1])
        redone = self._reference.encode([as_bytes[index].decode() for index in disputed])
        for order, index in enumerate(disputed):
            documents[index] = redone.document(order)
        return Encoded.of(documents, self._dtype)
