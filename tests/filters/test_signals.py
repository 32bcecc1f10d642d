"""The kernels against the rules as they would be written in plain Python."""

import hashlib
import importlib.util
import random
import re
import subprocess
import sys
from collections import Counter

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tokenmill.filters.quality.thresholds import SIGNALS, edges, fails, values
from tokenmill.recipe.quality import RULE_SETS, STOP_WORDS, parse_quality, thresholds

pytest.importorskip("numba")

from tokenmill.filters.quality import counts, signals, words

EVERY = thresholds(parse_quality(RULE_SETS))
PAGE = """The river leaves the hills at the old mill, and from there it runs slowly to the sea.
Barges used to carry grain along it, but few of them have been seen since the railway came.
Walkers who follow the towpath will pass three locks, a ruined chapel and an inn with a garden.
In spring the meadows flood, so that the path may be closed for a week or two at a time."""


def measure(*texts):
    return signals.signals_of(pa.array([text.encode() for text in texts], pa.large_binary()))


def pieces(text):
    data, size = np.frombuffer(text.encode(), np.uint8), len(text) + 1
    points, kinds = np.empty(size, np.uint32), np.empty(size, np.uint16)
    counts.decode(data, np.array([0, len(data)]), counts.character_kinds(), points, kinds, np.empty(2, int))
    words.cut_words(points, kinds, np.empty(size, np.uint32))
    return "".join(" " * bool(kind & words.CUT) + each for each, kind in zip(text, kinds, strict=False)).split()


def plainly(text):
    def per(part, whole):
        return part / max(whole, 1)

    def again(items):
        return [item for item, count in Counter(items).items() for _ in range(count - 1)]

    def runs(n):
        return [tuple(marks[at : at + n]) for at in range(len(marks) - n + 1)]

    def top(n):
        return next((len(" ".join(run)) * count for run, count in Counter(runs(n)).most_common(1)), 0)

    def repeated(n):
        seen, free, chars = set(), 0, 0
        for at, run in enumerate(runs(n)):
            if at >= free and run in seen:
                free, chars = at + n, chars + len("".join(run))
            elif at >= free:
                seen.add(run)
        return chars

    marks, lines = pieces(text), text.splitlines()
    solid = [mark for mark in marks if any(map(str.isalnum, mark))]
    written = [line for line in lines if line.strip()]
    blocks = {"line": re.split("\n+", text), "paragraph": re.split("\n\n+", text.strip())}
    return {
        "words": len(solid),
        "word_length": per(len("".join(solid)), len(solid)),
        "hashes": per(text.count("#"), len(marks)),
        "ellipses": per(len(re.findall(r"\.\.\.|…", text)), len(marks)),
        "bullet_lines": per(sum(line.strip()[0] in "-•" for line in written), len(lines)),
        "ellipsis_lines": per(sum(line.strip().endswith(("...", "…")) for line in written), len(lines)),
        "alphabetic_words": per(sum(any(map(str.isalpha, mark)) for mark in marks), len(marks)),
        "stop_words": len({*marks} & {*STOP_WORDS}),
        **{f"duplicate_{name}s": per(len(again(own)), len(own)) for name, own in blocks.items()},
        **{f"duplicate_{name}_chars": per(len("".join(again(own))), len(text)) for name, own in blocks.items()},
        **{f"top_{n}gram": per(top(n), len(text)) for n in (2, 3, 4)},
        **{f"duplicate_{n}grams": per(repeated(n), len(text)) for n in range(5, 11)},
        "punctuated_lines": per(sum(line[-1] in ".!?。" for line in written), len(written)),
        "short_lines": per(sum(len(line) <= 30 for line in written), len(written)),
        "repeated_line_chars": per(len("".join(again(written))), len(text) - text.count("\n")),
        "line_breaks": per(text.count("\n"), len(marks)),
    }


def scribbles(count, seed):
    """Texts made of a few phrases, so that lines, paragraphs and runs of every length repeat."""
    chance = random.Random(seed)
    bits = "the|of|with|mill|größer|水|𐐀b|42|x-y|it's|-|•|#|...|…|.|!|。|(a)|,|\n|\n|\n\n|\t|"
    for _ in range(count):
        phrases = [
            " ".join(chance.choices(bits.split("|"), k=chance.randint(1, 12))) for _ in range(chance.randint(1, 6))
        ]
        yield chance.choice(["", " ", "\n", "\n\n"]).join(chance.choices(phrases, k=chance.randint(0, 12)))


def test_every_signal_is_as_defined():
    texts = [PAGE, "", " ", "\n", "\n\n", "a", "\na\n", "....", *scribbles(400, 1)]
    found = measure(*texts)
    for text, own in zip(texts, found, strict=True):
        assert dict(zip(SIGNALS.names, own.item(), strict=True)) == pytest.approx(plainly(text), rel=1e-6), text
    assert all(found[name].any() for name in SIGNALS.names)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('"Well," he said (twice).', '" Well , " he said ( twice ) .'),
        ("don't we'll Ann’s o'clock", "do n't we 'll Ann ’s o'clock"),
        (
            "well-known and/or yes--no 1990-1995 wait...what",
            "well - known and / or yes -- no 1990 - 1995 wait ... what",
        ),
        ("Mr. J. Smith, e.g. the U.S. and NATO.", "Mr. J. Smith , e.g. the U.S. and NATO ."),
        ("$3.50 1,000 12% 10:30 C++ #tag", "$ 3.50 1,000 12 % 10:30 C++ # tag"),
        ("(https://a.example/b-c/d), my-site.example/e-f.", "( https://a.example/b-c/d ) , my-site.example/e-f ."),
        ("end.Next good🙂day", "end . Next good 🙂 day"),
    ],
)
def test_words_are_cut_as_english_tokenizers_cut_them(text, expected):
    assert pieces(text) == expected.split()


@pytest.mark.slow
@settings(max_examples=150)
@given(st.lists(st.text(max_size=30) | st.text(".'nt/-+1aB…\r\n ", max_size=12), max_size=8))
def test_a_text_is_measured_alike_in_any_company(texts):
    together = pa.array([b"the one before", *(text.encode() for text in texts)], pa.large_binary())[1:]
    assert signals.signals_of(together).tobytes() == b"".join(measure(text).tobytes() for text in texts)


def test_batches_and_long_texts_keep_their_places(monkeypatch):
    texts = list(scribbles(300, 2))
    monkeypatch.setattr(signals, "STRETCH", 200)
    alone = np.concatenate([measure(text) for text in texts])
    monkeypatch.setattr(signals, "_BATCH", 700)
    assert measure(*texts).tobytes() == alone.tobytes()


def test_signals_are_the_same_on_every_machine():
    """Cached columns hold them: when this changes, raise BYTES_VERSION."""
    digest = hashlib.sha256(counts.character_kinds()[:0x110000].tobytes() + measure(*scribbles(50, 3)).tobytes())
    assert digest.hexdigest()[:16] == "3de5dafba91b8cb1"


@pytest.mark.parametrize("ending", ["\r\n", "\r"])
def test_line_endings_make_no_difference(ending):
    text = f"{PAGE}\n\n{PAGE}\n"
    assert measure(text.replace("\n", ending)) == measure(text)


@pytest.mark.parametrize(("unit", "per_unit"), [("spam ", 1), ("größer水 ", 1), ("a line.\n", 2)])
def test_a_text_of_many_stretches_is_counted_whole(unit, per_unit):
    repeats = 3 * signals.STRETCH // len(unit)
    (found,) = measure("the " + unit * repeats + "of")
    assert (found["words"], found["stop_words"]) == (per_unit * repeats + 2, 2)
    assert found["duplicate_10grams"] > 0.7


def test_a_stretch_never_ends_inside_a_character(monkeypatch):
    monkeypatch.setattr(signals, "STRETCH", 64)
    (found,) = measure("a" + "水𐐀é" * 100)
    assert round(float(found["words"] * found["word_length"])) == 301


@pytest.mark.parametrize(
    ("text", "first"),
    [
        (PAGE, None),
        ("", "min_words"),
        (PAGE[:150], "min_words"),
        (PAGE + " #tag" * 12, "max_hashes"),
        ("- " + PAGE.replace("\n", "\n• "), "max_bullet_lines"),
        (PAGE.replace(".\n", "…\n"), "max_ellipsis_lines"),
        (PAGE + " 1234" * 20, "min_alphabetic_words"),
        (PAGE.upper(), "min_stop_words"),
        (f"{PAGE}\n\n{PAGE}", "max_duplicate_paragraphs"),
        (PAGE + " cheap watches" * 10, "max_top_2gram"),
        (PAGE.replace(".", ""), "min_punctuated_lines"),
        (PAGE + "\nShare this." * 2, "max_repeated_line_chars"),
    ],
)
def test_each_kind_of_bad_page_fails_its_rule(text, first):
    assert next((each.name for each in EVERY if fails(measure(text), each)[0]), None) == first


def test_a_document_at_the_limit_passes():
    found = measure("#" + " word" * 9)
    for limits, failed in (
        ({"max_hashes": 0.1, "min_words": 9}, False),
        ({"max_hashes": 0.099, "min_words": 10}, True),
    ):
        own = [each for each in thresholds({"gopher": limits}) if each.name in limits]
        assert [fails(found, each)[0] for each in own] == [failed, failed]
    assert values(found, EVERY[0]).tolist() == [9]


def test_a_histogram_shows_its_limit():
    moved = thresholds({"gopher": {"min_words": 23, "max_words": 5e6, "max_word_length": 45, "max_hashes": 0}})
    for each in (*EVERY, *moved):
        assert (np.diff(edges(each)) > 0).all() and edges(each)[0] <= each.limit <= edges(each)[-1]


def test_judging_loads_no_compiler():
    script = "import sys, tokenmill.filters.quality.thresholds; print('numba' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout == "False\n"


@pytest.mark.parametrize("writable_home", [True, False])
def test_kernels_run_from_a_folder_that_cannot_be_written_to(tmp_path, monkeypatch, writable_home):
    """A file stands where each folder would, since root may write anywhere."""
    (tmp_path / "__pycache__").touch()
    home = tmp_path / ("home" if writable_home else "__pycache__")
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.setenv("XDG_CACHE_HOME", str(home))
    monkeypatch.setattr("numba.config.CACHE_DIR", "")
    (tmp_path / "own.py").write_text(
        "from tokenmill.filters.compiled import kernel\n@kernel\ndef twice(n): return 2 * n"
    )
    spec = importlib.util.spec_from_file_location("own", tmp_path / "own.py")
    monkeypatch.setitem(sys.modules, "own", module := importlib.util.module_from_spec(spec))
    spec.loader.exec_module(module)
    assert module.twice(21) == 42
    assert any(tmp_path.rglob("*.nbi")) == writable_home
