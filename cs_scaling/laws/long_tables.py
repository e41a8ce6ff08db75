"""Fitting a long table, such as one of loss curves, at about the cost of a short one."""

from collections.abc import Callable

import numpy as np

from cs_scaling.laws.solver import Objective, Problem, pulls, solve

LONG_TABLE, SAMPLE = 5000, 1000
"""Past the first number of rows, whatever is done many times over is done on the second."""


def sample_of(count: int) -> np.ndarray:
    """The numbers of the rows that stand for so many."""
    return np.arange(count) if count <= LONG_TABLE else np.sort(np.random.default_rng(0).permutation(count)[:SAMPLE])


def tilted_refit(
    whole: Problem, part: Problem, objective: Objective, best: np.ndarray
) -> Callable[[np.ndarray], np.ndarray]:
    """From weights [refit, row] to unknowns, given the `best` ones and the problem on the sample alone.

    The sample's objective is tilted to have the whole table's gradient at the best point, as in Johnson and Zhang's
    SVRG (2013). So the sample gives only the objective's shape, and its own luck does not widen an interval.
    """
    each, rows = pulls(whole, objective, best), sample_of(len(whole.observed))

    def refit(weights: np.ndarray) -> np.ndarray:
        own = weights[:, rows] * (weights.shape[1] / len(rows))
        return solve(part, objective, best, own, weights @ each - own @ each[rows]).unknowns

    return refit
