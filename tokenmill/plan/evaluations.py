"""Read the evaluation sets that `decontaminate` names."""

from collections.abc import Sequence
from dataclasses import dataclass

import pyarrow as pa

from tokenmill.digest import checksum
from tokenmill.errors import TokenmillError, redact
from tokenmill.format.manifest import EvaluationRecord, Manifest
from tokenmill.recipe.model import Evaluation
from tokenmill.sources.bad_rows import check_bad_rows
from tokenmill.sources.documents import Documents
from tokenmill.sources.read import read_unit
from tokenmill.sources.rows import Reading
from tokenmill.sources.units import Unit
from tokenmill.tokenizer.utf8 import text_buffer

#: The needles are held in memory, at some fifteen times the size of their text.
MAX_EVALUATION_BYTES = 256 << 20


@dataclass(frozen=True, eq=False)
class EvaluationSets:
    items: pa.LargeBinaryArray  # set after set
    records: list[EvaluationRecord]  # with nothing counted yet but the items


def _items(given: Evaluation, units: Sequence[Unit], room: int) -> pa.LargeBinaryArray:
    batches, bad_rows = [Documents.none()], 0
    for unit in units:
        for batch in read_unit(unit, Reading.of(given)):
            bad_rows += batch.tally.dropped["bad_row"]
            check_bad_rows(unit, batch.tally.bad_rows, bad_rows, given, batch.members)
            batches.append(batch)
            if (room := room - batch.text_bytes) < 0:
                raise TokenmillError(
                    f"the evaluation sets are above the limit of {MAX_EVALUATION_BYTES >> 20} MiB of text."
                )
    if not len(items := Documents.joined(batches).texts):
        raise TokenmillError("it has no item. Check its text and where.")
    return items


def read_evaluations(
    evaluations: Sequence[tuple[Evaluation, Sequence[Unit], str | None]], pinned: Manifest | None
) -> EvaluationSets:
    sets: list[pa.LargeBinaryArray] = []
    records: list[EvaluationRecord] = []
    for index, (given, units, revision) in enumerate(evaluations):
        name = given.name or redact(given.hub or ", ".join(given.path))
        try:
            sets.append(_items(given, units, MAX_EVALUATION_BYTES - sum(each.nbytes for each in sets)))
            items_digest = checksum(text_buffer(sets[-1]))
            if pinned and pinned["evaluations"][index]["digest"] != items_digest:
                raise TokenmillError("it has changed since the build. Put it back, or build from the recipe.")
        except TokenmillError as error:
            raise error.reworded(f'evaluation set "{name}": {error}') from None
        records.append(
            EvaluationRecord(
                name=name,
                ngram=given.ngram,
                items=len(sets[-1]),
                too_short=0,
                dropped=0,
                examples=[],
                revision=revision,
                digest=items_digest,
            )
        )
    return EvaluationSets(pa.concat_arrays(sets), records)
