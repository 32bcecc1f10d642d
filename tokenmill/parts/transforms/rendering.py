"""Conversations through the chat template, or a prompt joined to its completion."""

from dataclasses import dataclass, replace

from tokenmill.chat.template import ChatTemplate
from tokenmill.sources.documents import Documents
from tokenmill.sources.rows import UNREAD_COLUMN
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
        grounded = [index for index, each in enumerate(documents.conversations) if each.documents is not None]
        if grounded and self.template and "documents" not in self.template.text:
            documents = documents.noting(UNREAD_COLUMN, len(grounded), grounded[0], "documents")
        return replace(documents, rendered=rendered).without(dropped, bad)
