"""`after` leaves out what the earlier runs saw. With `max_epochs`, the cursor brings it back in a later epoch."""

import numpy as np

from tokenmill.mixing.rules.rule import Candidates, Rule

#: A column that the cursor adds: how often the document was served.
PASSES_MADE = "passes"


def _served(documents: Candidates) -> np.ndarray | None:
    return documents.columns[PASSES_MADE] > 0 if PASSES_MADE in documents.columns else None


SERVED = Rule("served", _served, outranks=True)
