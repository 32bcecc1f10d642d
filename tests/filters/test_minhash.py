import random
import subprocess
import sys

import numpy as np
import pytest

from tokenmill.filters.dedup.signatures import SIGNATURE, signatures_of
from tokenmill.tokenizer.utf8 import binary_array

pytest.importorskip("numba")
HAN = [chr(point) for point in range(0x4E00, 0x5600)]
THAI = [chr(point) for point in range(0x0E01, 0x0E2F)]
WORDS = [f"w{number}" for number in range(5000)]


def signed(*texts):
    return signatures_of(binary_array([text.encode() for text in texts]))


def agreement(one, other):
    slots = signed(one, other)["slots"]
    return (slots[0] == slots[1]).mean()


def jaccard(one, other):
    one, other = ({tuple(words[at : at + 5]) for at in range(len(words) - 4)} for words in (one, other))
    return len(one & other) / len(one | other)


@pytest.mark.parametrize(
    ("alphabet", "gap", "length"), [(WORDS, " ", 300), (WORDS, "\n", 20), (HAN, "", 300), (THAI, "", 300)]
)
def test_slots_agree_as_often_as_independent_draws_would(alphabet, gap, length):
    chance, scores = random.Random(0), []
    for _ in range(300):
        one = chance.choices(alphabet, k=length)
        other = [
            *one[: (same := chance.randrange(length // 2, length - 1))],
            *chance.choices(alphabet, k=length - same),
        ]
        true = jaccard(one, other)
        scores.append((agreement(gap.join(one), gap.join(other)) - true) / (true * (1 - true) / 128) ** 0.5)
    assert abs(np.mean(scores)) < 0.2 and 0.85 < np.std(scores) < 1.15


def test_case_spacing_and_punctuation_do_not_count_but_numbers_and_order_do():
    text = "Été in Köln: don't count ΣΟΦΟΣ, or the 12 others"
    assert agreement(text, "  éTÉ\u00a0in köln — don’t co\u00adunt σοφος or\r\nthe １２ OTHERS! 🎉") == 1
    assert agreement(text, text.replace("12", "13")) < 0.8
    assert agreement(text, " ".join(reversed(text.split()))) < 0.05


def test_a_text_of_under_five_words_matches_only_its_own_spelling():
    texts = ["", "!", "?", "...", "🎉", "😀", "a", "a b", "ab", "b a", "1 + 1", "1 - 1", "C++", "C#", "猫", "\0"]
    slots = signed(*texts)["slots"]
    assert ((slots[:, None] == slots).sum(2) > 2).tolist() == np.eye(len(texts), dtype=bool).tolist()
    assert agreement("Thank you!", " thank\n\nYOU! ") == 1


@pytest.mark.parametrize("letters", ["ACGT", "0123456789abcdef", "абвгдежз"])
def test_a_long_run_is_cut_by_its_content(letters):
    one, other = ("".join(random.Random(seed).choices(letters, k=20_000)) for seed in (1, 2))
    assert agreement(one, letters[0] + one[:9000] + one[9003:]) > 0.95
    assert agreement(one, other) < 0.1


def test_a_signature_depends_on_its_text_alone():
    texts = ["x" * 100, "", "one two three four", "five six seven eight nine ten", "é" * 70, "猫が好きです", "y" * 100]
    array = binary_array([text.encode() for text in texts])
    together = signatures_of(array)
    assert together.dtype == SIGNATURE and len(signatures_of(array[:0])) == 0
    assert [signatures_of(array[at : at + 1]).tobytes() for at in range(len(texts))] == [s.tobytes() for s in together]


def test_the_type_of_a_signature_loads_no_compiler():
    script = "import sys, tokenmill.filters.dedup.signatures; sys.exit('numba' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
