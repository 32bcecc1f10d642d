"""Record which documents each split holds. No token is in a layout, and its tables lie on disk."""

from bisect import bisect_right
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import count
from typing import NamedTuple

import numpy as np

from tokenmill.digest import salt
from tokenmill.filters.decontaminate import OverlapTally
from tokenmill.filters.score import SortKeyColumn
from tokenmill.inputs.units import InputFile, member_file
from tokenmill.mixing.history import History
from tokenmill.mixing.ledger import Ledger
from tokenmill.mixing.passes import file_address
from tokenmill.mixing.stream import shuffled_order
from tokenmill.mixing.supply import SourceParts
from tokenmill.parts.job import Part
from tokenmill.tables.hashing import permutation
from tokenmill.tables.records import Spill, SpilledArray, Table, rows_of, source_order


class _Numbered(NamedTuple):
    source: str
    file: InputFile
    names: SpilledArray | None = None  # of an archive's members, end to end
    edges: SpilledArray | None = None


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
        """Return the source and the file that a number stands for."""
        at = bisect_right(self._firsts, number) - 1
        source, file, names, edges = self._entries[at]
        if names and edges:
            start, end = self._spill.get(edges, number - self._firsts[at], number - self._firsts[at] + 2).tolist()
            file = member_file(file, self._spill.get(names, start, end).tobytes().decode(errors="surrogatepass"))
        return source, file


class ChosenDocuments(NamedTuple):
    """Documents of one source, sorted by part and by their order in it."""

    documents: SpilledArray
    scores: SpilledArray | None
    epoch: int
    parts: np.ndarray
    part_edges: np.ndarray  # the row at which each of those parts starts, with the end last
    part_tokens: np.ndarray
    times: int = 1  # under `repeat`, how many copies of these documents the stage has
    copy: int = 0  # and which one this is
    text_bytes: int = 0

    @staticmethod
    def of(documents: np.ndarray, scores: np.ndarray | None, epoch: int, spill: Spill) -> "ChosenDocuments":
        documents = documents.take(order := source_order(documents))
        parts = documents["part"]
        firsts = np.flatnonzero(np.append(True, parts[1:] != parts[:-1]))
        return ChosenDocuments(
            spill.put(documents),
            None if scores is None else spill.put(scores.take(order)),
            epoch,
            parts[firsts],
            np.append(firsts, len(documents)),
            np.add.reduceat(documents["length"], firsts, dtype=np.int64),
        )

    def repeated(self, times: int) -> list["ChosenDocuments"]:
        return [self._replace(times=times, copy=copy) for copy in range(times)]

    @property
    def tokens(self) -> int:
        return int(self.part_tokens.sum())


def tokens_of(chosen: Iterable[ChosenDocuments]) -> int:
    return sum(each.tokens for each in chosen)


class SpanDocuments(NamedTuple):
    name: str
    asked: dict[str, int | None]
    chosen: dict[str, list[ChosenDocuments]]  # by source
    ramp: dict[str, tuple[float, float]]  # each source's first and last share, if any moves


@dataclass(frozen=True)
class Layout:
    splits: dict[str, list[SpanDocuments]]
    spill: Spill
    parts: list[Part]  # by the numbers that documents know them by
    files: InputTable
    ledgers: dict[str, Ledger]
    overlaps: OverlapTally
    sources: dict[str, SourceParts]
    history: History | None
    groups: dict[str, np.ndarray]  # by held-out split, those of `split_by`


def allowed_tokens(documents: list[ChosenDocuments], max_epochs: float) -> int:
    """Count the tokens that `max_epochs` still allows.

    A document that earlier runs served n times has epoch n, and has used up that many passes.
    """
    return int(tokens_of(documents) * max_epochs) - sum(each.tokens * each.epoch for each in documents)


def later_epochs(documents: list[ChosenDocuments], spill: Spill, seed: int | None) -> Iterator[tuple[int, bool, Table]]:
    """Yield the documents again and again, reshuffled, each table with its epoch and whether it is new here."""
    for epoch in count(1):
        due = [each for each in documents if each.epoch <= epoch]
        for number, index in enumerate(range(len(due)) if seed is None else permutation(len(due), salt(seed, epoch))):
            again = due[index]
            table = {"document": spill.get(again.documents)}
            table |= {SortKeyColumn.name: spill.get(again.scores)} if again.scores else {}
            if seed is not None:
                table = rows_of(table, shuffled_order(table["document"]["length"], salt(seed, epoch, number)))
            yield epoch, again.epoch == epoch and not again.copy, table
