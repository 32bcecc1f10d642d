"""Drop the documents whose text, or most of it, an earlier one has."""

from dataclasses import dataclass

import numpy as np

from tokenmill.filters.dedup.signatures import SIGNATURE, conversation_signatures, signatures_of
from tokenmill.filters.rule import Candidates, Rule
from tokenmill.filters.splits import PASSES_MADE
from tokenmill.parts.columns import Column
from tokenmill.plan.plan import Plan
from tokenmill.sources.documents import Documents
from tokenmill.tables.hashing import repeats


@dataclass(frozen=True)
class SignatureColumn(Column):
    name = "signature"
    dtype = SIGNATURE

    def values(self, documents: Documents) -> np.ndarray:
        if documents.conversations:
            return conversation_signatures(documents.conversations)
        return signatures_of(documents.texts)


def _claimed(documents: Candidates) -> np.ndarray | None:
    if documents.claims is None or documents.claims.chosen is None:
        return None
    kept, dropped = np.flatnonzero(documents.kept), np.zeros(len(documents.outcomes), bool)
    hashes = documents.columns["hash"].take(kept)
    dropped[kept] = repeats(hashes) | documents.claims.chosen.contains(hashes)
    return dropped


def _near(documents: Candidates) -> np.ndarray | None:
    if documents.claims is None or documents.claims.near is None:
        return None
    kept, dropped = np.flatnonzero(documents.kept), np.zeros(len(documents.outcomes), bool)
    signatures = documents.columns[SignatureColumn.name]
    if (served := documents.claims.near_served) and PASSES_MADE in documents.columns:
        unserved = kept[documents.columns[PASSES_MADE][kept] == 0]
        matches = served.matches(signatures.take(unserved))
        dropped[unserved] = (matches >= 0) & (matches < len(served))
        kept = kept[~dropped[kept]]
    dropped[kept] = documents.claims.near.matches(signatures.take(kept)) >= 0
    return dropped


def _column(plan: Plan, source: str) -> SignatureColumn | None:
    return SignatureColumn() if plan.recipe.similarity else None


DUPLICATE = Rule("duplicate", "an earlier document has its text", _claimed, outranks=True)
NEAR_DUPLICATE = Rule("near_duplicate", "an earlier document has most of its text", _near, _column, outranks=True)
