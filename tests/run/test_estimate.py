import gzip
import json

import pytest

from tests.support.project import jsonl, sentences
from tokenmill.plan.make import make_plan
from tokenmill.plan.plan import Options
from tokenmill.run import estimate as estimate_module


def estimate(recipe):
    return estimate_module.estimate(make_plan(recipe, Options(), for_writing=False))


def test_plan_shows_the_mix_warns_and_writes_nothing(project):
    sources = {
        "web": project.write("web.jsonl", sentences(3000)),
        "[tiny]": {"path": project.write("tiny.jsonl", sentences(10)), "max_epochs": 20},
        "dry": project.write("dry.jsonl", sentences(10)),
    }
    stages = [
        {"name": "main", "mix": {"web": "90k", "[tiny]": "10k"}},
        {"name": "anneal", "mix": {"web": "all", "dry": "5k"}},
    ]
    shown = project.command("plan", project.recipe(sources, stages=stages), environment={"COLUMNS": "200"}).stdout
    for expected in (
        "main  100k",
        "web  90k  90%",
        "web  ~",
        '"dry" is likely to run dry',
        '"[tiny]" would be repeated',
    ):
        assert expected in shown
    assert not (project.folder / "out").exists()
    assert not (project.folder / "cache").exists()


def test_what_is_cached_is_exact(project):
    recipe = project.recipe({"a": project.write("a.jsonl", sentences(500))}, validation="10%")
    built = project.run(recipe)
    printed = json.loads(project.command("plan", recipe, "--json").stdout)
    source = printed["sources"]["a"]
    assert (source["exact"], source["cache_bytes"], printed["up_to_date"]) == (True, 0, True)
    assert source["train"] == source["cached"] == len(built.tokens())


def test_the_head_of_a_compressed_stream_stands_for_the_rest(project, hub, monkeypatch):
    monkeypatch.setattr(estimate_module, "FILE_TEXT_BYTES", 24 << 20)
    texts = sentences(2000, words=(100, 400)) * 8
    hub.files["a.jsonl.gz"] = gzip.compress(jsonl(texts), 1)
    source = estimate(project.recipe({"a": {"path": f"{hub.url}/files/a.jsonl.gz", "max_length": 2000}})).sources["a"]
    assert source.available == pytest.approx(sum(len(text) + 1 for text in texts if len(text) <= 2000), rel=0.3)
    assert source.download_bytes == len(hub.files["a.jsonl.gz"])


@pytest.mark.slow
def test_estimates_on_the_corpus_are_within_15_percent(project, gpt2, corpus):
    sources = {path.stem: str(path) for path in corpus.glob("*.parquet")}
    recipe = project.recipe(sources, tokenizer=gpt2, validation="2%")
    figures = estimate(recipe)
    built = project.run(recipe)
    for name, source in built.sources.items():
        assert figures.sources[name].train == pytest.approx(source["delivered"]["train"], rel=0.15)
    assert figures.output_bytes == pytest.approx(len(built.data()) + len(built.data("val")), rel=0.15)
    cached = sum(path.stat().st_size for path in project.folder.glob("cache/parts/*/*"))
    assert sum(source.cache_bytes for source in figures.sources.values()) == pytest.approx(cached, rel=0.15)


@pytest.mark.slow
def test_the_yield_of_the_rules_is_foreseen_and_so_is_a_budget_that_it_cannot_meet(project):
    project.write("clean.py", "def fix(text):\n    return None if text.startswith('1') else text")
    prose = [f"The {text} and that is to be with them." for text in sentences(400, words=(20, 100))]
    rows = project.write("a.jsonl", prose + prose[:100] + sentences(300, 1))
    source = {"path": rows, "map": "clean.py:fix", "quality": "gopher"}
    recipe = project.recipe({"a": source}, dedup="exact")
    cold, built = estimate(recipe).sources["a"], project.run(recipe)
    for figures in (cold, estimate(recipe).sources["a"]):
        assert figures.available == pytest.approx(len(built.tokens()), rel=0.01)
        assert figures.dropped.keys() == {"map", "gopher", "duplicate"}
        for reason, tokens in built.sources["a"]["dropped_tokens"].items():
            assert figures.dropped[reason] == pytest.approx(tokens, rel=0.01)

    strict = {"path": rows, "quality": {"gopher": {"min_words": 105}}, "tokens": "100k"}
    shown = project.command("plan", project.recipe({"a": strict}), environment={"COLUMNS": "200"}).stdout
    for expected in ("after dropping gopher ~", "run dry", "nine tenths of its tokens or more to gopher"):
        assert expected in shown


def test_what_an_earlier_run_was_served_is_taken_off(project):
    rows = project.write("a.jsonl", sentences(500))
    project.build({"a": {"path": rows, "tokens": "20k"}}, validation="3k")
    keys = {"after": "out", "output": "next", "validation": None}
    recipe = project.recipe({"a": rows}, **keys)
    assert estimate(recipe).sources["a"].available == len(project.run(recipe).tokens())
    (warning,) = estimate(project.recipe({"a": {"path": rows, "tokens": "60k"}}, **keys)).warnings
    assert "run dry" in warning
