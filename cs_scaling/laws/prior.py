"""What published language models say about a law, and a fit of the coupled form that leans on it.

Small runs fall more steeply than large ones, and a free fit explains that by a floor E that is too high. So its far
forecasts are too high. The floor, the exponents and their coupling differ little between studies, and a prior on
them holds the fit wherever the runs themselves say little. The tiny ladders that a CPU trains have their own.
"""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from cs_scaling.laws.forms.base import Arrays, Formula
from cs_scaling.laws.forms.surfaces import Coupled
from cs_scaling.laws.solver import MEAN_TO_DEVIATION, Objective, Problem, solve, with_slopes

TINY_PARAMS, LEAST_PARAMS = 1e5, 5e6
"""Of the largest model in the ladders that `TINY_PRIOR` comes from, and of the smallest published model."""
STEP = 0.01
"""In deviations of the coefficients. It is short, so that a law stays linear over it."""
_BALANCE_SPREAD = 2.0
"""Runs on one line cannot say whether they lack size or data. The log of that balance is 0, give or take this."""
_COUPLED = Coupled()
_FIRST_SCATTER, _LEAST_SCATTER, _ROUNDS = 0.01, 0.001, 3


@dataclass(frozen=True)
class Landmarks:
    """Where a table's runs lie: their lowest loss, and the geometric means of their sizes and lengths."""

    loss: float
    params: float
    tokens: float

    @classmethod
    def of(cls, rows: pd.DataFrame) -> "Landmarks":
        return cls(rows["loss"].min(), *np.exp(np.log(rows[["params", "tokens"]].to_numpy()).mean(axis=0)))

    def traits(self, c: Arrays) -> np.ndarray:
        """The logs of a coupled law's traits [..., trait], none of which depends on the units of loss, N or D.

        They are the reducible part of the lowest loss over E, the exponent of compute along the frontier, alpha/beta,
        k, and the size term over the data term amid the runs. The first is odds, and not a share, so that a floor
        near 0 is as unlikely as one near the lowest loss.
        """
        alpha, beta, k = c["alpha"], c["beta"], c["k"]
        balance = c["A"] * self.params**-alpha / (c["B"] * self.tokens**-beta)
        reducible = np.maximum(self.loss / np.maximum(c["E"], 1e-6 * self.loss) - 1, 1e-6)
        return np.log(np.stack([reducible, k * alpha * beta / (alpha + beta), alpha / beta, k, balance], axis=-1))


@dataclass(frozen=True)
class Prior:
    """The usual value of each trait but the last, and the deviation of its log, from `experiments.forecast_benchmark`.

    A law's misfit does not average out as noise does, so no table counts for more than `trust` independent runs.
    """

    centre: tuple[float, ...] = (0.477, 0.128, 1.19, 0.446)
    spread: tuple[float, ...] = (0.69, 0.28, 0.23, 0.41)
    trust: float = 12.0

    def towards(self, other: "Prior", share: float) -> "Prior":
        centre = np.power(self.centre, 1 - share) * np.power(other.centre, share)
        spread = np.multiply(self.spread, 1 - share) + np.multiply(other.spread, share)
        return Prior(tuple(centre.tolist()), tuple(spread.tolist()), self.trust)

    def deviations(self, traits: np.ndarray) -> np.ndarray:
        return (traits - np.log([*self.centre, 1.0])) / [*self.spread, _BALANCE_SPREAD]

    def evidence(self, shares: np.ndarray) -> np.ndarray:
        """How many runs a table counts for, from each independent group's share of the weight [..., group]."""
        return 1 / (1 / self.trust + (shares**2).sum(axis=-1))

    def estimate(
        self, rows: pd.DataFrame, weights: np.ndarray, groups: np.ndarray, form: Formula = _COUPLED
    ) -> tuple[Arrays, Arrays]:
        """The most probable coefficients, and those a `STEP` to either side along each axis of the posterior.

        Each trait enters the solver as one more run, whose residual is its deviation times the runs' scatter. Huber's
        function turns linear at that scatter, so neither an odd run nor an odd trait pulls with more than a set force.
        """
        landmarks, loss = Landmarks.of(rows), rows["loss"].to_numpy()
        unknowns, shares = form.unknowns(form.features(rows), loss), weights / weights.sum()
        beliefs, by_group = np.ones(len(self.centre) + 1), np.bincount(groups, shares)
        weights = np.concatenate([shares * self.evidence(by_group), beliefs])
        deviations = with_slopes(lambda values: self.deviations(landmarks.traits(unknowns.decode(*values.T))))
        values, scatter = np.zeros((1, len(form.names))), _FIRST_SCATTER
        values[:, : len(Coupled.ties)] = self._start(loss)

        def model(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            assert unknowns.model
            (losses, slopes), (z, z_slopes) = unknowns.model(values), deviations(values)
            pseudo = np.exp(scatter * z)
            return np.hstack([losses, pseudo]), np.dstack([slopes, scatter * pseudo[:, None] * z_slopes])

        low, high = np.array([unknowns.bounds.get(name, (-np.inf, np.inf)) for name in form.names]).T
        problem = Problem(model, np.concatenate([loss, beliefs]), values, low, high)
        for _ in range(_ROUNDS):
            values = solve(problem, Objective(logarithmic=True, delta=scatter), values, weights[None]).unknowns
            residuals = np.log(model(values)[0][0, : len(loss)] / loss)
            scatter = float(np.hypot(_LEAST_SCATTER, MEAN_TO_DEVIATION * shares @ np.abs(residuals)))
        (predicted,), (slopes,) = model(values)
        counts = np.concatenate([shares / (by_group @ by_group), beliefs])  # in full: misfit is the drift's to cover
        axes, precisions, _ = np.linalg.svd(slopes / predicted * np.sqrt(counts) / scatter, full_matrices=False)
        steps = (axes / precisions).T
        around = unknowns.decode(*np.clip(values + STEP * np.vstack([steps, -steps]), low, high).T)
        return {name: float(value[0]) for name, value in unknowns.decode(*values.T).items()}, around

    def _start(self, loss: np.ndarray) -> np.ndarray:
        """The law at the prior's centre, as the unknowns of `Surface`."""
        reducible, exponent, _, k = self.centre
        unit, floor = np.exp(np.log(loss).mean()), loss.min() / (1 + reducible)
        term = np.log(unit - floor) - k * np.log(2)
        return np.array([[floor / unit, term, term, 2 * exponent, 2 * exponent, k]])


TINY_PRIOR = Prior((0.583, 0.219, 0.939, 0.915), tuple(spread / 2 for spread in Prior.spread))
"""Of the recipe's ladders on bytes, from `experiments.tiny_prior`. They fall faster than published ones, and level off
sooner. Corpora under one recipe differ less than studies do."""


def tininess(params: float) -> float:
    """Of a ladder of up to so many parameters: 0 among the published ones, and 1 among the tiny."""
    return float(np.interp(np.log(params), np.log([TINY_PARAMS, LEAST_PARAMS]), [1, 0]))
