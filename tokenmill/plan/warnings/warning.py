"""A warning, and the codes that `accept` takes."""

from typing import NamedTuple

CODES = (
    *("accelerator", "bos", "counts", "empty-column", "empty-rows", "empty-split", "empty-stage", "eos", "epochs"),
    *("file-order", "hub-formats", "hub-lines", "lost-text", "missing-shards", "no-training", "no-validation"),
    *("one-document", "repeated-header", "shares", "special-tokens", "stray-files", "uint32", "unknown-tokens"),
    *("unused-source", "white-space", "mostly-dropped", "unread-column", "earlier-inputs", "unread-tokens"),
)


class Surprise(NamedTuple):
    """Something that is legal and almost never meant. Its text names the key that settles it."""

    code: str
    source: str | None
    text: str

    def __str__(self) -> str:
        return f"[{self.code}] {self.text}"


def accepting(code: str, source: str | None, text: str) -> Surprise:
    return Surprise(code, source, f"{text} If that is meant, set accept: [{code}].")
