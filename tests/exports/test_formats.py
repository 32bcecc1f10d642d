"""Each format against known bytes and against the inputs encoded anew."""

import csv
import gzip
import json
import struct
from itertools import accumulate, chain

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.audit.builds import build, write_jsonl
from tokenmill import TokenmillError
from tokenmill.exports import llmc, target
from tokenmill.exports.export import export
from tokenmill.format import files as files_module
from tokenmill.format import splits
from tokenmill.loader import TokenStore

E = 50256


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(files_module, "READ_BYTES", 1000)
    monkeypatch.setattr(target, "INDEX_BLOCK", 37)
    monkeypatch.setattr(splits, "TOKEN_BLOCK", 300)
    monkeypatch.setattr(target, "UNPACK_TOKENS", 500)


@pytest.fixture(scope="module")
def two(tmp_path_factory, gpt2):
    """`a` and `hello world`: 64 E 31373 995 E."""
    folder = tmp_path_factory.mktemp("two")
    path = write_jsonl(folder / "a.jsonl", ["a", "hello world"])
    tokenizer = {"path": gpt2, "eos": "<|endoftext|>"}
    return build(folder, tokenizer=tokenizer, shuffle=False, sources={"a": {"path": path}})


def exported(built, format_name, folder, **options):
    files = export(str(built), format_name, str(folder), **options).files
    found = {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
    assert files == {name: len(data) for name, data in found.items()}
    return found


def csv_rows(data):
    return list(csv.reader(gzip.decompress(data).decode().splitlines()))


TOKENS = struct.pack("<5H", 64, E, 31373, 995, E)


def test_megatron_bytes(two, tmp_path):
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, 8, 2, 3)
    index = header + struct.pack("<2i2q3q", 2, 3, 0, 4, 0, 1, 2)
    assert exported(two, "megatron", tmp_path) == {"train.bin": TOKENS, "train.idx": index}


def test_llmc_bytes(two, tmp_path):
    shard = struct.pack("<3i1012x5H", 20240520, 1, 5, E, 64, E, 31373, 995)
    assert exported(two, "llmc", tmp_path) == {f"{two.manifest['name']}_train_000001.bin": shard}


def test_llmc_s_glob_for_val_matches_no_training_shard(two, tmp_path):
    built = two.copy(tmp_path)
    built.rewrite(built.manifest | {"name": "my_val_run"})
    assert list(exported(built, "llmc", tmp_path / "to")) == ["my-val-run_train_000001.bin"]


def test_nanotron_bytes(two, tmp_path):
    files = exported(two, "nanotron", tmp_path)
    assert json.loads(files.pop("tokenizer/tokenizer_config.json"))["eos_token"] == "<|endoftext|>"
    assert files == {
        "train/train.ds": TOKENS,
        "train/train.ds.index": struct.pack("<2Q", 2, 5),
        "train/train.ds.metadata": f"{tmp_path}/tokenizer|2\n5\n5 tokens".encode(),
        "tokenizer/tokenizer.json": (two.path / "tokenizer.json").read_bytes(),
    }


def test_nanotron_names_a_hub_tokenizer(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", ["a"])
    built = build(tmp_path, tokenizer="openai-community/gpt2", sources={"a": {"path": path}})
    files = exported(built, "nanotron", tmp_path / "to")
    assert files["train/train.ds.metadata"].startswith(b"openai-community/gpt2|2\n")


def test_olmo_bytes(two, tmp_path):
    files, name = exported(two, "olmo", tmp_path), two.origins()[0]["file"]
    assert files["train.npy"] == TOKENS
    assert csv_rows(files["train.csv.gz"]) == [["0", "2", "0", name, "1"], ["2", "5", "1", name, "2"]]


def test_tokenstore_bytes(two, tmp_path):
    files = exported(two, "tokenstore", tmp_path)
    assert files["train.tokens.bin"] == struct.pack("<7H", E, 64, E, E, 31373, 995, E)
    assert files["train.offsets.bin"] == struct.pack("<3Q", 0, 3, 7)
    assert json.loads(files["manifest.json"]) == {
        "status": "complete",
        "format": "vimeml_sentence_tokens_v1",
        "token_dtype": "uint16_le",
        "offset_dtype": "uint64_le",
        "offset_unit": "tokens",
        "vocab_size": 50257,
        "special_ids": {"bos": E, "eos": E},
        "splits": {"train": {"sentences": 2, "stored_tokens": 7}},
    }


def by_stage(built):
    documents = built.documents()
    for number, span in enumerate(built.manifest["splits"]["train"]["spans"], 1):
        yield f"{number:02}-{span['name']}", documents[span["first_document"] :][: span["documents"]]


@pytest.mark.parametrize(("kind", "header"), [("sharded", [20240520, 1]), ("wide", [20240801, 7])])
def test_llmc_shards_of_each_stage(builds, tmp_path, monkeypatch, kind, header):
    monkeypatch.setattr(llmc, "SHARD_TOKENS", 2200)
    built = builds(kind)
    exported(built, "llmc", tmp_path, per_stage=True)
    expected = [(f"{folder}/*_train_*.bin", documents) for folder, documents in by_stage(built)]
    for pattern, documents in [*expected, ("*_val_000000.bin", built.documents("val"))]:
        tokens = []
        for path in sorted(tmp_path.glob(pattern)):
            shard = np.fromfile(path, built.manifest["dtype"], offset=1024).tolist()
            assert np.fromfile(path, "<i4", 256).tolist() == [*header, len(shard), *[0] * 253]
            tokens += shard
        assert tokens == [token for document in documents for token in [E, *document[:-1]]]
    assert len(list(tmp_path.glob("01-main/*"))) == 5


@given(st.integers(1, 10**12))
def test_llmc_leaves_no_short_last_shard(tokens):
    *full, last = llmc.shard_sizes(tokens)
    assert set(full) <= {10**8}
    assert sum(full) + last == tokens
    assert min(tokens, 10**8) <= last < 2 * 10**8


@pytest.mark.parametrize("kind", ["sharded", "packed", "wide"])
def test_tokenstore_gives_back_every_document(builds, tmp_path, kind):
    built = builds(kind)
    exported(built, "tokenstore", tmp_path, per_stage=True)
    expected = [(tmp_path / folder, "train", documents) for folder, documents in by_stage(built)]
    expected += [
        (tmp_path, "validation", built.documents("val")),
        (tmp_path, "test", built.documents("test")),
    ]
    head = [] if kind == "wide" else [E]
    for folder, split, documents in expected:
        with TokenStore(folder, split) as store:
            assert [list(store[i]) for i in range(len(store))] == [head + each for each in documents]


def test_tokenstore_refuses_ids_past_uint16(tmp_path, gpt2):
    with open(gpt2) as file:
        settings = json.load(file)
    settings["model"]["vocab"] |= {f"<{i}>": i for i in range(50257, 65537)}
    (tmp_path / "large.json").write_text(json.dumps(settings))
    tokenizer = {"path": str(tmp_path / "large.json"), "eos": "<|endoftext|>"}
    built = build(tmp_path, tokenizer=tokenizer, sources={"a": {"path": write_jsonl(tmp_path / "a.jsonl", ["a"])}})
    with pytest.raises(TokenmillError, match="holds uint16"):
        export(str(built), "tokenstore", str(tmp_path / "to"))


def test_olmo_lines_lead_to_each_document_s_text(ranged, tmp_path):
    files = exported(ranged, "olmo", tmp_path / "to")
    rows = csv_rows(files["train.csv.gz"])
    documents = [ranged.encode(ranged.text("big", path, int(line) - 1)) for *_, path, line in rows]
    assert np.frombuffer(files["train.npy"], "<u2").tolist() == list(chain(*documents))
    assert [int(row[1]) for row in rows] == list(accumulate(map(len, documents)))

    (tmp_path / "big.jsonl").unlink()
    assert "The line is 0" in export(str(ranged), "olmo", str(tmp_path / "later")).notes[0]
    later = csv_rows((tmp_path / "later/train.csv.gz").read_bytes())
    assert [row[4] == "0" for row in later] == [origin["row"] is None for origin in ranged.origins()]


def test_names_stay_text_in_olmo_s_csv_and_in_paths(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_jsonl(tmp_path / '=1+1,"a"\n.jsonl', ["one", "two"])
    stages = [{"name": "../../up *", "mix": {"a": 5}}]
    built = build(tmp_path, sources={"a": {"path": '=1+1,"a"\n.jsonl'}}, stages=stages)
    files = exported(built, "olmo", tmp_path / "to", per_stage=True)
    assert [row[3] for row in csv_rows(files["01-up/train.csv.gz"])] == ['./=1+1,"a"\\n.jsonl'] * 2
