"""`contains` and `matches`."""

import random
import re

import pyarrow as pa
import pytest

from tests.sources.test_chats import WRITERS, every_format, plan_error
from tests.support.hub import parquet
from tests.support.reading import documents, texts
from tokenmill.inputs.units import InputFile
from tokenmill.recipe.where import Comparison, parse_comparison
from tokenmill.sources.read import by_class_number
from tokenmill.sources.reading import Reading

ROWS = [
    {"text": "How to win", "url": "http://casino.example/?a=1"},
    {"text": "Né how", "url": "http://x.org/404"},
    {"text": "a.c", "url": None},
]


@pytest.mark.parametrize(
    ("typed", "expected"),
    [
        ("title matches ^How", ("title", "matches", "^How")),
        (r"a.b  NOT  matches (?i)^x\d{2,3} [a-z]+$", ("a.b", "not matches", r"(?i)^x\d{2,3} [a-z]+$")),
        ("`the url` not contains a=1", ("the url", "not contains", "a=1")),
        ("text contains ' this and that '", ("text", "contains", " this and that ")),
        ("text contains it's null", ("text", "contains", "it's null")),
        ("text matches [a-z]", ("text", "matches", "[a-z]")),
        ("url contains 007", ("url", "contains", "007")),
    ],
)
def test_what_follows_the_operator_is_one_text(typed, expected):
    assert parse_comparison(typed) == Comparison(*expected[:2], expected[2:])


@pytest.mark.parametrize(
    "typed",
    [
        "a contains x and b > 3",
        'a contains "x" or "y"',
        "a contains [x, y]",
        'a contains ""',
        'a contains "x',
        "a matches",
    ],
)
def test_what_would_silently_find_nothing_is_refused(typed):
    with pytest.raises(ValueError, match=re.escape(typed)):
        parse_comparison(typed)


@every_format
def test_in_every_format(project, name):
    project.write(name, WRITERS[name](ROWS))
    for where, kept in {
        "url not contains casino": [1],
        "url contains 404": [1],
        "url contains ?a=1": [0],
        "text contains .": [2],
        "text matches ^How": [0],
        "text matches (?i)how": [0, 1],
        "text matches ^N. h": [1],
        "text not matches o": [2],
    }.items():
        assert texts(project, name, where=where) == [ROWS[index]["text"] for index in kept], where


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet", "a.csv"])
def test_contains_agrees_with_python_on_blocks_that_arrow_parses(project, name):
    chance, letters = random.Random(3), "ab.*\\[(é🙂^$ "
    values = ["x" + "".join(chance.choices(letters, k=30)) + "x" for _ in range(1000)]
    rows = [{"text": value} for value in values]
    project.write(name, parquet({"text": values}) if name == "a.parquet" else WRITERS[name](rows))
    for word in ("".join(chance.choices(letters, k=2)) for _ in range(12)):
        assert texts(project, name, where=f'text contains "{word}"') == [each for each in values if word in each]


def test_plain_text_has_the_column_text(project):
    assert texts(project, "a.txt", "keep\ndrop me\n", separator="\n", where="text not contains drop") == ["keep"]
    assert "Its rows have text, file and folder" in plan_error(project, "a.txt", "a", where="url contains a")


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet"])
def test_a_list_contains_its_items(project, name):
    tags = [["news", None], ["newsletter"], [], None]
    project.write(name, WRITERS[name]([{"text": str(n), "tags": each, "ids": [n]} for n, each in enumerate(tags)]))
    assert texts(project, name, where="tags contains news") == ["0"]
    assert texts(project, name, where="tags not contains news") == ["1", "2"]
    assert texts(project, name, where="tags matches ^news") == ["0", "1"]
    assert texts(project, name, where="ids contains 2") == ["2"]


def test_a_number_is_not_searched(project):
    data = parquet({"text": ["a"], "n": [404], "kind": pa.array(["web"]).dictionary_encode()})
    assert "has int64 values" in plan_error(project, "a.parquet", data, where="n contains 4")
    assert texts(project, "a.parquet", where="kind contains we") == ["a"]
    found = documents(project, "a.jsonl", [{"text": "a", "n": 404}], where="n contains 4")
    assert "its n, 404, is not text" in found.tally.bad_rows[0].text


@pytest.mark.parametrize(
    ("pattern", "words"), [("(a", "missing )"), ("(?<=a)b", "invalid perl operator"), ("(a{999}){999}", "repetition")]
)
def test_a_bad_pattern_is_refused_at_plan_time(project, pattern, words):
    error = plan_error(project, "a.jsonl", ["a"], where=f"text matches {pattern}")
    assert f'source "a": where: the pattern "{pattern}"' in error and words in error


def test_a_pattern_that_would_backtrack_for_ever_builds(project):
    built = project.read("a.jsonl", ["a" * 10_000 + "b", "aa"], where="text matches ^(a+)+$")
    assert built.texts() == ["aa"]


def test_a_cards_class_names_are_searched():
    file = InputFile("a", "a", 0, "", "a", "parquet", None).with_options(classes={"label": ["neg", "pos", "very pos"]})
    (comparison,) = by_class_number(file, Reading(where=(parse_comparison("label contains pos"),))).where
    assert (comparison.operator, set(comparison.values) - {-1}) == ("in", {1, 2})
