"""Drop documents by the length of their text, without its BOS and EOS."""

import numpy as np

from tokenmill.filters.rule import Candidates, Rule


def _empty(documents: Candidates) -> np.ndarray:
    return documents.columns["length"] == documents.specials


def _too_short(documents: Candidates) -> np.ndarray | None:
    least = documents.source.min_length
    return documents.columns["length"] < least + documents.specials if least else None


def _too_long(documents: Candidates) -> np.ndarray | None:
    most = documents.source.max_length
    return None if most is None else documents.columns["length"] > most + documents.specials


EMPTY = Rule("empty", "no text", _empty)
TOO_SHORT = Rule("too_short", "below min_length", _too_short)
TOO_LONG = Rule("too_long", "above max_length", _too_long)
