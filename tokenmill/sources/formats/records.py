"""Pick the needed fields out of parsed JSON objects, nested fields included."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import repeat
from typing import Any

import numpy as np

from tokenmill.sources.chats import is_conversation
from tokenmill.sources.reading import Reading
from tokenmill.sources.rows import LIKELY_TEXT, OTHER_KEY, Rows, beside_names, choose_columns

MAX_NESTING = 500
TOO_DEEP = f"it is nested deeper than the limit of {MAX_NESTING} levels"
_NAMED_LEVELS = 8

Path = tuple[str, ...]


def _leaves(record: dict[str, Any], prefix: Path = ()) -> Iterator[tuple[Path, Any]]:
    for key, value in record.items():
        yield (*prefix, key), value
        if isinstance(value, dict) and len(prefix) < _NAMED_LEVELS:
            yield from _leaves(value, (*prefix, key))


def _look_up(value: Any, path: Path) -> Any:
    for step in path:
        if not isinstance(value, dict):
            return None
        spelled = step if step in value else next((key for key in value if key.lower() == step.lower()), step)
        value = value.get(spelled)
    return value


def is_too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(MAX_NESTING):
        level = [
            inner
            for outer in level
            for inner in (outer.values() if isinstance(outer, dict) else outer)
            if isinstance(inner, dict | list)
        ]
        if not level:
            return False
    return True


class Fields:
    """The fields to read, chosen from a file's first rows so that all its units agree."""

    def __init__(self, head: Iterable[dict[str, Any]], reading: Reading) -> None:
        paths: dict[str, Path] = {}
        text_names: dict[str, None] = {}
        for record in head:
            for path, value in _leaves(record):
                paths[name := ".".join(path)] = path
                if value is None or isinstance(value, str):
                    text_names[name] = None
        texts, values = choose_columns(reading, paths, text_names)
        self._of_messages, self._beside = bool(reading.messages), beside_names(reading)
        self.texts = [paths[name] for name in texts]
        self.values = {wanted: paths[name] for wanted, name in values.items()}

    @staticmethod
    def _column(records: Sequence[dict[str, Any]], path: Path) -> list[Any]:
        column = list(map(dict.get, records, repeat(path[0])))
        if len(path) > 1 or None in column:
            return [_look_up(record, path) for record in records]
        return column

    def rows(self, records: Sequence[dict[str, Any]], places: np.ndarray, bad: dict[int, str]) -> Rows:
        texts = [self._column(records, path) for path in self.texts]
        values = {name: self._column(records, path) for name, path in self.values.items()}
        other_keys = {}
        for index in [index for index, text in enumerate(texts[0]) if not text] if not all(texts[0]) else ():
            if not any(column[index] for column in texts) and (key := self.other_key(records[index])):
                other_keys[index] = key
        beside = self._beside_columns(records) if self._beside else {}
        return Rows(places, texts, values, bad, {OTHER_KEY: other_keys} if other_keys else {}, beside=beside)

    def _beside_columns(self, records: Sequence[dict[str, Any]]) -> dict[str, list[Any]]:
        """Collect the columns that add to a conversation. Any row may be the first to have one."""
        *outer, _ = self.texts[0]
        levels = [each for each in self._column(records, tuple(outer)) if isinstance(each, dict)] if outer else records
        keys = {key.lower() for key in set().union(*levels)}
        return {name: self._column(records, (*outer, name)) for name in self._beside if name in keys}

    def other_key(self, record: dict[str, Any]) -> str | None:
        """Return where a row with no text seems to keep it. One that has the chosen key is more likely just empty."""
        leaves = dict(_leaves(record))
        held = {path: len(value) for path, value in leaves.items() if isinstance(value, str) and value.strip()}
        likely = [path for path in held if path[-1].lower() in LIKELY_TEXT]
        chosen = {".".join(path).lower() for path in self.texts}
        absent = not any(".".join(path).lower() in chosen for path in leaves)
        if self._of_messages:
            others = [path for path, value in leaves.items() if is_conversation(value)] + likely
            best = others[0] if others and absent else None
        else:
            best = max(likely or (held if absent else ()), key=held.__getitem__, default=None)
        return ".".join(best).encode(errors="replace").decode()[:80] if best else None
