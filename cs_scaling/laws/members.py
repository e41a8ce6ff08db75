"""The fits that a forecast averages: a law, how its runs are weighted, and what noise could do to it."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from cs_scaling.laws.forms.base import Arrays, Formula
from cs_scaling.laws.grouping import related_groups
from cs_scaling.laws.prior import STEP, Prior
from cs_scaling.laws.repeats import as_fresh
from cs_scaling.laws.solver import MEAN_TO_DEVIATION, OBJECTIVES

Z_90 = 1.6449
SIZE_CORRELATION = 0.5
"""The share of the scatter that related runs are taken to have in common: a shape, a seed, a trunk."""


@dataclass(frozen=True)
class Member:
    """A law to be fitted with each run weighted by its compute to the power `emphasis`, and by a prior if it has one.

    `odds` is its weight among the others before any backtest.
    """

    form: Formula
    emphasis: float
    odds: float = 1.0
    prior: Prior | None = None

    @property
    def name(self) -> str:
        return f"{self.form.name} with a prior" if self.prior else self.form.name

    def fit(self, rows: pd.DataFrame) -> "MemberFit":
        weights, related, fresh = run_weights(rows, self.emphasis), related_groups(rows), as_fresh(rows)
        if self.prior:
            return MemberFit(self, *self.prior.estimate(fresh, weights, related, self.form))
        estimate = self.form.estimate(fresh, OBJECTIVES["huber"], weights)
        assert estimate.nearby and estimate.slopes is not None
        predicted = self.form.evaluate(estimate.coefficients, self.form.features(fresh))
        scatter = scatter_of(np.log(predicted / rows["loss"].to_numpy()), weights, self.form.free)
        steps = STEP * scatter * _noise_axes(estimate.slopes, weights, related)
        return MemberFit(self, estimate.coefficients, estimate.nearby(np.vstack([steps, -steps])))


@dataclass(frozen=True)
class MemberFit:
    """A member's coefficients. Tokens are fresh.

    `nearby` are the coefficients a `STEP` to either side along each axis of their uncertainty.
    """

    member: Member
    coefficients: Arrays
    nearby: Arrays
    experts: np.ndarray | float = 1.0
    """Of the runs to predict."""

    def log_loss(self, params: np.ndarray, tokens: np.ndarray) -> np.ndarray:
        return self._log_loss(self.coefficients, params, tokens)

    def log_losses(self, params: np.ndarray, tokens: np.ndarray) -> np.ndarray:
        """Under each of the nearby coefficients [step, run]."""
        return self._log_loss({name: values[:, None] for name, values in self.nearby.items()}, params, tokens)

    def _log_loss(self, coefficients: Arrays, params: np.ndarray, tokens: np.ndarray) -> np.ndarray:
        inputs = {"params": params, "tokens": tokens, "flops": 6 * params * tokens, "experts": self.experts}
        with np.errstate(all="ignore"):
            return np.log(self.member.form.evaluate(coefficients, inputs))


def run_weights(rows: pd.DataFrame, emphasis: float) -> np.ndarray:
    """By the least compute with which any run did as well, since a large run far off the frontier says little of it."""
    order = np.lexsort((compute := (rows["params"] * rows["tokens"]).to_numpy(), rows["loss"]))
    needed = np.empty(len(rows))
    needed[order] = np.minimum.accumulate(compute[order])
    weights = (needed / needed.max()) ** emphasis
    return weights / weights.mean()


def scatter_of(errors: np.ndarray, weights: np.ndarray, free: int) -> float:
    """The runs' deviation from the law, given their errors under a fit of so many coefficients."""
    mean = np.average(np.abs(errors), weights=weights)
    return float(MEAN_TO_DEVIATION * mean * np.sqrt(len(errors) / max(len(errors) - free, 1)))


def variance(nearby: np.ndarray) -> np.ndarray:
    """Of any quantity, from its values under a fit's nearby coefficients [step, ...]."""
    return nearby.var(axis=0) * len(nearby) / 2 / STEP**2


def _noise_axes(slopes: np.ndarray, weights: np.ndarray, related: np.ndarray) -> np.ndarray:
    """How a unit of scatter moves the unknowns, as one deviation along each principal axis [axis, unknown].

    Huber's function at our delta is nearly the absolute error, whose fits vary more than those of least squares.
    """
    root = np.sqrt(weights)
    influence = np.linalg.pinv(slopes * root, 1e-6) * root[:, None]
    together = pd.DataFrame(influence).groupby(related).sum().to_numpy()
    parts = [np.sqrt(1 - SIZE_CORRELATION) * influence, np.sqrt(SIZE_CORRELATION) * together]
    _, deviations, axes = np.linalg.svd(np.vstack(parts), full_matrices=False)
    return MEAN_TO_DEVIATION * deviations[:, None] * axes
