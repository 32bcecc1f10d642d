"""Budgets, stages and splits. With the `bytes` tokenizer a document has its length in bytes, plus one, of tokens."""

import hashlib
from collections import Counter

import numpy as np
import pytest

from tests.support.project import sentences
from tokenmill.mixing import order


def size(texts):
    return sum(len(text.encode()) + 1 for text in texts)


@pytest.fixture
def two(project, small_units):
    """Two sources of about 280k tokens, each in dozens of units."""
    return {name: project.write(f"{name}.jsonl", sentences(2000, n, prefix=name)) for n, name in enumerate("ab")}


def test_sources_follow_one_another_and_a_budget_is_met_by_the_first_document_that_reaches_it(project, two):
    built = project.build({"b": {"path": two["b"], "tokens": "20k"}, "a": {"path": two["a"], "tokens": 1}})
    *from_b, from_a = built.texts()
    assert from_b == sentences(2000, 1, prefix="b")[: len(from_b)]
    assert size(from_b[:-1]) < 20_000 <= size(from_b)
    assert from_a == sentences(1, 0, prefix="a")[0]
    assert built.tokenized <= 8
    for source in built.sources.values():
        assert source["rows_read"] == source["kept"]["train"] + source["dropped"]["unused"]


@pytest.mark.slow
def test_stages_take_consecutive_slices_and_hold_their_shares_throughout(project, two):
    stages = [{"mix": {"a": "120k", "b": "40k"}}, {"name": "anneal", "tokens": "100k", "mix": {"a": "30%", "b": "70%"}}]
    built = project.build(two, stages=stages, shuffle=True)
    assert len(set(built.texts())) == len(built.texts())
    from_a = np.repeat([text.startswith("a") for text in built.texts()], np.diff(built.offsets()))
    for stage, share in zip(built.manifest["splits"]["train"]["spans"], (0.75, 0.3), strict=True):
        tenths = np.array_split(from_a[stage["start"] : stage["end"]], 10)
        assert [tenth.mean() for tenth in tenths] == pytest.approx([share] * 10, abs=0.03)
    assert [origin["source"] for origin in built.origins()] == [text[0] for text in built.texts()]


def test_a_sorted_source_is_shuffled_and_the_seed_decides_how(project, small_units):
    sources = {"a": project.write("a.jsonl", [f"{letter} {n:04}" for letter in "AB" for n in range(1000)])}
    texts = project.build(sources, shuffle=True).texts()
    assert all(70 < sum(text[0] == "A" for text in texts[start : start + 200]) < 130 for start in range(0, 2000, 200))
    other = project.build(sources, shuffle=True, seed=1)
    assert (other.texts() != texts, sorted(other.texts()), other.tokenized) == (True, sorted(texts), 0)


def test_a_budget_samples_units_from_all_over_a_source(project, two):
    built = project.build({"a": {"path": two["a"], "tokens": "70k"}}, shuffle=True)
    assert {int(text[1:].split()[0]) // 700 for text in built.texts()} == {0, 1, 2}


def test_bounded_shuffle_windows_lose_nothing(project, two, monkeypatch):
    monkeypatch.setattr(order, "WINDOW_DOCUMENTS", 300)
    built = project.build(two, stages=[{"mix": {"a": "all", "b": "all"}}], shuffle=True)
    assert sorted(built.texts()) == sorted(sentences(2000, 0, prefix="a") + sentences(2000, 1, prefix="b"))


def test_a_source_that_runs_dry_says_by_how_much(project):
    path = project.write("a.jsonl", [f"{n:09}" for n in range(10)])
    message = project.error(project.build, {"a": {"path": path, "tokens": 500}})
    assert "400 short" in message
    assert "max_epochs: 5" in message
    assert not (project.folder / "out").exists()
    assert "250 short" in project.error(project.build, {"a": {"path": path, "tokens": 500, "max_epochs": 2.5}})
    stages = [{"mix": {"a": 95}}, {"mix": {"a": 5}}]
    assert "5 short" in project.error(project.build, {"a": path}, stages=stages)


def test_repeats_see_every_document_before_any_again(project, small_units):
    texts = sentences(300)
    source = {"a": {"path": project.write("a.jsonl", texts), "max_epochs": 3}}
    stages = [{"mix": {"a": size(texts) * 3 // 2}}, {"mix": {"a": size(texts)}}]
    built = project.build(source, stages=stages, shuffle=True, dedup="exact")
    first, second, third = built.texts()[:300], built.texts()[300:600], built.texts()[600:]
    assert sorted(first) == sorted(second) == sorted(texts)
    assert first != second
    assert len(set(third)) == len(third) > 100
    assert built.sources["a"]["kept"]["train"] == 300
    assert built.sources["a"]["epochs"] == pytest.approx(2.5, abs=0.02)


def test_ten_times_the_budgets_give_the_same_val(project, two):
    def val(scale):
        sources = {"a": {"path": two["a"], "tokens": 7000 * scale}, "b": {"path": two["b"], "tokens": 21_000 * scale}}
        return project.build(sources, validation="8k", test="2k", shuffle=True)

    small = val(1)
    data = small.data("val"), small.data("test")
    ranges = {span["name"]: span["end"] - span["start"] for span in small.manifest["splits"]["val"]["spans"]}
    assert ranges == pytest.approx({"a": 2000, "b": 6000}, abs=300)
    assert (val(10).data("val"), val(10).data("test")) == data


@pytest.mark.parametrize("validation", ["10%", "9k", {"b": "9k"}])
@pytest.mark.parametrize("test", ["5%", "4k"])
def test_no_text_is_in_two_splits(project, small_units, validation, test):
    texts = sentences(600)
    sources = {"a": project.write("a.jsonl", texts + texts[:50]), "b": project.write("b.jsonl", texts[::-1])}
    built = project.build(sources, validation=validation, test=test, shuffle=True)
    splits = [set(built.texts(split)) for split in ("train", "val", "test")]
    assert all(splits)
    assert sum(map(len, splits)) == len(set().union(*splits)) == 600
    for name, rows in (("a", 650), ("b", 600)):
        source = built.sources[name]
        assert source["rows_read"] == rows == sum(source["kept"].values()) + sum(source["dropped"].values())


def test_a_share_moves_with_neither_the_tokenizer_nor_the_test_share(project, gpt2):
    sources = {"a": project.write("a.jsonl", sentences(1000))}
    rows = project.build(sources, validation="10%").origins("val")
    assert 70 < len(rows) < 130
    assert project.build(sources, validation="10%", test="20%", tokenizer=gpt2).origins("val") == rows
    assert project.build(sources, validation="10%", seed=1).origins("val") != rows


def test_the_default_share_of_a_tiny_source_warns_that_val_is_empty(project):
    built = project.build({"a": project.write("a.jsonl", ["one"])}, validation=None)
    assert (built.data("val"), built.offsets("val"), built.origins("val")) == (b"", [0], [])
    assert "val is empty" in built.manifest["warnings"][0]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("validation", "extra"), [("2%", {}), ({"a": "3k", "b": "1k"}, {"dedup": "exact", "packing": {"best_fit": 128}})]
)
def test_changing_the_last_stage_leaves_the_earlier_bytes(project, two, validation, extra):
    def first_stage(last):
        built = project.build(
            two, stages=[{"mix": {"a": "60k", "b": "30k"}}, last], validation=validation, shuffle=True, **extra
        )
        stage = built.manifest["splits"]["train"]["spans"][0]
        return built.tokens()[: stage["end"]].tobytes(), stage["hash"], built.id

    before, after = first_stage({"mix": {"a": "10k"}}), first_stage({"mix": {"b": "150k", "a": "50k"}})
    assert before[:2] == after[:2]
    assert before[2] != after[2]


def test_shards_cut_anywhere_and_leave_the_id_alone(project):
    sources = {"a": project.write("a.jsonl", ["short", "x" * 70_000, "end"])}
    whole = project.build(sources)
    data = whole.data()
    sharded = project.build(sources, shard_tokens=1000)
    shards = sharded.manifest["splits"]["train"]["shards"]
    assert (sharded.data(), sharded.id) == (data, whole.id)
    assert [shard["tokens"] for shard in shards] == [1000] * 70 + [11]
    assert shards[70]["sha256"] == hashlib.sha256((sharded.folder / "train-00070.bin").read_bytes()).hexdigest()
    fewer = project.build(sources, shard_tokens=70_011)
    assert {path.name for path in fewer.folder.iterdir()} == {*fewer.manifest["files"], "manifest.json"}
    assert len(fewer.manifest["splits"]["train"]["shards"]) == 1


@pytest.mark.slow
def test_300_sources_keep_their_names(project):
    sources = {f"s{n}": project.write(f"{n}.jsonl", [f"s{n} {row}" for row in range(3)]) for n in range(300)}
    built = project.build(sources, stages=[{"mix": dict.fromkeys(sources, "all")}], shuffle=True)
    assert [f"{origin['source']} {origin['row']}" for origin in built.origins()] == built.texts()
    assert Counter(origin["source"] for origin in built.origins()) == dict.fromkeys(sources, 3)


def test_smoke_builds_a_little_of_each_source_in_a_folder_of_its_own(project, two):
    sources = {"a": {"path": two["a"], "tokens": "5B"}, "b": two["b"], "c": project.write("c.jsonl", sentences(99))}
    built = project.build(sources, {"smoke": True}, validation="1%")
    assert built.folder == project.folder / "out-smoke"
    assert not (project.folder / "out").exists()
    delivered = [source["delivered"]["train"] for source in built.sources.values()]
    assert delivered == pytest.approx([200_000, 200_000, size(sentences(99))], abs=600)


def test_a_source_in_no_stage_is_not_read(project, two):
    built = project.build({"a": two["a"], "b": "nowhere"}, stages=[{"mix": {"a": 10}}])
    assert built.manifest["warnings"] == [
        '[unused-source] source "b": it is in no stage, so it was not read. '
        "If that is meant, set accept: [unused-source]."
    ]


def test_unique_tokens_repeats_the_sample_that_such_a_budget_would_take(project, two):
    once = project.build({"a": {"path": two["a"], "tokens": 20_000}}, shuffle=True).texts()
    source = {"path": two["a"], "unique_tokens": 20_000, "tokens": 3 * size(once), "max_epochs": 3}
    assert Counter(project.build({"a": source}, shuffle=True).texts()) == dict.fromkeys(once, 3)
    assert "max_epochs" in project.error(project.build, {"a": source | {"max_epochs": 2}}, shuffle=True)
