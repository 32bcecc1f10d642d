"""`dedup: near` through whole builds."""

import random

import pytest

from tests.support.project import sentences

pytest.importorskip("numba")


def pages(count, seed=0):
    return sentences(count, seed, words=(80, 100))


def mirrored(texts, mark="mirrored"):
    """About 0.98 alike."""
    return [f"{text} {mark}" for text in texts]


def places(example):
    return [(each["source"], each["row"]) for each in (example, example["match"])]


def test_the_first_chosen_keeps_its_place_within_and_across_sources(project):
    own, other = pages(40), pages(10, seed=1)
    a, b = own + mirrored(own[5:8]), own[30:32] + mirrored(own[20:24]) + other
    sources = {"a": project.write("a.jsonl", a), "b": project.write("b.jsonl", b)}
    built = project.build(sources, dedup="near")
    assert sorted(built.texts()) == sorted(own + other)
    first, second = built.sources["a"], built.sources["b"]
    assert (first["dropped"], second["dropped"]) == ({"near_duplicate": 3}, {"duplicate": 2, "near_duplicate": 4})
    assert places(first["examples"]["near_duplicate"][1]) == [("a", 41), ("a", 6)]
    assert places(second["examples"]["near_duplicate"][3]) == [("b", 5), ("a", 23)]
    assert places(second["examples"]["duplicate"][0]) == [("b", 0), ("a", 30)]
    staged = project.build(sources, dedup="near", stages=[{"mix": {"b": "all"}}, {"mix": {"a": "all"}}])
    assert staged.texts() == b + own[:20] + own[24:30] + own[32:] and staged.tokenized == 0


def test_only_a_chosen_document_claims_its_likeness(project):
    later, page = sorted(pages(2), key=len)
    rows = [f"{page} and this makes it too long to keep", page, later]
    a = {"path": project.write("a.jsonl", rows), "max_length": len(page), "tokens": 1}
    built = project.build({"a": a, "b": project.write("b.jsonl", mirrored([page, later]))}, dedup="near")
    assert sorted(built.texts()) == sorted([page, *mirrored([later])])


def test_the_similarity_moves_with_nothing_tokenized(project):
    words = [f"w{number}" for number in range(404)]
    texts = [
        " ".join(words[:kept] + [f"{kept}-{at}".replace("-", "x") for at in range(kept, 404)])
        for kept in (404, 379, 324)
    ]
    source = {"a": project.write("a.jsonl", texts)}  # the later two are 0.88 and 0.67 like the first
    project.build(source)
    for dedup, expected in (({"near": 0.98}, texts), ("near", texts[::2]), ({"near": "50%"}, texts[:1])):
        built = project.build(source, dedup=dedup)
        assert (built.texts(), built.tokenized) == (expected, 0)


@pytest.mark.parametrize("held", ["30%", "5k"])
def test_no_page_has_a_near_copy_in_another_split(project, small_units, held):
    own = pages(120)
    sources = {
        "a": project.write("a.jsonl", own + mirrored(own, "again")),
        "b": project.write("b.jsonl", mirrored(own)),
    }
    built = project.build(sources, dedup="near", validation=held, test=held, shuffle=True)
    numbers = [[int(text.split()[0]) for text in built.texts(split)] for split in ("train", "val", "test")]
    assert all(numbers) and sorted(sum(numbers, [])) == list(range(120))


def test_a_near_copy_of_an_own_validation_split_stays_out_even_where_val_has_no_room(project):
    own = pages(30)
    source = {
        "path": project.write("a.jsonl", mirrored(own)),
        "validation_split": project.write("dev.jsonl", own[:10]),
    }
    built = project.build({"a": source}, dedup="near", validation=1)
    assert (built.texts(), built.texts("val")) == (mirrored(own[10:]), own[:1])


def test_later_epochs_are_not_duplicates_of_the_first(project):
    own = pages(10)
    source = {"path": project.write("a.jsonl", own + mirrored(own)), "max_epochs": 2}
    built = project.build({"a": source | {"tokens": 2 * sum(len(text) + 1 for text in own)}}, dedup="near")
    assert built.texts() == own * 2


def test_short_texts_and_text_with_no_spaces(project):
    chance = random.Random(0)
    chinese = ["".join(chr(chance.randrange(0x4E00, 0x5000)) for _ in range(200)) for _ in range(3)]
    kept = [*chinese, "Yes.", "No.", "?", "!", "1 + 1", "1 - 1", "see you at noon", "see you at one"]
    copies = [f"转载：{chinese[0]}", chinese[1][:100] + chinese[1][101:], "YES.", "See  you at noon"]
    assert project.build({"a": project.write("a.jsonl", kept + copies)}, dedup="near").texts() == kept


def test_thousands_of_copies_of_one_page_leave_one_and_the_budget_is_still_met(project):
    page, *others = pages(4)
    rows = [f"{page} {number % 9000}" for number in range(20_000)] + others
    source = {"path": project.write("a.jsonl", rows), "tokens": len(rows[0]) + 2}
    built = project.build({"a": source}, dedup="near")
    assert built.texts() == [rows[0], others[0]]
    assert built.sources["a"]["dropped"] == {"duplicate": 11_000, "near_duplicate": 8_999, "unused": 2}
    matched = [each["match"]["row"] for examples in built.sources["a"]["examples"].values() for each in examples]
    assert set(matched) == {0}
