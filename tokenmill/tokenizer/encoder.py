"""Encode a batch of texts to the tokens that a build stores: BOS if any, the text's ids, and one EOS."""

import logging
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from functools import cached_property
from importlib.metadata import version
from threading import Lock
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from tokenmill.concurrency import Stopped, Threads, pause
from tokenmill.digest import cache_key
from tokenmill.errors import TokenmillError
from tokenmill.storage.location import home
from tokenmill.storage.sync import try_lock
from tokenmill.tokenizer.accelerator import Accelerator
from tokenmill.tokenizer.reference import Encoded, Reference, plain_definition
from tokenmill.tokenizer.resolve import Tokenizer
from tokenmill.tokenizer.utf8 import framed, run_hashes, strings, text_buffer

log = logging.getLogger("tokenmill")

SPOT_CHECK_BYTES = 16 << 10
LARGE_BATCH_BYTES = 14 << 20
_SLOW_WAY = (
    "gigatoken cannot encode %s (%s), and %s is over ten times slower than version 1. To be fast, build in an "
    "environment without transformers: pip install 'tokenizers>=1'."
)


class SpotCheckFailed(Exception):
    """The accelerator failed a spot check."""


class EncodedBatch(NamedTuple):
    tokens: np.ndarray
    lengths: np.ndarray  # uint32, BOS and EOS included
    hashes: bytes  # 16 for each text


def _accelerator(
    tokenizer: Tokenizer, parse_specials: bool, definition: dict[str, Any], reference: Future[Reference]
) -> Accelerator | None:
    """Load gigatoken, if it gives the reference's ids.

    A refusal is kept on this machine. A pass is not: the probe takes a few hundredths of a second.
    """
    try:
        verdict = tokenizer.key_values, parse_specials, version("gigatoken"), Reference.name
        refusal = home() / f"refused/{cache_key(verdict)}"
        if (why := refusal.read_if_present()) is None:
            try:
                return Accelerator(tokenizer, definition, reference)
            except (ValueError, RuntimeError, NotImplementedError) as error:
                refusal.write(why := str(error).encode())
        if Reference.is_slow:
            log.warning(_SLOW_WAY, tokenizer.name, why.decode()[:200], Reference.name)
        return None
    except (KeyboardInterrupt, SystemExit, Stopped):
        raise
    except BaseException as error:  # a Rust panic is no Exception
        log.warning("gigatoken failed on %s, so the slower `tokenizers` encodes: %s", tokenizer.name, error)
        return None


@contextmanager
def _turn_for(texts: pa.LargeBinaryArray) -> Iterator[None]:
    """Take turns with the machine's other very large documents, each of which needs twenty times its size to encode."""
    if texts.nbytes < LARGE_BATCH_BYTES:
        yield
        return
    home().make_folder()
    with open((home() / "large-document.lock").url, "w") as lock:
        while not try_lock(lock):
            pause(0.05)
        yield


class CheckedTokenizer:
    """The reference tokenizer, with an accelerator that is checked against it. Threads may share it."""

    def __init__(self, tokenizer: Tokenizer, accelerate: bool, parse_specials: bool) -> None:
        self.tokenizer, self._parse_specials = tokenizer, parse_specials
        self._lost: dict[str, bool] = {}
        definition = plain_definition(tokenizer, parse_specials)
        self._accelerator = None
        with Threads(1) as beside:
            reference = beside.submit(Reference, tokenizer, definition)
            if accelerate:
                self._accelerator = _accelerator(tokenizer, parse_specials, definition, reference)
        self._reference = reference.result()
        self.name = self._reference.name
        if self._accelerator:
            self.name = f"{self._accelerator.name}, checked against {self._reference.name}"

    def encode(self, texts: pa.LargeBinaryArray, spot_check: bool) -> EncodedBatch:
        with _turn_for(texts):
            encoded, hashes = self._encode(texts, spot_check)
            return self.with_ends(encoded, hashes)

    def bare(self, texts: pa.LargeBinaryArray, spot_check: bool) -> tuple[Encoded, bytes]:
        """Encode texts with no BOS or EOS, and hash their ids."""
        with _turn_for(texts):
            return self._encode(texts, spot_check)

    def _encode(self, texts: pa.LargeBinaryArray, spot_check: bool) -> tuple[Encoded, bytes]:
        hashes = run_hashes(*text_buffer(texts))
        if not self._accelerator or not len(texts):
            return self.by_reference(strings(texts)), hashes
        encoded = self._accelerator.encode(texts)
        if spot_check and not self._agrees(texts, encoded, hashes[0]):
            raise SpotCheckFailed
        return encoded, hashes

    def by_reference(self, texts: list[str]) -> Encoded:
        try:
            return self._reference.encode(texts)
        except Exception as error:  # the library raises bare Exception
            raise TokenmillError(f"the tokenizer {self.tokenizer.name} cannot encode a text: {error}") from None

    def with_ends(self, encoded: Encoded, hashes: bytes) -> EncodedBatch:
        if self._parse_specials:
            encoded = self._without_own_ends(encoded)
        lengths = (np.diff(encoded.offsets) + self.tokenizer.specials).astype(np.uint32)
        return EncodedBatch(
            framed(encoded.tokens, encoded.offsets, self.tokenizer.bos, self.tokenizer.eos), lengths, hashes
        )

    def lost_among(self, characters: set[str]) -> set[str]:
        """Return the characters that give no token: twice as many give the same ids. White space may go by design."""
        new = [each for each in characters if each not in self._lost]
        once, twice = (self._reference.encode([each * count for each in new]) for count in (1, 2))
        for index, each in enumerate(new):
            self._lost[each] = not each.isspace() and np.array_equal(once.document(index), twice.document(index))
        return {each for each in characters if self._lost[each]}

    @cached_property
    def erases_indents(self) -> bool:
        """Whether an indented line gives the same ids as a space would, as under T5."""
        with suppress(TokenmillError):
            encoded = self.by_reference(["a\n    a", "a a"])
            return np.array_equal(encoded.document(0), encoded.document(1))
        return False

    def own_ends(self, encoded: Encoded) -> tuple[np.ndarray, np.ndarray]:
        """Tell which documents bring their own BOS, and which their own EOS. Only rendered text can."""
        tokens, starts, ends = encoded.tokens, encoded.offsets[:-1], encoded.offsets[1:]
        if not (len(tokens) and self._parse_specials):
            return np.zeros(len(starts), bool), np.zeros(len(starts), bool)
        closes = (ends > starts) & (tokens.take(ends - 1, mode="clip") == self.tokenizer.eos)
        return (ends - closes > starts) & (tokens.take(starts, mode="clip") == self.tokenizer.bos), closes

    def _without_own_ends(self, encoded: Encoded) -> Encoded:
        """Remove the BOS and EOS that a text brings, so that neither is doubled."""
        (opens, closes), starts, ends = self.own_ends(encoded), encoded.offsets[:-1], encoded.offsets[1:]
        offsets = np.append(0, np.cumsum(ends - starts - opens - closes))
        return Encoded(np.delete(encoded.tokens, np.append(starts[opens], ends[closes] - 1)), offsets)

    def _agrees(self, texts: pa.LargeBinaryArray, encoded: Encoded, luck: int) -> bool:
        """Compare a stretch of the batch, of at least one document, with the reference's tokens for it."""
        first, edges = luck * len(texts) >> 8, text_buffer(texts)[1]
        last = min(int(np.searchsorted(edges, edges[first] + SPOT_CHECK_BYTES)), len(texts))
        expected = self._reference.encode(strings(texts[first:last]))
        offsets = encoded.offsets[first : last + 1]
        same_tokens = np.array_equal(expected.tokens, encoded.tokens[offsets[0] : offsets[-1]])
        return same_tokens and np.array_equal(expected.offsets, offsets - offsets[0])


_loading = Lock()
_loaded: dict[tuple[Any, ...], CheckedTokenizer] = {}


def encoder_for(tokenizer: Tokenizer, accelerate: bool, parse_specials: bool) -> CheckedTokenizer:
    """Return this process's tokenizer, so that its word cache stays warm from unit to unit."""
    key = *tokenizer.key_values, accelerate, parse_specials
    with _loading:
        if key not in _loaded:
            if len(_loaded) == 2:
                _loaded.clear()
            _loaded[key] = CheckedTokenizer(tokenizer, accelerate, parse_specials)
        return _loaded[key]


def release_encoders() -> None:
    """Give back their word caches, and Arrow's idle buffers. The next unit loads an encoder again."""
    with _loading:
        _loaded.clear()
    pa.default_memory_pool().release_unused()
