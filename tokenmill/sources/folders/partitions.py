"""Hive partitions: a folder named `lang=en` gives its files a column."""

from collections.abc import Iterable
from urllib.parse import unquote

from tokenmill.sources.units import InputFile

_NO_VALUE = ("__HIVE_DEFAULT_PARTITION__", "")


def folder_values(file: InputFile, columns: Iterable[str]) -> dict[str, str | None]:
    """For those of `columns` that a folder in the file's path, as the recipe spells it, is named for."""
    if "=" not in file.name:
        return {}
    steps = (step.partition("=") for step in file.name.split("/")[:-1])
    values = {unquote(key).casefold(): None if value in _NO_VALUE else unquote(value) for key, at, value in steps if at}
    return {column: values[column.casefold()] for column in columns if column.casefold() in values}
