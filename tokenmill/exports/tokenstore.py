"""A token store: uint16 documents of BOS, text and EOS, with their offsets and a manifest."""

import json

import numpy as np

from tokenmill.errors import TokenmillError
from tokenmill.exports.target import FileSet, Portion
from tokenmill.format.manifest import TOKENSTORE_FIELDS

NAMES = r"(manifest|tokenizer)\.json|(train|validation|test)\.(tokens|offsets)\.bin"
HOLDS_MASKS, UNPACKS = False, True


def write(folder: FileSet, portions: list[Portion]) -> None:
    build = portions[0].split.build
    vocab_size, special_ids = build.manifest["vocab_size"], build.manifest["special_ids"]
    if vocab_size > 1 << 16:
        raise TokenmillError(
            f"a token store holds uint16, and the tokenizer of {build.url} has {vocab_size:,} ids. "
            "Choose another format, or open the build itself with TokenStore."
        )
    eos, bos = special_ids["eos"], special_ids["bos"]
    if bos is None:
        folder.note(f"A token store needs a BOS and the build has none, so documents start with the EOS, {eos}.")
    if build.manifest["packing"]:
        folder.note("A token store holds whole documents, so the rows were unpacked and the padding left out.")
    splits = {}
    for portion in portions:
        name = "validation" if portion.split.name == "val" else portion.split.name
        tokens = _write_split(folder, name, portion, eos if bos is None else None)
        splits[name] = {"sentences": portion.documents, "stored_tokens": tokens}
    manifest = {
        **TOKENSTORE_FIELDS,
        "vocab_size": vocab_size,
        "special_ids": {"bos": eos if bos is None else bos, "eos": eos},
        "splits": splits,
    }
    folder.write("tokenizer.json", build.read("tokenizer.json"))
    folder.write("manifest.json", json.dumps(manifest, indent=2).encode())


def _write_split(folder: FileSet, name: str, portion: Portion, added_bos: int | None) -> int:
    total = portion.tokens + (0 if added_bos is None else portion.documents)
    with (
        folder.create(f"{name}.tokens.bin", 2 * total) as tokens,
        folder.create(f"{name}.offsets.bin") as index,
    ):
        position = end = 0
        index.write(np.zeros(1, "<u8"))
        for offsets in portion.offsets():
            starts = offsets[:-1]
            for chunk in portion.stream.take(int(offsets[-1]) - position):
                here = starts[(starts >= position) & (starts < position + len(chunk))] - position
                position += len(chunk)
                opened = chunk if added_bos is None else np.insert(chunk, here, added_bos)
                tokens.write(opened.astype("<u2", copy=False))
            ends = end + np.cumsum(np.diff(offsets) + (added_bos is not None))
            index.write(ends)
            end = int(ends[-1])
    return total
