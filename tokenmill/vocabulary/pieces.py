"""Cut documents into pieces, so that one long document can be sampled, and a trainer meets no endless word."""

import numpy as np

#: A piece ends at the first white space after this many bytes.
PIECE_BYTES = 4 << 10
#: Text with no white space, such as DNA, is cut this often. A trainer's time grows with the square of a word's length.
WORD_BYTES = 1 << 10


def _every(step: int, edges: np.ndarray) -> np.ndarray:
    """The places inside each stretch that are a multiple of `step` from its start."""
    long = np.flatnonzero(np.diff(edges) > step)
    counts = (edges[long + 1] - edges[long] - 1) // step
    numbers = np.arange(1, counts.sum() + 1) - np.repeat(np.cumsum(counts) - counts, counts)
    return np.repeat(edges[long], counts) + step * numbers


def piece_edges(data: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """Finer offsets into the same UTF-8. A document's pieces depend on that document alone."""
    is_space, is_break = (data == ord(" ")) | (data == ord("\n")), np.zeros(len(data) + 1, bool)
    np.greater(is_space[1:], is_space[:-1], out=is_break[1:-1])  # a run of white space belongs to the next word
    is_break[offsets] = True
    breaks = np.flatnonzero(is_break)
    within_words = _every(WORD_BYTES, breaks)
    for _ in range(3):  # back to the start of a character
        within_words -= data[within_words] >> 6 == 0b10
    between_words = breaks[np.searchsorted(breaks, _every(PIECE_BYTES, offsets))]
    return np.unique(np.concatenate([offsets, between_words, within_words]))
