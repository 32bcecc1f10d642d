"""Hashes of settings, for cache keys and seeded choices."""

import dataclasses
import json
import numbers
from collections.abc import Iterable, Mapping
from typing import Any

import xxhash

from tokenmill.version import BYTES_VERSION


def digest(*values: Any) -> str:
    """Hash any JSON values to 128 bits, in hex. The order of a mapping's keys counts."""
    return xxhash.xxh3_128_hexdigest(json.dumps(values, separators=(",", ":")).encode())


def library_version(name: str) -> str:
    from importlib import metadata  # slow to import, and a plain build asks for no version

    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        return "absent"


def field_values(value: Any) -> dict[str, Any]:
    """Return a dataclass's fields, less those that are declared with `compare=False`."""
    return {field.name: getattr(value, field.name) for field in dataclasses.fields(value) if field.compare}


def _as_json(value: Any) -> Any:
    if value is None or type(value) in (str, int, float, bool):
        return value
    if isinstance(value, list | tuple):
        return [_as_json(item) for item in value]
    if isinstance(value, Mapping):
        return {str(name): _as_json(item) for name, item in value.items()}
    kind = type(value).__name__
    if isinstance(value, str | numbers.Number):
        return {kind: str(value)}
    content = value.key_values if hasattr(value, "key_values") else field_values(value)
    versions = [library_version(name) for name in getattr(value, "libraries", ())]
    return {kind: _as_json(content), "libraries": versions}


def cache_key(*values: Any) -> str:
    """Hash JSON values and dataclasses, with the number that a release raises when it changes bytes.

    A dataclass gives its name and all its fields, so a new setting cannot be left out. It may give a
    `key_values` property in their place, and names in `libraries` those whose version matters.
    """
    return digest(BYTES_VERSION, _as_json(values))


def salt(*values: Any) -> int:
    """Hash any JSON values to 64 bits."""
    return int(digest(*values)[:16], 16)


def checksum(buffers: Iterable[Any]) -> str:
    state = xxhash.xxh3_128()
    for buffer in buffers:
        state.update(buffer)
    return state.hexdigest()
