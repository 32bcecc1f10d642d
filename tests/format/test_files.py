import json
import os

import numpy as np
import pytest

from tests.loader.builds import counting, edit_manifest, upload, write_build
from tokenmill.errors import TokenmillError
from tokenmill.format.files import BuildFiles, find_manifest, open_build
from tokenmill.storage.pinned import disk, remote


def open_tokens(path):
    folder, manifest = find_manifest(path)
    return BuildFiles(folder, manifest, tokens_only=True) if manifest else open_build(path)


@pytest.fixture(params=["disk", pytest.param("s3", marks=pytest.mark.slow)])
def publish(request, tmp_path):
    """Write a build to one place, again and again, and give that place."""

    def to_place(tokens, **options):
        folder = write_build(tmp_path / "build", tokens, **options)
        if request.param == "disk":
            return str(folder)
        return upload(folder, request.getfixturevalue("s3"), request.getfixturevalue("s3_server").fs)

    return to_place


@pytest.mark.slow
@pytest.mark.parametrize("shard_tokens", [None, 1100])
def test_ranges_and_rows_cross_blocks_and_shards(publish, monkeypatch, shard_tokens):
    monkeypatch.setattr(remote, "BLOCK_BYTES", 2048)
    monkeypatch.setattr(remote, "CACHE_BLOCKS", 8)
    monkeypatch.setattr(disk, "REGION_BITS", 11)
    monkeypatch.setattr(disk, "OPEN_FILES", 4)
    url = publish(counting(90_000, 70_000), dtype="uint32", shard_tokens=shard_tokens)
    with open_tokens(url) as build:
        tokens = build.tokens("train")
        assert len(tokens) == 20_000
        for start, end in [(0, 0), (0, 1), (1099, 1101), (500, 4000), (19_999, 20_000)]:
            assert tokens.read(start, end).tolist() == list(range(70_000 + start, 70_000 + end))
        for starts in (np.arange(19_950, 0, -1999), np.arange(0, 19_950, 97)):
            assert np.array_equal(tokens.gather(starts, 50), 70_000 + starts[:, None] + np.arange(50))
        assert build.array("train.offsets.bin", "<u8").read(0, 2).tolist() == [0, 20_000]
        assert build.read("tokenizer.json") == b"{}"
        with pytest.raises(IndexError):
            tokens.read(19_999, 20_001)


def test_a_file_first_asked_for_after_a_publish_is_refused(publish):
    build = open_tokens(publish(counting(100)))
    publish(counting(200, 100))
    with pytest.raises(TokenmillError, match="was replaced"):
        build.tokens("train")


def test_a_build_is_found_by_its_manifest_or_through_latest(tmp_path):
    folder = write_build(tmp_path / "2026-03-01", counting(10))
    (tmp_path / "latest.json").write_text(json.dumps({"id": "x", "path": "2026-03-01"}))
    for path in (folder / "manifest.json", tmp_path, tmp_path / "latest.json", f"file://{folder}/"):
        assert open_tokens(path).url == str(folder)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda f: os.remove(f / "manifest.json"), "there is no build at"),
        (lambda f: edit_manifest(f, lambda m: m.update(status="publishing")), "being published"),
        (lambda f: edit_manifest(f, lambda m: m.update(dtype="uint32")), "manifest says 40 bytes"),
        (lambda f: os.remove(f / "train-00002.bin"), "train-00002.bin is missing"),
        (lambda f: os.truncate(f / "train-00001.bin", 18), "has 18 bytes, and the manifest says 20"),
    ],
)
def test_a_damaged_build_is_refused_on_opening(tmp_path, damage, message):
    damage(write_build(tmp_path, counting(30), shard_tokens=10))
    with pytest.raises(TokenmillError, match=message):
        open_tokens(tmp_path).tokens("train")
