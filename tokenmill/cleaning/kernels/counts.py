"""What the kernels count in a text. The signals are ratios of these."""

import numpy as np

from tokenmill.cleaning.compiled import kernel

COUNTS = np.dtype(
    [
        (name, np.int64)
        for name in (
            "chars",
            "pieces",  # words and punctuation marks
            "words",
            "word_chars",
            "alphabetic",
            "stop_words",  # a bit for each
            "hashes",
            "ellipses",
            "breaks",
            "lines",
            "bullet_lines",
            "ellipsis_lines",
            "written_lines",  # not blank
            "punctuated_lines",
            "short_lines",
        )
    ]
)

#: A hash starts at SEED, and takes in a character as `(hash ^ point) * PRIME`.
SEED = np.uint64(0xCBF29CE484222325)
PRIME = np.uint64(0x9E3779B97F4A7C15)


@kernel
def chained(first: np.uint64, second: np.uint64) -> np.uint64:
    """The hash of one thing after another."""
    return (first ^ first >> np.uint64(32)) * PRIME + second


def hashes_of(words: list[str]) -> np.ndarray:
    hashes = []
    for word in words:
        value = int(SEED)
        for character in word:
            value = (value ^ ord(character)) * int(PRIME) % 2**64
        hashes.append(value)
    return np.array(hashes, np.uint64)
