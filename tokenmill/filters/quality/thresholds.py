"""Judge documents by their stored signals. NumPy is enough, so moving a threshold loads no compiler."""

import numpy as np

from tokenmill.recipe.quality import RULE_SETS, STOP_WORDS, Threshold, thresholds

SIGNALS = np.dtype(
    list(
        {
            each.signal: (each.signal, "<u4" if each.scale == "count" else "<f4")
            for each in thresholds({rule_set: {} for rule_set in RULE_SETS})
        }.values()
    )
)


def values(signals: np.ndarray, threshold: Threshold) -> np.ndarray:
    """Return what `threshold` looks at in each document."""
    return signals[threshold.signal].astype(np.float64)


def fails(signals: np.ndarray, threshold: Threshold) -> np.ndarray:
    """Tell which documents fail a threshold.

    A document that is exactly at the limit passes, so the limit is rounded as the signals were.
    """
    limit = threshold.limit if threshold.scale == "count" else float(np.float32(threshold.limit))
    found = values(signals, threshold)
    return found < limit if threshold.bound == "min" else found > limit


def edges(threshold: Threshold) -> np.ndarray:
    """Return the edges of a histogram that shows both sides of the limit. Larger values belong in the last bin."""
    if threshold.signal == "stop_words":
        return np.arange(len(STOP_WORDS) + 2.0)
    if threshold.scale == "count":
        steps = np.outer(10.0 ** np.arange(1, 7), [1, 1.5, 2, 3, 5, 7]).ravel()
        return np.unique(np.r_[0, steps[steps <= 1e6], threshold.limit])
    if threshold.scale == "length":
        return np.linspace(0, 20 * max(1, np.ceil(threshold.limit / 20)), 41)
    top = next((top for top in (0.1, 0.4) if 0 < threshold.limit <= top / 2), 1)
    return np.linspace(0, top, 41).round(6)
