"""`MixingLaw` on losses whose best mix is known."""

import numpy as np
import pytest

from tokenmill import MixingLaw, TokenmillError
from tokenmill.tuning.search import winner

BEST = np.array([0.1, 0.2, 0.3, 0.4])
SHAPES = {
    "bowl": lambda mixes: ((mixes - BEST) ** 2).sum(axis=1, keepdims=True),
    "logarithms": lambda mixes: -BEST * np.log(mixes + 0.002),
    "power laws": lambda mixes: 2 + (BEST + 0.05) ** 1.5 / (mixes + 0.05) ** 0.5,
}


def runs(count, seed=0):
    return np.random.default_rng(seed).dirichlet(np.ones(4), count)


@pytest.mark.parametrize("shape", SHAPES)
def test_it_finds_the_best_mix_through_noise_and_ranks_unseen_ones(shape):
    weights, losses = runs(30), SHAPES[shape](runs(30))
    law = MixingLaw.fit(weights * 1000, losses + np.random.default_rng(1).normal(0, 0.01, losses.shape) * losses.std(0))
    assert law.best() == pytest.approx(BEST, abs=0.03)
    assert law.predict(runs(50, 2)).shape == SHAPES[shape](runs(50, 2)).shape
    assert np.corrcoef(law.predict(runs(50, 2)).mean(axis=1), SHAPES[shape](runs(50, 2)).mean(axis=1))[0, 1] > 0.97
    assert law.rank_correlation() > 0.9


def test_the_supply_and_the_target_hold():
    law = MixingLaw.fit(runs(24), SHAPES["logarithms"](runs(24)))
    assert law.best(supply=[1, 1, 1, 0.1]) == pytest.approx([0.15, 0.3, 0.45, 0.1], abs=0.02)
    assert law.best(target=[1, 0, 0, 0], supply=[0.7, 1, 1, 1])[0] == pytest.approx(0.7)
    with pytest.raises(TokenmillError, match="no mix can be filled"):
        law.best(supply=[0.2] * 4)


def test_noise_is_reported_as_no_skill_and_a_constant_stays_constant():
    chance = np.random.default_rng(3)
    assert np.mean([MixingLaw.fit(runs(20, n), chance.normal(size=20)).rank_correlation() for n in range(4)]) < 0.2
    law = MixingLaw.fit(runs(6).tolist(), [2.5] * 6)
    assert (law.predict(BEST), law.predict([BEST]).shape, law.rank_correlation()) == (2.5, (1,), 0)


@pytest.mark.parametrize(
    ("weights", "losses", "said"),
    [
        (runs(5), np.ones(4), "5 rows of weights and 4 of losses"),
        (runs(5), [1, 2, np.nan, 4, 5], "no number in row 2"),
        (-runs(5), np.ones(5), "negative or all zero"),
        ([["a"]], [1], "a table of numbers"),
    ],
)
def test_a_bad_table_is_named(weights, losses, said):
    with pytest.raises(TokenmillError, match=said):
        MixingLaw.fit(weights, losses)


@pytest.mark.parametrize(("mixes", "seeds"), [(3, 4), (3, 3), (3, 2), (2, 4), (2, 3), (2, 2)])
def test_noise_seldom_wins_a_confirmation(mixes, seeds):
    chance, names = np.random.default_rng(0), ["own", "tuned", "proportional"][:mixes]
    wins = [winner(dict(zip(names, chance.normal(size=(mixes, seeds)), strict=True))) for _ in range(3000)]
    assert 0 < sum(map(bool, wins)) <= 0.016 * len(wins)
