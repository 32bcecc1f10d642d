"""Dedup, decontamination, a dataset's own validation split, order_by and best-fit packing."""

import random
import re
import tempfile
import time

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.hub import parquet
from tests.support.project import Project, sentences
from tokenmill.format.manifest import PIECE
from tokenmill.loader import TokenStore
from tokenmill.mixing import best_fit
from tokenmill.run import steps
from tokenmill.tables import records

few_texts = st.lists(st.sampled_from([f"text {n:02}" for n in range(25)]), min_size=1, max_size=40)


@pytest.mark.slow
@given(few_texts, few_texts, st.lists(st.tuples(st.integers(0, 4), st.integers(1, 4)), min_size=1, max_size=3))
def test_dedup_against_an_obvious_reference(a, b, asks):
    """Every document has 8 tokens. The earliest stage keeps a text, then the source listed first."""
    rows = {"a": a + [f"a {n:05}" for n in range(12)], "b": b + [f"b {n:05}" for n in range(12)]}
    streams, claimed, expected, dropped = {name: iter(texts) for name, texts in rows.items()}, set(), [], 0
    for counts in asks:
        expected.append(set())
        for name, count in zip("ab", counts, strict=True):
            while count:
                if (text := next(streams[name])) in claimed:
                    dropped += 1
                else:
                    claimed.add(text)
                    expected[-1].add((name, text))
                    count -= 1
    with tempfile.TemporaryDirectory() as folder:
        project = Project(folder)
        sources = {name: project.write(f"{name}.jsonl", texts) for name, texts in rows.items()}
        built = project.build(
            sources, stages=[{"mix": {"b": 8 * b, "a": 8 * a}} for a, b in asks], dedup="exact", accept="counts"
        )
        found = list(zip((origin["source"] for origin in built.origins()), built.texts(), strict=True))
    spans = built.manifest["splits"]["train"]["spans"]
    assert [sorted(found[span["first_document"] :][: span["documents"]]) for span in spans] == list(
        map(sorted, expected)
    )
    assert sum(source["dropped"].get("duplicate", 0) for source in built.sources.values()) == dropped


def test_dedup_continues_the_stream_to_meet_the_budget(project, small_units):
    texts = sentences(1000)
    sources = {
        "a": project.write("a.jsonl", texts[:500]),
        "b": {"path": project.write("b.jsonl", texts), "tokens": "30k"},
    }
    plain = project.build(sources)
    assert plain.manifest["duplicate_rate"] == pytest.approx(1 - 500 / len(plain.texts()), abs=1e-4)
    built = project.build(sources, dedup="exact")
    assert built.texts() == texts[: len(built.texts())]
    assert built.sources["b"]["delivered"]["train"] >= 30_000
    assert built.cached == plain.tokenized


WORDS = ["the", "cat", "straße", "don't", "naïve", "привет", "42", "internationalisation", "internationalization"]


def plain_words(text):
    return re.findall(r"[^\W_]+", re.sub("['’]", "", text).casefold())


def disguised(words, chance):
    spellings = [str.upper, str.title, str, lambda word: word.replace("'", "’"), lambda word: word.replace("'", "")]
    gaps = [" ", "  ", "\n", ", ", " — ", "…", "\u00a0", "-", "! (", "_"]
    return "".join(chance.choice(spellings)(word) + chance.choice(gaps) for word in words)


@pytest.mark.slow
@given(st.integers(0, 10**6), st.sampled_from([3, 8, 13]))
def test_decontamination_against_an_obvious_reference(seed, ngram):
    chance = random.Random(seed)
    items = [chance.choices(WORDS, k=chance.randint(1, 20)) for _ in range(8)]
    texts = ["clean"]
    for _ in range(40):
        item = chance.choice(items)
        start = chance.choice([0, 0, 1, 2])
        planted = item[start : start + chance.choice([20, 13, 12, 8, 7])]
        planted = planted if chance.random() < 0.8 else chance.sample(planted, len(planted))
        texts.append(disguised(chance.choices(WORDS, k=chance.randint(0, 3)) + planted, chance) or "!")

    checked = [words for item in items if len(words := plain_words(" ".join(item))) >= min(ngram, 5)]
    runs = {" ".join(words[n : n + ngram]) for words in checked for n in range(max(len(words) - ngram, 0) + 1)}
    expected = [text for text in texts if not any(f" {run} " in f" {' '.join(plain_words(text))} " for run in runs)]
    with tempfile.TemporaryDirectory() as folder:
        project = Project(folder)
        project.write("eval.jsonl", [{"question": " ".join(item)} for item in items])
        evaluation = {"path": "eval.jsonl", "text": "question", "ngram": ngram}
        built = project.build({"a": project.write("a.jsonl", texts)}, decontaminate=[evaluation])
        assert built.texts() == expected
    (record,) = built.manifest["evaluations"]
    assert (record["items"], record["too_short"], record["dropped"]) == (
        8,
        8 - len(checked),
        len(texts) - len(expected),
    )
    assert all(example["words"] in runs for example in record["examples"])


def test_decontamination_reuses_the_parts_meets_the_budget_and_counts_by_set(project, small_units):
    texts = sentences(600, words=(15, 30))
    project.build({"a": project.write("a.jsonl", texts)})
    sets = [
        {"name": "first", "path": project.write("first.jsonl", texts[10:30])},
        {"path": project.write("second.csv", "\n".join(["text", *texts[20:35]]))},
    ]
    built = project.build({"a": {"path": "a.jsonl", "tokens": "50k"}}, decontaminate=sets)
    assert built.texts() == (texts[:10] + texts[35:])[: len(built.texts())]
    assert (built.tokenized, built.sources["a"]["dropped"]["contaminated"]) == (0, 25)
    assert built.sources["a"]["delivered"]["train"] >= 50_000
    assert [(each["name"], each["dropped"]) for each in built.manifest["evaluations"]] == [
        ("first", 20),
        ("second.csv", 5),
    ]

    project.write("first.jsonl", texts[:1])
    assert '"first": it has changed' in project.error(project.run, str(built.folder / "manifest.json"))
    assert project.build({"a": "a.jsonl"}, decontaminate=sets).texts() == texts[1:20] + texts[35:]


def test_an_evaluation_set_that_is_slower_than_the_tokenizing_is_read_once(project, monkeypatch):
    reads, read = [], steps.read_evaluations
    monkeypatch.setattr(steps, "read_evaluations", lambda *sets: reads.append(1) or time.sleep(1) or read(*sets))
    kept, planted = sentences(2, words=(20, 20))
    sources = {"a": project.write("a.jsonl", [kept, planted])}
    built = project.build(sources, decontaminate={"path": project.write("eval.jsonl", [planted])})
    assert (built.texts(), len(reads)) == ([kept], 1)


def test_an_own_validation_split_is_val_and_stays_out_of_every_source(project):
    texts = [f"text {n}" for n in range(10)]
    sources = {
        "other": project.write("other.jsonl", texts[:5]),
        "own": {
            "path": project.write("train.jsonl", texts[5:]),
            "validation_split": project.write("dev.jsonl", texts[3:7]),
        },
    }
    whole = project.build(sources, validation=None)
    assert (whole.texts("val"), whole.texts()) == (texts[3:7], texts[:3] + texts[7:])
    assert [source["dropped"] for source in whole.sources.values()] == [{"held_out": 2}] * 2
    capped = project.build(sources, validation={"own": 1})
    assert (capped.texts("val"), capped.texts()) == (texts[3:4], texts[:3] + texts[7:])
    assert project.run(str(capped.folder / "manifest.json")).id == capped.id


@pytest.mark.parametrize("order_by", ["score", "-score", "length", "-length"])
def test_order_by_sorts_within_each_stage_and_chooses_the_same_documents(project, small_units, monkeypatch, order_by):
    monkeypatch.setattr(records, "SORT_ROWS", 50)
    texts = sentences(900)
    scores = {text: random.Random(text).randrange(40) / 4 for text in texts}
    source = {
        "path": project.write("a.parquet", parquet({"text": texts, "score": [*scores.values()]}, row_group_size=40))
    }
    keys = {"stages": [{"mix": {"a": "60k", "b": 500}}, {"mix": {"a": "150k"}}], "shuffle": True}
    other = project.write("b.jsonl", ["other"] * 100)

    def stages(built):
        spans = built.manifest["splits"]["train"]["spans"]
        return [[t for t in built.texts()[s["first_document"] :][: s["documents"]] if t != "other"] for s in spans]

    unsorted = stages(project.build({"a": source | {"max_epochs": 2}, "b": other}, **keys))
    built = project.build({"a": source | {"max_epochs": 2, "order_by": order_by}, "b": other}, **keys)
    key = len if "length" in order_by else scores.get
    assert built.tokenized == 0
    assert stages(built) == [sorted(stage, key=key, reverse=order_by[0] == "-") for stage in unsorted]


def test_a_row_with_no_score_stops_the_build_or_is_counted(project):
    rows = [{"text": "high", "score": "10"}, {"text": "none"}, {"text": "low", "score": 9}]
    assert "a.jsonl, line 2 (row 1): it has no number" in project.error(project.read, "a.jsonl", rows, order_by="score")
    built = project.read("a.jsonl", order_by="score", on_bad_row="skip")
    assert (built.texts(), built.sources["data"]["dropped"]) == (["low", "high"], {"no_score": 1})
    assert "no_score: no number for score or order_by" in (built.folder / "report.html").read_text()
    assert 'no column "scor"' in project.error(project.read, "a.jsonl", order_by="scor")


def test_packed_rows_hold_the_same_documents_with_stages_and_shards_on_row_edges(project, small_units, monkeypatch):
    monkeypatch.setattr(best_fit, "WINDOW_ROWS", 100)
    sources = {name: project.write(f"{name}.jsonl", sentences(900, n, (1, 70), name)) for n, name in enumerate("ab")}
    keys = {"stages": [{"mix": {"a": "150k", "b": "50k"}}, {"mix": {"b": "20k"}}], "shuffle": True, "validation": "2k"}
    texts = project.build(sources, **keys).texts()
    built = project.build(sources, packing={"best_fit": 256}, shard_tokens=10_000, **keys)
    train, tokens = built.manifest["splits"]["train"], built.tokens()
    assert built.tokenized == 0
    assert all(span["end"] % 256 == 0 for span in train["spans"])
    assert {shard["tokens"] for shard in train["shards"][:-1]} == {39 * 256}

    pieces = np.fromfile(built.folder / "train.pieces.bin", PIECE)
    rebuilt = [b""] * len(texts)
    for position, document, _, length in pieces[np.fromfile(built.folder / "train.piece_order.bin", "<u8")].tolist():
        rebuilt[document] += tokens[position : position + length].astype(np.uint8).tobytes()
    assert [each[:-1].decode() for each in rebuilt] == texts
    assert train["padding"] == len(tokens) - pieces["length"].sum() == (tokens == 256).sum() - len(texts)
    assert built.manifest["packing"]["cut_documents"] == (np.bincount(pieces["document"].astype(int)) > 1).sum()
    assert built.manifest["packing"]["cut_documents"] == sum(len(text) >= 256 for text in texts)

    main = pieces[pieces["position"] < train["spans"][0]["end"]]
    from_a = np.repeat([texts[n][0] == "a" for n in main["document"]], main["length"])
    assert [tenth.mean() for tenth in np.array_split(from_a, 10)] == pytest.approx([0.75] * 10, abs=0.08)


@pytest.mark.slow
def test_the_corpus_packs_with_under_one_percent_of_padding(project, gpt2, corpus):
    sources = {path.stem: {"path": str(path), "tokens": "3M"} for path in sorted(corpus.glob("*.parquet"))[:2]}
    plain = project.build(sources, tokenizer=gpt2, shuffle=True)
    built = project.build(sources, tokenizer=gpt2, shuffle=True, output="packed", packing={"best_fit": 2048})
    train, packing = built.manifest["splits"]["train"], built.manifest["packing"]
    assert train["padding"] < 0.01 * train["tokens"]
    assert packing["cut_documents"] == (np.diff(plain.offsets()) > 2048).sum() < packing["cut_by_concatenation"]
    with TokenStore(built.folder, "train") as store:
        assert all(np.array_equal(store[n], document) for n, document in enumerate(plain.documents()))
    assert train["tokens"] - train["padding"] == len(plain.tokens())
