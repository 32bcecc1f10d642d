import json
import random
from itertools import groupby, islice

import numpy as np
import pytest

import tokenmill
from tests.audit.builds import ROW, build, printed, texts, write_jsonl
from tokenmill import TokenmillError
from tokenmill.audit.tracing.traced import as_text
from tokenmill.format.manifest import PIECE
from tokenmill.loader import Loader


def rebuilt(built, documents):
    """The tokens of each sequence, from the inputs' rows that the trace names."""
    return [
        [t for d in group for t in built.encode(built.text(d.source, d.file, d.row))[d.start : d.end]]
        for _, group in groupby(documents, lambda d: d.sequence)
    ]


def served(x, y):
    """The real tokens of each row: the first input, then the targets."""
    return [[int(xs[0]), *ys[ys != -100].tolist()] for xs, ys in zip(x, y, strict=True)]


@pytest.mark.parametrize("order", ["curriculum", "stages", "sequential", "shuffled", "random"])
@pytest.mark.parametrize("kind", ["sharded", "packed", "wide"])
def test_a_step_names_rows_that_encode_to_what_the_loader_served(builds, kind, order):
    built, rng = builds(kind), random.Random(kind + order)
    world_size = rng.randint(1, 3)
    options = {
        "batch_size": rng.randint(2, 5),
        "seq_len": ROW if kind == "packed" else rng.randint(20, 90),
        "order": order,
        "seed": rng.randrange(1000),
        "epochs": 8,
        "rank": rng.randrange(world_size),
        "world_size": world_size,
    }
    batches = list(zip(range(80), Loader(built.path, **options), strict=False))
    for step, (x, y) in rng.sample(batches, 2):
        assert rebuilt(built, tokenmill.trace(built.path, step=step, **options)) == served(x, y)


@pytest.mark.parametrize(
    ("given", "steps"),
    [("20-22", [20, 21, 22]), (["21", 3, "20..21"], [21, 3, 20]), (range(4, 9, 2), [4, 6, 8]), ("0.1k", [100])],
)
def test_several_steps(tmp_path, given, steps):
    path, options = build(tmp_path).path, {"batch_size": 2, "seq_len": 16}
    one_by_one = [document for step in steps for document in tokenmill.trace(path, step=step, **options)]
    assert tokenmill.trace(path, step=given, **options) == one_by_one
    assert [step for step, _ in groupby(d.step for d in one_by_one)] == steps


@pytest.mark.parametrize(("kind", "order"), [("sharded", "stages"), ("packed", "curriculum"), ("wide", "shuffled")])
def test_a_document_s_steps_are_those_whose_trace_holds_it(builds, kind, order):
    built = builds(kind)
    options = {"seq_len": ROW, "order": order, "seed": 3, "epochs": 2, "skip_steps": range(5, 12)}
    steps = range(len(Loader(built.path, batch_size=16, **options)))
    everything = tokenmill.trace(built.path, step=steps, batch_size=16, **options)
    assert {d.step for d in everything if d.skipped} == set(range(5, 12))
    numbers = [next(d.document for d in everything if d.skipped), *random.Random(kind).sample(range(200), 20)]
    for document in tokenmill.trace(built.path, document=numbers, batch_size=8, world_size=2, **options):
        met = {
            (d.step, *divmod(d.sequence, 8)) for d in everything if d.document == document.document and not d.skipped
        }
        assert {(window["step"], window["rank"], window["row"]) for window in document.windows} == met
        assert document.steps == sorted({step for step, _, _ in met})


def test_a_blend_s_steps_before_and_after_new_weights(tmp_path):
    builds = [
        build(tmp_path, name, sources={name: {"path": write_jsonl(tmp_path / f"{name}.jsonl", texts(name, 60))}})
        for name in "ab"
    ]
    by_url, options = (
        {str(each): each for each in builds},
        {"batch_size": 5, "seq_len": 24, "order": "shuffled", "seed": 2},
    )

    def traced(weights, step, **more):
        documents = tokenmill.trace(weights, step=step, **more)
        return [
            rebuilt(by_url[row[0].build], row)[0]
            for row in (list(g) for _, g in groupby(documents, lambda d: d.sequence))
        ]

    even, uneven = dict.fromkeys(by_url, 1), dict(zip(by_url, (3, 1), strict=True))
    first = Loader(even, **options)
    *_, batch = islice(first, 7)
    assert traced(even, 6, **options) == served(*batch)
    (tmp_path / "state.json").write_text(json.dumps(first.state_dict()))
    second = Loader(uneven, **options)
    second.load_state_dict(first.state_dict())
    *_, batch = islice(second, 4)
    resumed = {"batch_size": 5, "state": tmp_path / "state.json"}
    assert traced(uneven, 10, **resumed) == served(*batch) != traced(uneven, 10, **options)
    met = tokenmill.trace(uneven, step=10, **resumed)[0]
    assert 10 in tokenmill.trace(uneven, document=met.document, member=met.build, **resumed)[0].steps
    with pytest.raises(TokenmillError, match="Give --member"):
        tokenmill.trace(uneven, document=0, **resumed)


def test_the_padded_last_step_of_one_source_of_val(builds):
    built = builds("plain")
    options = {"batch_size": 4, "seq_len": 50, "source": "web", "drop_last": False, "order": "sequential"}
    *before, (x, y) = Loader(built.path, "val", **options)
    documents = tokenmill.trace(built.path, "val", step=len(before), **options)
    assert {(d.source, d.stage) for d in documents} == {("web", None)}
    assert rebuilt(built, documents) == [row for row in served(x, y) if len(row) > 1]


def test_tokens_at_the_edges_of_documents_and_stages(builds):
    built = builds("sharded")
    anneal = built.manifest["splits"]["train"]["spans"][1]
    (before,), (after,) = (tokenmill.trace(built.path, token=anneal["start"] + k) for k in (-1, 0))
    assert (before.stage, before.end, before.excerpt) == ("main", before.length, "<|endoftext|>")
    assert (after.stage, after.start, after.document) == ("anneal", 0, anneal["first_document"])
    assert after.text == built.text(after.source, after.file, after.row)


def test_a_token_is_shown_in_its_context(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", ["é" * 1000 + "mill" + "z" * 1000])
    documents = tokenmill.trace(build(tmp_path, sources={"a": {"path": path}}).path, token=2001)
    assert (documents[0].character, documents[0].excerpt) == (1001, "i")
    shown = "".join(printed(as_text(documents, one_token=True, full=False)).split())
    assert shown.endswith("…" + "é" * 398 + "m▶ill" + "z" * 396 + "…")


def test_a_window_holds_its_last_target(builds):
    built = builds("plain")
    documents = tokenmill.trace(built.path, window=7, seq_len=100)
    assert rebuilt(built, documents) == [built.tokens()[700:801].tolist()]


def test_packed_documents_come_whole_and_padding_has_none(builds):
    built = builds("packed")
    pieces = np.fromfile(built.path / "train.pieces.bin", PIECE)
    later = pieces[pieces["start"] > 0][0]
    (document,) = tokenmill.trace(built.path, token=later["position"])
    assert (document.document, document.start) == (later["document"], later["start"])
    assert document.text == built.text(document.source, document.file, document.row)
    ends = pieces["position"] + pieces["length"]
    assert tokenmill.trace(built.path, token=np.setdiff1d(ends, pieces["position"])[0]) == []


def test_the_rank_does_not_come_from_the_environment(builds, monkeypatch):
    options = {"step": 3, "batch_size": 2, "seq_len": 16}
    alone = tokenmill.trace(builds("plain").path, **options)
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert tokenmill.trace(builds("plain").path, **options) == alone


def test_rows_of_a_file_read_in_ranges_are_counted_until_it_changes(tmp_path, ranged):
    built = ranged
    tokens = built.tokens().tolist()
    documents = tokenmill.trace(built.path, window=0, seq_len=len(tokens))
    assert sum(d.byte is not None for d in documents) > 100
    assert rebuilt(built, documents) == [tokens]

    far = max(documents, key=lambda d: d.row)
    write_jsonl(tmp_path / "big.jsonl", texts("other", 10))
    (now,) = tokenmill.trace(built.path, token=far.position)
    assert (now.row, now.byte, now.text) == (None, far.byte, far.text)
    assert "big.jsonl has changed" in now.note


@pytest.mark.slow
def test_on_s3(builds, s3, s3_server):
    built, options = builds("packed"), {"step": 5, "batch_size": 4}
    s3_server.fs.put(f"{built}/", s3, recursive=True)
    assert tokenmill.trace(s3, **options) == tokenmill.trace(built.path, **options)


def test_a_build_behind_latest_json(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", ["one", "two"])
    recipe = {"tokenizer": "bytes", "validation": 0, "shuffle": False, "sources": {"a": {"path": path}}}
    tokenmill.build({**recipe, "output": str(tmp_path / "out/{id}")}, direct=True)
    assert [(d.row, d.text) for d in tokenmill.trace(tmp_path / "out", token=4)] == [(1, "two")]


@pytest.mark.parametrize(
    ("kind", "arguments", "said"),
    [
        ("plain", {}, "exactly one of"),
        ("plain", {"token": 1, "step": 1}, "exactly one of"),
        ("plain", {"token": -1}, "from 0"),
        ("plain", {"token": "1.5"}, "a whole number"),
        ("plain", {"token": "9-5"}, "Write 5-9"),
        ("plain", {"step": "0-1T", "seq_len": 8, "batch_size": 2}, "up to 1,000 steps"),
        ("plain", {"document": "1M"}, "there is no document 1000000"),
        ("plain", {"document": 1, "batch_size": 2}, "--seq-len to list its steps"),
        ("plain", {"token": 10**30}, "there is no token"),
        ("plain", {"token": 1, "split": "tset"}, 'Did you mean "test"'),
        ("plain", {"window": 1}, "--seq-len"),
        ("plain", {"window": 10**6, "seq_len": 8}, "there is no window"),
        ("plain", {"window": 1, "seq_len": 8, "order": "shuffled"}, "--order applies only to --step"),
        ("plain", {"step": 1, "seq_len": 8}, "--batch-size"),
        ("plain", {"step": 10**6, "seq_len": 8, "batch_size": 2}, "there is no step"),
        ("plain", {"step": 1, "seq_len": 8, "batch_size": 2, "rank": 1}, "--world-size"),
        ("packed", {"window": 1, "seq_len": 8}, f"must be {ROW}"),
    ],
)
def test_mistakes(builds, kind, arguments, said):
    with pytest.raises(TokenmillError, match=said):
        tokenmill.trace(builds(kind).path, **arguments)
