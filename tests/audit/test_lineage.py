"""Builds that are named by their recipe, made after another, or written by the first release."""

import json
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest

import tokenmill
from tests.audit.builds import Built, build, printed, texts, write_jsonl
from tokenmill import TokenmillError
from tokenmill.audit.diff import diff
from tokenmill.audit.inspect import inspect, inspect_record
from tokenmill.audit.report.html import render_report
from tokenmill.audit.verify import verify
from tokenmill.exports.export import export
from tokenmill.loader import Loader

RELEASED = Built(Path(__file__).parents[1] / "released/build")


def flat(renderable):
    return " ".join(printed(renderable).split())


@pytest.fixture(scope="module")
def course(tmp_path_factory):
    """A run is served 25 of 100 documents of ten tokens. The next build drops one source and gains another."""
    folder = tmp_path_factory.mktemp("course")
    paths = {
        n: {"path": write_jsonl(folder / f"{n}.jsonl", [f"{n}{i:06}" for i in range(110)])}
        for n in ("web", "old", "new")
    }
    stages = [{"name": name, "mix": {name: "all"}} for name in ("web", "old")]
    sources = {name: paths[name] for name in ("web", "old")}
    first = build(folder, "first", sources=sources, stages=stages, validation={"web": 100, "old": 100})
    with Loader(first.path, batch_size=1, seq_len=49, order="sequential") as loader:
        (folder / "state.json").write_text(json.dumps(loader.state_dict(batches=5)))
    after = {"build": str(first), "state": str(folder / "state.json")}
    return first, build(folder, "next", sources={n: paths[n] for n in ("web", "new")}, after=after, validation=None)


def test_the_summary_says_what_was_served_and_what_is_left(course):
    first, after = course
    shown = flat(inspect(str(after)))
    assert "web 25 250 750 750 new 0 0 1.1k 1.1k old 0 0 1k or more -" in shown
    assert "served 250 of its 2k tokens" in shown
    assert f"as in {first} ({first.manifest['id'][:12]}), which also had old" in shown
    assert '"tokens left">750<' in (after.path / "report.html").read_text()


def test_a_carried_split_keeps_its_sources(course, tmp_path):
    first, after = course
    assert "is intact" in verify(str(after)).summary
    documents = tokenmill.trace(after.path, "val", token="0-199")
    assert documents == tokenmill.trace(first.path, "val", token="0-199")
    assert [d.text for d in documents] == [f"{d.source}{d.row:06}" for d in documents]
    assert [each["source"] for each in inspect_record(str(after), "val")["samples"]] == ["web", "old"]
    assert "old.jsonl, row " in flat(inspect(str(after), "val", source="old"))
    shown = flat(diff(str(first), str(after)))
    assert "val: identical" in shown
    assert f"after: none -> build {first.manifest['id']}, 250 tokens served" in shown
    export(str(after), "olmo", str(tmp_path))
    assert (tmp_path / "val.npy").read_bytes() == (first.path / "val.bin").read_bytes()


def test_a_recipe_stands_for_its_output(tmp_path, caplog):
    write_jsonl(tmp_path / "a.jsonl", texts("a", 20))
    recipe = tmp_path / "mix.yaml"
    recipe.write_text("tokenizer: bytes\nvalidation: 0\noutput: built/{id}\nsources: {a: {path: a.jsonl}}\n")
    with pytest.raises(TokenmillError, match=r"is a recipe, and there is no build at its output.*tokenmill build"):
        inspect(str(recipe))
    tokenmill.build(recipe, direct=True)
    (folder,) = (path for path in (tmp_path / "built").iterdir() if (path / "train.bin").exists())
    caplog.clear()
    assert flat(inspect(str(recipe))) == flat(inspect(str(folder)))
    assert tokenmill.trace(recipe, token=5) == tokenmill.trace(folder, token=5)
    assert "train: identical" in flat(diff(str(recipe), str(folder)))
    assert "train.bin" in export(str(recipe), "megatron", str(tmp_path / "to")).files
    assert not caplog.messages
    recipe.write_text(recipe.read_text() + "seed: 1\n")
    assert f"{folder} is intact" in verify(str(recipe)).summary
    assert "was not made from" in caplog.text


def test_a_released_build_opens_everywhere(tmp_path, course):
    assert RELEASED.manifest["id"] in flat(inspect(str(RELEASED)))
    assert RELEASED.manifest["id"] in render_report(RELEASED.manifest, [])
    assert "is intact" in verify(str(RELEASED)).summary
    dropped = sum(source["dropped"].get("unused", 0) for source in RELEASED.manifest["sources"].values())
    assert inspect_record(str(RELEASED), dropped="unused")["documents"] == dropped
    assert "the builds part at token" in flat(diff(str(RELEASED), str(course[1])))
    assert tokenmill.trace(RELEASED.path, document=1)[0].row == RELEASED.origins()[1]["row"]
    export(str(RELEASED), "parquet", str(tmp_path))
    rows = pq.read_table(tmp_path / "train-00000.parquet")["input_ids"].to_pylist()
    assert np.concatenate(rows).tolist() == RELEASED.tokens().tolist()
