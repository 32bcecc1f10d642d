"""`MixingLaw`: predict losses from a mix's weights. It needs NumPy alone.

Each loss is fitted in several forms and strengths, which then count by how well they predict unseen runs.
The form that suits real runs best takes a loss to fall with one effective amount of data: its own source's weight, plus
a share of each other's. The two others are a plane in the weights' square roots, and a bowl.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from tokenmill.errors import TokenmillError

FEWEST_RUNS = 4
FOLDS = 6
FITTING_STEPS = 40
#: From mixes to one loss, in units of its spread.
Curve = Callable[[np.ndarray], np.ndarray]
Form = Callable[[np.ndarray, np.ndarray], Curve]


def _effective_data(weights: np.ndarray, loss: np.ndarray, power: float, strength: float) -> Curve:
    """Fit level - slope * f(sum(transfer * weights ** power)), where f bends from a logarithm to a power law."""
    logs = np.log(weights + 0.003)
    own = ((logs - logs.mean(axis=0)).T @ loss / (logs.std(axis=0) + 1e-9)).argmin()
    others = np.arange(weights.shape[1]) != own

    def with_gradient(fitted: np.ndarray, mixes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        level, slope, bend, shared = fitted[:4]
        amounts = mixes**power * np.exp(np.where(others, shared + fitted[4:], 0))
        total = amounts.sum(axis=1) + 1e-9
        log, bend = np.log(total), np.copysign(max(abs(bend), 1e-4), bend)
        gain, rate = -np.expm1(-bend * log) / bend, np.exp(-bend * log)
        by_source = -slope * (rate / total)[:, None] * amounts * others
        columns = [np.ones(len(mixes)), -gain, -slope * (log * rate - gain) / bend, by_source.sum(axis=1), by_source]
        return level - slope * gain, np.column_stack(columns)

    def judged(fitted: np.ndarray) -> tuple[float, np.ndarray, np.ndarray]:
        with np.errstate(all="ignore"):  # a step too far costs infinity or NaN, and is not taken
            predicted, gradient = with_gradient(fitted, weights)
            return np.sum((loss - predicted) ** 2) + penalty @ fitted**2, loss - predicted, gradient

    # Levenberg and Marquardt's method. The penalty pulls the sources' transfers towards the one that they share.
    fitted, damping = np.r_[0, 0.5, 0, -5, np.zeros(len(others))], 0.1
    penalty = np.r_[1e-9, 1e-9, 15 * strength, 1e-6, [strength] * len(others)]
    cost, misses, gradient = judged(fitted)
    for _ in range(FITTING_STEPS):
        curvature = gradient.T @ gradient + np.diag(penalty + damping)
        tried = fitted + np.linalg.solve(curvature, gradient.T @ misses - penalty * fitted)
        if not (found := judged(tried))[0] < cost:
            damping *= 4
        elif found[0] > 0.9999 * cost:
            break
        else:
            fitted, damping, (cost, misses, gradient) = tried, max(damping / 3, 1e-6), found
    return lambda mixes: with_gradient(fitted, mixes)[0]


def _ridge(weights: np.ndarray, loss: np.ndarray, kernel: Callable[..., np.ndarray], strength: float) -> Curve:
    fitted = np.linalg.solve(kernel(weights, weights) + 100 + strength * np.eye(len(loss)), loss)
    return lambda mixes: (kernel(mixes, weights) + 100) @ fitted


def _plane(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    return np.sqrt(left) @ np.sqrt(right).T


def _bowl(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    return (left @ right.T) * (1 + left @ right.T)


FORMS: list[Form] = [
    *(partial(_effective_data, power=power, strength=each) for power in (0.5, 0.75, 1) for each in (0.001, 0.02)),
    *(partial(_ridge, kernel=kernel, strength=each) for kernel in (_plane, _bowl) for each in (1e-6, 1e-3, 0.03, 1)),
]


def _trust(errors: np.ndarray) -> np.ndarray:
    """Weigh the forms by their errors on unseen runs. With few runs, a small lead counts for little."""
    scores = -errors.shape[1] / 8 * np.log(np.mean(errors**2, axis=1) + 1e-12)
    trust = np.exp(scores - scores.max())
    return trust / trust.sum()


def _ranks(values: np.ndarray) -> np.ndarray:
    _, inverse, counts = np.unique(values, return_inverse=True, return_counts=True)
    return (np.cumsum(counts) - counts / 2)[inverse]


def spearman(left: np.ndarray, right: np.ndarray) -> float:
    return float(np.corrcoef(_ranks(left), _ranks(right))[0, 1]) if np.ptp(left) and np.ptp(right) else 0.0


def _table(values: Any, name: str) -> np.ndarray:
    try:
        table = np.array(values, np.float64)
    except (TypeError, ValueError):
        raise TokenmillError(f"{name} must be a table of numbers, with a row for each run.") from None
    if table.ndim not in (1, 2) or not table.size:
        raise TokenmillError(f"{name} has the shape {table.shape}. Give a table with a row for each run.")
    if not np.isfinite(table).all():
        raise TokenmillError(
            f"{name} has no number in row {np.argwhere(~np.isfinite(table))[0, 0]}. Leave that run out."
        )
    return table


def _mixes(weights: Any) -> np.ndarray:
    table = np.atleast_2d(_table(weights, "weights"))
    if len(wrong := np.flatnonzero((table < 0).any(axis=1) | (table.sum(axis=1) == 0))):
        raise TokenmillError(
            f"the weights of row {wrong[0]} are negative or all zero. Give shares, or counts of tokens."
        )
    return table / table.sum(axis=1, keepdims=True)


def within(mixes: np.ndarray, supply: np.ndarray) -> np.ndarray:
    """Hold each source to its largest share, and give what is cut off to the others in proportion."""
    mixes = np.maximum(mixes, 1e-12)
    for _ in supply:
        full = mixes >= supply
        free = np.where(full, 0, mixes)
        room = 1 - (full * supply).sum(axis=-1, keepdims=True)
        mixes = np.where(full, supply, free * room / np.maximum(free.sum(axis=-1, keepdims=True), 1e-300))
    return mixes


@dataclass(frozen=True, eq=False)
class MixingLaw:
    """Losses as a function of the mix. Make one with `MixingLaw.fit`."""

    weights: np.ndarray  # of the runs, as shares
    losses: np.ndarray
    unseen: np.ndarray  # each run's losses, as predicted by a law that did not see that run
    _curves: list[list[tuple[float, Curve]]]  # for each loss, its forms with their weights

    @staticmethod
    def fit(weights: Any, losses: Any) -> "MixingLaw":
        """Fit runs' `losses`, [runs, losses], to their `weights`, [runs, sources], which may be shares or counts."""
        mixes, measured = _mixes(weights), _table(losses, "losses")
        if len(mixes) != len(measured) or len(mixes) < FEWEST_RUNS:
            raise TokenmillError(
                f"there are {len(mixes)} rows of weights and {len(measured)} of losses. Give one of each for every "
                f"run, and {FEWEST_RUNS} runs or more."
            )
        folds = [np.arange(len(mixes)) % FOLDS == fold for fold in range(min(FOLDS, len(mixes)))]
        curves, unseen = [], []
        for column in measured.reshape(len(mixes), -1).T:
            loss = (column - column.mean()) / (column.std() or 1)
            tried, predicted = np.empty((len(FORMS), len(loss))), np.empty(len(loss))
            for held in folds:
                tried[:, held] = [form(mixes[~held], loss[~held])(mixes[held]) for form in FORMS]
            for held in folds:
                predicted[held] = _trust((tried - loss)[:, ~held]) @ tried[:, held]
            trusted = zip(_trust(tried - loss).tolist(), FORMS, strict=True)
            curves.append([(trust, form(mixes, loss)) for trust, form in trusted if trust > 1e-4])
            unseen.append(column.mean() + column.std() * predicted)
        return MixingLaw(mixes, measured, np.column_stack(unseen).reshape(measured.shape), curves)

    def predict(self, weights: Any) -> np.ndarray:
        """Return the losses of some mixes, as [mixes, losses], or those of one mix."""
        if (mixes := _mixes(weights)).shape[1] != self.weights.shape[1]:
            raise TokenmillError(
                f"the law knows {self.weights.shape[1]} sources, and these weights have {mixes.shape[1]}."
            )
        columns = [sum(trust * curve(mixes) for trust, curve in curves) for curves in self._curves]
        table = np.column_stack(columns).reshape(len(mixes), *self.losses.shape[1:])
        table = self.losses.mean(axis=0) + self.losses.std(axis=0) * table
        return table if np.ndim(weights) == 2 else table[0]

    def _mean(self, losses: np.ndarray, target: Sequence[float] | None) -> np.ndarray:
        shares = _mixes(np.ones(len(self._curves)) if target is None else target)[0]
        if len(shares) != len(self._curves):
            raise TokenmillError(f"target has {len(shares)} weights, and the law has {len(self._curves)} losses.")
        return losses.reshape(len(losses), -1) @ shares

    def rank_correlation(self, target: Sequence[float] | None = None) -> float:
        """Return how well it ranks runs that it did not see by their mean loss, from -1 to 1 (Spearman)."""
        return spearman(self._mean(self.unseen, target), self._mean(self.losses, target))

    def best(self, supply: Sequence[float] | None = None, target: Sequence[float] | None = None) -> np.ndarray:
        """Return the mix with the lowest mean loss.

        `supply` is the largest share that each source can fill. `target` weighs the losses, equally by default.
        """
        count = self.weights.shape[1]
        most = np.ones(count) if supply is None else _table(supply, "supply").clip(0, 1)
        if most.shape != (count,) or most.sum() < 1 - 1e-9:
            raise TokenmillError(f"supply must give {count} shares that add up to 1 or more, or no mix can be filled.")
        mixes, (givers, takers) = within(self.weights, most), np.nonzero(1 - np.eye(count))
        mix, moves = (
            mixes[self._mean(self.predict(mixes), target).argmin()],
            np.eye(count)[takers] - np.eye(count)[givers],
        )
        for step in 0.25 / 2 ** np.arange(12):
            for _ in range(10 * count):  # move some weight from one source to another, while that helps
                moved = np.minimum(np.minimum(mix[givers], (most - mix)[takers]), step).clip(0)
                mixes = np.vstack([mix, mix + moved[:, None] * moves])
                if not (lowest := self._mean(self.predict(mixes), target).argmin()):
                    break
                mix = mixes[lowest]
        return mix
