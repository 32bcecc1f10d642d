"""What a reader is asked for. Planning needs it too, so it imports neither NumPy nor Arrow."""

from dataclasses import dataclass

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

    @staticmethod
    def of(given: Input) -> "Reading":
        where = tuple(map(parse_comparison, given.where))
        return Reading(tuple(given.text), where, given.encoding, given.separator, given.quotes, given.field)

    @property
    def values(self) -> list[str]:
        """The columns needed besides the text."""
        return list(dict.fromkeys([each.column for each in self.where] + ([self.score] if self.score else [])))

    @property
    def codec(self) -> str:
        return "utf-8-sig" if self.encoding == "utf-8" else self.encoding
