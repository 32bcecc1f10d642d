"""What a reader is asked for. Planning needs it too, so it imports neither NumPy nor Arrow."""

from dataclasses import dataclass, fields, replace
from typing import Any

from tokenmill.digest import digest, field_values
from tokenmill.inputs.folders import folder_values
from tokenmill.inputs.hub import PINNED
from tokenmill.inputs.units import InputFile, Unit
from tokenmill.inputs.web import stable_url
from tokenmill.recipe.model import Input
from tokenmill.recipe.where import Comparison, parse_comparison


@dataclass(frozen=True)
class Reading:
    """The settings that decide which texts a unit yields."""

    text: tuple[str, ...] = ()
    where: tuple[Comparison, ...] = ()
    encoding: str = "utf-8"
    separator: str | None = None
    quotes: str | None = None
    field: str | None = None
    score: str | None = None  # a numeric column to bring along
    messages: str | None = None
    prompt: str | None = None
    completion: str | None = None
    train_on: str | None = None  # for a message's own `weight` to be checked against
    every_column: bool = False  # bring all the columns along, to see what the file holds

    @staticmethod
    def of(given: Input) -> "Reading":
        where = tuple(map(parse_comparison, given.where))
        plain = Reading(tuple(given.text), where, given.encoding, given.separator, given.quotes, given.field)
        train_on = getattr(given, "train_on", None)
        return replace(
            plain, messages=given.messages, prompt=given.prompt, completion=given.completion, train_on=train_on
        )

    @property
    def columns(self) -> tuple[str, ...]:
        """The columns that the recipe names for its documents."""
        return tuple(filter(None, (self.messages, self.prompt, self.completion))) or self.text

    @property
    def is_chat(self) -> bool:
        return bool(self.messages or self.prompt)

    @property
    def values(self) -> list[str]:
        """The columns needed besides the text."""
        return list(dict.fromkeys([each.column for each in self.where] + ([self.score] if self.score else [])))

    @property
    def codec(self) -> str:
        return "utf-8-sig" if self.encoding == "utf-8" else self.encoding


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
