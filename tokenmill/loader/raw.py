"""Other people's tokens: raw files, folders of raw shards, and arrays."""

import io
import os
import re
from itertools import pairwise
from typing import Any

import numpy as np

from tokenmill.errors import TokenmillError
from tokenmill.format.arrays import MemoryFile, StoredArray, each_file
from tokenmill.loader.checkpoint import saving
from tokenmill.loader.order import hashed, permuted
from tokenmill.loader.stream import ServedTokens
from tokenmill.storage.pinned import Array, PinnedFile, PinnedFolder

SUFFIXES = (".bin", ".npy", ".ds")
_NOT_TOKENS = (".offsets.bin", ".origins.bin", ".sources.bin", ".pieces.bin", ".piece_order.bin")
_SPLIT_WORDS = {"train": "train", "val": "val", "valid": "val", "validation": "val", "test": "test"}
_LLMC_HEADER_BYTES = 1024
_LLMC_DTYPES = {(20240520, 1): "uint16", (20240801, 7): "uint32"}
_PERIOD = 97


def token_dtype(dtype: Any) -> str:
    try:
        if np.dtype(dtype) in (np.dtype("<u2"), np.dtype("<u4")):
            return np.dtype(dtype).name
    except TypeError:
        pass
    raise TokenmillError(
        f'dtype is how the ids are stored: "uint16" or "uint32", not {dtype!r}. '
        "For int32 batches, pass int32=True to the Loader."
    )


def _narrow(ids: Any, dtype: str | None) -> Array:
    """Convert ids to uint16 or uint32. An id that does not fit is an error, where NumPy would wrap it."""
    try:
        array = np.asarray(ids)
    except (ValueError, TypeError) as error:
        raise TokenmillError(f"token ids must be one sequence of integers: {error}") from None
    if array.ndim != 1 or (array.dtype.kind not in "iu" and len(array)):
        raise TokenmillError(f"token ids must be one sequence of integers, not {array.dtype} of shape {array.shape}.")
    if array.dtype in (np.dtype("<u2"), np.dtype("<u4")) and dtype in (None, array.dtype.name):
        return array
    dtype = dtype or ("uint16" if array.max(initial=0) < 2**16 else "uint32")
    if len(array) and (int(array.min()) < 0 or int(array.max()) > np.iinfo(dtype).max):
        at = int(array.argmin() if array.min() < 0 else array.argmax())
        advice = ' Use dtype="uint32".' if 0 < array[at] < 2**32 else ""
        raise TokenmillError(f"the id {array[at]} at position {at} does not fit {dtype}.{advice}")
    return array.astype(np.dtype(dtype).newbyteorder("<"))


def write_tokens(path: str | os.PathLike[str], ids: Any, dtype: Any = "uint16") -> None:
    """Write ids as a raw little-endian file, in one step. Ids that do not fit `dtype` are refused."""
    array = _narrow(ids, token_dtype(dtype))
    with saving(path) as aside:
        array.tofile(aside)


def periodic_tokens(count: int, *, seed: int = 0) -> Array:
    """Return the ids 0 to 96 in a seeded order, repeated. Each id fixes the next, so a model's loss must fall."""
    if count < 0:
        raise TokenmillError(f"count must be at least 0, not {count}.")
    cycle = permuted(np.arange(_PERIOD), _PERIOD, hashed(seed, np.zeros(_PERIOD)))
    return np.tile(cycle.astype(np.uint16), -(-count // _PERIOD))[:count]


def _stream(name: str, tokens: StoredArray, folder: PinnedFolder | None) -> ServedTokens:
    # Nothing says that one shard continues another, so a window stays inside its shard.
    return ServedTokens(name=name, tokens=tokens, stretches=list(pairwise(tokens.edges)), folder=folder)


def array_stream(data: Any, dtype: str | None) -> ServedTokens:
    """Serve one array of ids, or a list of arrays as shards."""
    several = isinstance(data, list | tuple) and len(data) > 0 and np.ndim(data[0]) > 0
    arrays = [_narrow(array, dtype) for array in (data if several else [data])]
    widest = np.result_type(*arrays)
    files = [MemoryFile(array.astype(widest, copy=False)) for array in arrays]
    return _stream("the array of tokens", StoredArray(files, widest), None)


def shard_names(folder: PinnedFolder, split: str) -> list[str]:
    """List the token files of a split. If no name holds a word for a split, they are all training data."""
    names = [n for n in folder.names() if n.endswith(SUFFIXES) and not n.endswith(_NOT_TOKENS)]
    names = [name for name in names if not name.startswith(".")]
    splits = {
        name: [_SPLIT_WORDS[word] for word in re.findall("[a-z]+", name.lower()) if word in _SPLIT_WORDS]
        for name in names
    }
    if not any(splits.values()):
        splits = {name: ["train"] for name in names}
    if unclear := [name for name in names if not splits[name]]:
        raise TokenmillError(
            f"{folder.url}/{unclear[0]} names no split, and other files there do. Rename it or move it away."
        )
    chosen = [name for name in names if splits[name][-1] == _SPLIT_WORDS.get(split)]
    if names and not chosen:
        raise TokenmillError(f'{folder.url} has no token file with "{split}" in its name.')
    return sorted(chosen, key=lambda name: re.sub(r"\d+", lambda digits: digits[0].zfill(20), name))


def _header(file: PinnedFile) -> tuple[int, str | None]:
    """Return the size of an llm.c or NumPy header, and the dtype that it states."""
    if not file.size:
        return 0, None
    unrelated = 2**62  # as a spread: nothing near the header is worth caching
    head = file.gather(np.zeros(1, np.int64), min(file.size, _LLMC_HEADER_BYTES), unrelated).tobytes()
    if head.startswith(b"\x93NUMPY"):
        reader = io.BytesIO(head)
        try:
            version = np.lib.format.read_magic(reader)
            first = version == (1, 0)
            read = np.lib.format.read_array_header_1_0 if first else np.lib.format.read_array_header_2_0
            shape, _, stated = read(reader)
            size, count, dtype = reader.tell(), shape[0] if len(shape) == 1 else -1, token_dtype(stated)
        except (ValueError, TokenmillError):
            raise TokenmillError(f"{file.url} is not a flat NumPy array of uint16 or uint32.") from None
    elif len(head) == _LLMC_HEADER_BYTES and (key := tuple(np.frombuffer(head, "<i4", 2))) in _LLMC_DTYPES:
        size, count, dtype = _LLMC_HEADER_BYTES, int(np.frombuffer(head, "<i4")[2]), _LLMC_DTYPES[key]
    else:
        return 0, None
    if file.size != size + count * np.dtype(dtype).itemsize:
        raise TokenmillError(f"{file.url} is not the flat run of tokens that its header describes.")
    return size, dtype


def _refuse_masks(folder: PinnedFolder, name: str) -> None:
    stem = re.sub(r"(\.mask|-\d+)?\.\w+$", "", name)
    mask = f"{name}.loss" if name.endswith(".ds") else f"{stem}.mask{os.path.splitext(name)[1]}"
    if folder.pin([mask]) != [None]:
        raise TokenmillError(
            f"{folder.url}/{mask} holds loss masks, which raw tokens are served without, so the prompts would be "
            "trained on. Give the Loader the build that these files came from."
        )


def file_stream(folder: PinnedFolder, names: list[str], dtype: str | None) -> ServedTokens:
    pinned = folder.pin(names)
    if None in pinned:
        raise TokenmillError(f"there is no file {folder.url}/{names[pinned.index(None)]}.")
    _refuse_masks(folder, names[0])
    files, headers = [file for file in pinned if file is not None], []
    for file, (size, stated) in zip(files, each_file(_header, files, files), strict=True):
        if stated and dtype and stated != dtype:
            raise TokenmillError(f"{file.url} holds {stated} by its header, not {dtype}.")
        dtype = dtype or stated
        if dtype is None:
            raise TokenmillError(
                f"{file.url} has no manifest or header to tell its dtype, and a wrong guess would give "
                'wrong tokens. Pass dtype="uint16" or dtype="uint32".'
            )
        if (file.size - size) % np.dtype(dtype).itemsize:
            raise TokenmillError(f"{file.url} has {file.size:,} bytes, which is no whole number of {dtype}.")
        headers.append(size)
    return _stream(files[0].url if len(files) == 1 else folder.url, StoredArray(files, dtype, headers), folder)
