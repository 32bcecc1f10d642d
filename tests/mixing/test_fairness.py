"""Any slice is a fair sample: a budget of its source, validation of training, a stretch of its stage."""

import csv
import gzip
import io
import random
from collections import Counter
from itertools import pairwise

import numpy as np
import pyarrow as pa
import pytest

from tests.support.hub import parquet
from tests.support.project import jsonl
from tokenmill.mixing import order
from tokenmill.parts import slices

#: Each topic's tokens, its documents' greatest length, and its letters, which decide how it compresses.
TOPICS = {"c": (240_000, 120, "ab"), "d": (200_000, 20, "abcdefgh"), "m": (170_000, 60, "abcd")}
TOPICS |= {"p": (60_000, 40, "abcdefghijklmnop"), "w": (330_000, 40, "aäöü")}

pytestmark = pytest.mark.slow


def _corpus():
    chance, texts = random.Random(0), []
    for topic, (tokens, longest, letters) in TOPICS.items():
        while tokens > 0:
            texts.append(f"{topic}{len(texts)} " + "".join(chance.choices(letters, k=chance.randint(10, longest))))
            tokens -= len(texts[-1].encode()) + 1
    return texts


TEXTS = _corpus()


def as_csv(texts):
    csv.writer(out := io.StringIO()).writerows([["text"], *([text] for text in texts)])
    return out.getvalue().encode()


def as_arrow(texts):
    table = pa.table({"text": texts})
    with pa.ipc.new_stream(out := io.BytesIO(), table.schema) as writer:
        writer.write_table(table, 50)
    return out.getvalue()


LAYOUTS = {
    "one.parquet": (1, lambda texts: parquet({"text": texts}, row_group_size=20)),
    "large-groups.parquet": (1, lambda texts: parquet({"text": texts}, row_group_size=1000)),
    "many.parquet": (40, lambda texts: parquet({"text": texts}, row_group_size=50)),
    "one.jsonl": (1, jsonl),
    "one.jsonl.gz": (1, lambda texts: gzip.compress(jsonl(texts))),
    "many.jsonl.gz": (150, lambda texts: gzip.compress(jsonl(texts))),
    "many.csv": (150, as_csv),
    "many.arrow": (150, as_arrow),
    "tiny.jsonl": (1500, jsonl),
}


def write(project, layout):
    count, encode = LAYOUTS[layout]
    for number, rows in enumerate(np.array_split(np.arange(len(TEXTS)), count)):
        project.write(f"data/{number}-{layout}", encode(TEXTS[rows[0] : rows[-1] + 1]))


def worst_miss(texts):
    """In points, between a topic's share of these texts' tokens and its share of the corpus."""
    tokens = Counter()
    for text in texts:
        tokens[text[0]] += len(text.encode()) + 1
    return max(abs(100 * tokens[topic] / tokens.total() - size / 10_000) for topic, (size, _, _) in TOPICS.items())


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_budget_and_a_validation_count_have_the_make_up_of_their_source(project, small_units, layout):
    write(project, layout)
    for seed in range(3):
        built = project.build({"a": {"path": "data", "tokens": "20k"}}, shuffle=True, seed=seed, validation="15k")
        assert worst_miss(built.texts()) < 5
        assert worst_miss(built.texts("val")) < 5


@pytest.mark.parametrize("layout", ["one.parquet", "one.jsonl", "many.jsonl.gz"])
def test_a_small_budget_reads_a_small_part_and_a_larger_one_goes_on_from_it(project, small_units, layout):
    write(project, layout)
    small = project.build({"a": {"path": "data", "tokens": "5k"}}, shuffle=True)
    assert small.sources["a"]["rows_read"] < len(TEXTS) / 3
    taken = set(small.texts())
    for tokens in ("200k", "all"):
        larger = project.build({"a": {"path": "data", "tokens": tokens}}, shuffle=True).texts()
        assert taken < (taken := set(larger))
    assert sorted(larger) == sorted(TEXTS)


@pytest.mark.parametrize("sampled", [False, True])
def test_removing_a_row_changes_about_one_row(project, request, sampled):
    if sampled:
        request.getfixturevalue("small_units")
    project.write("a.jsonl", [{"id": text.split()[0], "text": text} for text in TEXTS])
    keys, source = {"shuffle": True, "validation": "10k"}, {"path": "a.jsonl", "tokens": "100k"}
    before = project.build({"a": source}, **keys)
    train, val = set(before.texts()), set(before.texts("val"))
    for removed in (min(train), max(train), min(val)):
        after = project.build({"a": source | {"where": f"id != {removed.split()[0]}"}}, **keys)
        assert removed not in after.texts() + after.texts("val")
        assert len(train - set(after.texts())) <= len(train) / 100
        assert len(val - set(after.texts("val"))) <= 5


@pytest.mark.parametrize("layout", ["one.jsonl.gz", "many.parquet"])
@pytest.mark.parametrize("epochs", [1, 2.5])
def test_every_stretch_of_the_file_has_the_make_up_of_its_stage(project, small_units, monkeypatch, layout, epochs):
    monkeypatch.setattr(slices, "PART_TEXT_BYTES", 3000)
    monkeypatch.setattr(order, "WINDOW_TOKENS", 100_000)
    monkeypatch.setattr(order, "ROUND_TOKENS", 600_000)
    write(project, layout)
    source = {"path": "data", "tokens": int(epochs * 990_000), "max_epochs": 3}
    built = project.build({"a": source}, shuffle=True)
    texts, offsets = built.texts(), np.array(built.offsets())
    edges = np.searchsorted(offsets, np.linspace(0, offsets[-1], 21))
    assert max(worst_miss(texts[start:end]) for start, end in pairwise(edges)) < 3
    assert len(set(texts[: len(TEXTS) * 9 // 10])) == len(TEXTS) * 9 // 10


def test_copies_of_one_text_are_sampled_like_any_other_rows(project):
    project.write("a.jsonl", ["the same text"] * 3000 + [f"{number:013}" for number in range(7000)])
    texts = project.build({"a": {"path": "a.jsonl", "tokens": 7000}}, shuffle=True).texts()
    assert 0.25 < texts.count("the same text") / len(texts) < 0.35
