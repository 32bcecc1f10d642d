"""Decontamination in scripts that have no spaces, and the search against an obvious one."""

import random
import re

import numpy as np
import pytest

from tokenmill.filters.decontaminate import ngrams as ngrams_module
from tokenmill.filters.decontaminate.ngrams import CLEAN, NgramIndex
from tokenmill.tokenizer.utf8 import binary_array

JAPANESE = "鶏が十二羽と羊が七頭います。足は全部で何本ですか。"
CHINESE = "小明有12个苹果，他给了小红5个，还剩下几个𠮷？"
THAI = "แมวสามตัวกับไก่สิบสองตัวมีขารวมกันทั้งหมดกี่ขา"
ENGLISH = "how many legs do twelve hens and seven sheep have"


def array(texts):
    return binary_array([text.encode() for text in texts])


def holds(items, texts, ngram=13):
    return (NgramIndex(array(items), np.zeros(len(items), int), [ngram]).find(array(texts)) != CLEAN).tolist()


@pytest.mark.parametrize("item", [JAPANESE, CHINESE, THAI])
def test_an_item_with_no_spaces_is_matched_by_characters(project, item):
    clean = ["今日の問題" + item[:7] + "です", item[::-1]]
    project.write("a.jsonl", [*clean, "今日の問題" + item, "ก" + item[:9] + "\n" + item[9:] + "ก"])
    built = project.build({"a": "a.jsonl"}, decontaminate={"path": project.write("eval.jsonl", [item, "短い質問"])})
    (record,) = built.manifest["evaluations"]
    assert (built.texts(), record["too_short"], record["dropped"]) == (clean, 1, 2)
    assert all(example["words"] in re.sub("[。，？]", "", item) for example in record["examples"])


def test_other_items_match_as_they_do_alone():
    texts = [f"問題 {ENGLISH}。", f"問題{ENGLISH}", JAPANESE]
    assert holds([ENGLISH], texts) == [True, False, False]
    assert holds([ENGLISH, JAPANESE], texts) == [True, False, True]


def test_a_small_ngram_still_counts_clauses():
    assert holds(["はい、そうです。" + JAPANESE], ["はい、そうです。", "全部で三つあります", ""], 2) == [
        True,
        False,
        False,
    ]


@pytest.mark.parametrize("seed", range(40))
def test_the_earliest_set_is_found_wherever_a_run_lies(monkeypatch, seed):
    monkeypatch.setattr(ngrams_module, "PIECE_BYTES", 500)
    chance = random.Random(seed)
    vocabulary = ["a", "an", "word1", "word2", "мир", "7"]
    ngrams = [chance.choice([2, 7, 8, 13, 20]) if seed % 4 == 0 else chance.choice([9, 13]) for _ in range(2)]
    items = [chance.choices(vocabulary, k=chance.randint(1 if seed % 2 else 13, 25)) for _ in range(6)]
    sets = np.array([0, 0, 0, 1, 1, 1])
    texts = [
        [word for _ in range(3) for word in chance.choice(items)[chance.randrange(4) :][: chance.randrange(20)]]
        for _ in range(30)
    ]

    def earliest(text):
        for item, number in zip(items, sets, strict=True):
            size = min(len(item), ngrams[number])
            runs = [f" {' '.join(item[at : at + size])} " for at in range(len(item) - size + 1)]
            if size >= min(ngrams[number], 5) and any(run in f" {' '.join(text)} " for run in runs):
                return number
        return CLEAN

    made = NgramIndex(array(map(" ".join, items)), sets, ngrams)
    found = made.find(array(chance.choice([" ", ", ", "—"]).join(text) for text in texts))
    assert [CLEAN if entry == CLEAN else made.sets[entry] for entry in found] == list(map(earliest, texts))
    assert not len(made.find(array([])))
