import json
import os
from pathlib import Path

import numpy as np
import pytest

from tests.loader.builds import edit_manifest, write_documents
from tokenmill.errors import TokenmillError
from tokenmill.loader import TokenStore

DOCUMENTS = [[1, 5, 2], [1, 6, 7, 8, 9, 2], [1, 3, 4, 2]]


def write_tokenstore(folder):
    np.concatenate(DOCUMENTS).astype("<u2").tofile(folder / "validation.tokens.bin")
    np.array([0, 3, 9, 13], "<u8").tofile(folder / "validation.offsets.bin")
    manifest = {
        "status": "complete",
        "format": "vimeml_sentence_tokens_v1",
        "token_dtype": "uint16_le",
        "offset_dtype": "uint64_le",
        "offset_unit": "tokens",
        "vocab_size": 10,
        "special_ids": {"bos": 1, "eos": 2},
        "splits": {"validation": {"sentences": 3, "stored_tokens": 13}},
    }
    (folder / "manifest.json").write_text(json.dumps(manifest))


@pytest.fixture(params=["build", "tokenstore"])
def stored(request, tmp_path):
    """The folder, the split, and its token and offset files."""
    if request.param == "build":
        write_documents(tmp_path, DOCUMENTS, bos=1, eos=2)
        return tmp_path, "train", tmp_path / "train.bin", tmp_path / "train.offsets.bin"
    write_tokenstore(tmp_path)
    return tmp_path, "val", tmp_path / "validation.tokens.bin", tmp_path / "validation.offsets.bin"


def test_documents_by_index_are_read_only_and_outlive_the_store(stored):
    with TokenStore(*stored[:2]) as store:
        assert (len(store), store.bos, store.eos, store.vocab_size) == (3, 1, 2, 10)
        assert [ids.tolist() for ids in store] == [store[i].tolist() for i in (-3, -2, -1)] == DOCUMENTS
        kept = store[np.int64(1)]
        for index in (3, -4):
            with pytest.raises(IndexError):
                store[index]
    assert kept.tolist() == DOCUMENTS[1]
    with pytest.raises(ValueError, match="read-only"):
        kept[0] = 0
    with pytest.raises(TokenmillError, match="closed"):
        store[0]


def test_documents_run_on_across_shards(tmp_path):
    write_documents(tmp_path, DOCUMENTS, bos=1, eos=2, shard_tokens=2, dtype="uint32")
    assert [ids.tolist() for ids in TokenStore(tmp_path)] == DOCUMENTS


@pytest.mark.parametrize(
    ("dtype", "at", "value", "message"),
    [
        ("<u2", 3, 5, "document 1 starts with 5"),
        ("<u2", 8, 5, "document 1 ends with 5"),
        ("<u2", 5, 10, "document 1 holds 10, outside a vocabulary of 10"),
        ("<u8", 0, 1, "offsets run from 1 to 13"),
        ("<u8", 3, 12, "offsets run from 0 to 12"),
        ("<u8", 2, 1, "document 1 has the offsets 3 and 1"),
        ("<u8", 2, 2**63, "document 1 has the offsets"),
    ],
)
def test_damage_is_found_and_named(stored, dtype, at, value, message):
    file = stored[2] if dtype == "<u2" else stored[3]
    values = np.fromfile(file, dtype)
    values[at] = value
    values.tofile(file)
    with pytest.raises(TokenmillError, match=message):
        list(TokenStore(*stored[:2]))


@pytest.mark.parametrize("file", [2, 3])
def test_a_short_file_is_refused_on_opening(stored, file):
    os.truncate(stored[file], 16)
    with pytest.raises(TokenmillError, match="has 16 bytes"):
        TokenStore(*stored[:2])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda m: m.update(status="running"), 'status "running"'),
        (lambda m: m.update(token_dtype="uint32_le"), "token_dtype"),
        (lambda m: m.update(format="other"), "not written by tokenmill"),
        (lambda m: m.pop("special_ids"), "lacks a field"),
        (lambda m: m.update(vocab_size=2), "special id is outside"),
    ],
)
def test_a_wrong_tokenstore_manifest_is_refused(tmp_path, change, message):
    write_tokenstore(tmp_path)
    edit_manifest(tmp_path, change)
    with pytest.raises(TokenmillError, match=message):
        TokenStore(tmp_path, "validation")


def test_text_is_encoded_and_decoded_as_the_builder_does(tmp_path, gpt2):
    settings = json.loads(Path(gpt2).read_text())
    settings["truncation"] = {"direction": "Right", "max_length": 4, "strategy": "LongestFirst", "stride": 0}
    settings["model"]["dropout"] = 0.9
    tokenizer = json.dumps(settings).encode()
    store = TokenStore(write_documents(tmp_path, [[31373, 995, 50256]], eos=50256, tokenizer=tokenizer))
    assert store.encode("hello world") == [31373, 995]
    assert store.encode("a<|endoftext|>b") == [64, 27, 91, 437, 1659, 5239, 91, 29, 65]
    assert store.decode(store[0]) == "hello world"
    assert store.decode([64, 50256, 65]) == "a<|endoftext|>b"
    with pytest.raises(TokenmillError, match="cannot decode -100"):
        store.decode([64, -100])
