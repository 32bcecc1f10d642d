"""A build fits a small machine, whatever the number of its files, sources and stages."""

import resource
import time
import tracemalloc

import pytest

from tests.support.project import finish, jsonl, sentences
from tokenmill import filters
from tokenmill.mixing import order
from tokenmill.tables import records
from tokenmill.tokenizer import encoder


@pytest.mark.slow
def test_250_files_build_with_256_descriptors(project):
    for number in range(250):
        project.write(f"d/{number}.jsonl", [f"{number} {row}" for row in range(400)])
    recipe = project.recipe({"a": "d"}, shuffle=True, validation=None)

    def cap():
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))

    finish(project.start("build", recipe, "--direct", preexec_fn=cap))
    assert len(project.run(recipe).origins()) > 99_000


@pytest.mark.slow
def test_memory_does_not_grow_with_the_sources(project, monkeypatch):
    monkeypatch.setattr(order, "WINDOW_DOCUMENTS", 30_000)
    project.build({"a": project.write("a.jsonl", [str(row) for row in range(30_000)])})

    def peak(count, tokens):
        sources = {f"s{n}": "a.jsonl" for n in range(count)}
        tracemalloc.start()
        project.build(sources, {"workers": 1}, stages=[{"mix": dict.fromkeys(sources, tokens)}] * 2, shuffle=True)
        _, most = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return most

    part = 30_000 * 40  # the tables of one
    assert peak(40, 200) - peak(5, 200) < 35 * part / 8


def test_windows_that_wait_on_disk_give_the_same_bytes(project, monkeypatch):
    monkeypatch.setattr(order, "WINDOW_DOCUMENTS", 600)
    monkeypatch.setattr(records, "HELD_ROWS", 10)
    sources = {f"s{n}": project.write(f"{n}.jsonl", sentences(500, n)) for n in range(6)}
    keys = {"stages": [{"mix": dict.fromkeys(sources, amount)} for amount in ("9k", "all")], "shuffle": True}
    on_disk = project.build(sources, **keys)
    monkeypatch.setattr(order, "SOURCES_IN_MEMORY", 6)
    monkeypatch.setattr(records, "HELD_ROWS", 500)
    assert project.build(sources, output="in-memory", **keys).id == on_disk.id


def test_many_small_stages_judge_few_rows(project, monkeypatch):
    judged, judge = [], filters.DocumentFilter.judge

    def counting(self, columns, asked, claims):
        judged.append(len(columns["length"]) * bool(claims))
        return judge(self, columns, asked, claims)

    monkeypatch.setattr(filters.DocumentFilter, "judge", counting)
    project.write("a.jsonl", [f"{row:09}" for row in range(50_000)])
    built = project.build({"a": "a.jsonl"}, dedup="exact", stages=[{"mix": {"a": 2000}}] * 100)
    assert len(built.origins()) == 20_000 < sum(judged) < 50_000


def test_large_documents_take_turns(project, monkeypatch):
    inside, most, encode = [], [], encoder.CheckedTokenizer._encode

    def watched(self, texts, spot_check):
        inside.extend([1] * len(texts))
        most.append(len(inside))
        time.sleep(0.2 * len(texts))
        batch = encode(self, texts, spot_check)
        del inside[: len(texts)]
        return batch

    monkeypatch.setattr(encoder.CheckedTokenizer, "_encode", watched)
    for number in range(4):
        project.write(f"d/{number}.jsonl", jsonl([f"{number} " * 1000]))
    for limit, at_once in ((1000, 1), (10_000, 4)):
        monkeypatch.setattr(encoder, "LARGE_BATCH_BYTES", limit)
        most.clear()
        project.build({"a": "d"}, {"workers": 4}, output=f"out-{limit}", cache=f"cache-{limit}")
        assert min(max(most), 2) == min(at_once, 2)
