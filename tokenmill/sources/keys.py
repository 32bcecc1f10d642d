"""Hash what decides a unit's rows, for the keys of its parts and the fingerprint of a build."""

from dataclasses import fields
from typing import Any

from tokenmill.digest import digest, field_values
from tokenmill.sources.folders.partitions import folder_values
from tokenmill.sources.origins.hub import PINNED
from tokenmill.sources.origins.signed import stable_url
from tokenmill.sources.reading import Reading
from tokenmill.sources.units import InputFile, Unit

_FILE_FIELDS = [field.name for field in fields(InputFile) if field.name not in ("url", "name", "order_name")]


def _file_values(file: InputFile, reading: Reading) -> list[Any]:
    """A Hub file's identity hashes its content, so of its URL only the folders that `where` reads count."""
    values = [getattr(file, name) for name in _FILE_FIELDS]
    if file.url.startswith(PINNED):
        return [*values, sorted(folder_values(file, [each.column for each in reading.where]).items())]
    return [*values, stable_url(file.url)]


def unit_key(unit: Unit, reading: Reading) -> str:
    """Hash every field of the unit and of its files, but for the names that people see."""
    return digest(field_values(unit) | {"files": [_file_values(file, reading) for file in unit.files]})
