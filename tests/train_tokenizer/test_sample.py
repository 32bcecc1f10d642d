"""What the trainer is given."""

import gzip
import io
from collections import Counter

import pytest

from tests.support.hub import parquet
from tests.support.project import jsonl, sentences
from tokenmill.plan.plan import Options
from tokenmill.sources import rows
from tokenmill.train_tokenizer import sample
from tokenmill.train_tokenizer.train import text_plan
from tokenmill.train_tokenizer.trainer import SEPARATOR

A, B = sentences(2000, 1, prefix="A"), sentences(2000, 2, prefix="B")


def drawn(project, sources, most=10**8, specials=("<|endoftext|>",), **keys):
    """The pieces that are trained on, and the account of them."""
    plan, file = text_plan(project.recipe(sources, **{"tokenizer": "absent/"} | keys), Options()), io.BytesIO()
    result = sample.draw_sample(plan, most, specials, file, lambda *news: None)
    return [piece.decode() for piece in file.getvalue().split(SEPARATOR) if piece], result


def everything(project, sources, **keys):
    trained, result = drawn(project, sources, **keys)
    return sorted(trained + [text for each in result.sources.values() for text in each.unseen])


def share_of_a(texts):
    return sum(len(text) for text in texts if text[0] == "A") / sum(map(len, texts))


@pytest.fixture
def both(project):
    return {"a": project.write("a.jsonl", A), "b": project.write("b.jsonl", B)}


def test_small_sources_are_taken_whole_but_for_the_unseen_text(project, both):
    trained, result = drawn(project, both)
    unseen = [text for each in result.sources.values() for text in each.unseen]
    assert sorted(trained + unseen) == sorted(A + B) and len(unseen) == pytest.approx(80, abs=20)
    assert result.trained_bytes == sum(map(len, trained)) and not result.limited_by and not result.is_full


@pytest.mark.parametrize(("most", "limited_by"), [(100_000, None), (10**8, "a")])
def test_the_mix_is_that_of_all_the_stages(project, both, most, limited_by):
    stages = [{"tokens": "10k", "mix": {"a": "100% -> 20%", "b": "0% -> 80%"}}, {"mix": {"a": "10k"}}]
    trained, result = drawn(project, both | {"unused": "a.jsonl"}, most, stages=stages)
    assert share_of_a(trained) == pytest.approx(0.8, abs=0.005) and len(set(trained)) == len(trained)
    assert sum(map(len, trained)) == pytest.approx(min(most, 0.98 * sum(map(len, A)) / 0.8), rel=0.01)
    assert result.limited_by == limited_by and list(result.sources) == ["a", "b"]


def test_a_source_is_repeated_as_the_build_repeats_it(project, both):
    budget = sum(map(len, A[:100]))  # about four passes
    few = {"path": project.write("few.jsonl", A[:100]), "max_epochs": 50, "tokens": budget}
    trained, _ = drawn(project, {"a": few, "b": {"path": "b.jsonl", "tokens": budget}})
    assert share_of_a(trained) == pytest.approx(0.5, abs=0.01)
    assert {times for text, times in Counter(trained).items() if text[0] == "A"} <= {4, 5}


def test_the_seed_alone_decides_and_the_whole_file_is_drawn_from(project, monkeypatch):
    source = {"d": project.write("d.parquet", parquet({"text": A + B}, row_group_size=300))}
    first, _ = drawn(project, source, 50_000, dedup="exact")
    assert share_of_a(first) == pytest.approx(0.5, abs=0.1)
    assert len(set(first) & set(drawn(project, source, 50_000, seed=1)[0])) < len(first) / 4
    monkeypatch.setattr(rows, "BATCH_ROWS", 7)
    source = {"d": project.write("moved/d.parquet", parquet({"text": A + B}, row_group_size=77))}
    assert drawn(project, source, 50_000, dedup="exact")[0] == first


def test_a_large_corpus_is_not_read_through_and_keeps_its_proportions(project, monkeypatch):
    monkeypatch.setattr(sample, "LEAST_READ", 0)
    monkeypatch.setattr(sample, "RANGE_BYTES", {"jsonl": 20_000})
    for number in range(60):
        project.write(f"a/{number}.jsonl", sentences(100, number, prefix=f"A{number}-"))
    project.write("b.jsonl", B)
    trained, result = drawn(project, {"a": "a", "b": "b.jsonl"}, 40_000)
    assert len({text.partition("-")[0] for text in trained if text[0] == "A"}) == sample.SPREAD
    assert max(int(text.split()[0][1:]) for text in trained if text[0] == "B") < 300
    assert share_of_a(trained) == pytest.approx(0.75, abs=0.03) and result.is_full


def test_a_source_that_outweighs_its_listing_is_read_further(project, monkeypatch):
    monkeypatch.setattr(sample, "LEAST_READ", 0)
    for number in range(100):
        project.write(f"a/{number}.jsonl", A[20 * number : 20 * number + 20])
    project.write("b.jsonl", [{"text": text, "padding": "x" * 9000} for text in B[:200]])
    trained, result = drawn(project, {"a": "a", "b": "b.jsonl"}, 100_000)
    assert result.is_full and share_of_a(trained) == pytest.approx(10 / 11, abs=0.02)


def test_one_long_document_is_sampled_and_measured(project):
    project.write("book.txt.gz", gzip.compress("\n".join(A + B).encode()))
    trained, result = drawn(project, {"book": "book.txt.gz"}, 100_000)
    assert sum(map(len, trained)) == pytest.approx(100_000, abs=5000) and result.sources["book"].unseen
    assert "\nA" in "".join(trained) and "\nB" in "".join(trained)


def test_a_copy_of_what_was_trained_on_is_not_unseen(project):
    trained, result = drawn(project, {"a": project.write("a.jsonl", A[:1000] + A[:500] * 3)})
    assert (unseen := result.sources["a"].unseen) and not set(unseen) & set(trained)


def test_the_text_is_what_the_build_trains_on(project):
    project.write("fix.py", "def fix(text):\n    return None if text.startswith('A1') else text.upper()\n")
    data = [{"text": f"{text} jo@example.org", "n": n % 5} for n, text in enumerate(A[:600] + A[:50])]
    web = {"path": project.write("a.jsonl", data), "where": "n > 0", "map": "fix.py:fix", "redact": "email"}
    web["validation_split"] = project.write("held.jsonl", [{"text": text, "n": 1} for text in B[100:110]])
    sources = {"web": web, "b": project.write("b.jsonl", B[:100] + B[:9])}
    keys = {"dedup": "exact", "validation": "10%", "test": "5%", "decontaminate": {"path": "quiz.jsonl", "ngram": 5}}
    project.write("quiz.jsonl", B[20:60])
    expected = sorted(project.build(sources, **keys).texts())
    assert 300 < len(expected) < 450 and everything(project, sources, **keys) == expected


def test_language_quality_and_near_copies(project):
    good = "The river runs through the old town, and the people who live there have built their houses of stone. "
    good += "Each spring the water rises with the melting snow, so that children come down to watch it pass. "
    good += "Nobody remembers when the first bridge was made, although several stories are told about its builder."
    german = "Der Fluss fließt durch die alte Stadt, und die Menschen dort haben ihre Häuser aus Stein gebaut. " * 4
    project.write("a.jsonl", [good, german, "This is a text in English that is far too short.", good + " Indeed."])
    source = {"path": "a.jsonl", "language": "en", "quality": "gopher", "min_length": 9999}
    assert everything(project, {"a": source}, dedup="near") == [good]


def test_conversations_give_what_they_say_and_need_no_template(project):
    messages = [{"from": "human", "value": "hi<|user|>there"}, {"from": "gpt", "value": "Hello."}]
    chat = {"path": project.write("chat.jsonl", [{"m": messages}]), "messages": "m"}
    qa = {"path": project.write("qa.csv", "q,a\nWhy?,Because.\n"), "prompt": "q", "completion": "a"}
    keys = {"specials": ["<|user|>"], "after": {"build": "absent", "state": "absent"}, "validation": None}
    assert everything(project, {"chat": chat, "qa": qa}, **keys) == ["Why?\n\nBecause.", "hi", "there\n\nHello."]


def test_faults_name_their_source(project):
    project.write("a.jsonl", jsonl(A[:3]) + b"oops\n")
    assert 'source "a": a.jsonl, line 4' in project.error(drawn, project, {"a": "a.jsonl"})
    assert everything(project, {"a": {"path": "a.jsonl", "on_bad_row": "skip"}}) == A[:3]
    nothing = {"path": "a.jsonl", "on_bad_row": "skip", "where": "text contains ?"}
    assert 'source "a" has no text left' in project.error(drawn, project, {"a": nothing})
