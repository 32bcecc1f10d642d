"""Token files, columns of ids and other builds as sources."""

import io
import json
import random
import struct

import numpy as np
import pytest

import tokenmill
from tests.support.hub import parquet
from tests.support.project import BYTE_EOS as EOS
from tests.support.project import sentences
from tokenmill.audit.verify import verify
from tokenmill.exports.export import export
from tokenmill.inputs import units

TEXTS = sentences(300)
IDS = [list(text.encode()) for text in TEXTS]
ENDED = [id_ for ids in IDS for id_ in (*ids, EOS)]
LED = [id_ for ids in IDS for id_ in (EOS, *ids)]


def raw(ids, dtype="uint16"):
    return np.array(ids, dtype).tobytes()


def saved(ids):
    np.save(sink := io.BytesIO(), np.array(ids, np.int32))
    return sink.getvalue()


def megatron(project, name, documents):
    """Each document is a list of sequences."""
    lengths = [len(each) for document in documents for each in document]
    head = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, 8, len(lengths), len(documents) + 1)
    pointers, bounds = 2 * np.cumsum([0, *lengths[:-1]]), np.cumsum([0, *map(len, documents)])
    project.write(f"{name}.bin", raw([id_ for document in documents for each in document for id_ in each]))
    return project.write(f"{name}.idx", head + raw(lengths, "<i4") + raw(pointers, "<i8") + raw(bounds, "<i8"))


def sources(project):
    llmc = struct.pack("<256i", 20240520, 1, len(LED), *[0] * 253) + raw(LED)
    padded = [[*ids, *[EOS] * (number % 4)] for number, ids in enumerate(IDS)]
    return {
        "raw": {"path": project.write("a.bin", raw(ENDED)), "format": "tokens"},
        "wide, with no last EOS": {
            "path": project.write("w.bin", raw(ENDED[:-1], "<u4")),
            "format": "tokens",
            "dtype": "uint32",
        },
        "llm.c": {"path": project.write("c_train_000001.bin", llmc), "format": "tokens"},
        "npy": {"path": project.write("a.npy", saved(ENDED)), "format": "tokens"},
        "megatron": {"path": megatron(project, "m", [[[*ids, EOS]] for ids in IDS])},
        "sentences, with no EOS": {"path": megatron(project, "s/m", [[ids[:3], ids[3:]] for ids in IDS])[0]},
        "parquet": {"path": project.write("a.parquet", parquet({"input_ids": padded})), "ids": "input_ids"},
        "jsonl": {"path": project.write("a.jsonl", [{"Ids": ids} for ids in IDS]), "ids": "ids"},
        "csv": {"path": project.write("a.csv", "ids\n" + "".join(f'"{ids}"\n' for ids in IDS)), "ids": "ids"},
    }


@pytest.mark.parametrize("step", [1 << 20, *random.Random(0).sample(range(300, 9000), 3)])
@pytest.mark.slow
def test_every_layout_gives_the_same_documents_and_rows_however_it_is_cut(project, monkeypatch, step):
    monkeypatch.setitem(units.RANGE_BYTES, "tokens", step)
    for kind, source in sources(project).items():
        built = project.build({"a": source})
        assert built.texts() == TEXTS, kind
        assert [each.row for each in tokenmill.trace(built.folder, document=[0, 150, 299])] == [0, 150, 299], kind
    assert not verify(str(built.folder)).warnings


def test_the_recipes_bos_is_there_once(project):
    tokenizer = {"path": "bytes", "bos": 1}
    for name, ids in (("bare", [5, 6, EOS, 7, EOS]), ("own", [1, 5, 6, EOS, 1, 7, EOS]), ("some", [1, 5, 6, EOS, 7])):
        source = {"path": project.write(f"{name}.bin", raw(ids)), "format": "tokens"}
        assert project.build({"a": source}, tokenizer=tokenizer).tokens().tolist() == [1, 5, 6, EOS, 1, 7, EOS]


@pytest.mark.parametrize("keys", [{}, {"shard_tokens": 5000}, {"packing": {"best_fit": 128}, "shard_tokens": 5000}])
def test_a_build_gives_its_training_documents(project, monkeypatch, keys):
    monkeypatch.setitem(units.RANGE_BYTES, "tokens", 3001)
    first = project.build({"a": project.write("a.jsonl", TEXTS)}, validation="10%", output="first", **keys)
    expected = [TEXTS[each["row"]] for each in first.origins()]
    built = project.build({"old": "first"})
    assert (built.texts(), [each["row"] for each in built.origins()]) == (expected, list(range(len(expected))))
    assert project.run(str(built.folder / "manifest.json"), output=str(project.folder / "again")).id == built.id
    assert len(project.build({"old": {"path": "first/manifest.json", "split": "val"}}).texts()) == 300 - len(expected)
    assert "would replace" in project.error(project.build, {"old": "first"}, output="first")


def test_a_build_brings_its_masks(project):
    rows = [{"q": text[:9], "a": text[9:]} for text in TEXTS]
    source = {"path": project.write("a.jsonl", rows), "prompt": "q", "completion": "a"}
    expected = project.build({"a": source}, output="expected")
    project.build({"a": source}, output="first", packing={"best_fit": 64})
    assert "needs packing" in project.error(project.build, {"old": "first"})
    built = project.build({"old": "first"}, packing="concatenate")
    assert built.id == expected.id
    assert (built.folder / "train.mask.bin").read_bytes() == (expected.folder / "train.mask.bin").read_bytes()


@pytest.mark.parametrize("name", ["megatron", "llmc", "nanotron", "olmo"])
def test_our_own_exports_come_back(project, name):
    first = project.build({"a": project.write("a.jsonl", TEXTS)}, validation="10%", output="first")
    export(str(first.folder), name, str(project.folder / "x"))
    assert project.build({"old": {"path": "x", "format": "tokens"}}).texts() == first.texts()


def test_budgets_lengths_splits_and_dedup_work_beside_text(project):
    ids = {"path": project.write("a.bin", raw(ENDED * 2)), "format": "tokens", "min_length": 50}
    both = {"ids": ids, "text": project.write("a.jsonl", TEXTS)}
    built = project.build(both, shuffle=True, stages="mixed", validation="20%")
    assert not set(built.texts()) & set(built.texts("val")) and len(set(built.texts("val"))) > 40
    assert sorted(project.build(both, dedup="exact").texts()) == sorted(TEXTS)
    small = project.build({"ids": ids | {"tokens": 5000}}, shuffle=True)
    assert 5000 <= len(small.tokens()) < 5300 and min(map(len, small.texts())) >= 50
    assert json.loads(project.command("plan", "recipe.yaml", "--json", "--cache", "cold").stdout)["sources"]["ids"][
        "available"
    ] == pytest.approx(2 * sum(len(text) + 1 for text in TEXTS if len(text) >= 50))


@pytest.mark.parametrize(
    ("data", "keys", "said"),
    [
        (raw([5, 300, EOS]), {}, "a.bin, byte 2: it has the id 300, and the tokenizer's ids end at 256"),
        (raw(IDS[0]), {}, "a.bin has no EOS (id 256) at all"),
        (raw(ENDED, "uint32"), {}, "Set dtype: uint32"),
        (raw(ENDED[:100]), {"dtype": "uint32"}, "or dtype to the file's own"),
        (raw(ENDED) + b"\0", {}, "cut short or not uint16"),
        (saved(ENDED)[:-4], {}, "that its header says"),
        (saved(ENDED), {"dtype": "uint16"}, "says that it holds int32"),
        (raw(ENDED), {"language": "en", "redact": "email"}, "redact and language would need its text"),
        (raw(ENDED), {"format": None}, "as in format: tokens"),
    ],
    ids=range(9),
)
def test_what_cannot_be_right_stops_the_plan(project, data, keys, said):
    assert said in project.error(project.read, "a.bin", data, **{"format": "tokens"} | keys)
    assert not list(project.folder.glob("cache/parts/*/*.part"))


def test_other_sources_that_stop_the_plan(project, gpt2):
    project.build({"a": project.write("a.jsonl", TEXTS)}, tokenizer=gpt2, output="first")
    assert "has another tokenizer" in project.error(project.read, "first")
    path = megatron(project, "m", [[ids] for ids in IDS])
    assert "dedup: near would need its text" in project.error(project.build, {"a": path}, dedup="near")
    project.write("m.bin", raw(ENDED[:50]))
    assert "and its index says" in project.error(project.read, path)
    for cell, said in (([1, -100], "row 1): it has the id -100"), ("text", "not a list of whole numbers")):
        assert said in project.error(project.read, "ids.jsonl", [{"ids": [1]}, {"ids": cell}], ids="ids")


def test_from_s3(project, s3, s3_server, monkeypatch):
    monkeypatch.setitem(units.RANGE_BYTES, "tokens", 20_000)
    project.build({"a": project.write("text.jsonl", TEXTS)}, output=f"{s3}/build")
    local = sources(project)
    for name in ("a.bin", "m.bin", "m.idx"):
        s3_server.fs.pipe_file(f"{s3}/{name}", (project.folder / name).read_bytes())
    for source in (local["raw"] | {"path": f"{s3}/a.bin"}, f"{s3}/m.idx", f"{s3}/build"):
        assert project.build({"a": source}).texts() == TEXTS
    assert [each.row for each in tokenmill.find(f"{s3}/build", TEXTS[7])] == [7]
