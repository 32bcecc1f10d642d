"""`redact`: stand-ins for addresses, in each text or message."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from tokenmill.chat.conversation import Conversation
from tokenmill.cleaning.redact import redacted
from tokenmill.sources.documents import Documents
from tokenmill.sources.units import Unit
from tokenmill.tokenizer.utf8 import binary_array


@dataclass(frozen=True)
class Redaction:
    kinds: tuple[str, ...]

    def _in_messages(self, conversations: Sequence[Conversation]) -> list[Conversation]:
        """One walk gathers the texts for the kernel, and a second puts them back."""
        said: list[bytes] = []

        def gather(text: str) -> str:
            said.append(text.encode())
            return text

        for each in conversations:
            each.with_texts(gather)
        done = iter(redacted(binary_array(said), self.kinds)[0].to_pylist())
        return [each.with_texts(lambda _: next(done).decode()) or each for each in conversations]

    def __call__(self, documents: Documents, unit: Unit) -> Documents:
        conversations = self._in_messages(documents.conversations) if documents.conversations else []
        if conversations:
            texts = binary_array([each.text().encode() for each in conversations])
            changed = np.array([new != old for new, old in zip(conversations, documents.conversations, strict=True)])
        else:
            texts, changed = redacted(documents.texts, self.kinds)
        if not changed.any():
            return documents
        noted = documents.noting("redacted", int(changed.sum()), int(changed.argmax()))
        return replace(noted, texts=texts, conversations=conversations)
