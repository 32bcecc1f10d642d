"""A trained tokenizer's files, as `tokenizers`, `transformers` and a recipe read them."""

import json
import os
from collections.abc import Sequence
from contextlib import suppress

from tokenmill.errors import TokenmillError
from tokenmill.format.output import owned_files
from tokenmill.sources.folders.choosing import TOKENIZER_FILES
from tokenmill.storage.location import Location
from tokenmill.tokenizer.locate import CONFIG, FILE
from tokenmill.tokenizer.resolve import bytes_tokenizer, token_ids
from tokenmill.tokenizer.traits import byte_characters
from tokenmill.vocabulary.trainer import Merge


def check_special(token: str) -> None:
    """The ByteLevel decoder takes every character of its alphabet for one byte, in a special token too."""
    shown = json.dumps(token)
    if any("\ud800" <= character <= "\udfff" for character in token):
        raise TokenmillError(f"the special token {shown} is not valid text. Type it in UTF-8.")
    if len(token.encode()) < 2 or token.isspace():
        raise TokenmillError(f"{shown} cannot be a special token. Give a marker such as '<|user|>', in quotes.")
    if not token.isascii() and set(token) <= set(byte_characters()):
        raise TokenmillError(f"the special token {token} would be decoded as other text. Spell it in ASCII.")


def tokenizer_files(merges: Sequence[Merge], specials: Sequence[str]) -> dict[str, bytes]:
    """The 256 bytes come first, then the merges, then the special tokens, of which the first is the EOS."""
    tokens = byte_characters()
    for left, right in merges:
        tokens.append(tokens[left] + tokens[right])
    definition = json.loads(bytes_tokenizer())
    like = definition["added_tokens"][0]
    definition["added_tokens"] = [like | {"id": id_, "content": each} for id_, each in enumerate(specials, len(tokens))]
    definition["model"] |= {
        "vocab": {token: id_ for id_, token in enumerate([*tokens, *specials])},
        "merges": [[tokens[left], tokens[right]] for left, right in merges],
    }
    config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "eos_token": specials[0],
        "additional_special_tokens": specials[1:],
        "clean_up_tokenization_spaces": False,
    }
    return {
        CONFIG: (json.dumps(config, ensure_ascii=False, indent=2) + "\n").encode(),
        FILE: (json.dumps(definition, ensure_ascii=False) + "\n").encode(),
    }


def _occupied(folder: Location) -> TokenmillError:
    return TokenmillError(
        f"{folder} holds another tokenizer, and whatever was built or trained with it needs that one. "
        "Choose another folder, or pass --overwrite."
    )


def check_folder(folder: Location, vocab_size: int, overwrite: bool) -> None:
    """Before the work. A tokenizer of the same size may yet turn out to be this very one."""
    is_file = folder.is_local and os.path.isfile(folder.url)
    if is_file or folder.is_http or folder.name.lower().endswith(".json"):
        raise TokenmillError(f"--to takes a folder to write in, and {folder} is not one.")
    if owned_files(folder):
        raise TokenmillError(f"{folder} holds a build, which needs its own {FILE}. Choose another folder.")
    if overwrite or not (present := folder.children().keys() & set(TOKENIZER_FILES)):
        return
    with suppress(ValueError, KeyError, TypeError, FileNotFoundError):
        if present == {CONFIG} or len(token_ids(json.loads((folder / FILE).read()))) == vocab_size:
            return
    raise _occupied(folder)


def write_folder(folder: Location, files: dict[str, bytes], overwrite: bool) -> bool:
    """False if the same tokenizer was there: then its config stays too, with whatever the user has added."""
    old = {name: data for name in TOKENIZER_FILES if (data := (folder / name).read_if_present()) is not None}
    if old.get(FILE) == files[FILE] and CONFIG in old:
        return False
    if not overwrite and any(data != files.get(name) for name, data in old.items()):
        raise _occupied(folder)
    for name in old:  # the tokenizer.json goes first and comes last, so that it never stands beside another's config
        (folder / name).remove()
    for name, data in files.items():
        (folder / name).write(data, durable=True)
    return True
