"""Number the files that a layout's documents come from. An archive may have millions, so they are no objects."""

from bisect import bisect_right
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from tokenmill.mixing.history.passes import file_address
from tokenmill.sources.units import InputFile, member_file
from tokenmill.storage.spill import Spill, Stored


class _Numbered(NamedTuple):
    source: str
    file: InputFile
    names: Stored | None = None  # of an archive's members, end to end
    edges: Stored | None = None


class InputTable:
    def __init__(self, spill: Spill) -> None:
        self._spill, self._count = spill, 0
        self._entries: list[_Numbered] = []
        self._firsts: list[int] = []
        self._numbers: dict[tuple[str, InputFile], int] = {}

    def _add(self, entry: _Numbered, count: int) -> int:
        self._entries.append(entry)
        self._firsts.append(first := self._count)
        self._count += count
        return first

    def number_files(self, source: str, files: tuple[InputFile, ...], indices: np.ndarray) -> np.ndarray:
        for file in files:
            if (source, file) not in self._numbers:
                self._numbers[source, file] = self._add(_Numbered(source, file), 1)
        return np.array([self._numbers[source, file] for file in files], np.uint32)[indices]

    def number_members(
        self, source: str, archive: InputFile, members: Mapping[int, str], indices: np.ndarray
    ) -> np.ndarray:
        present, places = np.unique(indices, return_inverse=True)
        names = [members[number].encode(errors="surrogatepass") for number in present.tolist()]
        stored = map(self._spill.put, (np.frombuffer(b"".join(names), np.uint8), np.cumsum([0, *map(len, names)])))
        return self._add(_Numbered(source, archive, *stored), len(names)) + places

    def address(self, number: int) -> int:
        stored = self._entries[bisect_right(self._firsts, number) - 1].file
        return file_address(stored.name, stored.size, self[number][1].name)

    def __getitem__(self, number: int) -> tuple[str, InputFile]:
        """The source and the file."""
        at = bisect_right(self._firsts, number) - 1
        source, file, names, edges = self._entries[at]
        if names and edges:
            start, end = self._spill.get(edges, number - self._firsts[at], number - self._firsts[at] + 2).tolist()
            file = member_file(file, self._spill.get(names, start, end).tobytes().decode(errors="surrogatepass"))
        return source, file
