"""OLMo-core's files: raw tokens in `SPLIT.npy`, and a line for each document in `SPLIT.csv.gz`."""

import zlib
from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from tokenmill.audit.rows import InputRows
from tokenmill.errors import TokenmillError
from tokenmill.exports.target import FileSet, Portion
from tokenmill.format.provenance import Provenance
from tokenmill.format.text import one_line
from tokenmill.storage.pinned import Array

NAMES = r"(train|val|test)\.(npy|csv\.gz|mask\.npy)"
HOLDS_MASKS, UNPACKS = True, False


def write(folder: FileSet, portions: list[Portion]) -> None:
    manifest = portions[0].split.build.manifest
    for portion in portions:
        name = portion.split.name
        rows = InputRows(manifest, name, remote=False)  # OLMo-core never reads the lines: they are worth no download
        folder.copy(f"{name}.npy", _ending_at_eos(portion), portion.tokens * np.dtype(manifest["dtype"]).itemsize)
        if portion.mask:
            folder.copy(f"{name}.mask.npy", portion.mask.take(portion.tokens), portion.tokens)
            folder.note("Give OLMo-core the .mask.npy files as label_mask_paths, or it will train on the prompts too.")
        with folder.create(f"{name}.csv.gz") as file:
            gzip = zlib.compressobj(level=1, wbits=31)
            for table in _tables(folder, portion, rows):
                text = pa.BufferOutputStream()
                pa.csv.write_csv(table, text, pa.csv.WriteOptions(include_header=False))
                file.write(gzip.compress(text.getvalue()))
            file.write(gzip.flush())


def _ending_at_eos(portion: Portion) -> Iterator[Array]:
    """Yield the tokens, and refuse conversations that hold an EOS inside.

    OLMo-core finds the documents of a local file by a scan for the EOS, and ignores the CSV.
    """
    build, found = portion.split.build, 0
    ends = build.manifest["special_ids"]
    for chunk in portion.chunks():
        found += int(np.count_nonzero(chunk == ends["eos"]))
        if portion.mask and found > portion.documents * (1 + (ends["bos"] == ends["eos"])):
            raise TokenmillError(
                f"the EOS of {build.url} also stands inside its documents, as when it ends each turn. OLMo-core cuts "
                "at every one, so no reply would keep its question. Under tokenizer, set eos to a token that the "
                'chat template does not write, such as "<|endoftext|>", and build again.'
            )
        yield chunk


def _tables(folder: FileSet, portion: Portion, rows: InputRows) -> Iterator[pa.Table]:
    split, document = portion.split, portion.first_document
    base = split.offset(document)
    for batch in Provenance(split.build, split.name).batches(document, document + portion.documents):
        end = document + len(batch)
        offsets = split.offsets.read(document, end + 1).astype(np.int64) - base
        files = _encoded(batch["file"])
        paths = pa.array([_cell(name) for name in files.dictionary.to_pylist()]).take(files.indices)
        columns = [offsets[:-1], offsets[1:], np.arange(document, end), paths, _lines(folder, batch, rows)]
        yield pa.table(columns, names=["start", "end", "id", "path", "line"])
        document = end


def _encoded(column: pa.Array) -> pa.DictionaryArray:
    """Encode a column with only the names that occur: a stored dictionary can list every input of the build."""
    return column.cast(pa.large_string()).dictionary_encode()


def _cell(path: str) -> str:
    """Make a path safe as a cell: OLMo-core reads by lines, and a spreadsheet would run what starts like a formula."""
    return one_line(f"./{path}" if path.lstrip().startswith(("=", "+", "-", "@")) else path)


def _lines(folder: FileSet, batch: pa.RecordBatch, rows: InputRows) -> Array:
    """Return each document's line, from 1. It is 0 where only the byte is known and the input cannot be counted."""
    lines = batch["row"].cast(pa.int64()).fill_null(-1).to_numpy() + 1
    by_byte = pa.table(batch).append_column("at", [np.arange(len(batch))]).filter(pc.is_null(batch["row"]))
    inputs = by_byte.unify_dictionaries().group_by(["source", "file"], use_threads=False)
    for group in inputs.aggregate([("byte", "list"), ("at", "list")]).to_batches(1):
        source, file = group["source"][0].as_py(), group["file"][0].as_py()
        try:
            counted = rows.at(source, file, group["byte_list"].flatten().to_numpy().astype(np.int64))
            lines[group["at_list"].flatten().to_numpy()] = counted + 1
        except TokenmillError:
            folder.note(
                "The line is 0 for documents of large JSONL files that are remote, gone or changed. "
                "Their boundaries are exact."
            )
    return lines
