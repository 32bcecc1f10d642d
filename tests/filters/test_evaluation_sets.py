"""What counts as an item of an evaluation set."""

import pytest

from tests.support.project import sentences

QUESTION = "How many legs do twelve hens and seven sheep have"
CLEAN = "A page about something else."


def kept(project, items, pages, **keys):
    evaluation = {"path": project.write("eval.jsonl", items), **keys}
    return project.build({"a": project.write("a.jsonl", pages)}, decontaminate=evaluation).texts()


@pytest.mark.parametrize("answer", ["fifty two", 52, ["52", "fifty two"]])
def test_each_column_is_an_item_too(project, answer):
    pages = [f"Question: {QUESTION}? Answer: 52", CLEAN, "fifty two"]
    assert kept(project, [{"question": QUESTION, "answer": answer}], pages, text=["question", "answer"]) == pages[1:]


def test_each_text_of_a_list_is_an_item(project):
    pages = ["First: which river flows through Vienna?", f"Then: {QUESTION}", "which river flows through Rome"]
    assert kept(project, [{"turns": ["Which river flows through Vienna?", QUESTION]}], pages, text="turns") == pages[2:]


@pytest.mark.parametrize(
    "row", [lambda shared, own: {"a": f"{shared} {own}", "b": ""}, lambda shared, own: {"a": own, "b": shared}]
)
def test_an_instruction_that_many_items_share_does_not_count(project, row):
    shared, *own = sentences(9, words=(20, 20))
    pages = [f"Today: {shared}. Bye.", f"See {own[3]}"]
    assert kept(project, [row(shared, each) for each in own], pages, text=["a", "b"]) == pages[:1]


def test_an_item_that_is_repeated_still_counts(project):
    assert kept(project, [QUESTION] * 20, [QUESTION, CLEAN]) == [CLEAN]
