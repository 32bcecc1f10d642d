"""`find`, against a search of the texts themselves and against the batches that a loader really serves."""

import json
import random
from pathlib import Path

import numpy as np
import pytest

import tokenmill
from tests.support.project import sentences
from tokenmill.audit.tracing import find
from tokenmill.loader import Loader, TokenStore

RELEASED = Path(__file__).parents[1] / "released"
SECRET = "SECRET-#-PHRASE"


@pytest.mark.parametrize("keys", [{}, {"packing": {"best_fit": 16}, "shard_tokens": 999}])
@pytest.mark.slow
def test_exactly_the_documents_that_hold_the_text_are_found(project, gpt2, monkeypatch, keys):
    monkeypatch.setattr(find, "SCANNED_TOKENS", 700)
    monkeypatch.setattr(find, "SCANNED_ROWS", 40)
    chance, words = (
        random.Random(1),
        ["the", " the", "re", " and", "a", "a", "é", "中", "😀", "\n", " ", "Then", "<|endoftext|>"],
    )
    texts = [f"{n}" + "".join(chance.choices(words, k=chance.randint(1, 60))) for n in range(300)]
    source = {"path": project.write("a.jsonl", texts), "special_tokens": "text"}
    built = project.build({"a": source}, tokenizer=gpt2, shuffle=True, validation="10%", **keys)
    cuts = [(chance.choice(texts), chance.randrange(3), size) for size in (1, 2, 5, 9, 30, 500)]
    for text in [*(text[start : start + size] for text, start, size in cuts), "<|endoftext|>", "aaa", "absent"]:
        found = tokenmill.find(built.folder, text, limit=0)
        assert sorted(each.row for each in found) == [row for row, whole in enumerate(texts) if text in whole]
        assert all(built.origins(each.split)[each.document]["row"] == each.row for each in found[-3:])
    assert len(tokenmill.find(built.folder, "the")) == 20


def test_a_text_is_sought_as_the_tokenizer_normalises_it(project):
    texts = ["The ﬁrst  Street was long.", "Another road."]
    for tokenizer, text in (("google-t5/t5-small", "irst Stre"), ("google-bert/bert-base-uncased", "STREET was lo")):
        built = project.build({"a": project.write("a.jsonl", texts)}, tokenizer=tokenizer)
        assert [each.row for each in tokenmill.find(built.folder, text)] == [0]


@pytest.mark.parametrize("keys", [{}, {"packing": {"best_fit": 64}}])
def test_the_steps_are_those_that_read_the_passage_and_a_state_says_whether_they_have_come(project, keys):
    texts = sentences(60, words=(100, 120))
    texts[7], texts[50] = (text[:300] + SECRET + text[300:] for text in (texts[7], texts[50]))
    built = project.build({"a": project.write("a.jsonl", texts)}, **keys)
    options = {"batch_size": 2, "seq_len": 64, "order": "shuffled", "seed": 3}
    with Loader(built.folder, **options) as loader:
        states, steps = [loader.state_dict()], set()
        for step, (x, y) in enumerate(loader):
            steps |= {step} if np.isin([x, y], list(SECRET.encode())).any() else set()
            states.append(loader.state_dict())
    found = tokenmill.find(built.folder, SECRET, **options)
    assert {step for each in found for step in each.steps} == steps and len(steps) <= 4
    first = min(steps)
    assert [each.read for each in tokenmill.find(built.folder, SECRET, state=states[first])] == [False, False]
    later = tokenmill.find(built.folder, SECRET, state=states[first + 1], batch_size=2)
    assert [each.read for each in later] == [first in each.steps for each in found]
    assert [each.steps for each in later] == [each.steps for each in found]

    with Loader(built.folder, skip_steps=sorted(steps), **options) as loader:
        assert len(list(loader)) == len(states) - 1 - len(steps)
        skipped = tokenmill.find(built.folder, SECRET, state=loader.state_dict(), batch_size=2)
    assert [(each.read, each.steps) for each in skipped] == [(False, [])] * 2


def test_the_command(project):
    built = project.build({"a": project.write("a.jsonl", ["no", f"a {SECRET} \x1b[31m", "no more"])})
    (match,) = json.loads(project.command("find", "out", SECRET, "--json").stdout)["matches"]
    expected = {"split": "train", "document": 1, "source": "a", "file": "a.jsonl", "row": 1, "steps": None}
    assert expected.items() <= match.items()
    said = project.command(
        "find", "recipe.yaml", SECRET, "--batch-size", "1", "--seq-len", "4", "--order", "sequential"
    ).stdout
    assert "a: a.jsonl, row 1" in said and "steps 1-4" in said and "\x1b" not in said
    assert "the text is empty" in project.error(tokenmill.find, built.folder, "")


@pytest.mark.parametrize("name", ["build", "first/plain", "second/chat", "second/after"])
def test_builds_of_the_releases(name):
    with TokenStore(RELEASED / name, "train") as store:
        text = store.decode(store[1][1:-1])[-12:]
    assert ("train", 1) in [(each.split, each.document) for each in tokenmill.find(RELEASED / name, text, limit=0)]
