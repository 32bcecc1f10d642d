"""Columns, filters, and what becomes of each row."""

import datetime
import gzip
import json
import tempfile

import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tokenmill
from tests.support.hub import parquet
from tests.support.project import Project, jsonl, sentences
from tokenmill.inputs import units
from tokenmill.parts import slices

ROWS = [
    {"title": "T1", "meta": {"body": "one", "lang": "en"}, "score": 0.7, "ok": True, "day": "2020-01-01"},
    {"title": None, "meta": {"body": "two", "lang": "de"}, "score": 3, "ok": False, "day": "2021-06-01"},
    {"title": "T3", "meta": {"body": "three", "lang": None}, "score": None, "ok": None, "day": None},
]


def write_rows(project, kind):
    if kind == "jsonl":
        return project.write("a.jsonl", ROWS)
    if kind == "csv":
        lines = ["T1,one,en,0.7,TRUE,2020-01-01", ",two,de,3,false,2021-06-01", "T3,three,,,,"]
        return project.write("a.csv", "\n".join(["title,meta.body,meta.lang,score,ok,day", *lines]))
    columns = {key: [row[key] for row in ROWS] for key in ROWS[0]}
    days = [day and datetime.date.fromisoformat(day) for day in columns["day"]]
    return project.write("a.parquet", parquet(columns | {"score": pa.array(columns["score"], "float32"), "day": days}))


@pytest.mark.parametrize("kind", ["jsonl", "csv", "parquet"])
@pytest.mark.parametrize(
    ("where", "expected"),
    [
        ("score >= 0.7", ["one", "two"]),
        ("Score < 3", ["one"]),
        ("meta.lang != en", ["two"]),
        ("meta.lang in [en, fr]", ["one"]),
        ("ok == true", ["one"]),
        ("day > 2020-12-31", ["two"]),
        (["score > 0", "meta.lang not in ['en']"], ["two"]),
    ],
)
def test_where_means_the_same_in_every_format(project, kind, where, expected):
    built = project.read(write_rows(project, kind), text="meta.body", where=where)
    assert built.texts() == expected
    assert built.sources["data"]["dropped"] == {"where": 3 - len(expected)}


@pytest.mark.parametrize("kind", ["jsonl", "csv", "parquet"])
def test_columns_are_chosen_by_name_and_joined(project, kind):
    name = write_rows(project, kind)
    assert project.read(name, text=["title", "meta.body"]).texts() == ["T1\n\none", "two", "T3\n\nthree"]
    assert f'{name} has no column "text". Its text columns: title, meta.body' in project.error(project.read, name)
    assert 'no column "scor", which the recipe names' in project.error(
        project.read, name, text="title", where="scor > 1"
    )
    assert "is not a number" in project.error(project.read, name, text="title", where="meta.lang > 1")


def test_two_columns_that_differ_only_in_case_need_a_name(project):
    assert "2 columns" in project.error(project.read, "a.csv", "Text,TEXT\na,b\n")
    assert project.read("a.csv", text="TEXT").texts() == ["b"]
    assert "2 columns" in project.error(project.read, "a.csv", "text,text\na,b\n")


def test_empty_rows_are_dropped_and_counted(project):
    built = project.read("a.jsonl", ["", {"text": None}, {"id": 3}, "a"])
    assert built.texts() == ["a"]
    assert (built.sources["data"]["rows_read"], built.sources["data"]["dropped"]) == (4, {"empty": 3})
    assert "no usable row (2 empty)" in project.error(project.read, "a.jsonl", ["", ""])
    assert "no usable row" in project.error(project.read, "a.jsonl", b"")


@pytest.mark.parametrize(
    ("line", "why"),
    [
        (b'{"text": "a"} {"text": "b"}', "not one JSON object"),
        (b"A title", "not one JSON object"),
        (b'{"text": "a"}\r{"text": "b"}', "CR alone"),
        (b'["text"]', "not a JSON object"),
        (b'{"text": 42}', "not a string: 42"),
        (b'{"text": "caf\xe9"}', "Set encoding"),
        (b'{"text": "a", "x": ' + b"[" * 600 + b"]" * 600 + b"}", "limit of 500 levels"),
        (b'{"text": "a", "x": ' + b"[" * 100_000 + b"}", "limit of 500 levels"),
    ],
    ids=range(8),
)
def test_a_bad_row_stops_the_build_or_is_listed(project, line, why):
    message = project.error(project.read, "a.jsonl", jsonl(["one"]) + b"\n" + line + b"\n" + jsonl(["two"]))
    assert 'source "data": a.jsonl, line 3 (row 2): ' in message
    assert why in message
    assert "on_bad_row: skip" in message
    built = project.read("a.jsonl", on_bad_row="skip")
    assert built.texts() == ["one", "two"]
    assert built.sources["data"]["dropped"] == {"bad_row": 1}
    assert built.sources["data"]["bad_rows"][0].startswith("a.jsonl, line 3 (row 2)")
    assert "max_bad_rows (0)" in project.error(project.read, "a.jsonl", on_bad_row="skip", max_bad_rows=0)


def test_a_csv_row_with_a_stray_comma_or_quote_is_bad(project):
    data = 'id,text\n1,one\n2,two, 2\n3,"three" he said\n4,four\n'
    assert "a.csv, row 1: line 3 has 3 cells where the header has 2" in project.error(project.read, "a.csv", data)
    built = project.read("a.csv", on_bad_row="skip")
    assert (built.texts(), built.sources["data"]["dropped"]) == (["one", "four"], {"bad_row": 2})


def test_faults_beyond_the_budget_do_not_matter(project, small_units):
    texts = sentences(30_000)
    project.write("a.jsonl.gz", gzip.compress(jsonl(texts) + b"broken\n")[:-4])
    project.write("b.jsonl", "broken\n")
    built = project.build({"a": {"path": ["a.jsonl.gz", "b.jsonl"], "tokens": 30_000}})
    assert built.texts() == texts[: len(built.texts())]
    assert len(list(project.folder.glob("cache/parts/*/*.part"))) == 2


lines = st.lists(st.one_of(st.text(max_size=60), st.none(), st.just(0)), min_size=1, max_size=40)


@pytest.mark.slow
@given(lines, st.integers(5, 400), st.integers(10, 300), st.sampled_from(["\n", "\r\n"]), st.booleans())
def test_however_jsonl_is_cut_each_row_is_read_once_and_can_be_found(rows, unit, part, newline, shuffle):
    """None stands for a blank line, and 0 for a bad row."""
    rows = ["first", *rows]
    saved = ["" if row is None else json.dumps({"text": row}, ensure_ascii=False) for row in rows]
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        patch.setitem(units.RANGE_BYTES, "jsonl", unit)
        patch.setattr(slices, "PART_TEXT_BYTES", part)
        project = Project(folder)
        project.write("a.jsonl", newline.join(saved))
        built = project.build({"a": {"path": "a.jsonl", "on_bad_row": "skip"}}, shuffle=shuffle)
        found = [tokenmill.trace(built.folder, token=start)[0].row for start in built.offsets()[:-1]]
        assert sorted(zip(found, built.texts(), strict=True)) == [(n, row) for n, row in enumerate(rows) if row]
    source = built.sources["a"]
    listed = sorted(int(entry.split("(row ")[1].split(")")[0]) for entry in source["bad_rows"])
    assert listed == [n for n, row in enumerate(rows) if row == 0]
    assert (
        source["rows_read"] == len(rows) - rows.count(None) == source["kept"]["train"] + sum(source["dropped"].values())
    )


@pytest.mark.slow
@given(st.lists(st.one_of(st.text(max_size=60), st.none()), max_size=60), st.integers(100, 900), st.integers(1, 20))
def test_however_parquet_is_cut_each_row_is_read_once(rows, unit, row_group):
    rows = ["first", *rows]
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        patch.setitem(units.RANGE_BYTES, "parquet", unit)
        project = Project(folder)
        project.write("a.parquet", parquet({"id": range(len(rows)), "text": rows}, row_group_size=row_group))
        built = project.build({"a": "a.parquet"}, shuffle=True)
        found = sorted(zip((origin["row"] for origin in built.origins()), built.texts(), strict=True))
    assert found == [(n, row) for n, row in enumerate(rows) if row]
    assert built.sources["a"]["rows_read"] == len(rows)
