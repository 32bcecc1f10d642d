"""The `Encoder` protocol, by which a source's documents become tokens, and the encoders that meet it."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from tokenmill.digest import salt
from tokenmill.format.documents import copy_runs
from tokenmill.inputs.units import Unit
from tokenmill.parts.notes import text_notes
from tokenmill.plan.plan import Plan
from tokenmill.plan.tools import Markers
from tokenmill.recipe.amounts import share_of
from tokenmill.sources.documents import Documents, Tally
from tokenmill.sources.ids import TRAINED
from tokenmill.sources.rows import RENDERED
from tokenmill.tables.hashing import scramble
from tokenmill.tokenizer.encoder import EncodedBatch, encoder_for
from tokenmill.tokenizer.reference import Encoded
from tokenmill.tokenizer.resolve import Tokenizer
from tokenmill.tokenizer.utf8 import as_binary, run_hashes, text_buffer

READY_MADE = "ready-made ids"


class Tokens(NamedTuple):
    batch: EncodedBatch
    mask: np.ndarray | None  # whether each token is trained
    library: str  # what made them, for the manifest


class Encoder(Protocol):
    """Turns documents into tokens.

    It is a frozen dataclass that is sent to workers, and its fields are in its parts' key.
    """

    @property
    def writes_masks(self) -> bool: ...

    def encode(self, documents: Documents, tokenizer: Tokenizer, accelerate: bool, spot_check: bool) -> Tokens: ...

    def notes(self, documents: Documents, unit: Unit, tokenizer: Tokenizer, accelerate: bool) -> Tally:
        """Note the text that encoding would lose or spell out."""


@dataclass(frozen=True)
class TextEncoder:
    parse_specials: bool
    has_separator: bool
    writes_masks = False

    def encode(self, documents: Documents, tokenizer: Tokenizer, accelerate: bool, spot_check: bool) -> Tokens:
        checked = encoder_for(tokenizer, accelerate, self.parse_specials)
        return Tokens(checked.encode(documents.texts, spot_check), None, checked.name)

    def notes(self, documents: Documents, unit: Unit, tokenizer: Tokenizer, accelerate: bool) -> Tally:
        spellings = () if self.parse_specials else tokenizer.special_spellings
        checked = encoder_for(tokenizer, accelerate, self.parse_specials)
        return text_notes(documents, unit, spellings, checked, self.has_separator)


@dataclass(frozen=True)
class ChatEncoder:
    """Encodes conversations, and prompts with their completions."""

    templated: bool
    writes_masks = True

    def encode(self, documents: Documents, tokenizer: Tokenizer, accelerate: bool, spot_check: bool) -> Tokens:
        from tokenmill.chat.encode import encode_rendered  # a build of plain text never loads Jinja

        return Tokens(*encode_rendered(list(documents.column(RENDERED)), tokenizer, accelerate, spot_check))

    def notes(self, documents: Documents, unit: Unit, tokenizer: Tokenizer, accelerate: bool) -> Tally:
        return text_notes(documents, unit, (), encoder_for(tokenizer, accelerate, self.templated), False)


def _cuts(data: np.ndarray, offsets: np.ndarray, origins: np.ndarray) -> np.ndarray:
    """Return two places in each text, in order, between its characters."""
    shares = np.sort([scramble(origins, salt("fim cut", cut)) / 2.0**64 for cut in range(2)], axis=0)
    cuts = offsets[:-1] + (shares * (np.diff(offsets) + 1)).astype(np.int64)
    for _ in range(3):
        cuts -= (data.take(cuts, mode="clip") >> 6 == 0b10) & (cuts < offsets[1:])
    return np.minimum(cuts, offsets[1:])


@dataclass(frozen=True)
class FimEncoder(TextEncoder):
    """Rewrites a share of the documents as prefix, suffix and middle, each behind its marker."""

    rate: float
    markers: Markers

    def encode(self, documents: Documents, tokenizer: Tokenizer, accelerate: bool, spot_check: bool) -> Tokens:
        (data, offsets), checked = text_buffer(documents.texts), encoder_for(tokenizer, accelerate, False)
        origins = documents.origins(hashes := run_hashes(data, offsets))
        chosen = scramble(origins, salt("fim")) >> np.uint64(11) < self.rate * 2**53
        # Every text is three pieces. One that is not chosen is all prefix, and gets no markers.
        cuts = np.where(chosen, _cuts(data, offsets, origins), offsets[1:])
        pieces, _ = checked.bare(as_binary(data, np.append(np.vstack([offsets[:-1], cuts]).T, len(data))), spot_check)
        starts, lengths = np.empty((2, len(chosen), 6), np.int64)
        starts[:, 0::2], lengths[:, 0::2] = len(pieces.tokens) + np.arange(3), chosen[:, None]
        starts[:, 1::2] = pieces.offsets[:-1].reshape(-1, 3)[:, [0, 2, 1]]
        lengths[:, 1::2] = np.diff(pieces.offsets).reshape(-1, 3)[:, [0, 2, 1]]
        stock = np.concatenate([pieces.tokens, np.array(self.markers, tokenizer.dtype)])
        encoded = Encoded(
            copy_runs(stock, starts.ravel(), lengths.ravel()), np.append(0, np.cumsum(lengths.sum(axis=1)))
        )
        return Tokens(checked.with_ends(encoded, hashes), None, checked.name)


@dataclass(frozen=True)
class IdsEncoder:
    """Passes ready-made ids on, as sources/ids.py has laid them out."""

    writes_masks: bool

    def encode(self, documents: Documents, tokenizer: Tokenizer, accelerate: bool, spot_check: bool) -> Tokens:
        data, offsets = text_buffer(documents.texts)
        tokens, mask = data.view(np.uint32 if self.writes_masks else tokenizer.dtype), None
        lengths = (np.diff(offsets) // tokens.itemsize).astype(np.uint32)
        if self.writes_masks:
            tokens, mask = (tokens & ~TRAINED).astype(tokenizer.dtype), tokens >= TRAINED
        return Tokens(EncodedBatch(tokens, lengths, run_hashes(data, offsets)), mask, READY_MADE)

    def notes(self, documents: Documents, unit: Unit, tokenizer: Tokenizer, accelerate: bool) -> Tally:
        return Tally()


def encoder_of(plan: Plan, name: str) -> Encoder:
    source, markers = plan.recipe.sources[name], plan.tools[name].markers
    if source.shape:
        return IdsEncoder(source.shape.masks)
    if source.is_chat:
        return ChatEncoder(source.templated)
    if source.fim and markers:
        return FimEncoder(False, bool(source.separator), float(share_of(source.fim.rate)), markers)
    return TextEncoder(source.special_tokens == "parse", bool(source.separator))
