"""The `Encoder` protocol, by which a source's documents become tokens, and the encoders for text and for chat."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from tokenmill.inputs.units import Unit
from tokenmill.parts.notes import text_notes
from tokenmill.recipe.model import Source
from tokenmill.sources.documents import Documents, Tally
from tokenmill.tokenizer.encoder import EncodedBatch, encoder_for
from tokenmill.tokenizer.resolve import Tokenizer


class Tokens(NamedTuple):
    batch: EncodedBatch
    mask: np.ndarray | None  # whether each token is trained
    library: str  # what made them, for the manifest


class Encoder(Protocol):
    """A frozen dataclass, which is sent to workers. Its fields are in the key of its parts."""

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

        return Tokens(*encode_rendered(documents.rendered, tokenizer, accelerate, spot_check))

    def notes(self, documents: Documents, unit: Unit, tokenizer: Tokenizer, accelerate: bool) -> Tally:
        return text_notes(documents, unit, (), encoder_for(tokenizer, accelerate, self.templated), False)


def encoder_of(source: Source) -> Encoder:
    if source.masked:
        return ChatEncoder(source.templated)
    return TextEncoder(source.special_tokens == "parse", bool(source.separator))
