"""Hashes of settings, for cache keys and seeded choices."""

import json
from collections.abc import Iterable
from typing import Any

import xxhash


def digest(*values: Any) -> str:
    """128 bits, in hex, of any JSON values. The order of a mapping's keys counts."""
    return xxhash.xxh3_128_hexdigest(json.dumps(values, separators=(",", ":")).encode())


def salt(*values: Any) -> int:
    """64 bits of any JSON values."""
    return int(digest(*values)[:16], 16)


def checksum(buffers: Iterable[Any]) -> str:
    state = xxhash.xxh3_128()
    for buffer in buffers:
        state.update(buffer)
    return state.hexdigest()
