"""CSV and TSV: which line is the header, what quotes mean, and Arrow's parser against the exact one."""

import csv
import io
import json
import random

import numpy as np
import pyarrow as pa
import pytest

from tests.sources.test_limits import capped
from tests.support.reading import documents, texts
from tokenmill.inputs.units import InputFile
from tokenmill.recipe.where import parse_comparison
from tokenmill.sources.documents import Documents, documents_of
from tokenmill.sources.formats import delimited
from tokenmill.sources.reading import Reading
from tokenmill.sources.rows import SORT_KEY, ColumnError


@pytest.mark.parametrize(
    ("saved", "columns"),
    [
        ("id,kind,body\n1,image,first\n2,text,second\n3,link,third\n", "id, kind, body"),
        ("id,kind,body\n1,image,first\n\n2,text,second\n3,link,third\n", "id, kind, body"),
        ("id,kind,body\n1,image,first\n2,text\n3,link,third\n", "id, kind, body"),
        ("A report\n\nkind;body\nContent;first\nlink;second\n", "kind, body"),
        ("kind,body\r\r\nimage,first\r\r\ntext,second\r\r\nlink,third\r\r\n", "kind, body"),
        ("kind, body\ntext, first\nlink, second\n", "kind,  body"),
        (",kind\n0,text\n1,link\n", ", kind"),
        ('id,body\n1,"first\ntext\nlast"\n2,second\n', "id, body"),
        ("id,body\n1,a|text|b\n2,c|d|e\n", "id, body"),
        ("kind\nimage\ntext\nlink\n", "kind"),
    ],
)
def test_a_row_is_never_taken_for_the_header(project, saved, columns):
    assert f'no column "text". Its text columns: {columns}.' in project.error(texts, project, "a.csv", saved)


@pytest.mark.parametrize(
    "above",
    ["Report\n", "My export, from Monday\n", "Report,\n", "# Exported,2020\n", "From,me\nTo,you\n\n", "a,b,c\n", "\n"],
)
def test_a_title_is_passed_over(project, above):
    assert texts(project, "a.csv", above + "id,text\n1,one\n2,text\n") == ["one", "text"]


def test_a_header_with_an_unnamed_index_stays_the_header(project):
    assert texts(project, "a.csv", ",text\n0,one\n1,text\n2,two\n") == ["one", "text", "two"]


def test_a_table_far_below_blank_lines_is_not_taken_for_an_empty_file(project):
    assert 'no column "text"' in project.error(texts, project, "a.csv", "\n" * 40 + "text\none\n")


def test_a_short_row_in_a_file_with_no_last_line_end_loses_no_other_row(project):
    found = documents(project, "a.csv", "id,text\n1\n2,two\n3,three")
    assert (found.texts.to_pylist(), len(found.tally.bad_rows)) == ([b"two", b"three"], 1)


@pytest.mark.parametrize(("name", "between"), [("a.tsv", "\t"), ("a.csv", "|")])
@pytest.mark.parametrize(
    ("cells", "as_csv"),
    [
        (['"Stop, he said', "middle", 'and left."'], ["Stop, he said\n1\tmiddle\n2\tand left."]),
        (['"Stop."', "he said"], ["Stop.", "he said"]),
        (['"a ""b"""', '"Stop', 'he said"'], ['a "b"', "Stop\n2\the said"]),
    ],
)
def test_quotes_that_read_two_ways_need_a_key(project, name, between, cells, as_csv):
    project.write(name, f"id{between}text\n" + "".join(f"{n}{between}{cell}\n" for n, cell in enumerate(cells)))
    message = project.error(project.read, name, on_bad_row="skip")
    assert f"{name} can be read in two ways" in message
    assert "quotes: none" in message
    assert project.read(name, quotes="none").texts() == cells
    assert project.read(name, quotes="csv").texts() == [text.replace("\t", between) for text in as_csv]


@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
def test_tabs_from_a_writer_that_quotes_need_no_key(project, quoting):
    rows, sink = ["code\n\tindented", 'he said "stop"', "two\nlines"], io.StringIO()
    csv.writer(sink, delimiter="\t", quoting=quoting).writerows([("id", "text"), *enumerate(rows)])
    assert texts(project, "a.tsv", sink.getvalue()) == rows


def test_quotes_that_change_no_document_need_no_key(project):
    assert texts(project, "a.tsv", 'id\ttext\n"1"\ta 5" disk\n') == ['a 5" disk']


def test_a_quote_that_fits_only_as_text_names_the_key(project):
    for cell in ('"Stop" he said', '"Stop'):
        assert "quotes: none" in project.error(project.read, "a.tsv", f"id\ttext\n1\t{cell}\n2\tb\n")
    assert "quotes: none" in project.error(project.read, "a.tsv", 'title\ttext\n"Stop\the said"\n')


def outcome(project, reading, **options):
    """All that a build takes from a.csv, and how many batches Arrow parsed."""
    file = InputFile("a.csv", str(project.folder / "a.csv"), 1, "", "a.csv", "csv", None, json.dumps(options))
    batches, by_arrow, fault = [Documents.none()], 0, None
    try:
        for rows in delimited.read(file, 0, None, reading):
            by_arrow += isinstance(rows.texts[0], pa.Array)
            batches.append(documents_of(rows, np.zeros(len(rows.places), int), reading))
    except (ColumnError, ValueError, EOFError) as error:
        fault = str(error)
    made = Documents.joined(batches)
    return (made.texts.to_pylist(), made.places.tolist(), made.column(SORT_KEY).tolist(), made.tally, fault), by_arrow


def test_a_card_may_give_the_delimiter_and_the_names(project):
    project.write("a.csv", "a,b:text\nc,d:e\n")
    assert outcome(project, Reading(), delimiter=":")[0][:2] == ([b"e"], [0])
    assert outcome(project, Reading(), delimiter=":", names=["id", "text"])[0][:2] == ([b"text", b"e"], [0, 1])


CELLS = [
    b"a",
    b"b c",
    b"3",
    b"",
    b'"a,\tb"',
    b'"a""b"',
    b'"a\nb"',
    b'"\r\n"',
    b'""',
    "é".encode(),
    b"NA",
    b" 1 ",
    b"\\",
]
ODD = [b'"', b'a"', b'"a"b', b' "a"', b"\r", b"\n", b"\xff", b"\0", b",", b"\t", b"\xef\xbb\xbf", b"text", b'"\r"']


def test_arrow_gives_what_the_exact_reader_gives(project, monkeypatch, cases=300):
    monkeypatch.setattr(delimited, "HEAD_BYTES", 20)
    taken = 0
    for seed in range(cases):
        chance = random.Random(seed)
        names = [b"text", b"n", b"x"][: chance.randint(1, 3)]
        delimiter, end = chance.choice([b",", b"\t"]), chance.choice([b"\n", b"\r\n"])
        rows = [[chance.choice(ODD if chance.random() < 0.03 else CELLS) for _ in names] for _ in range(20)]
        rows.insert(chance.randrange(20), chance.choice([names, [], [b" "], [b""] * 4, [b"a"]]))
        saved = chance.choice([b"", b"\xef\xbb\xbf"]) + end.join(delimiter.join(row) for row in [names, *rows])
        project.write("a.csv", saved + chance.choice([end, b""]))
        more = chance.choice([{}, {"where": (parse_comparison("n != a"),)}, {"score": "n"}, {"text": ("n", "text")}])
        reading = Reading(quotes=chance.choice([None, "csv", "none"]), **(more if names[1:] else {}))
        monkeypatch.setattr(delimited, "BLOCK_BYTES", chance.randint(10, 60))
        monkeypatch.setattr(delimited, "ARROW_BYTES", 1 << 20)
        expected, _ = outcome(project, reading)
        monkeypatch.setattr(delimited, "ARROW_BYTES", 0)
        found, by_arrow = outcome(project, reading)
        assert found == expected, (seed, saved)
        taken += by_arrow
    assert taken > cases


@pytest.mark.slow
@pytest.mark.parametrize(
    ("unit", "limit"),
    [(b"a", "limit of 64 MiB"), (b"ab,", "limit of 8,388,608"), (b"a" * 99 + b'","', "64 MiB")],
    ids=["letters", "cells", "one record"],
)
def test_a_small_file_of_29_huge_lines_is_refused(project, unit, limit):
    def packed(data):
        return pa.compress(data, "zstd", asbytes=True)

    line = packed(unit * ((1 << 20) // len(unit))) * 100 + packed(b"\n")
    project.write("a.csv.zst", packed(b'text\n"' if b'"' in unit else b"text\n") + line * 29)
    assert limit in capped(project, project.recipe({"a": "a.csv.zst"}), ok=False)
