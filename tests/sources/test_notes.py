"""Rows that are legal and seldom meant are counted, with the first of them."""

import pytest

from tests.support.hub import parquet
from tests.support.reading import documents, texts


def notes(*arguments, **keys):
    return {kind: tuple(note) for kind, note in documents(*arguments, **keys).tally.notes.items()}


def test_rows_that_keep_their_text_under_another_key(project):
    rows = [{"text": "a"}, {"text": ""}, {"text": None, "id": "x"}, {"n": 1}]
    assert notes(project, "a.jsonl", rows) == {"no_text": (3, 0, 1, "")}
    rows += [{"url": "a long address", "content": "b"}] * 40_000 + [{"text": None, "body": "c"}, {"m": {"doc": "d"}}]
    assert notes(project, "a.jsonl", rows) == {"no_text": (40_005, 0, 1, ""), "other_key": (40_002, 0, 4, "content")}


def test_rows_that_where_leaves_out_are_not_noted(project):
    rows = [{"text": "a", "kind": "doc"}, {"caption": "b", "kind": "image"}, {"text": " ", "kind": "image"}]
    assert notes(project, "a.jsonl", rows, where="kind == doc") == {}


@pytest.mark.parametrize("header", ["id,text", "\ufeffid,text", '\ufeff"The text",id', "\ufefftext,id", "text"])
def test_a_repeated_header_is_dropped(project, header):
    keys = {"text": "The text"} if "The" in header else {}
    row = "one,one" if "," in header else "one"
    assert texts(project, project.write("a.csv", f"{header}\n{row}\n" * 3), **keys) == ["one"] * 3


def test_a_cell_that_spells_its_column_is_no_header(project):
    assert notes(project, "a.csv", "id,text\n1,text\n") == {}


def test_documents_that_lack_a_column_or_are_white_space(project):
    columns = {"q": ["", "a", "b", "c", "\u3000\n", " d "], "a": [None, "x", None, "", " ", "y"]}
    assert notes(project, "a.parquet", parquet(columns), text=["q", "a"]) == {
        "no_text": (2, 0, 0, ""),
        "empty_column": (2, 0, 2, "a"),
    }
