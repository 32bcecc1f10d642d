"""`quality`, `language` and `redact` through whole builds of the example's crawl, whose URLs name each page's kind."""

import shutil
import sys
from collections import Counter
from pathlib import Path

import pytest

from examples.crawl import make_crawl
from tests.support.project import library_encoder

pytest.importorskip("numba")
pytest.importorskip("pycld2")

ROWS = [{"kind": kind, "text": text} for site in range(6) for kind, text in make_crawl.pages(site)]
RULES = {"language": "en", "quality": ["gopher", "repetition", "fineweb"]}
LOST_TO = {
    "language": {"german"},
    "gopher": {"note", "tags", "missing"},
    "repetition": {"spam"},
    "fineweb": {"listing"},
}


def of_kinds(kinds):
    return [row["text"] for row in ROWS if row["kind"] in kinds]


def without(*reasons):
    return of_kinds({row["kind"] for row in ROWS}.difference(*(LOST_TO[reason] for reason in reasons)))


def tokens(texts):
    return sum(len(text.encode()) + 1 for text in texts)


@pytest.fixture
def web(project):
    return {"path": project.write("web.jsonl", ROWS), "where": "kind != missing"}


def test_each_drop_counts_under_its_first_rule_and_only_in_the_source_that_asks(project, web):
    built = project.build({"web": web | RULES, "raw": "web.jsonl"})
    record = built.sources["web"]
    kept = [text for text, origin in zip(built.texts(), built.origins(), strict=True) if origin["source"] == "web"]
    assert kept == without(*LOST_TO)
    lost = {reason: of_kinds(kinds - {"missing"}) for reason, kinds in LOST_TO.items()}
    assert record["dropped"] == {reason: len(texts) for reason, texts in lost.items()} | {"where": 6}
    assert record["dropped_tokens"] == {reason: tokens(texts) for reason, texts in lost.items()}
    assert record["rows_read"] == len(ROWS) == built.sources["raw"]["kept"]["train"]
    assert record["languages"] == {"en": len(ROWS) - 12, "de": 6}
    cutting = {each["name"]: each["dropped"] for each in record["thresholds"] if each["dropped"]}
    assert cutting == {"min_words": 6, "max_hashes": 6, "max_duplicate_lines": 6, "min_punctuated_lines": 6}
    assert {sum(each["counts"]) for each in record["thresholds"]} == {len(ROWS) - 12}
    for example in record["examples"]["gopher.min_words"]:
        row = ROWS[example["row"]]
        assert (row["kind"], example["value"]) == ("note", len(row["text"].split()))
    assert {example["value"] for example in record["examples"]["language"]} == {"de"}


def test_a_changed_rule_tokenizes_nothing_and_reads_nothing(project, web, small_units, monkeypatch):
    from tokenmill.parts import tokenize

    plain = project.build({"web": web})
    built = project.build({"web": web | RULES})
    assert (built.tokenized, built.cached) == (0, plain.tokenized) and plain.tokenized > 3
    monkeypatch.setattr(tokenize, "unit_slices", None)
    short = {"min_words": 20, "min_stop_words": 0}
    changes = [
        ({"quality": {"gopher": short}}, without("language", "gopher") + of_kinds({"note"})),
        ({"quality": "gopher"}, without("language", "gopher")),
        ({"language": "de", "quality": None}, of_kinds({"german"})),
    ]
    for change, expected in changes:
        built = project.build({"web": web | RULES | change})
        assert (built.tokenized, built.up_to_date) == (0, False)
        assert Counter(built.texts()) == Counter(expected)
    assert project.build({"web": web}).id == plain.id


@pytest.mark.parametrize("dedup", [None, "near"])
def test_a_budget_is_met_in_the_tokens_that_survive_and_the_rest_is_not_read(project, web, small_units, dedup):
    survivors = without(*LOST_TO)
    if dedup:
        survivors = [text for text in dict.fromkeys(survivors) if text not in of_kinds({"mirror"})]
    built = project.build({"web": web | RULES | {"tokens": tokens(survivors[:20]) - 1}}, dedup=dedup)
    assert built.texts() == survivors[:20] and not built.sources["web"]["read_whole"]
    asked = {"web": web | RULES | {"tokens": tokens(survivors) + 1}}
    assert f"{tokens(survivors):,}" in project.error(project.build, asked, dedup=dedup)


def test_the_bytes_do_not_depend_on_workers_or_on_what_was_cached(project, web, small_units, monkeypatch):
    sources = {"a": web | RULES | {"redact": "email, ip", "tokens": "20k"}, "b": web | {"quality": "fineweb"}}
    keys = {"dedup": "near", "shuffle": True, "validation": "20%"}
    builds = [
        project.build(sources, {"workers": count}, output=f"o{count}", cache=f"c{count}", **keys) for count in (1, 4)
    ]
    project.build({name: {"path": each["path"], "where": each["where"]} for name, each in sources.items()})
    builds.append(project.build(sources, **keys))
    outcomes = [
        (each.id, each.data(), each.data("val"), [(own["dropped"], own["examples"]) for own in each.sources.values()])
        for each in builds
    ]
    assert outcomes[0] == outcomes[1] == outcomes[2] and builds[0].data("val")


def test_the_rules_see_the_redacted_text(project):
    texts = [f"Write to {name}@mail.example, or see 10.0.0.{len(name)} by 12:30:45." for name in ("ann", "beatrix")]
    built = project.build({"a": {"path": project.write("a.jsonl", texts), "redact": ["email", "ip"]}}, dedup="exact")
    assert built.texts() == ["Write to email@example.com, or see 192.0.2.1 by 12:30:45."]
    assert built.sources["a"]["notes"]["redacted"]["count"] == 2
    assert [file.name for file in built.folder.iterdir() if b"@mail.example" in file.read_bytes()] == []
    assert project.read("a.jsonl", redact="ip").texts()[0].startswith("Write to ann@mail.example, or see 192.0.2.1 ")


def test_a_rule_that_drops_nine_tenths_warns(project, web):
    warnings = project.build({"web": web | {"language": "de"}}).manifest["warnings"]
    assert len(warnings) == 1 and "language" in warnings[0] and '"web"' in warnings[0]


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        ({"quality": "finweb"}, '"fineweb"'),
        ({"quality": {"gopher": {"min_word": 5}}}, '"min_words"'),
        ({"language": "german"}, '"de"'),
        ({"redact": "emails"}, '"email"'),
        ({"where": "kind matches (a"}, "(a"),
    ],
)
def test_a_mistake_is_refused_before_any_work(project, web, keys, said):
    assert said in project.error(project.build, {"web": web | keys})
    assert not (project.folder / "cache").exists()


def test_a_missing_extra_is_named_and_a_recipe_that_needs_none_builds(project, web, monkeypatch):
    for package in ("numba", "pycld2"):
        monkeypatch.setitem(sys.modules, package, None)
    said = project.error(project.build, {"web": web | RULES}, dedup="near")
    assert all(each in said for each in ("quality needs", "language needs", "near needs", "[clean]"))
    assert project.build({"web": web | {"redact": "email"}}, dedup="exact").texts()


@pytest.mark.slow
def test_the_example_keeps_its_good_pages(project, gpt2):
    root = Path(__file__).parents[2]
    for name in ("recipe.yaml", "clean.py", "rate.py", "blocked.txt"):
        shutil.copy(root / "examples/crawl" / name, project.folder)
    make_crawl.main(project.folder / "raw")
    built = project.run(str(project.folder / "recipe.yaml"), overrides={"tokenizer": gpt2, "sources.web.keep": None})
    dropped = built.sources["web"]["dropped"]
    others = ("blocked_domain", "http_status", "language", "repetition", "fineweb", "duplicate", "near_duplicate")
    assert dropped == dict.fromkeys(others, 100) | {"gopher": 200}
    ending = library_encoder(gpt2)([" email@example.com, or have a look at the server at 192.0.2.1."])[0]
    documents = built.documents() + built.documents("val")
    assert sum(each[-len(ending) - 1 : -1].tolist() == ending for each in documents) == 100
