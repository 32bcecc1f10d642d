import json
from pathlib import Path

import pytest

from tokenmill.recipe.load import load_recipe
from tokenmill.recipe.quality import RULE_SETS, parse_languages, parse_quality, thresholds


def source_of(tmp_path, line):
    (tmp_path / "r.yaml").write_text(f"tokenizer: bytes\nsources:\n  web:\n    path: a.txt\n    {line}\n")
    loaded = load_recipe(tmp_path / "r.yaml")
    return loaded.recipe.sources["web"], " ".join(loaded.problems)


@pytest.mark.parametrize(
    ("typed", "expected"),
    [
        ("Gopher", {"gopher": {}}),
        ("fineweb, gopher", {"gopher": {}, "fineweb": {}}),
        ("{gopher: , repetition: true, fineweb: off}", {"gopher": {}, "repetition": {}}),
        ("[fineweb, gopher: {min_words: 20}]", {"gopher": {"min_words": 20}, "fineweb": {}}),
        ("{gopher: {max_words: 1M, max_hashes: 5%}}", {"gopher": {"max_words": 10**6, "max_hashes": 0.05}}),
        ("{gopher: {max_words: 200,000, min_words: off}}", {"gopher": {"max_words": 200_000, "min_words": None}}),
        ("off", {}),
    ],
)
def test_quality_as_people_type_it(tmp_path, typed, expected):
    source, problems = source_of(tmp_path, f"quality: {typed}")
    assert (source.quality, problems) == (expected, "")
    assert parse_quality(json.loads(json.dumps(source.quality))) == expected


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("quality: gofer", 'Did you mean "gopher"'),
        ("quality: {gopher: {min_doc_words: 5}}", 'Did you mean "min_words"'),
        ("quality: {min_words: 5}", "{gopher: {min_words: 50}}"),
        ("quality: {gopher: {max_short_lines: 0.5}}", "threshold of fineweb"),
        ("quality: {gopher: {min_words:5}}", "a space after its colon"),
        ("quality: {gopher: 20}", "should hold thresholds"),
        ("quality: {gopher: {max_hashes: 10}}", "from 0 to 1"),
        ("quality: {gopher: {max_word_length: nan}}", "is not a number"),
        ("quality: {gopher: {min_words: -1}}", "whole number of 0 or more"),
        ("quality: {gopher: {min_words: true}}", "whole number"),
        ("quality: {gopher: {min_stop_words: 9}}", "from 0 to 8"),
        ("quality: {gopher: {max_words: 0}}", "write off"),
        ("quality: {gopher: {max_words: 20}}", "min_words (50) is above max_words (20)"),
        ("language: english", 'Did you mean "en"'),
        ("language: [de, eng]", 'Did you mean "en"'),
        ("language: deu", 'Did you mean "de"'),
        ("language: pt-BR", 'Did you mean "pt"'),
        ("language: jp", 'Did you mean "ja"'),
        ("language: iw", 'Did you mean "he"'),
        ("language: xx", "Choose from: aa ab"),
    ],
)
def test_mistakes_are_named_with_their_line(tmp_path, line, said):
    _, problems = source_of(tmp_path, line)
    assert said in problems and "line 5" in problems


def test_thresholds_in_force():
    found = thresholds(parse_quality({"fineweb": {"max_line_breaks": False}, "gopher": {"min_words": 20}}))
    assert (found[0].name, found[0].bound, found[0].limit) == ("min_words", "min", 20)
    assert found[-1].name == "max_repeated_line_chars" and {each.rule_set for each in found} == {"gopher", "fineweb"}


def test_languages_in_any_case_and_norwegian(tmp_path):
    assert sorted(source_of(tmp_path, "language: [EN, no, De, nb]")[0].language) == ["de", "en", "no"]
    assert parse_languages(False) == parse_languages([False]) == ["no"]


def test_the_manual_lists_every_threshold():
    manual = (Path(__file__).parents[2] / "docs/cleaning.md").read_text()
    every = thresholds(parse_quality(RULE_SETS))
    assert len({each.name for each in every}) == len(every)
    assert [each.name for each in every if f"| `{each.name}` | {each.limit:,} | {each.meaning} |" not in manual] == []
