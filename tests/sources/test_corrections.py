"""A part's key moves where a release may have misread the rows, and nowhere else."""

import pytest

from tokenmill.recipe.where import parse_comparison
from tokenmill.sources.formats.corrections import row_corrections
from tokenmill.sources.rows import Reading
from tokenmill.sources.units import InputFile


def corrections(kind, *wheres):
    file = InputFile("a", "a", 1, "", "a", kind, None)
    return row_corrections(file, Reading(where=tuple(map(parse_comparison, wheres))))


@pytest.mark.parametrize("kind", ["jsonl", "parquet"])
def test_only_the_comparisons_that_could_go_wrong_are_corrected(kind):
    assert not corrections(kind)
    assert not corrections(kind, "n >= 3", "lang != en", "ok == true", "day > 2020-01-01", "size in [7b, base]")
    for where in ("n != 2", "n >= 10k", "n == 9007199254740993", "n < 0.10000000000000000001"):
        assert corrections(kind, where)
    assert bool(corrections(kind, "n >= 0.7")) == (kind == "parquet")  # only there may it be a decimal


def test_a_number_and_the_same_word_in_quotes_have_different_keys():
    assert corrections("csv", "a >= 1k", "b >= '1k'") != corrections("csv", "a >= '1k'", "b >= 1k")
