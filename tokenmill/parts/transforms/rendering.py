"""Conversations through the chat template, or a prompt joined to its completion."""

from dataclasses import dataclass, replace

from tokenmill.chat.template import ChatTemplate
from tokenmill.sources.documents import Documents
from tokenmill.sources.units import Unit
from tokenmill.tokenizer.resolve import Tokenizer


@dataclass(frozen=True)
class Rendering:
    template: ChatTemplate | None
    tokenizer: Tokenizer
    train_on: str

    def __call__(self, documents: Documents, unit: Unit) -> Documents:
        from tokenmill.chat.render import render_all

        rendered, dropped, bad = render_all(documents.conversations, self.template, self.tokenizer, self.train_on)
        return replace(documents, rendered=rendered).without(dropped, bad)
