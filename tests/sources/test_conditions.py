"""`where` and `order_by` are exact, whatever holds the numbers."""

import datetime
import json
import math
import operator
import random
from collections import Counter
from decimal import Decimal
from fractions import Fraction

import numpy as np
import pyarrow as pa
import pytest

from tests.sources.test_formats import CODECS
from tests.support.hub import parquet
from tests.support.project import jsonl
from tests.support.reading import documents, texts
from tokenmill.recipe.where import parse_comparison
from tokenmill.sources.rows import SORT_KEY
from tokenmill.sources.scores import has_no_score, scores_of, sort_keys
from tokenmill.sources.where import passes

OPERATORS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
OPERATORS |= {"==": operator.eq, "!=": operator.ne}
TINY = "0" * 29 + "1"
COLUMNS = {
    "int8": (pa.int8(), [-128, 0, 3, 127]),
    "int64": (pa.int64(), [-(2**63), -(2**53) - 1, -(2**53), 3, 2**53, 2**53 + 1, 2**63 - 2, 2**63 - 1]),
    "uint64": (pa.uint64(), [0, 2**63, 2**63 + 1, 2**64 - 2, 2**64 - 1]),
    "decimal": (pa.decimal128(38, 31), [Decimal(each) for each in (f"-0.1{TINY}", "-0.1", "0.1", f"0.1{TINY}", "3")]),
    "wide": (pa.decimal256(76, 0), [10**76 - 3, 10**76 - 2, 10**76 - 1]),
    "json": (None, [-(2**64) - 1, -(2**64), 3, 2**53, 2**53 + 1, 2**70, 2**70 + 1]),
    "cells": (None, ["-0.1", "0.1", f"0.1{TINY}", " 3 ", f"3.{TINY}", "9007199254740992.0", "9007199254740993"]),
}


def column_of(name, values):
    return values if COLUMNS[name][0] is None else pa.array([None, *values], COLUMNS[name][0])[1:]


def kept(where, column, **keys):
    bad = {}
    found = np.flatnonzero(passes(parse_comparison(where), column, bad, **keys)).tolist()
    assert not bad
    return found


@pytest.mark.parametrize("name", COLUMNS)
def test_where_agrees_with_fractions(name):
    values = COLUMNS[name][1]
    column = column_of(name, [*values, None])
    for literal in {str(each).strip() for _, others in COLUMNS.values() for each in others} | {"2.5", "1e30", "-1e30"}:
        for sign, holds in OPERATORS.items():
            expected = [n for n, value in enumerate(values) if holds(Fraction(value), Fraction(literal))]
            assert kept(f"n {sign} {literal}", column, typed=name == "cells") == expected, (sign, literal)


@pytest.mark.parametrize("name", COLUMNS)
def test_scores_sort_as_their_numbers_do(name):
    values = COLUMNS[name][1] * 2
    random.Random(0).shuffle(values)
    scores = scores_of(column_of(name, [*values, None]), "n")
    assert has_no_score(scores).tolist() == [False] * len(values) + [True]
    for descending in (False, True):
        expected = sorted(range(len(values)), key=lambda n: Fraction(values[n]), reverse=descending)
        assert np.argsort(sort_keys(scores[:-1], descending), kind="stable").tolist() == expected


def test_a_number_has_one_score_in_every_type():
    day = datetime.datetime(2020, 1, 2)
    for alike in (
        [[0.1], ["0.10"], pa.array([Decimal("0.1")]), pa.array([0.1])],
        [[-0.0], [0], pa.array([0], pa.uint8())],
        [[2**60 + 129], [str(2**60 + 129)], pa.array([2**60 + 129]), pa.array([2**60 + 129], pa.uint64())],
        [[2.0**60], pa.array([2**60]).dictionary_encode()],
        [pa.array([day], pa.timestamp("s")), pa.array([day], pa.timestamp("ns")), pa.array([day.date()])],
    ):
        assert len({scores_of(column, "n")[0] for column in alike}) == 1
    ascending = scores_of([-math.inf, -1.5, -5e-324, 0, 5e-324, 2, math.inf], "n")
    assert (ascending[1:] > ascending[:-1]).all()
    assert has_no_score(scores_of([math.nan, "a", True, None], "n")).all()


@pytest.mark.parametrize("kind", ["float16", "float32", "float64"])
def test_a_fraction_means_the_nearest_float_of_the_column(kind):
    column = pa.array(np.array([0, 0.7, 2048, np.nan, np.inf], kind))
    assert kept("n == 0.7", column) == [1]
    assert kept("n != 0.7", column) == [0, 2, 4]
    assert kept("n >= 1e-60", column) == [1, 2, 4]
    assert kept("n < 2049", column) == kept("n <= 1e60", column) == [0, 1, 2]


def test_times_compare_in_any_unit_and_zone():
    noon = datetime.datetime(2020, 1, 2, 12)
    nanoseconds = pa.array([1577966400 * 10**9 + n for n in range(3)], pa.timestamp("ns", "Asia/Tokyo"))
    assert kept("t == 2020-01-02T12:00:00.000000001", nanoseconds) == [1]
    assert kept("t > 2020-01-02T21:00:00+09:00", nanoseconds) == [1, 2]
    assert kept("t < 9999-01-01", nanoseconds) == [0, 1, 2]
    assert kept("t < 2020-01-02T12:00:00.5", pa.array([noon], pa.timestamp("s"))) == [0]
    assert kept("t < '2020-01-02 00:00:01'", pa.array([noon.date(), datetime.date.max])) == [0]
    assert kept("t >= 12:00", pa.array([datetime.time(11), noon.time()], pa.time32("s"))) == [1]


def saved(project, kind, values):
    rows = [{"text": f"row{n}", "n": value} for n, value in enumerate(values)]
    if kind == "csv":
        return project.write("a.csv", "text,n\n" + "".join(f"{row['text']},{row['n']}\n" for row in rows))
    if kind == "parquet":
        return project.write("a.parquet", parquet({"text": [row["text"] for row in rows], "n": values}))
    return project.write("a.jsonl", rows)


@pytest.mark.parametrize("kind", ["csv", "jsonl", "parquet"])
@pytest.mark.parametrize(
    ("values", "wheres"),
    [
        ([9, 20000], [">= 10k", ">= 10_000", "> 10,000", "> 0.01 million", "== 20K", "in [3, 20k]", "!= 0.009k"]),
        ([2**53, 2**53 + 1], ["== 9007199254740993", "> 9007199254740992", "!= 9_007_199_254_740_992"]),
        ([math.nan, 1.0, 2.0], ["!= 2", "not in [2, 3]", "< 2"]),
        (["13b", "7b"], ["== 7b", "!= 13b", "in [7b, base]", "> '5b'"]),
    ],
)
def test_where_in_every_format(project, kind, values, wheres):
    for where in wheres:
        assert texts(project, saved(project, kind, values), where=f"n {where}") == ["row1"], where


@pytest.mark.parametrize("kind", ["csv", "jsonl"])
def test_whole_numbers_beyond_64_bits(project, kind):
    name = saved(project, kind, [2**70 + 1, 2**70])
    assert texts(project, name, where=f"n == {2**70}") == ["row1"]
    assert documents(project, name, score="n").column(SORT_KEY).argsort(kind="stable").tolist() == [1, 0]


@pytest.mark.parametrize("codec", CODECS)
@pytest.mark.parametrize("kind", ["csv", "tsv", "jsonl", "json", "parquet"])
def test_every_row_is_kept_or_counted_under_its_reason(project, kind, codec):
    chance = random.Random(kind + codec)
    sign = chance.choice(list(OPERATORS))
    cells = [None, "1", "2", "3", "nan", "many"]
    rows = [{"text": chance.choice(["", f"row {n} " * 5]), "n": chance.choice(cells)} for n in range(2500)]
    if kind == "parquet":
        data = parquet({key: [row[key] for row in rows] for key in rows[0]})
    elif kind in ("json", "jsonl"):
        data = json.dumps(rows).encode() if kind == "json" else jsonl(rows)
    else:
        data = ("text,n\n" + "".join(f"{row['text']},{row['n'] or ''}\n" for row in rows)).encode()
        data = data.replace(b",", b"\t") if kind == "tsv" else data

    def outcome(row):
        if row["n"] == "many" or not row["text"]:
            return "bad_row" if row["n"] == "many" else "empty"
        return "kept" if row["n"] not in (None, "nan") and OPERATORS[sign](int(row["n"]), 2) else "where"

    found = documents(project, f"a.{kind}{codec}", CODECS[codec](data), where=f"n {sign} 2")
    assert found.places.tolist() == [n for n, row in enumerate(rows) if outcome(row) == "kept"]
    assert found.tally.dropped == Counter(outcome(row) for row in rows if outcome(row) != "kept")
