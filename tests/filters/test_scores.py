"""`score`, `keep` and `repeat`, and `train-classifier`."""

import random
from collections import Counter

import numpy as np
import pyarrow as pa
import pytest

from tests.support.crawls import crawl
from tests.support.hub import parquet
from tests.support.project import sentences
from tokenmill.audit.inspect import inspect_record
from tokenmill.audit.verify import verify
from tokenmill.filters import score
from tokenmill.loader import Loader
from tokenmill.storage.location import Location
from tokenmill.train_classifier import train_classifier

TEXTS = sentences(1000)
SCORES = dict(zip(TEXTS, random.Random(0).sample(range(1000), 1000), strict=True))
BEST_FIRST = sorted(TEXTS, key=SCORES.get, reverse=True)


def tokens(texts):
    return sum(len(text) + 1 for text in texts)


@pytest.fixture
def build(project):
    project.write("a.jsonl", [{"text": text, "meta": {"edu": SCORES[text]}} for text in TEXTS])

    def scored(recipe=None, **keys):
        source = {"path": "a.jsonl", "score": {"column": "meta.edu"}, **keys}
        return project.build({"a": source}, **{"shuffle": True} | (recipe or {}))

    return scored


@pytest.mark.parametrize(
    ("keep", "expected"),
    [(">= 600", range(600, 1000)), ("score>600", range(601, 1000)), ("≤ 1e1", range(11)), ("top 100%", range(1000))],
)
def test_a_limit_keeps_exactly_those_scores(build, keep, expected):
    assert sorted(map(SCORES.get, build(keep=keep).texts())) == list(expected)


def test_a_share_is_of_tokens_and_moving_it_reads_no_input(build, project, monkeypatch):
    build()
    monkeypatch.setattr("tokenmill.parts.tokenize.unit_slices", None)
    for keep, share, order in (
        ("Top 20 %", 0.2, BEST_FIRST),
        ("top 55%", 0.55, BEST_FIRST),
        ("bottom 5%", 0.05, BEST_FIRST[::-1]),
    ):
        built = build(keep=keep)
        assert set(built.texts()) == set(order[: len(built.texts())])
        assert tokens(built.texts()) / tokens(TEXTS) == pytest.approx(share, abs=0.002)
    assert built.sources["a"]["cutoffs"] == {"bottom 5%": [max(map(SCORES.get, built.texts())), 1]}
    assert project.run(str(built.folder / "manifest.json"), output=str(project.folder / "again")).id == built.id


def test_equal_scores_are_cut_too(project):
    project.write("a.csv", "text,stars\n" + "".join(f"{text},{SCORES[text] % 3}\n" for text in TEXTS))
    texts = project.read("a.csv", score="stars", keep="top 10%").texts()
    assert {SCORES[text] % 3 for text in texts} == {2}
    assert tokens(texts) / tokens(TEXTS) == pytest.approx(0.1, abs=0.002)


def test_a_short_float_meets_its_own_limit(project):
    project.write("a.parquet", parquet({"text": ["a", "b"], "edu": pa.array([0.7, 0.6], pa.float32())}))
    assert project.read("a.parquet", score="edu", keep=">= 0.7").texts() == ["a"]


@pytest.mark.parametrize("seed", range(3))
def test_merging_a_large_sample_hardly_moves_a_cutoff(monkeypatch, seed):
    chance = np.random.default_rng(seed)
    columns = {"score": chance.normal(size=200_000).round(1), "length": chance.integers(1, 900, 200_000)}
    monkeypatch.setattr(score, "MOST_SCORED", 50_000)
    sample = score.merged(np.array_split(score.scored(columns, columns["length"]), 40))
    short = score.falls_short("top 7%", score.cutoffs_of(["top 7%"], sample)["top 7%"], columns)
    assert len(sample) <= 50_000
    assert columns["length"][~short].sum() / columns["length"].sum() == pytest.approx(0.07, abs=0.002)


@pytest.mark.parametrize(("shuffle", "share"), [(True, 30), (True, 11), (True, 64), (False, 30)])
def test_a_budget_from_files_sorted_by_score_has_the_true_top_share(project, small_units, shuffle, share):
    texts = sentences(12_000, words=(8, 12))
    project.write("a.jsonl", [{"text": text, "edu": number} for number, text in enumerate(texts)])
    built = project.build(
        {"a": {"path": "a.jsonl", "score": "edu", "keep": f"top {share}%", "tokens": 5000}}, shuffle=shuffle
    )
    cutoff = int(built.sources["a"]["cutoffs"][f"top {share}%"][0])
    assert tokens(texts[cutoff:]) / tokens(texts) == pytest.approx(share / 100, abs=0.01)
    assert set(built.texts()) <= set(texts[cutoff:])


def test_repeats_are_spread_over_the_stage_and_are_no_duplicates_and_never_held_out(build):
    keys = {"keep": ">= 400", "repeat": {">= 900": 4, ">= 800": 2}}
    built = build({"dedup": "exact", "validation": "10%"}, **keys)
    texts, held = built.texts(), built.texts("val")
    assert len(held) == len(set(held)) > 30 and min(map(SCORES.get, held)) >= 400
    expected = {text: 4 if SCORES[text] >= 900 else 2 if SCORES[text] >= 800 else 1 for text in BEST_FIRST[:600]}
    assert Counter(texts) == {text: times for text, times in expected.items() if text not in held}
    for text in (text for text in set(texts) if SCORES[text] >= 900):
        places = np.flatnonzero(np.array(texts) == text) / len(texts)
        assert np.abs(places - [0.125, 0.375, 0.625, 0.875]).max() < 0.125 + 0.03
    assert not verify(str(built.folder)).warnings
    assert built.sources["a"]["repeated"] == tokens(texts) - tokens(set(texts))


def test_a_budget_counts_the_repeats(build):
    built = build(repeat={"top 30%": 5}, tokens=40_000)
    assert 40_000 <= len(built.tokens()) < 42_000
    assert set(Counter(built.texts()).values()) == {1, 5}


def test_after_gives_only_the_repeats_that_the_run_has_not_had(build, project):
    first = build({"packing": {"best_fit": 512}}, repeat={"top 20%": 4})
    with Loader(first.folder, batch_size=1, seq_len=512, order="sequential") as loader:
        for _ in range(200):
            loader.get_batch()
        state = loader.state_dict()
    pieces = np.fromfile(first.folder / "train.pieces.bin", "<u8").reshape(-1, 3)
    rows = [each["row"] for each in first.origins()]
    served = Counter(rows[document] for position, document, _ in pieces.tolist() if position < 200 * 512)
    recipe = {"after": {"build": "out", "state": state}, "output": "next", "validation": None}
    later = build(recipe, repeat={"top 20%": 4})
    assert served + Counter(each["row"] for each in later.origins()) == Counter(rows)


def test_order_by_goes_by_the_score(build):
    assert build(order_by="-score").texts() == BEST_FIRST


def test_the_report_and_inspect_show_each_side_of_a_cutoff(build):
    built = build(keep=">= 600", repeat={">= 900": 2})
    report = (built.folder / "report.html").read_text()
    assert all(BEST_FIRST[rank][:40] in report for rank in (399, 400, 99, 100))
    dropped = inspect_record(str(built.folder), dropped="low_score")
    assert (
        dropped["documents"] == 600 and all(each["value"] < 600 for each in dropped["examples"]) and dropped["examples"]
    )


def test_a_row_with_no_score_stops_the_build_unless_it_may_be_skipped(project):
    project.write("a.jsonl", [{"text": "a", "edu": 1}, {"text": "b", "edu": "n/a"}])
    assert "a.jsonl, line 2 (row 1): it has no number for score" in project.error(
        project.read, "a.jsonl", score="edu", keep="> 0"
    )
    assert project.read("a.jsonl", score="edu", on_bad_row="skip").sources["data"]["dropped"] == {"no_score": 1}


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        ({"keep": "top 5%"}, "keep and repeat go by a score"),
        ({"score": "n", "keep": "20%"}, "Write it like top 20%"),
        ({"score": "n", "repeat": {"top 5%": 2.5}}, "Give a whole one"),
        ({"score": {"colum": "n"}}, 'Did you mean "column"'),
        ({"score": "n"}, 'has no column "n"'),
        ({"score": {"model": "a.jsonl"}}, "is no fastText model"),
        ({"score": {"model": "models/gone.bin"}}, "there is no file"),
    ],
)
def test_mistakes_stop_the_plan(project, keys, said):
    assert said in project.error(project.read, "a.jsonl", ["a"], **keys)


def test_a_function_is_scored_again_when_a_file_that_it_reads_changes(project):
    words = project.folder / project.write("words.txt", "cat")
    project.write("rate.py", f"def rate(text):\n    return text.count(open({str(words)[:-4]!r} + '.txt').read())\n")
    keys = {"score": {"function": "rate.py:rate"}, "keep": ">= 1"}
    assert project.read("a.jsonl", ["a cat", "a dog"], **keys).texts() == ["a cat"]
    words.write_text("dog")
    again = project.read("a.jsonl", **keys)
    assert (again.texts(), again.tokenized) == (["a dog"], 0)
    project.write("rate.py", "def rate(text):\n    return 1 / ('dog' in text)\n")
    assert "a.jsonl, line 1 (row 0): score: rate.py:rate raised ZeroDivisionError" in project.error(
        project.read, "a.jsonl", **keys
    )


def test_a_classifier_is_the_same_each_time_and_its_hash_is_in_the_key(project, hub):
    import fasttext

    good, bad = sentences(150, 1, (20, 30)), sentences(150, 2, (20, 30))
    project.write("good.parquet", parquet({"body": [f"__label__bad </s>\n{text}" for text in good[:100]]}))
    project.write("bad.warc", crawl(bad[:100]))
    said = project.command("train-classifier", "--good", "good.parquet", "--bad", "bad.warc", "--to", "m.bin").stdout
    assert "100% on 20 examples that it did not train on" in said
    assert sorted(fasttext.load_model(str(project.folder / "m.bin")).get_labels()) == ["__label__bad", "__label__good"]

    def train(*names, to):
        return train_classifier(
            *([str(project.folder / name)] for name in names), Location.of(project.folder / to), True, print
        )

    train("good.parquet", "bad.warc", to="again.bin")
    hub.files["m.bin"] = (project.folder / "m.bin").read_bytes()
    assert (project.folder / "again.bin").read_bytes() == hub.files["m.bin"]
    project.write("a.jsonl", good[100:] + bad[100:])
    for model in (f"{hub.url}/files/m.bin", "m.bin"):
        kept = project.read("a.jsonl", score={"model": model, "label": "good"}, keep="top 40%").texts()
        assert set(kept) <= set(good) and len(kept) > 35
    train("bad.warc", "good.parquet", to="m.bin")
    assert set(project.read("a.jsonl", score={"model": "m.bin", "label": "good"}, keep="top 40%").texts()) <= set(bad)
    assert 'Did you mean "good"' in project.error(project.read, "a.jsonl", score={"model": "m.bin", "label": "goood"})
