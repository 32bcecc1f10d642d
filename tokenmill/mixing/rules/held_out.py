"""No text is in two splits. A share needs no rule for that, since it goes by the text's hash."""

import numpy as np

from tokenmill.mixing.rules.rule import Candidates, Rule


def _in_another_split(documents: Candidates) -> np.ndarray | None:
    held = documents.claims.held if documents.claims else {}
    found = [
        (documents.fates != split) & texts.contains(documents.columns["hash"]) for split, texts in held.items() if texts
    ]
    return np.logical_or.reduce(found) if found else None


HELD_OUT = Rule("held_out", "its text is in another split", _in_another_split, outranks=True)
