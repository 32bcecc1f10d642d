"""Fill-in-the-middle. Pieces are decoded and encoded by the `tokenizers` library."""

import json
import random
from pathlib import Path

import pytest

import tokenmill
from tests.support.project import library_decoder, library_encoder, sentences
from tokenmill.audit.verify import verify

EOS, PREFIX, SUFFIX, MIDDLE = range(50256, 50260)


@pytest.fixture
def with_markers(project, gpt2):
    def write(*spellings, special=True):
        definition = json.loads(Path(gpt2).read_text())
        like = definition["added_tokens"][0] | {"special": special, "normalized": False}
        definition["added_tokens"] += [
            like | {"id": id_, "content": each} for id_, each in enumerate(spellings, PREFIX)
        ]
        return project.write("fim.json", json.dumps(definition))

    return write


def pieces(document):
    """Return the prefix, the middle and the suffix."""
    ids = document.tolist()
    assert ids[-1] == EOS and [each for each in ids if each > EOS] == [PREFIX, SUFFIX, MIDDLE] and ids[0] == PREFIX
    suffix, middle = ids.index(SUFFIX), ids.index(MIDDLE)
    return ids[1:suffix], ids[middle + 1 : -1], ids[suffix + 1 : middle]


@pytest.mark.parametrize("special", [True, False])
def test_the_pieces_give_the_text_back_and_no_text_spells_a_marker(project, gpt2, with_markers, special):
    tokenizer, chance = (
        with_markers("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", special=special),
        random.Random(3),
    )
    signs = ["a", " ", "\n    ", "def", "é", "中", "😀", "<|fim_suffix|>", "0"]
    texts = [*{"".join(chance.choices(signs, k=chance.randint(0, 30))) + "x": 0 for _ in range(1000)}, "é", "😀"]
    source = {"path": project.write("a.jsonl", texts), "fim": "50%", "special_tokens": "text"}
    built = project.build({"a": source}, tokenizer=tokenizer)
    decode, encode, shares = library_decoder(gpt2), library_encoder(gpt2), []
    for text, document in zip(texts, built.documents(), strict=True):
        if document[0] != PREFIX:
            assert document.tolist() == [*encode([text])[0], EOS]
            continue
        parts = list(map(decode, pieces(document)))
        assert ("".join(parts), encode(parts)) == (text, list(pieces(document)))
        shares.append([len(part) / len(text) for part in parts])
    assert len(shares) == pytest.approx(len(texts) / 2, rel=0.1)
    assert [sum(each) / len(shares) for each in zip(*shares, strict=True)] == pytest.approx([1 / 3] * 3, abs=0.05)
    assert not verify(str(built.folder)).warnings


@pytest.mark.slow
def test_markers_are_found_in_other_spellings_or_named(project, with_markers):
    project.write("a.jsonl", ["some code"])
    for spellings, fim in (
        (("<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>"), "100%"),
        (("<fim-prefix>", "<fim-suffix>", "<fim-middle>"), "100%"),
        (("<a>", "<b>", "<c>"), {"rate": "100%", "prefix": "<a>", "suffix": "<b>", "middle": "<c>"}),
    ):
        tokenizer = {"path": with_markers(*spellings), "eos": EOS}
        assert pieces(project.build({"a": {"path": "a.jsonl", "fim": fim}}, tokenizer=tokenizer).documents()[0])


def test_a_tokenizer_that_cannot_do_it_stops_the_plan(project, gpt2):
    source = {"path": project.write("a.jsonl", ["a"]), "fim": "50%"}
    assert "train-tokenizer makes with --special" in project.error(project.build, {"a": source}, tokenizer=gpt2)
    named = {"rate": "50%", "prefix": "<extra_id_0>", "suffix": "<extra_id_1>", "middle": "<extra_id_2>"}
    said = project.error(project.build, {"a": source | {"fim": named}}, tokenizer="google-t5/t5-small")
    assert "would not join up again" in said
    assert "Write it like 50%" in project.error(project.build, {"a": source | {"fim": 0.5}})


def test_a_document_keeps_its_split_and_is_found_across_its_cuts(project, with_markers):
    tokenizer, texts = with_markers("<fim_prefix>", "<fim_suffix>", "<fim_middle>"), sentences(60, words=(8, 12))
    plain = project.build({"a": project.write("a.jsonl", texts)}, tokenizer=tokenizer, validation="20%")
    keys = {"tokenizer": tokenizer, "validation": None, "splits_from": "out", "output": "b"}
    cut = project.build({"a": {"path": "a.jsonl", "fim": "100%"}}, **keys)
    assert cut.origins() == plain.origins()
    for row in (0, 1, 2):
        assert [each.row for each in tokenmill.find(cut.folder, texts[row][1:-1])] == [row]
