"""What a source lost to the rules: a few examples of each, and the signals that its thresholds cut."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from tokenmill.cleaning.quality import edges, fails, values
from tokenmill.format.manifest import ThresholdRecord
from tokenmill.mixing.rules.cleaning import LANGUAGE
from tokenmill.mixing.rules.duplicates import DUPLICATE, NEAR_DUPLICATE
from tokenmill.mixing.sieve import FATES
from tokenmill.mixing.tables.records import Destination
from tokenmill.mixing.tables.untaken import Table
from tokenmill.parts.columns.cleaning import LanguageColumn, SignalsColumn, SignatureColumn
from tokenmill.recipe.quality import RULE_SETS, Threshold
from tokenmill.sources.documents import EXAMPLES_KEPT


class DroppedDocument(NamedTuple):
    document: Any  # a `DOCUMENT`
    value: float | str | None = None
    high: int | None = None  # of a duplicate's hash
    signature: np.ndarray | None = None
    match: Any = None  # the `DOCUMENT` that it is a copy of, sought once the layout is whole


def _record(threshold: Threshold) -> ThresholdRecord:
    bins = [float(edge) for edge in edges(threshold)]
    return ThresholdRecord(
        rule_set=threshold.rule_set,
        name=threshold.name,
        meaning=threshold.meaning,
        bound=threshold.bound,
        limit=threshold.limit,
        dropped=0,
        dropped_tokens=0,
        edges=bins,
        counts=[0] * (len(bins) - 1),
    )


def _code(language: bytes) -> str:
    return language.decode() or "unknown"


@dataclass
class Losses:
    thresholds: list[Threshold]
    examples: dict[str, list[DroppedDocument]] = field(default_factory=dict)  # by reason, or by threshold
    records: dict[Threshold, ThresholdRecord] = field(default_factory=dict)
    languages: Counter[str] = field(default_factory=Counter)

    def _first(self, key: str, dropped: np.ndarray) -> list[int]:
        return np.flatnonzero(dropped)[: EXAMPLES_KEPT - len(self.examples.get(key, ()))].tolist()

    def _example(self, table: Table, row: int, reason: str) -> DroppedDocument:
        example = DroppedDocument(table["document"][row].copy())
        if reason == LANGUAGE.reason:
            return example._replace(value=_code(table[LanguageColumn.name][row]))
        if reason in (DUPLICATE.reason, NEAR_DUPLICATE.reason):
            signature = table[SignatureColumn.name][[row]] if SignatureColumn.name in table else None
            return example._replace(high=int(table["hash"]["high"][row]), signature=signature)
        return example

    def _cut(self, table: Table, fates: np.ndarray) -> None:
        """A histogram holds the documents that came as far as the first rule set."""
        reached = np.flatnonzero((fates < len(Destination)) | (fates >= FATES.index(RULE_SETS[0])))
        signals, documents = table[SignalsColumn.name].take(reached), table["document"].take(reached)
        left = np.ones(len(reached), bool)
        for threshold in self.thresholds:
            record = self.records[threshold] = self.records.get(threshold) or _record(threshold)
            measured, dropped = values(signals, threshold), fails(signals, threshold) & left
            left &= ~dropped
            record["dropped"] += int(dropped.sum())
            record["dropped_tokens"] += int(documents["length"].sum(where=dropped, dtype=np.int64))
            bins = np.searchsorted(record["edges"][1:-1], measured, "right")
            record["counts"] = (record["counts"] + np.bincount(bins, minlength=len(record["counts"]))).tolist()
            for row in self._first(key := f"{threshold.rule_set}.{threshold.name}", dropped):
                example = DroppedDocument(documents[row].copy(), round(float(measured[row]), 6))
                self.examples.setdefault(key, []).append(example)

    def add(self, table: Table, fates: np.ndarray) -> None:
        for fate in np.flatnonzero(np.bincount(fates)).tolist():
            if fate >= len(Destination) and (reason := FATES[fate]) not in RULE_SETS:
                for row in self._first(reason, fates == fate):
                    self.examples.setdefault(reason, []).append(self._example(table, row, reason))
        if SignalsColumn.name in table:
            self._cut(table, fates)
        if LanguageColumn.name in table:
            codes, counts = np.unique(table[LanguageColumn.name], return_counts=True)
            self.languages.update(dict(zip(map(_code, codes.tolist()), counts.tolist(), strict=True)))
