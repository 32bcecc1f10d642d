"""With `dedup`, the first chosen document keeps a text."""

import numpy as np

from tokenmill.mixing.hashing import repeats
from tokenmill.mixing.rules.rule import Candidates, Rule


def _claimed(documents: Candidates) -> np.ndarray | None:
    if documents.claims is None or documents.claims.chosen is None:
        return None
    kept, dropped = np.flatnonzero(documents.kept), np.zeros(len(documents.fates), bool)
    hashes = documents.columns["hash"].take(kept)
    dropped[kept] = repeats(hashes) | documents.claims.chosen.contains(hashes)
    return dropped


DUPLICATE = Rule("duplicate", "an earlier document has its text", _claimed, outranks=True)
