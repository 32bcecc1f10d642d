"""How a source's rows thin out, from those that were read to those that were kept."""

from dataclasses import dataclass

from tokenmill.format.manifest import SourceRecord
from tokenmill.format.reasons import MEANINGS
from tokenmill.format.text import count, size


@dataclass(frozen=True)
class Loss:
    reason: str
    rows: int
    amount: str  # of their text, where the manifest has it
    left: int  # rows, after this reason and those before it


def amount(tokens: int | None, text_bytes: int | None) -> str:
    """What was dropped before it was encoded has only bytes."""
    known = [f"{count(tokens)} tokens" if tokens else "", size(text_bytes) if text_bytes else ""]
    return " and ".join(filter(None, known))


def losses(source: SourceRecord) -> list[Loss]:
    found, left = [], source["rows_read"]
    for reason in {**MEANINGS, **source["dropped"]}:
        if rows := source["dropped"].get(reason):
            left -= rows
            text = amount(source.get("dropped_tokens", {}).get(reason), source.get("dropped_bytes", {}).get(reason))
            found.append(Loss(reason, rows, text, left))
    return found


def kept_amount(source: SourceRecord) -> str:
    """Each document counted once, in any split."""
    train = source["delivered"].get("train", 0)
    return amount(sum(source["delivered"].values()) - train + round(train / max(source["epochs"], 1)), None)
