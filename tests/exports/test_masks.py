"""Parquet for any build, and masks in each format that has a place for them."""

import numpy as np
import pyarrow.parquet as pq
import pytest

from tests.audit.builds import labelled_documents
from tokenmill import TokenmillError
from tokenmill.exports import parquet, target
from tokenmill.exports.export import export
from tokenmill.loader import Loader


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(parquet, "GROUP_TOKENS", 700)
    monkeypatch.setattr(parquet, "FILE_TOKENS", 2500)
    monkeypatch.setattr(target, "UNPACK_TOKENS", 333)


def rows_of(files):
    return [row for file in sorted(files) for row in pq.read_table(file).to_pylist()]


@pytest.mark.parametrize("per_stage", [False, True])
@pytest.mark.parametrize("kind", ["plain", "packed"])
def test_parquet_has_labels_and_addresses(chats, tmp_path, kind, per_stage):
    built = chats(kind)
    export(str(built), "parquet", str(tmp_path), per_stage=per_stage)
    assert len(list(tmp_path.rglob("train-*"))) > 2
    for split in ("train", "val"):
        rows, expected = rows_of(tmp_path.rglob(f"{split}-*")), labelled_documents(built, split)
        assert [row["input_ids"] for row in rows] == [ids for ids, _ in expected]
        assert [row["labels"] for row in rows] == [np.where(mask, ids, -100).tolist() for ids, mask in expected]
        assert [{key: row[key] for key in ("source", "file", "row", "byte")} for row in rows] == built.origins(split)
        assert [row["document"] for row in rows] == list(range(len(rows)))
    spans = built.manifest["splits"]["train"]["spans"]
    stages = [row["stage"] for row in rows_of(tmp_path.rglob("train-*"))]
    assert stages == [span["name"] for span in spans for _ in range(span["documents"])]


@pytest.mark.parametrize("kind", ["sharded", "packed", "wide"])
def test_parquet_trains_plain_text_whole(builds, tmp_path, kind):
    export(str(builds(kind)), "parquet", str(tmp_path))
    rows = rows_of(tmp_path.glob("train-*"))
    assert [row["input_ids"] for row in rows] == [row["labels"] for row in rows] == builds(kind).documents()


def test_datasets_finds_the_splits(chats, tmp_path):
    datasets = pytest.importorskip("datasets")
    export(str(chats("plain")), "parquet", str(tmp_path / "to"))
    loaded = datasets.load_dataset(str(tmp_path / "to"), cache_dir=str(tmp_path / "cache"))
    for name, split in (("train", "train"), ("validation", "val")):
        assert list(loaded[name]["input_ids"]) == [ids for ids, _ in labelled_documents(chats("plain"), split)]


def test_nanotron_takes_masks_only_on_request_and_the_loader_refuses_that_export(chats, tmp_path):
    with pytest.raises(TokenmillError, match="--allow-unmasked"):
        export(str(chats("plain")), "nanotron", str(tmp_path))
    export(str(chats("plain")), "nanotron", str(tmp_path), allow_unmasked=True)
    written = np.fromfile(tmp_path / "train/train.ds.loss", bool).tolist()
    assert written == [trained for _, mask in labelled_documents(chats("plain")) for trained in mask]
    with pytest.raises(TokenmillError, match="holds loss masks"):
        Loader(tmp_path / "train", dtype="uint16", batch_size=1, seq_len=8)


def test_olmo_refuses_an_eos_that_ends_turns(chats, tmp_path):
    with pytest.raises(TokenmillError, match="set eos"):
        export(str(chats("plain")), "olmo", str(tmp_path))
    assert not list(tmp_path.glob("*.npy"))


def test_nanotron_gets_our_tokenizer_where_the_eos_is_not_the_hubs(project):
    sources, name = {"a": project.write("a.jsonl", ["a"])}, "HuggingFaceTB/SmolLM2-135M"
    for eos, named in ((None, name), ("<|im_end|>", str(project.folder / "<|im_end|>".strip("<|>") / "tokenizer"))):
        built, to = project.build(sources, tokenizer={"path": name, "eos": eos}), project.folder / str(eos).strip("<|>")
        export(str(built.folder), "nanotron", str(to))
        assert (to / "train/train.ds.metadata").read_text().startswith(f"{named}|")


def test_megatron_gets_uint16_for_a_small_vocabulary(project):
    built = project.build({"a": project.write("a.jsonl", ["ab"])}, dtype="uint32")
    export(str(built.folder), "megatron", str(project.folder / "to"))
    assert np.fromfile(project.folder / "to/train.bin", "<u2").tolist() == [97, 98, 256]


@pytest.mark.parametrize("format_name", ["megatron", "llmc", "tokenstore"])
def test_formats_with_no_place_for_masks_refuse(chats, tmp_path, format_name):
    with pytest.raises(TokenmillError, match=r"has loss masks.*no place for them.*parquet"):
        export(str(chats("plain")), format_name, str(tmp_path))
    assert not list(tmp_path.iterdir())
