"""Files of tokens: raw ones, which are cut at the EOS, Megatron's with their index, and another build's shards.

The plan has put each file's layout in its options. A unit holds the documents that start within its bytes.
"""

from bisect import bisect_left
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import IO

import numpy as np

from tokenmill.errors import TokenmillError
from tokenmill.format.documents import documents_between
from tokenmill.format.files import open_build
from tokenmill.format.splits import SplitReader
from tokenmill.inputs.files import open_stream
from tokenmill.inputs.stored import open_bytes
from tokenmill.inputs.units import InputFile
from tokenmill.recipe.model import TokenShape
from tokenmill.sources.ids import as_documents, out_of_range, unknown_id, with_own_ends
from tokenmill.sources.reading import Reading
from tokenmill.sources.rows import BATCH_BYTES, MAX_DOCUMENT_BYTES, ORIGIN, ColumnError, Rows
from tokenmill.storage.location import Location

INDEX_HEADER_BYTES = 34
OTHER_TOKENIZER = "Set tokenizer to the one that made the file, or dtype to the file's own"


def _checked(data: bytes, position: int, file: InputFile, shape: TokenShape) -> np.ndarray:
    tokens = np.frombuffer(data, file.option("dtype"))
    if len(wrong := out_of_range(tokens, shape)):
        byte = position + int(wrong[0]) * tokens.itemsize
        raise TokenmillError(
            f"{file.name}, byte {byte}: {unknown_id(int(tokens[wrong[0]]), shape)}. {OTHER_TOKENIZER}."
        )
    return tokens


def _cut_at_eos(
    stream: IO[bytes], position: int, file: InputFile, shape: TokenShape
) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
    """Yield stretches of whole documents: the byte at which each starts, its tokens, and its documents' offsets."""
    held, has_eos = np.empty(0, file.option("dtype")), position > file.option("header") or file.option("leads")
    while block := stream.read(max(BATCH_BYTES, held.nbytes)):
        tokens = np.concatenate([held, _checked(block, position + held.nbytes, file, shape)])
        offsets = np.append(0, np.flatnonzero(tokens == shape.eos) + 1)
        if offsets[-1]:
            yield position, tokens[: offsets[-1]], offsets
        position, held = position + int(offsets[-1]) * tokens.itemsize, tokens[offsets[-1] :]
        has_eos = has_eos or offsets[-1] > 0
        if held.nbytes > MAX_DOCUMENT_BYTES:
            break
    if len(held) and (not has_eos or held.nbytes > MAX_DOCUMENT_BYTES):
        extent = f"in the {MAX_DOCUMENT_BYTES >> 20} MiB from byte {position}" if block else "at all"
        raise TokenmillError(
            f"{file.name} has no EOS (id {shape.eos}) {extent}, so it cannot be cut into documents. Under tokenizer, "
            f"set eos to the token that lies between them. {OTHER_TOKENIZER}."
        )
    if len(held):
        yield position, held, np.array([0, len(held)])


def _raw(file: InputFile, start: int, end: int | None, shape: TokenShape) -> Iterator[Rows]:
    header, width = file.option("header"), np.dtype(file.option("dtype")).itemsize
    # A range begins one token early, and passes over the document that holds that token.
    first, row = header + max(-(-(start - header) // width) - 1, 0) * width, 0
    with open_stream(file, None if end is None else [(first if start else 0, end + BATCH_BYTES)]) as stream:
        stream.seek(first) if start else stream.read(header)
        for position, tokens, offsets in _cut_at_eos(stream, first, file, shape):
            edges = position + offsets * width
            low, high = np.searchsorted(edges[:-1], [start, edges[-1] if end is None else end]).tolist()
            if low < high:
                own = tokens[offsets[low] : offsets[high]], offsets[low : high + 1] - offsets[low]
                places = ~edges[low:high] if start else np.arange(row, row + high)
                yield Rows(places, [with_own_ends(*own, shape)])
            row += high
            if end is not None and edges[-1] >= end:
                return


def _starting_within(count: int, edge: Callable[[int], int], start: int, end: int) -> tuple[int, int]:
    return bisect_left(range(count), start, key=edge), bisect_left(range(count), end, key=edge)


def index_of(file: InputFile) -> InputFile:
    """Return the `.idx` beside one of Megatron's `.bin` files."""
    name, url = (each.removesuffix(".bin") + ".idx" for each in (file.name, file.url))
    size, identity = file.option("index")
    return replace(file, name=name, url=url, size=size, identity=identity)


def _megatron(file: InputFile, start: int, end: int, shape: TokenShape) -> Iterator[Rows]:
    with open_bytes(index_of(file)) as index:

        def numbers(at: int, count: int) -> np.ndarray:
            index.seek(at)
            return np.frombuffer(index.read(8 * count), "<i8", count)

        sequences, bounds = numbers(INDEX_HEADER_BYTES - 16, 2).tolist()

        def edges(first: int, last: int) -> np.ndarray:
            """Return the byte at which each document starts, up to `last`. One may be several sequences."""
            own = numbers(INDEX_HEADER_BYTES + 12 * sequences + 8 * first, last - first + 1)
            low, high = int(own[0]), min(int(own[-1]) + 1, sequences)
            return np.append(numbers(INDEX_HEADER_BYTES + 4 * sequences + 8 * low, high - low), file.size)[own - low]

        first, last = _starting_within(bounds - 1, lambda each: edges(each, each)[0], start, end + (end == file.size))
        found = edges(first, last)
    with open_bytes(file, [(int(found[0]), int(found[-1]))]) as stored:
        stored.seek(int(found[0]))
        tokens = _checked(stored.read(int(found[-1] - found[0])), int(found[0]), file, shape)
    if (np.diff(found) < 0).any() or tokens.nbytes != found[-1] - found[0]:
        raise ValueError("its index does not fit it")
    yield Rows(np.arange(first, last), [with_own_ends(tokens, (found - found[0]) // tokens.itemsize, shape)])


def _of_build(file: InputFile, start: int, end: int, shape: TokenShape) -> Iterator[Rows]:
    with open_build(Location(file.url).parent.url) as build:
        if build.manifest["id"] != file.option("build"):
            raise TokenmillError(
                f"the build of {file.name} has been replaced since it was listed. Run the build again."
            )
        split = SplitReader(build, file.option("split"))
        low, high = (file.option("first") + -(-byte // split.tokens.dtype.itemsize) for byte in (start, end))
        first, last = _starting_within(split.record["documents"], split.offset, low, high)
        offsets = split.offsets.read(first, last + 1).astype(np.int64)
        mask = documents_between(split, first, last, split.masks) if split.masks else True
        documents = as_documents(documents_between(split, first, last), offsets - offsets[0], shape, mask)
        origins = f"{split.name}.origins.bin"
        own = {ORIGIN: build.array(origins, "<u8").read(first, last)} if origins in build.manifest["files"] else {}
    yield Rows(np.arange(first, last), [documents], own=own)


def read(file: InputFile, start: int, end: int | None, reading: Reading) -> Iterator[Rows]:
    if not reading.shape or not file.options:
        raise ColumnError("holds tokens, and text is needed here. Name the files that it was made from.")
    if reading.values or reading.ids:
        raise ColumnError(f'holds tokens, and has no column "{reading.ids or reading.values[0]}".')
    if end == 0:
        return
    if file.option("build") or file.option("index"):
        indexed = _of_build if file.option("build") else _megatron
        yield from indexed(file, start, file.size if end is None else end, reading.shape)
    else:
        yield from _raw(file, start, end, reading.shape)
