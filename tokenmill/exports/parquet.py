"""Parquet for `datasets` and TRL: a row for each document, with its ids, its labels and its address."""

from collections.abc import Iterator
from itertools import groupby, pairwise

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from tokenmill.exports.target import FileSet, Portion
from tokenmill.format.provenance import Provenance

NAMES = r"(train|val|test)(-\d+)?\.parquet"
HOLDS_MASKS = UNPACKS = True

GROUP_TOKENS = 1 << 21
FILE_TOKENS = 1 << 28
#: What PyTorch's cross entropy passes over.
IGNORED = -100
_IDS = pa.list_(pa.int32())
_SCHEMA = pa.schema(
    {
        "input_ids": _IDS,
        "labels": _IDS,
        "source": pa.string(),
        "file": pa.string(),
        "row": pa.int64(),
        "byte": pa.int64(),
        "document": pa.int64(),
        "stage": pa.string(),
    }
)
#: A dictionary of ids saves 2% of the bytes, and takes 40% longer to write.
_WRITING = {"compression": "zstd", "use_dictionary": ["source", "file", "stage"], "write_statistics": False}


def write(folder: FileSet, portions: list[Portion]) -> None:
    if portions[0].split.packed:
        folder.note("Each row is a whole document, so the packed rows were undone and their padding left out.")
    for portion in portions:
        for number, (_, groups) in enumerate(groupby(_row_groups(portion), lambda pair: pair[0] // FILE_TOKENS)):
            with (
                folder.create(f"{portion.split.name}-{number:05}.parquet") as file,
                pq.ParquetWriter(pa.PythonFile(file, "w"), _SCHEMA, **_WRITING) as writer,
            ):
                for _, group in groups:
                    writer.write_batch(group)


def _origins(portion: Portion) -> Iterator[tuple[int, str | None, pa.RecordBatch]]:
    """Yield batches of the documents' addresses, each with its first document's number and its stage."""
    split, last = portion.split, portion.first_document + portion.documents
    provenance = Provenance(split.build, split.name)
    for span in split.record["spans"]:
        first = max(span["first_document"], portion.first_document)
        for batch in provenance.batches(first, min(span["first_document"] + span["documents"], last)):
            yield first, span["name"] if split.name == "train" else None, batch
            first += len(batch)


def _row_groups(portion: Portion) -> Iterator[tuple[int, pa.RecordBatch]]:
    """Yield each row group, with the count of the portion's tokens before it."""
    base = portion.split.offset(portion.first_document)
    for first, stage, origins in _origins(portion):
        offsets = portion.split.offsets.read(first, first + len(origins) + 1).astype(np.int64) - base
        cuts = np.flatnonzero(np.diff((offsets[:-1] - offsets[0]) // GROUP_TOKENS)) + 1
        for low, high in pairwise([0, *cuts.tolist(), len(origins)]):
            edges = (offsets[low : high + 1] - offsets[low]).astype(np.int32)
            ids = labels = np.concatenate(list(portion.stream.take(int(edges[-1]))), dtype=np.int32, casting="unsafe")
            if portion.mask:
                labels = np.where(np.concatenate(list(portion.mask.take(len(ids)))), ids, np.int32(IGNORED))
            columns = [
                *(pa.ListArray.from_arrays(edges, values) for values in (ids, labels)),
                *(origins[name][low:high].cast(_SCHEMA.field(name).type) for name in ("source", "file", "row", "byte")),
                np.arange(first + low, first + high),
                pa.repeat(pa.scalar(stage, pa.string()), high - low),
            ]
            yield int(offsets[low]), pa.record_batch(columns, schema=_SCHEMA)
