"""Learn the layout of a source's token files, and stop where they do not fit the recipe."""

import io
import struct
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial

import numpy as np

from tokenmill.concurrency import in_parallel
from tokenmill.errors import TokenmillError
from tokenmill.format.files import open_build
from tokenmill.format.output import Output
from tokenmill.inputs.files import open_stream
from tokenmill.inputs.stored import open_bytes
from tokenmill.inputs.units import BUILD, InputFile
from tokenmill.inputs.web import look_up
from tokenmill.plan.earlier import refuse_other_tokens, refuse_replacing
from tokenmill.plan.plan import Inputs
from tokenmill.recipe.model import Recipe, Source, TokenShape
from tokenmill.sources.faults import BadRowLimit, blamed_on
from tokenmill.sources.formats.tokens import INDEX_HEADER_BYTES, index_of
from tokenmill.sources.read import read_unit
from tokenmill.sources.reading import Reading
from tokenmill.storage.location import Location
from tokenmill.tokenizer.resolve import Tokenizer

_HEAD_BYTES = 4096
_MEGATRON = b"MMIDIDX\0\0" + struct.pack("<Q", 1)
_MEGATRON_DTYPES = {1: "uint8", 3: "int16", 4: "int32", 5: "int64", 8: "uint16"}
_LLMC_DTYPES = {struct.pack("<ii", 20240520, 1): "uint16", struct.pack("<ii", 20240801, 7): "uint32"}
_LLMC_HEADER_BYTES = 1024


def _shards(folder: InputFile, given: Source, tokenizer: Tokenizer, output: Output | None) -> Iterator[InputFile]:
    with open_build(folder.url) as build:
        refuse_other_tokens(build, tokenizer)
        if output:
            refuse_replacing(Location(folder.url), build.url, output, follows_newest=False)
        split, first = build.split_name(given.split or "train"), 0
        shared = {"build": build.manifest["id"], "split": split, "masks": "trained" in build.split(split)}
        for shard in build.split(split)["shards"]:
            at = Location(build.url) / shard["file"]
            size, identity = look_up(at) or (0, "")
            file = InputFile(f"{folder.name}/{at.name}", at.url, size, identity, at.name, "tokens", None)
            yield file.with_options(first=first, **shared)
            first += shard["tokens"]


def _with_index(file: InputFile) -> InputFile | None:
    """Return the `.bin` of one of Megatron's pairs, whichever half was named. None if the file stands alone."""
    name, url, order_name = (each.rpartition(".")[0] for each in (file.name, file.url, file.order_name))
    try:
        index, (size, identity) = look_up(Location(f"{url}.idx")), look_up(Location(f"{url}.bin")) or (0, "")
    except FileNotFoundError:
        if file.url.endswith(".idx"):
            raise TokenmillError(f"{name}.bin is missing, and {file.name} is only its index. Put it back.") from None
        return None
    data = InputFile(f"{name}.bin", f"{url}.bin", size, identity, f"{order_name}.bin", "tokens", None)
    with open_bytes(index_of(data := data.with_options(index=index))) as stored:
        head = stored.read(INDEX_HEADER_BYTES)
        if len(head) < INDEX_HEADER_BYTES or not head.startswith(_MEGATRON) or head[17] not in _MEGATRON_DTYPES:
            raise TokenmillError(f"{name}.idx is not an index of Megatron's tokens. Leave it out.")
        dtype, (sequences, bounds) = _MEGATRON_DTYPES[head[17]], struct.unpack("<QQ", head[18:])
        if stored.seek(0, io.SEEK_END) < INDEX_HEADER_BYTES + 12 * sequences + 8 * bounds or not sequences:
            raise TokenmillError(f"{name}.idx is empty or cut short. Get the file again.")
        stored.seek(INDEX_HEADER_BYTES + 4 * (sequences - 1))
        (last_length,) = struct.unpack("<i", stored.read(4))
        stored.seek(INDEX_HEADER_BYTES + 12 * sequences - 8)
        expected = struct.unpack("<q", stored.read(8))[0] + last_length * np.dtype(dtype).itemsize
    if size != expected:
        raise TokenmillError(f"{data.name} has {size:,} bytes, and its index says {expected:,}. Get both files again.")
    return data.with_options(dtype=dtype)


def _header(head: bytes) -> tuple[int, str | None, int | None]:
    """Return the size of a file's header, and the dtype and the count of tokens that it states."""
    if dtype := _LLMC_DTYPES.get(head[:8]):
        return _LLMC_HEADER_BYTES, dtype, struct.unpack("<i", head[8:12])[0]
    if head[:6] == np.lib.format.MAGIC_PREFIX:
        np.lib.format.read_magic(stream := io.BytesIO(head))
        shape, by_columns, stated = np.lib.format.read_array_header_1_0(stream)
        if by_columns or stated.kind not in "iu" or not stated.isnative:
            raise ValueError("it is no plain array of whole numbers")
        return stream.tell(), stated.name, int(np.prod(shape))
    return 0, None, None


def _raw(file: InputFile, given: Source, tokenizer: Tokenizer) -> InputFile:
    with blamed_on(file, Reading()), open_stream(file, []) as stream:
        header, stated, count = _header(head := stream.read(_HEAD_BYTES))
    dtype = stated or given.dtype or tokenizer.dtype
    width = np.dtype(dtype).itemsize
    if not file.compression and count is not None and file.size != header + count * width:
        raise TokenmillError(f"{file.name} does not hold the {count:,} tokens that its header says. Get it again.")
    if not file.compression and (file.size - header) % width:
        raise TokenmillError(f"{file.name} has {file.size:,} bytes, so it is cut short or not {dtype}. Check dtype.")
    tokens = np.frombuffer(head, dtype, (len(head) - header) // width, header)
    # Wider ids, read in halves, are all in range: every other one is just the high half.
    if not stated and len(tokens) > 3 and tokens[1::2].max() <= 3 < tokens[::2].max():
        wider = "uint32" if width == 2 else "int64"
        raise TokenmillError(
            f"every other id of {file.name} is next to nothing, as when ids are wider than {dtype}. Set dtype: {wider}."
        )
    leads = bool(len(tokens)) and int(tokens[0]) == tokenizer.eos  # as in llm.c, where it comes before each document
    return file.with_options(dtype=dtype, header=header + leads * width, eos=tokenizer.eos, leads=leads)


def _described(given: Source, tokenizer: Tokenizer, output: Output | None, file: InputFile) -> list[InputFile]:
    if file.format == BUILD:
        return list(_shards(file, given, tokenizer, output))
    if file.format != "tokens":
        raise TokenmillError(f"{file.name} holds no tokens, and other files of the source do. Make two sources.")
    paired = file.url.endswith((".bin", ".idx")) and _with_index(file)
    if (found := paired or _raw(file, given, tokenizer)).option("dtype") != (given.dtype or found.option("dtype")):
        raise TokenmillError(
            f"{found.name} says that it holds {found.option('dtype')}, not {given.dtype}. Remove dtype."
        )
    return [found]


def with_layouts(
    files: Sequence[InputFile], given: Source, tokenizer: Tokenizer, output: Output | None
) -> list[InputFile]:
    """Put each file's layout in its options, and a build's shards in the place of its folder."""
    described = in_parallel(partial(_described, given, tokenizer, output), files)
    return list({file.url: file for own in described for file in own}.values())


def shaped(source: Source, inputs: Inputs, tokenizer: Tokenizer) -> Source:
    masks = any(file.option("masks") for unit in inputs.units + inputs.validation_units for file in unit.files)
    return source.with_shape(TokenShape(tokenizer.eos, tokenizer.bos, tokenizer.vocab_size, tokenizer.dtype, masks))


_OF_TEXT = "text messages user prompt separator special_tokens extract map redact quality language fim"


def check_source(source: Source, inputs: Inputs, recipe: Recipe) -> None:
    """Refuse the keys that need text, and read the first documents."""
    keys = [key for key in _OF_TEXT.split() if getattr(source, key)]
    keys += ["score"] if source.score and not source.score.column else []
    keys += ["decontaminate"] * bool(recipe.decontaminate) + ["dedup: near"] * bool(recipe.similarity)
    if keys:
        raise TokenmillError(
            f"{' and '.join(keys)} would need its text, and it holds only token ids. "
            f"Remove {'those' if keys[1:] else 'that'}, or build from the text that it was made from."
        )
    unit = inputs.units[0]
    if unit.files[0].option("index") or unit.files[0].option("build"):
        unit = replace(unit, end=min(unit.start + (1 << 20), unit.end or unit.files[0].size))
    with closing(read_unit(unit, Reading.of(source))) as batches:
        if (first := next(batches, None)) is not None:
            BadRowLimit(source).check(unit, first.tally, first.members)
