"""The shards of llm.c and modded-nanogpt: 256 int32 of header, then tokens with EOS before each document."""

from itertools import chain

import numpy as np

from tokenmill.exports.target import FileSet, Portion, TokenStream, file_name

NAMES = r".*_(train|val|test)_\d+\.bin"
HOLDS_MASKS = UNPACKS = False

SHARD_TOKENS = 10**8
_MAGIC_AND_VERSION = {"uint16": (20240520, 1), "uint32": (20240801, 7)}


def shard_sizes(tokens: int) -> list[int]:
    """Divide tokens into shards.

    The last shard takes the remainder, because llm.c aborts on a shard shorter than one global batch.
    """
    full = max(tokens // SHARD_TOKENS - 1, 0)
    return [SHARD_TOKENS] * full + [tokens - full * SHARD_TOKENS]


def write(folder: FileSet, portions: list[Portion]) -> None:
    for portion in portions:
        manifest, split = portion.split.build.manifest, portion.split.name
        dtype = np.dtype(manifest["dtype"]).newbyteorder("<")
        prefix = file_name(manifest["name"]).replace("_", "-")  # or `*_val_*` could match training shards
        # Moving the last EOS to the front puts one before each document.
        stream = TokenStream(chain([np.array([manifest["special_ids"]["eos"]], dtype)], portion.chunks()))
        for number, tokens in enumerate(shard_sizes(portion.tokens), 1 if split == "train" else 0):
            header = np.zeros(256, "<i4")
            header[:3] = (*_MAGIC_AND_VERSION[manifest["dtype"]], tokens)
            name = f"{prefix}_{split}_{number:06}.bin"
            with folder.create(name, header.nbytes + tokens * dtype.itemsize) as file:
                for chunk in chain([header], stream.take(tokens)):
                    file.write(chunk)
        next(stream.take(1))  # that last EOS, which the next stage must not start with
