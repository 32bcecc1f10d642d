"""Where a release took wrong rows from a file."""

from tokenmill.sources.rows import Reading
from tokenmill.sources.units import InputFile


def row_corrections(file: InputFile, reading: Reading) -> list[str]:
    return []
