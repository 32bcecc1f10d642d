"""How well `MixingLaw`, fitted on a few small runs, ranks the mixes of larger ones.

    python benchmarks/law.py SMALL.csv LARGE.csv [--runs 54] [--draws 20]

Each file has a run a row, with columns named weight.* and loss.*, as RegMix publishes them.
"""

import argparse
import time

import numpy as np

from tokenmill import MixingLaw
from tokenmill.tuning.law import spearman


def read(path: str) -> tuple[np.ndarray, np.ndarray]:
    with open(path) as file:
        names, table = np.array(file.readline().strip().split(",")), np.loadtxt(file, delimiter=",")
    return table[:, np.char.startswith(names, "weight.")], table[:, np.char.startswith(names, "loss.")]


def by_ridge(weights: np.ndarray, loss: np.ndarray, others: np.ndarray) -> np.ndarray:
    """The yardstick: a plane in the weights' square roots."""
    roots = np.sqrt(weights) - np.sqrt(weights).mean(axis=0)
    return np.sqrt(others) @ np.linalg.solve(roots.T @ roots + 0.01 * np.eye(roots.shape[1]), roots.T @ loss)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("small")
    parser.add_argument("large")
    parser.add_argument("--runs", type=int, default=54)
    parser.add_argument("--draws", type=int, default=20)
    given = parser.parse_args()
    (weights, losses), (large_weights, large_losses), figures = read(given.small), read(given.large), []
    for draw in range(100, 100 + given.draws):
        own, rest = np.split(np.random.default_rng(draw).permutation(len(weights)), [given.runs])
        began, law = time.monotonic(), MixingLaw.fit(weights[own], losses[own])
        figures.append(
            {
                "seconds to fit": time.monotonic() - began,
                "the large runs": spearman(law.predict(large_weights).mean(1), large_losses.mean(1)),
                "the same, by ridge": spearman(
                    by_ridge(weights[own], losses[own].mean(1), large_weights), large_losses.mean(1)
                ),
                "the other small runs": spearman(law.predict(weights[rest]).mean(1), losses[rest].mean(1)),
                "as the law reports it": law.rank_correlation(),
            }
        )
    for name in figures[0]:
        values = [each[name] for each in figures]
        print(f"{name}: {np.mean(values):.3f} ({min(values):.3f} to {max(values):.3f})")


if __name__ == "__main__":
    main()
