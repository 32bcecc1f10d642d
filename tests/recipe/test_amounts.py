from fractions import Fraction

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tokenmill.recipe.amounts import apportion, parse_amount, parse_count, share_of
from tokenmill.recipe.where import Comparison, parse_comparison


@pytest.mark.parametrize(
    ("typed", "count"),
    [
        *[("710M", 710_000_000), ("1.5b", 1_500_000_000), ("200k", 200_000), ("2_000_000", 2_000_000)],
        *[("2,000,000", 2_000_000), ("7.1e8", 710_000_000), (7.1e8, 710_000_000), ("2 000 000", 2_000_000)],
        *[("2 M", 2_000_000), ("1.1 billion", 1_100_000_000), ("8.2M", 8_200_000), ("1T", 10**12), ("007", 7)],
    ],
)
def test_counts_as_people_type_them(typed, count):
    assert parse_count(typed) == count


@pytest.mark.parametrize("typed", ["", "M", "-5", "1,5M", "2,00", "2.000", "1.5", "1.2345k", "1e99", "ten", True, "٣"])
def test_unclear_counts_are_refused(typed):
    with pytest.raises(ValueError, match=r"count|limit"):
        parse_count(typed)


def test_a_fraction_is_refused_with_the_share_it_may_mean():
    with pytest.raises(ValueError, match="write 10%"):
        parse_amount("0.1")
    assert share_of(parse_amount("0.50 %")) == Fraction(1, 200)


@given(st.integers(0, 10**15))
def test_every_spelling_of_a_count_is_exact(count):
    spellings = [f"{count}", f"{count:,}", f"{count:_}", f"{count // 1000}.{count % 1000:03}k"]
    spellings += [f"{count // 10**9}.{count % 10**9:09}B", f"{count // 100}.{count % 100:02}e2"]
    assert {parse_count(each) for each in spellings} == {count}


@given(st.integers(0, 10**12), st.lists(st.integers(1, 10**10), min_size=1, max_size=9))
def test_apportioning_adds_up_and_ignores_scale(total, weights):
    counts = apportion(total, dict(enumerate(weights)))
    assert sum(counts.values()) == total
    assert all(abs(counts[n] - Fraction(total * weight, sum(weights))) < 1 for n, weight in enumerate(weights))
    assert counts == apportion(total, {n: 10 * weight for n, weight in enumerate(weights)})


def test_comparisons():
    assert parse_comparison("score>=3") == Comparison("score", ">=", (3,))
    assert parse_comparison("meta.lang = 'en'") == Comparison("meta.lang", "in", ("en",))
    assert parse_comparison('`the year` not in ["1, 2", x]') == Comparison("the year", "not in", ("1, 2", "x"))
    for code in ("__import__('os').getcwd()", "a > 1 and b > 2", "a >", "a == null", "a in [1, x]"):
        with pytest.raises(ValueError):
            parse_comparison(code)
