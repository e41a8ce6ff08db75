"""Mixing laws for a weighted mean of validation losses: their fit, their backtest, and the mixture that they favour."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
import pandas as pd

from cs_scaling.config.design import least_mixtures
from cs_scaling.laws.ensemble import EnsembleConfig
from cs_scaling.laws.forms.base import Arrays, Estimate
from cs_scaling.laws.forms.mixing import Mixing
from cs_scaling.laws.members import Z_90
from cs_scaling.laws.mixture_table import mixture_groups
from cs_scaling.laws.screening import TooFewRunsError
from cs_scaling.laws.solver import OBJECTIVES
from cs_scaling.laws.tables.runs import origin

FOLDS = 10
NEAR = 0.9
"""The best mixture lies no further from the middle of those tried than this share of them do."""


@dataclass(frozen=True, eq=False)
class MixingLaws:
    """For each target, the mean of Ye et al.'s law and, given enough mixtures, the same with logs of the weights.

    The second fits closer, and the first carries better to larger models, which no backtest at one size can see.
    """

    weights: pd.DataFrame
    observed: np.ndarray
    fits: tuple[tuple[float, Mixing, Estimate], ...]
    """Each with its share of the blend."""

    @classmethod
    def fit(cls, rows: pd.DataFrame, weights: pd.DataFrame, targets: Mapping[str, float]) -> Self:
        """`targets` are columns of `rows`, with shares that add up to 1."""
        sources, count = tuple(weights.columns), mixture_groups(weights).max(initial=-1) + 1
        if (lacking := least_mixtures(1 + len(sources)) - count) > 0:
            raise TooFewRunsError(
                f"{origin(rows).source}: {len(sources)} sources need runs on at least {count + lacking} mixtures at "
                f"one size and length, and the table has {count}. Train {lacking} more, or merge some sources."
            )
        kinds, fits = (False, True)[: 1 + (count >= least_mixtures(1 + 2 * len(sources)))], []
        for column, share in targets.items():
            for form in (Mixing(sources=sources, y=" ", logs=logs) for logs in kinds):  # no source has that name
                table = weights.assign(**{form.y: rows[column]})
                fits.append(
                    (share / len(kinds), form, form.estimate(table, OBJECTIVES["log_squares"], np.ones(len(rows))))
                )
        return cls(weights, rows[list(targets)].to_numpy() @ list(targets.values()), tuple(fits))

    def loss(self, weights: Arrays) -> np.ndarray:
        return np.sum([share * form.evaluate(fit.coefficients, weights) for share, form, fit in self.fits], axis=0)

    @cached_property
    def _folds(self) -> np.ndarray:
        return np.random.default_rng(0).permutation((groups := mixture_groups(self.weights)).max() + 1)[groups] % FOLDS

    @cached_property
    def _refits(self) -> list[Arrays]:
        seen = (self._folds != np.unique(self._folds)[:, None]).astype(float)
        return [{name: each[:, None] for name, each in fit.refit(seen).items()} for _, _, fit in self.fits]

    def _by_fold(self, weights: pd.DataFrame) -> np.ndarray:
        """The predictions [fold, row] of the laws that were fitted without that fold."""
        pairs = zip(self.fits, self._refits, strict=True)
        return np.sum([share * form.evaluate(c, form.features(weights)) for (share, form, _), c in pairs], axis=0)

    @cached_property
    def backtest(self) -> pd.DataFrame:
        """Each run's `observed` loss, and that `predicted` without its mixture's `fold`."""
        predicted = self._by_fold(self.weights)[self._folds, np.arange(len(self.weights))]
        found = {"fold": self._folds + 1, "observed": self.observed, "predicted": predicted}
        return pd.DataFrame(found, self.weights.index).assign(error=predicted / self.observed - 1)

    def predict(self, weights: pd.DataFrame) -> pd.DataFrame:
        """`loss` with its 90% range: the backtest's error, and the jackknife's over its folds at that mixture."""
        loss, by_fold = np.asarray(self.loss(self.fits[0][1].features(weights))), np.log(self._by_fold(weights))
        scatter = max(np.sqrt((np.log1p(self.backtest["error"]) ** 2).mean()), EnsembleConfig.least_scatter)
        margin = Z_90 * np.sqrt(scatter**2 + (len(by_fold) - 1) * by_fold.var(axis=0))
        return pd.DataFrame({"loss": loss, "low": loss * np.exp(-margin), "high": loss * np.exp(margin)}, weights.index)

    def best(self, most: np.ndarray) -> tuple[pd.Series, bool]:
        """The weights with the lowest loss, each at `most` its limit, and whether they are near those tried.

        Near means within each weight's range, and within the ellipsoid that holds most of the mixtures.
        """
        from scipy.optimize import minimize

        tried = np.unique(self.weights.to_numpy(), axis=0)
        middle, precision = tried.mean(axis=0), np.linalg.pinv(np.cov(tried.T), 1e-8)

        def distance(w: np.ndarray) -> np.ndarray:
            return np.sum((w - middle) @ precision * (w - middle), axis=-1)

        def objective(w: np.ndarray) -> float:
            return float(self.loss(dict(zip(self.weights.columns, w.clip(0), strict=True))) / self.observed.mean())

        radius = np.quantile(distance(tried), NEAR)
        whole = {"type": "eq", "fun": lambda w: w.sum() - 1}
        near = {"type": "ineq", "fun": lambda w: 1 - distance(w) / radius}
        ranges = np.minimum([tried.min(axis=0), tried.max(axis=0)], most)
        starts = [middle, tried[np.argmin(list(map(objective, tried)))]]
        for limits, constraints in ((ranges, [whole, near]), (np.minimum([[0], [1]], most), [whole])):
            ends = [
                minimize(objective, w, bounds=limits.T, constraints=constraints, method="SLSQP", tol=1e-12).x
                for w in starts
            ]
            if allowed := [
                w for w in ends if abs(w.sum() - 1) < 1e-6 and (near not in constraints or distance(w) < 1.01 * radius)
            ]:
                return pd.Series(min(allowed, key=objective), self.weights.columns), near in constraints
        return pd.Series(np.minimum(most, 1) / np.minimum(most, 1).sum(), self.weights.columns), False
