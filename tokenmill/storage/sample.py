"""A hash of a few ranges of a file, which tells most files of one size apart. Manifests store it, so it is fixed."""

import hashlib

from tokenmill.storage.location import Location

RANGES = 4
RANGE_BYTES = 16 << 10
SAMPLE_BYTES = RANGES * RANGE_BYTES


def sample_spans(size: int) -> list[tuple[int, int]]:
    """The head, the tail, and evenly between them."""
    length = min(size, RANGE_BYTES)
    starts = sorted({(size - length) * index // (RANGES - 1) for index in range(RANGES)})
    return [(start, start + length) for start in starts if length]


def sample_of(location: Location, size: int) -> str:
    return hashlib.sha256(b"".join(location.read(*span) for span in sample_spans(size))).hexdigest()
