"""What a reader is asked for. Planning needs it too, so it imports neither NumPy nor Arrow."""

import dataclasses
from dataclasses import dataclass, replace
from typing import Any

from tokenmill.chat.conversation import MessageStyle
from tokenmill.digest import digest, field_values
from tokenmill.inputs.folders import PATH_COLUMNS, path_values
from tokenmill.inputs.hub import PINNED
from tokenmill.inputs.units import InputFile, Unit
from tokenmill.inputs.web import stable_url
from tokenmill.recipe.model import Evaluation, Input, Source, TokenShape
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
    fields: tuple[str, ...] = ()  # other columns to bring along
    as_markup: bool = True  # whether a page stays as it is, and so is read as any text file
    ids: str | None = None
    shape: TokenShape | None = None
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
        shared: Any = {key: tuple(each) if isinstance(each, list) else each for key, each in given if key in _SHARED}
        reading = Reading(
            **shared,
            where=tuple(map(parse_comparison, given.where)),
            style=MessageStyle(tuple(given.roles.items())),
            as_items=isinstance(given, Evaluation),
        )
        if not isinstance(given, Source):
            return reading
        fields = [*given.map.columns] if given.map else []
        fields += [given.block_domains.column] if given.block_domains else []
        # A path's values must be in the key of the parts. Any other column is read when it is needed.
        fields += [given.split_by] if given.split_by and given.split_by.casefold() in PATH_COLUMNS else []
        style = reading.style._replace(train_on=given.train_on, train_flag=given.train_flag)
        return replace(reading.with_fields(*fields), as_markup=given.extract == "none", shape=given.shape, style=style)

    def with_fields(self, *names: str) -> "Reading":
        return replace(self, fields=tuple(dict.fromkeys([*self.fields, *names])))

    @property
    def columns(self) -> tuple[str, ...]:
        """The columns that the recipe names for its documents."""
        named = *self.messages, *self.user, self.assistant, self.system, self.history, *self.prompt, self.completion
        return tuple(filter(None, (*named, self.ids))) or self.text

    @property
    def templated(self) -> bool:
        return bool(self.messages or self.user)

    @property
    def needs_objects(self) -> bool:
        """Whether JSON's rows must become Python's objects, and cannot stay in Arrow's columns."""
        return self.templated or self.as_items or self.every_column

    @property
    def is_chat(self) -> bool:
        return bool(self.templated or self.prompt)

    @property
    def values(self) -> list[str]:
        """The columns needed besides the text."""
        named = *(each.column for each in self.where), self.score, *self.fields
        return list(dict.fromkeys(filter(None, named)))

    @property
    def codec(self) -> str:
        return "utf-8-sig" if self.encoding == "utf-8" else self.encoding


#: The settings that a recipe gives under the same name, and in the same form.
_SHARED = {each.name for each in dataclasses.fields(Reading)} - {"where", "score"}
_FILE_FIELDS = [
    field.name for field in dataclasses.fields(InputFile) if field.name not in ("url", "name", "order_name")
]


def _file_values(file: InputFile, reading: Reading) -> list[Any]:
    """Return what identifies a file in a cache key.

    A Hub file's identity hashes its content, so of its URL only what the recipe reads from it counts.
    """
    values = [*(getattr(file, name) for name in _FILE_FIELDS), sorted(path_values(file, reading.values).items())]
    return values if file.url.startswith(PINNED) else [*values, stable_url(file.url)]


def unit_key(unit: Unit, reading: Reading) -> str:
    """Hash every field of the unit and of its files, but for the names that people see."""
    return digest(field_values(unit) | {"files": [_file_values(file, reading) for file in unit.files]})
