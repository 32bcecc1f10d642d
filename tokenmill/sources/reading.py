"""What a reader is asked for. Planning needs it too, so it imports neither NumPy nor Arrow."""

import dataclasses
from dataclasses import dataclass, fields
from typing import Any

from tokenmill.chat.conversation import MessageStyle
from tokenmill.digest import digest, field_values
from tokenmill.inputs.folders import folder_values
from tokenmill.inputs.hub import PINNED
from tokenmill.inputs.units import InputFile, Unit
from tokenmill.inputs.web import stable_url
from tokenmill.recipe.model import Evaluation, Input, Source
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
    messages: tuple[str, ...] = ()
    user: tuple[str, ...] = ()
    assistant: str | None = None
    system: str | None = None
    history: str | None = None
    prompt: tuple[str, ...] = ()
    completion: str | None = None
    style: MessageStyle = dataclasses.field(default_factory=MessageStyle)
    as_items: bool = False  # of an evaluation set: a cell may be a list or a number, and each piece is marked off
    every_column: bool = False  # bring all the columns along, to see what the file holds

    @staticmethod
    def of(given: Input) -> "Reading":
        trained = (given.train_on, given.train_flag) if isinstance(given, Source) else ()
        return Reading(
            text=tuple(given.text),
            where=tuple(map(parse_comparison, given.where)),
            encoding=given.encoding,
            separator=given.separator,
            quotes=given.quotes,
            field=given.field,
            messages=tuple(given.messages),
            user=tuple(given.user),
            assistant=given.assistant,
            system=given.system,
            history=given.history,
            prompt=tuple(given.prompt),
            completion=given.completion,
            style=MessageStyle(tuple(given.roles.items()), *trained),
            as_items=isinstance(given, Evaluation),
        )

    @property
    def columns(self) -> tuple[str, ...]:
        """The columns that the recipe names for its documents."""
        named = *self.messages, *self.user, self.assistant, self.system, self.history, *self.prompt, self.completion
        return tuple(filter(None, named)) or self.text

    @property
    def templated(self) -> bool:
        return bool(self.messages or self.user)

    @property
    def is_chat(self) -> bool:
        return bool(self.templated or self.prompt)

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
