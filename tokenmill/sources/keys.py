"""What decides a unit's documents, for the keys of its parts and the fingerprint of a build.

A setting enters only when it is set, and a correction only where it applies, so that right parts stay cached.
"""

from collections.abc import Iterable
from typing import Any

from tokenmill.sources.formats.corrections import row_corrections
from tokenmill.sources.origins.hub import PINNED
from tokenmill.sources.rows import Reading
from tokenmill.sources.units import InputFile


def corrections(files: Iterable[InputFile], reading: Reading) -> list[str]:
    """A name for each way in which an earlier release may have misread these files."""
    return sorted({name for file in files for name in row_corrections(file, reading)})


def file_key(file: InputFile) -> tuple[Any, ...]:
    # A Hub file's identity is a hash of its content, and holds from commit to commit.
    url = None if file.url.startswith(PINNED) else file.url
    return url, file.identity, file.format, file.compression, *([file.options] if file.options else [])


def reading_key(files: Iterable[InputFile], reading: Reading) -> tuple[Any, ...]:
    where = [(each.column, each.operator, each.values) for each in reading.where]
    later = {"quotes": reading.quotes, "field": reading.field, "corrections": corrections(files, reading)}
    return reading.text, where, reading.encoding, reading.separator, *(item for item in later.items() if item[1])
