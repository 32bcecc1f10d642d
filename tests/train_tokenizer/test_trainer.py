"""The merges, against the textbook's algorithm, and the pieces that they are learnt from."""

import random
import re
import tempfile
from collections import Counter
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.project import sentences
from tokenmill import TokenmillError
from tokenmill.train_tokenizer import sample as sample_module
from tokenmill.train_tokenizer import trainer
from tokenmill.train_tokenizer.trainer import SEPARATOR, by_gigatoken, by_rustbpe, learn_merges, suits_gigatoken

ASCII_WORDS = re.compile(r"'s|'t|'re|'ve|'m|'ll|'d| ?[a-z]+| ?\d+| ?[^\sa-z\d]+|\s+(?!\S)|\s+")


def textbook_merges(texts, count):
    words, merges = [list(word.encode()) for text in texts for word in ASCII_WORDS.findall(text)], []
    while len(merges) < count and (pairs := Counter(pair for word in words for pair in pairwise(word))):
        merges.append(best := min(pairs, key=lambda pair: (-pairs[pair], pair)))
        for word in words:
            for at in range(len(word)):
                if tuple(word[at : at + 2]) == best:
                    word[at : at + 2] = [255 + len(merges)]
    return merges


def joined(texts):
    return b"".join(text.encode() + SEPARATOR for text in texts)


@given(st.lists(st.text("aaabs  \n1'.", max_size=60), max_size=8), st.integers(0, 80))
def test_the_merges_are_the_textbooks(texts, count):
    assert by_rustbpe(joined(texts), count) == textbook_merges(texts, count)


def test_both_trainers_give_the_same_merges(monkeypatch):
    pytest.importorskip("gigatoken")
    monkeypatch.setattr(trainer, "BLOCK_BYTES", 100_000)
    chance, odd = random.Random(0), ["é", "中文", "😀", "  ", "\n\n", "\t", "'s", "'T", "42", "²", "\xa0", "aaaa", "\0"]
    sample = joined(text + "".join(chance.choices(odd, k=8)) for text in sentences(2000))
    assert suits_gigatoken(sample, 500) and not suits_gigatoken(sample, 2000)
    assert by_gigatoken(sample, 500) == by_rustbpe(sample, 500)


def test_without_gigatoken_rustbpe_trains(monkeypatch):
    monkeypatch.setattr(trainer, "find_spec", lambda name: None)
    assert not suits_gigatoken(joined(sentences(2000)), 10)
    with pytest.raises(TokenmillError, match="pip install rustbpe"):
        trainer.check_installed()


def test_a_trainer_that_fails_gives_an_error():
    with tempfile.TemporaryFile() as file, pytest.raises(TokenmillError, match="the trainer failed: UnicodeDecode"):
        file.write(b"\xc3")
        learn_merges(file, 5)


def cut(texts):
    data = "".join(texts).encode()
    offsets = np.cumsum([0, *(len(text.encode()) for text in texts)])
    edges = sample_module.piece_edges(np.frombuffer(data, np.uint8), offsets).tolist()
    return [data[start:end].decode() for start, end in pairwise(edges)]


@given(st.lists(st.text("ab  \né中😀", min_size=1, max_size=90), max_size=5))
def test_pieces_are_short_whole_characters_and_depend_on_their_document_alone(texts):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sample_module, "PIECE_BYTES", 20)
        patch.setattr(sample_module, "WORD_BYTES", 8)
        found = cut(texts)
        assert found == [piece for text in texts for piece in cut([text])]
    assert "".join(found) == "".join(texts) and all(0 < len(piece.encode()) <= 20 + 8 + 3 for piece in found)


def test_cutting_ordinary_text_changes_no_word():
    text = "".join(each + " \n\n  "[: n % 6] + "." for n, each in enumerate(sentences(500)))
    assert len(found := cut([text])) > 10
    assert [word for piece in found for word in ASCII_WORDS.findall(piece)] == ASCII_WORDS.findall(text)
