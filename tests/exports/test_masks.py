"""Parquet for any build, and masks in each format that has a place for them."""

import numpy as np
import pyarrow.parquet as pq
import pytest

from tests.audit.builds import labelled_documents
from tokenmill import TokenmillError
from tokenmill.exports import parquet, portions
from tokenmill.exports.export import export


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(parquet, "GROUP_TOKENS", 700)
    monkeypatch.setattr(parquet, "FILE_TOKENS", 2500)
    monkeypatch.setattr(portions, "UNPACK_TOKENS", 333)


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


@pytest.mark.parametrize(("format_name", "file"), [("olmo", "train.mask.npy"), ("nanotron", "train.ds.loss")])
def test_a_mask_file_has_a_byte_for_each_token(chats, tmp_path, format_name, file):
    exported = export(str(chats("plain")), format_name, str(tmp_path), per_stage=True)
    written = [trained for path in sorted(tmp_path.rglob(file)) for trained in np.fromfile(path, bool)]
    assert written == [trained for _, mask in labelled_documents(chats("plain")) for trained in mask]
    assert any("train on the prompts" in note for note in exported.notes)


@pytest.mark.parametrize("format_name", ["megatron", "llmc", "tokenstore"])
def test_formats_with_no_place_for_masks_refuse(chats, tmp_path, format_name):
    with pytest.raises(TokenmillError, match=r"has loss masks.*no place for them.*parquet"):
        export(str(chats("plain")), format_name, str(tmp_path))
    assert not list(tmp_path.iterdir())
