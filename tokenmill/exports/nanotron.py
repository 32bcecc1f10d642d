"""datatrove's `.ds` files, which nanotron reads. Each split has a folder, since they read all of one."""

import json

import numpy as np

from tokenmill.errors import TokenmillError
from tokenmill.exports.target import FileSet, Portion
from tokenmill.format.files import BuildFiles
from tokenmill.format.text import count, one_line

NAMES = r"train|val|test|tokenizer"
HOLDS_MASKS, UNPACKS = True, False


def write(folder: FileSet, portions: list[Portion]) -> None:
    build = portions[0].split.build
    tokenizer, width = (
        _tokenizer(FileSet(folder.target, ""), build),
        np.dtype(build.manifest["dtype"]).itemsize,
    )
    for portion in portions:
        name = f"{portion.split.name}/{portion.split.name}.ds"
        folder.copy(name, portion.chunks(), portion.tokens * width)
        if portion.mask:
            folder.copy(f"{name}.loss", portion.mask.take(portion.tokens), portion.tokens)
        with folder.create(f"{name}.index") as file:
            for offsets in portion.offsets():
                file.write(offsets[1:])
        metadata = f"{tokenizer}|{width}\n{portion.tokens}\n{count(portion.tokens)} tokens"
        folder.write(f"{name}.metadata", metadata.encode())


def _tokenizer(top: FileSet, build: BuildFiles) -> str:
    """Return what nanotron passes to `AutoTokenizer.from_pretrained`: a Hub name, or a folder that this writes."""
    record = build.manifest["tokenizer"]
    has_own_eos = record.get("own_eos", build.manifest["recipe"]["tokenizer"].get("eos") is None)
    if record["revision"] is not None and has_own_eos:  # nanotron starts positions again at that tokenizer's EOS
        return record["name"]
    if "tokenizer/tokenizer.json" not in top.target:
        data = build.read("tokenizer.json")
        config = {"tokenizer_class": "PreTrainedTokenizerFast", **_special_tokens(build, data)}
        top.write("tokenizer/tokenizer.json", data)
        top.write("tokenizer/tokenizer_config.json", json.dumps(config, indent=2).encode())
    place = top.target.folder / "tokenizer"
    if not place.is_local:
        top.note(f"nanotron loads its tokenizer from disk: copy {place} into the folder where it starts.")
        return "./tokenizer"
    if "|" in place.url or one_line(place.url) != place.url:
        raise TokenmillError(
            f"nanotron's metadata cannot name {one_line(place.url)}. "
            'Choose a folder with no "|" or control character in its path.'
        )
    return place.url


def _special_tokens(build: BuildFiles, tokenizer_json: bytes) -> dict[str, str]:
    added = {token["id"]: token["content"] for token in json.loads(tokenizer_json).get("added_tokens", [])}
    return {f"{name}_token": added[id_] for name, id_ in build.manifest["special_ids"].items() if id_ in added}
