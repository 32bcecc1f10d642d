"""JSON files of every layout, and Arrow's parser against the exact one."""

import json
import random
from itertools import product

import numpy as np
import pyarrow as pa
import pytest

from tests.support.project import jsonl, sentences
from tests.support.reading import documents, texts
from tokenmill.concurrency import Cores
from tokenmill.recipe.where import parse_comparison
from tokenmill.sources.documents import documents_of
from tokenmill.sources.formats import json_array, json_blocks
from tokenmill.sources.formats import jsonl as jsonl_module
from tokenmill.sources.reading import Reading
from tokenmill.sources.rows import SORT_KEY, ColumnError


@pytest.mark.parametrize("indent", [None, 2])
@pytest.mark.parametrize(
    ("field", "saved"),
    [
        ("data", {"version": 1, "data": [{"text": "a"}, {"text": "b"}]}),
        ("data", {"tags": ["x"], "info": {"n": [[1], {}]}, "data": [{"text": "a"}, {"text": "b"}], "more": [1]}),
        ("result.rows", {"result": {"rows": [{"text": "a"}, {"text": "b"}], "next": None}}),
        ("texts", {"texts": ["a", "b"]}),
    ],
)
def test_rows_under_a_key_need_field(project, monkeypatch, field, saved, indent):
    monkeypatch.setattr(json_array, "BATCH_BYTES", 7)
    assert f"set field: {field}." in project.error(texts, project, "a.json", json.dumps(saved, indent=indent))
    assert texts(project, "a.json", field=field) == ["a", "b"]
    twice = documents(project, "a.json", 2 * (json.dumps(saved, indent=indent) + "\n"), field=field)
    assert twice.places.tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize("indent", [None, 2])
def test_rows_under_a_key_are_streamed(project, monkeypatch, indent):
    monkeypatch.setattr(json_array, "BATCH_BYTES", 100)
    monkeypatch.setattr(jsonl_module, "BLOCK_BYTES", 100)
    monkeypatch.setattr(jsonl_module, "MAX_LINE_BYTES", 2000)
    rows = sentences(200)
    saved = json.dumps({"numbers": list(range(2000)), "data": [{"text": row} for row in rows]}, indent=indent)
    assert "set field: data." in project.error(texts, project, "a.json", saved)
    assert project.read("a.json", field="data").texts() == rows


@pytest.mark.parametrize(
    ("name", "saved", "message"),
    [
        ("a.json", '{"rows": [], "n": 1}', 'no key "data". Its keys: rows, n'),
        ("a.json", '{"data": {"text": ["a"]}}', 'no array under "data"'),
        ("a.json", '{"data": ["a"], "data": ["b"]}', "twice"),
        ("a.json", '[{"text": "a"}]', "no object"),
        ("a.json", '{"data": ["a"], "more": [1', "truncated"),
        ("a.json", '{"data": ["a"]', "truncated"),
        ("a.jsonl", '{"data": ["a"]}', "set format: json"),
    ],
)
def test_a_field_that_the_file_cannot_supply(project, name, saved, message):
    assert message in project.error(texts, project, name, saved, field="data")


@pytest.mark.parametrize("layout", ["AAA", "A A\tA\n", "A\nAA\n", "A\r\nA A", "AA\nA"])
@pytest.mark.parametrize("size", [1, 70_000])
def test_objects_one_after_another(project, layout, size):
    rows = [letter * size + "}{" for letter in "abc"]
    found = documents(project, "a.json", layout.replace("A", "%s") % tuple(json.dumps({"text": r}) for r in rows))
    assert ([text.decode() for text in found.texts.to_pylist()], found.places.tolist()) == (rows, [0, 1, 2])


VALUES = [
    *b"null nul nan NaN Inf inf Infinity -Infinity -NaN true tru false 0 -0 -0.0 01 1. .5 +1 1e5 1E+2 1e 2.5".split(),
    *b"1e999 1e-999 9007199254740993 18446744073709551616 0.1000000000000000055 2.4999999999999999999 - 1_0".split(),
    *rb'"" "3" "en" "2020-01-01" "\ud800" "\udc00" "\ud83d\ude00" "\u0000" "\q" "\u00e9\/" [] {} [1,] [nul]'.split(),
    *[
        b'"\xff"',
        b'"\xed\xa0\x80"',
        b'"\t"',
        b'" "',
        b"9" * 5000,
        b"[" * 600 + b"]" * 600,
        b'{"lang":"en","lang":"de"}',
    ],
    *[b'{"LANG":"en"}', b'{"lang":3}', b'["a"]', b"[0.5,Inf]", b"nullx", b"truex", b"1 2", b"-1e400"],
]
KEYS = [b"text", b"Text", b"content", b"te\\u0078t", b"n", b"N", b"x", b"meta", b"meta.lang", b"ok", b"tags", b"new"]
READINGS = [
    Reading(),
    Reading(text=("text", "meta.lang")),
    Reading(score="x"),
    Reading(score="n", where=(parse_comparison("meta.lang != de"),)),
    *(Reading(where=(parse_comparison(each),)) for each in ("n >= 3", "x != 2.5", "ok == true", "n == en", "n != 1k")),
    *(Reading(where=(parse_comparison(each),)) for each in ("x > 9007199254740992", "n > 2.99999999999999999999")),
]


def line_of(chance, odd):
    pairs = [(b"text", json.dumps(chance.choice(["a", 'é"\n', "{", ""]), ensure_ascii=chance.random() < 0.5).encode())]
    pairs += [(b"n", b"%d" % chance.randrange(6)), (b"x", b"%d.5" % chance.randrange(4)), (b"ok", b"true")]
    pairs += [(b"meta", b'{"lang": "%s"}' % chance.choice([b"en", b"de"])), (b"tags", b"[0.5]")]
    change, at = chance.randrange(7) if odd else None, chance.randrange(len(pairs))
    if change in (0, 1, 2):
        pairs[at] = pairs[at][0], chance.choice(VALUES)
    elif change == 3:
        pairs.insert(at, (chance.choice(KEYS), chance.choice(VALUES)))
    elif change == 4:
        pairs[at : at + 1] = chance.choice([[], [(chance.choice(KEYS), pairs[at][1])]])
    line = b"{" + b", ".join(b'"%s":%s' % pair for pair in pairs) + b"}"
    if change == 5:
        at, mark = chance.randrange(len(line)), bytes([chance.choice(b'{}[]",:\\\n\r\0 \xef1n')])
        return line[:at] + chance.choice([b"", mark]) + line[at + chance.randrange(2) :]
    if change == 6:
        others = [b"", b"\r", b" ", b"null", b"{}", b"\xef\xbb\xbf" + line, line + b"\r", line + b"}", line * 2]
        return chance.choice([*others, line + b"\0}", line * 2 + b'\n{"meta":{}\n}', line + b" null {}"])
    return line


def outcome(blocks, reading):
    """All that a build takes from the blocks, and how many of them Arrow parsed."""
    parser, found, by_arrow = json_blocks.BlockParser(reading), [], 0
    try:
        for block in blocks:
            parsed = parser.parse(pa.py_buffer(block))
            by_arrow += isinstance(parsed.rows.texts[0], pa.Array)
            made = documents_of(parsed.rows, np.zeros(len(parsed.starts), int), reading)
            columns = made.places, made.column(SORT_KEY), parsed.starts
            found.append((made.texts.to_pylist(), made.tally, parsed.line_ends, [each.tolist() for each in columns]))
    except (ColumnError, EOFError) as error:
        found.append(str(error))
    return found, by_arrow


def compare(monkeypatch, blocks, reading):
    monkeypatch.setattr(json_blocks, "SAMPLE_LINES", 1)
    monkeypatch.setattr(json_blocks, "ARROW_BYTES", range(0))
    expected, _ = outcome(blocks, reading)
    monkeypatch.setattr(json_blocks, "ARROW_BYTES", range(1 << 20))
    found, by_arrow = outcome(blocks, reading)
    assert found == expected, (reading, blocks)
    return by_arrow


@pytest.mark.slow
def test_arrow_agrees_on_every_odd_value_in_a_field_of_every_kind(monkeypatch):
    usual = {b"text": b'"a"', b"id": b'"b"', b"n": b"1", b"x": b"0.5", b"ok": b"true", b"meta": b'{"lang":"en"}'}
    usual |= {b"tags": b"[0.5]", b"none": b"null"}
    for key, value, reading in product([*usual, b"new"], VALUES, [Reading(), Reading(score="x")]):
        rows = usual, usual | {key: value}
        lines = [b"{" + b",".join(b'"%s":%s' % pair for pair in row.items()) + b"}\n" for row in rows]
        assert compare(monkeypatch, [lines[0], lines[1]], reading)


@pytest.mark.slow
def test_arrow_gives_what_the_exact_reader_gives(monkeypatch, cases=500):
    taken = 0
    for seed in range(cases):
        chance = random.Random(seed)
        reading = chance.choice(READINGS)
        blocks = [b"".join(line_of(chance, chance.random() < 0.25) + b"\n" for _ in range(3)) for _ in range(3)]
        blocks[-1] = blocks[-1][: chance.choice([None, -1])]
        taken += compare(monkeypatch, blocks, reading)
    assert cases < taken < 2 * cases


def test_blocks_parsed_side_by_side_keep_their_order_and_their_rows(project, monkeypatch):
    monkeypatch.setattr(jsonl_module, "BLOCK_BYTES", 40_000)
    rows = sentences(6000)
    rows[3000] = "long " * 100_000
    project.write("a.jsonl", jsonl(rows[:4000]) + b"\nbroken\n" + jsonl(rows[4000:]))
    with Cores(4) as cores:
        found = cores.run_job(documents, project, "a.jsonl")
    assert [text.decode() for text in found.texts.to_pylist()] == rows
    assert found.places.tolist() == [*range(4000), *range(4002, 6002)]
    assert [bad.place for bad in found.tally.bad_rows] == [4001]
