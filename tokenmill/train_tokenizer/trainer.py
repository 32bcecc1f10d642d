"""Learn the merges of a byte-level BPE, and write them as a tokenizer's folder.

Both hold Python's lock while they work, and gigatoken prints, so they run in a child process: this module.
"""

import json
import os
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from importlib.util import find_spec
from itertools import pairwise
from typing import IO
from unicodedata import category

import numpy as np

from tokenmill.errors import TokenmillError
from tokenmill.format.output import owned_files
from tokenmill.inputs.folders import TOKENIZER_FILES
from tokenmill.storage.location import Location
from tokenmill.tokenizer.config import CONFIG, FILE, byte_characters
from tokenmill.tokenizer.resolve import bytes_tokenizer, token_ids
from tokenmill.tokenizer.utf8 import code_points

#: No UTF-8 holds this byte.
SEPARATOR = b"\xff"
#: How the ByteLevel pre-tokenizer cuts text into words. gigatoken's trainer has it built in.
WORDS = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
#: That cuts a word at each vowel sign of Hindi or Thai. This pattern, which is Qwen 3.5's, keeps marks in their words.
WORDS_WITH_MARKS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
#: Marks that are rarer than one in this many bytes would earn no token.
BYTES_TO_A_MARK = 20_000
BLOCK_BYTES = 16 << 20
COMMON_WORD = 8
#: rustbpe counts in 32 bits.
MOST_BYTES = 2 * 10**9

#: The ids of two tokens. Those below 256 are bytes, and each merge makes the next.
Merge = tuple[int, int]


def _blocks(sample: bytes) -> Iterator[bytes]:
    start = 0
    while start < len(sample):
        end = sample.find(SEPARATOR, start + BLOCK_BYTES) + 1 or len(sample)
        yield sample[start:end]
        start = end


def pattern_for(sample: bytes) -> str:
    marks = 0
    for block in _blocks(sample):
        points, counts = np.unique(
            code_points(np.frombuffer(block.replace(SEPARATOR, b" "), np.uint8), 0xCC)[1], return_counts=True
        )
        marks += sum(count for point, count in zip(points, counts, strict=True) if category(chr(point)).startswith("M"))
    return WORDS_WITH_MARKS if marks * BYTES_TO_A_MARK > len(sample) else WORDS


def suits_gigatoken(sample: bytes, count: int) -> bool:
    """Tell whether gigatoken can train on the sample.

    It crawls once pairs are rare, and when they run out it makes tokens that occur nowhere.

    Each word takes a merge of its own, so with as many common words as merges, neither can happen.
    """
    if not find_spec("gigatoken"):
        return False
    from gigatoken.gigatoken_rs import pretokenized_counts

    common: set[bytes] = set()
    for block in _blocks(sample):
        common |= {word for word, times in pretokenized_counts(block, SEPARATOR) if times >= COMMON_WORD and word[1:]}
        if len(common) >= count:
            return True
    return False


def by_gigatoken(sample: bytes, count: int) -> list[Merge]:
    import gigatoken

    tokens, merges = gigatoken.train_bpe(sample, 256 + count, [], "raw_token_ids", SEPARATOR)  # rustbpe's order
    ids = {token: id_ for id_, token in tokens.items()}
    return [(ids[left], ids[right]) for left, right in merges]


def _halves(token: bytes, earlier: dict[Merge, int]) -> Merge:
    """Find the pair that made a token, by applying the earlier merges to its bytes."""
    ids = list(token)
    while len(ids) > 2:
        first = min(filter(earlier.__contains__, pairwise(ids)), key=earlier.__getitem__)
        merged: list[int] = []
        for id_ in ids:
            if id_ == first[1] and merged and merged[-1] == first[0]:
                merged[-1] = earlier[first]
            else:
                merged.append(id_)
        ids = merged
    return ids[0], ids[1]


def by_rustbpe(sample: bytes, count: int, pattern: str = WORDS) -> list[Merge]:
    import rustbpe

    trainer, merges = rustbpe.Tokenizer(), dict[Merge, int]()
    texts = (piece.decode() for block in _blocks(sample) for piece in block.split(SEPARATOR))
    trainer.train_from_iterator(texts, 256 + count, pattern=pattern)
    for token, id_ in trainer.get_mergeable_ranks()[256:]:
        merges[_halves(bytes(token), merges)] = id_
    return list(merges)


def check_installed() -> None:
    if not find_spec("rustbpe"):
        raise TokenmillError("training a tokenizer needs rustbpe. Install it: pip install rustbpe")


def learn_merges(sample: IO[bytes], count: int) -> tuple[list[Merge], str]:
    """Return the merges and their pattern. They are fewer than `count` once every word is one token."""
    sample.seek(0)
    done = subprocess.run(
        [sys.executable, "-P", "-m", __name__, str(count)],
        stdin=sample,
        capture_output=True,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
        process_group=0,  # Ctrl-C is ours to handle, and `run` then ends the child
    )
    if done.returncode:
        said = done.stderr.decode(errors="replace").strip().splitlines()[-1:] if done.returncode > 0 else []
        why = said[0] if said else f"signal {-done.returncode} ended it"
        raise TokenmillError(f"the trainer failed: {why}. If memory ran out, give a smaller --sample.")
    merges, pattern = json.loads(done.stdout.splitlines()[-1])
    return [(left, right) for left, right in merges], pattern


def _main(count: int) -> None:
    sample = sys.stdin.buffer.read()
    pattern = pattern_for(sample)
    is_quick = pattern == WORDS and suits_gigatoken(sample, count)
    print(json.dumps([by_gigatoken(sample, count) if is_quick else by_rustbpe(sample, count, pattern), pattern]))


def check_special(token: str) -> None:
    """Refuse text that cannot be a special token.

    The ByteLevel decoder takes every character of its alphabet for one byte, in a special token too.
    """
    shown = json.dumps(token)
    if any("\ud800" <= character <= "\udfff" for character in token):
        raise TokenmillError(f"the special token {shown} is not valid text. Type it in UTF-8.")
    if len(token.encode()) < 2 or token.isspace():
        raise TokenmillError(f"{shown} cannot be a special token. Give a marker such as '<|user|>', in quotes.")
    if not token.isascii() and set(token) <= set(byte_characters()):
        raise TokenmillError(f"the special token {token} would be decoded as other text. Spell it in ASCII.")


def tokenizer_files(merges: Sequence[Merge], specials: Sequence[str], pattern: str = WORDS) -> dict[str, bytes]:
    """Make a tokenizer's files.

    The 256 bytes come first, then the merges, then the special tokens, of which the first is the EOS.
    """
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
    if pattern != WORDS:
        split = {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
        steps = [split, definition["pre_tokenizer"] | {"use_regex": False}]
        definition["pre_tokenizer"] = {"type": "Sequence", "pretokenizers": steps}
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
    """Check the target folder before the work. A tokenizer of the same size may yet turn out to be this very one."""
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
    """Write a tokenizer's folder.

    Return False if the same tokenizer was there: its config then stays, with whatever the user has added.
    """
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


if __name__ == "__main__":
    _main(int(sys.argv[1]))
