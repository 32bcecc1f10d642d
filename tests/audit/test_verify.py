import json
import random
import tracemalloc
from itertools import pairwise

import numpy as np
import pytest

import tokenmill
from tests.audit.builds import KINDS, build, texts, write_jsonl
from tokenmill import TokenmillError
from tokenmill.audit import structure
from tokenmill.audit import verify as verify_module
from tokenmill.audit.verify import verify
from tokenmill.format import files as files_module
from tokenmill.format import splits
from tokenmill.format.manifest import PIECE


@pytest.fixture
def small_blocks(monkeypatch):
    """Documents and pieces then straddle every kind of edge."""
    monkeypatch.setattr(verify_module, "CHECK_TOKENS", 251)
    monkeypatch.setattr(files_module, "READ_BYTES", 1024)
    monkeypatch.setattr(verify_module, "BUCKET_DOCUMENTS", 50)
    for home in (splits, structure):
        monkeypatch.setattr(home, "INDEX_BLOCK", 37)


def problems(build):
    with pytest.raises(TokenmillError) as error:
        verify(str(build))
    _, *found, advice = str(error.value).splitlines()
    assert advice == f"Rebuild with: tokenmill build {build}/manifest.json"
    return [line.removeprefix("- ") for line in found]


@pytest.mark.parametrize("kind", KINDS)
def test_a_sound_build_passes(builds, kind, small_blocks):
    verified = verify(str(builds(kind)))
    assert "is intact" in verified.summary
    assert not verified.warnings


@pytest.mark.parametrize("kind", ["plain", "packed"])
def test_a_flipped_bit_in_any_file_names_that_file_alone(builds, kind, tmp_path):
    built, rng = builds(kind).copy(tmp_path), random.Random(0)
    files = built.manifest["files"]
    assert set(files) == {path.name for path in built.path.iterdir()} - {"manifest.json"}
    for name, file in files.items():
        byte = rng.randrange(file["bytes"])
        built.flip(name, byte)
        assert problems(built) == [f"{name} is damaged: its SHA-256 is not the manifest's."]
        built.flip(name, byte)


def test_shortened_missing_and_flipped_files_are_all_named_and_a_rebuild_mends_them(tmp_path):
    built = build(tmp_path, shard_tokens=5000)
    (built.path / "train-00001.bin").unlink()
    (built.path / "val.offsets.bin").write_bytes((built.path / "val.offsets.bin").read_bytes()[:-8])
    built.flip("train-00002.bin")
    found = sorted(problems(built))
    assert [problem.split()[0] for problem in found] == [
        "train-00001.bin",
        "train-00002.bin",
        "val.offsets.bin",
    ]
    assert "is missing" in found[0]
    assert "bytes, and the manifest says" in found[2]
    tokenmill.build(built.path / "manifest.json", direct=True)
    assert "is intact" in verify(str(built)).summary


@pytest.mark.slow
def test_on_s3(builds, s3, s3_server):
    s3_server.fs.put(f"{builds('packed')}/", s3, recursive=True)
    assert "is intact" in verify(s3).summary
    s3_server.fs.rm_file(f"{s3}/train-00000.bin")
    s3_server.fs.pipe_file(f"{s3}/train-00001.bin", s3_server.fs.cat_file(f"{s3}/train-00001.bin")[::-1])
    assert [problem.split()[0] for problem in problems(s3)] == ["train-00000.bin", "train-00001.bin"]


def forged(built, name, dtype, change):
    array = np.fromfile(built.path / name, dtype)
    change(array)
    built.forge(name, array.tobytes())
    (problem,) = problems(built)
    return problem


@pytest.mark.parametrize(
    ("after_start", "token", "said"),
    [
        (1, 50257, "outside the 50,257 ids"),
        (1, 50256, "an EOS inside a document"),
        (-1, 13, "is not the EOS"),
        (0, 13, "is not the BOS"),
    ],
)
def test_wrong_tokens_under_a_right_checksum(builds, tmp_path, small_blocks, after_start, token, said):
    built = builds("wide").copy(tmp_path)
    position = int(np.fromfile(built.path / "train.offsets.bin", "<u8")[100]) + after_start
    problem = forged(built, "train.bin", "<u4", lambda tokens: tokens.put(position, token))
    assert problem.startswith(f"train.bin: token {position} ")
    assert said in problem


@pytest.mark.parametrize(
    ("index", "value", "said"),
    [
        (0, 1, "not from 0"),
        (-1, 5, "not from 0"),
        (50, 3, "document 49 cannot"),
        (50, 2**63, "document 49 cannot"),
    ],
)
def test_wrong_offsets_under_a_right_checksum(builds, tmp_path, small_blocks, index, value, said):
    built = builds("plain").copy(tmp_path)
    problem = forged(built, "train.offsets.bin", "<u8", lambda offsets: offsets.put(index, value))
    assert problem.startswith("train.offsets.bin")
    assert said in problem


def test_an_eos_that_is_an_ordinary_token_may_be_inside_a_document(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", ["a\nb"])
    built = build(tmp_path, tokenizer={"path": "bytes", "eos": 10}, sources={"a": {"path": path}})
    assert built.tokens().tolist() == [97, 10, 98, 10]
    assert "is intact" in verify(str(built)).summary
    assert "is not the EOS" in forged(built, "train.bin", "<u2", lambda tokens: tokens.put(3, 99))


def test_provenance_of_another_length(builds, tmp_path):
    built = builds("plain").copy(tmp_path)
    built.forge("train.docs.parquet", (built.path / "val.docs.parquet").read_bytes())
    assert problems(built)[0].startswith("train.docs.parquet has")


@pytest.mark.parametrize("column", ["position", "document", "start", "length"])
def test_any_wrong_piece_is_found(builds, tmp_path, small_blocks, column):
    built = builds("packed").copy(tmp_path)
    sound = np.fromfile(built.path / "train.pieces.bin", PIECE)
    for index in [0, len(sound) - 1, *random.Random(column).sample(range(len(sound)), 4)]:
        pieces = sound.copy()
        pieces[column][index] ^= 1
        built.forge("train.pieces.bin", pieces.tobytes())
        assert "train.pieces.bin" in problems(built)[0]


@pytest.mark.parametrize("value", [0, 10**9])
def test_a_wrong_piece_order_is_found(builds, tmp_path, value):
    built = builds("packed").copy(tmp_path)
    assert "piece_order" in forged(built, "train.piece_order.bin", "<u8", lambda a: a.put([7, 8], value))


def test_padding_must_be_eos(builds, tmp_path):
    built = builds("packed").copy(tmp_path)
    pieces = np.fromfile(built.path / "train.pieces.bin", PIECE)
    padding = np.setdiff1d(pieces["position"] + pieces["length"], pieces["position"])[0]
    shard, at = divmod(int(padding), KINDS["packed"]["shard_tokens"])
    assert f"token {padding} " in forged(built, f"train-{shard:05}.bin", "<u2", lambda a: a.put(at, 13))


@pytest.mark.parametrize(
    "change",
    [
        lambda m: m.pop("files"),
        lambda m: m.update(dtype="uint17"),
        lambda m: m["splits"]["val"].update(documents="many"),
        lambda m: m["splits"]["train"]["shards"].pop(),
        lambda m: m["splits"]["train"]["shards"][0].update(sha256="0" * 64),
        lambda m: m["splits"]["train"]["spans"][0].update(end=5),
    ],
)
def test_a_damaged_manifest(builds, tmp_path, change):
    built = builds("sharded").copy(tmp_path)
    manifest = built.manifest
    change(manifest)
    built.rewrite(manifest)
    with pytest.raises(TokenmillError, match=r"manifest\.json( is damaged|: )"):
        verify(str(built))


def places(built, split):
    """The positions of each document's tokens."""
    offsets = np.fromfile(built.path / f"{split}.offsets.bin", "<u8").tolist()
    if not built.manifest["packing"]:
        return [list(range(*edges)) for edges in pairwise(offsets)]
    result = [[] for _ in offsets[1:]]
    pieces = np.sort(np.fromfile(built.path / f"{split}.pieces.bin", PIECE), order=["document", "start"])
    for position, document, _, length in pieces.tolist():
        result[document] += range(position, position + length)
    return result


@pytest.mark.parametrize("packing", [None, {"best_fit": 64}])
def test_a_training_document_planted_in_val_fails(tmp_path, small_blocks, packing):
    path = write_jsonl(
        tmp_path / "a.jsonl", [text.encode("ascii", "replace").decode().ljust(400) for text in texts("a", 90)]
    )
    built = build(tmp_path, sources={"a": {"path": path}}, validation=4000, packing=packing)
    val = built.tokens("val")
    val[places(built, "val")[3]] = built.tokens()[places(built, "train")[41]]
    built.forge("val.bin", val.tobytes())
    assert problems(built) == [
        "train and val overlap in 1 document: document 41 of train has the same tokens as document 3 of val."
    ]


def test_equal_tokens_of_different_texts_are_a_warning(tmp_path, gpt2):
    with open(gpt2) as file:
        (tmp_path / "lower.json").write_text(json.dumps(json.load(file) | {"normalizer": {"type": "Lowercase"}}))
    path = write_jsonl(tmp_path / "a.jsonl", ["The Mill", "the mill", "a river"])
    tokenizer = {"path": str(tmp_path / "lower.json"), "eos": "<|endoftext|>"}
    built = build(tmp_path, tokenizer=tokenizer, sources={"a": {"path": path}}, validation=1, shuffle=False)
    (warning,) = verify(str(built)).warnings
    assert warning.startswith("train and val overlap in 1 document")


@pytest.mark.parametrize(
    ("change", "lossless"),
    [
        (lambda t: None, True),
        (lambda t: t.update(normalizer={"type": "NFC"}), False),
        (lambda t: t.update(pre_tokenizer={"type": "Whitespace"}), False),
        (lambda t: t["pre_tokenizer"].update(add_prefix_space=True), False),
        (lambda t: t["model"]["vocab"].pop("Ā"), False),
        (lambda t: t["model"].update(type="WordLevel"), False),
    ],
)
def test_which_tokenizers_are_lossless(gpt2, change, lossless):
    with open(gpt2) as file:
        settings = json.load(file)
    change(settings)
    assert verify_module.is_lossless(json.dumps(settings).encode()) is lossless


def test_memory_does_not_grow_with_the_build(tmp_path, monkeypatch):
    monkeypatch.setattr(files_module, "READ_BYTES", 1 << 16)
    monkeypatch.setattr(verify_module, "BUCKET_DOCUMENTS", 4000)
    for home in (splits, structure):
        monkeypatch.setattr(home, "INDEX_BLOCK", 4000)
    peaks = []
    for documents in (20_000, 160_000):
        path = write_jsonl(tmp_path / f"{documents}.jsonl", [f"{i:010}" for i in range(documents)])
        built = build(tmp_path, str(documents), sources={"a": {"path": path}}, validation="20%")
        tracemalloc.start()
        verify(str(built))
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.3 * peaks[0]
