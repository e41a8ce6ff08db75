"""From a loss to a benchmark's accuracy, by the sigmoid of Bhagia et al. 2024. Accuracies are fractions here."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
import pandas as pd

from cs_scaling.laws.bootstrap import resample
from cs_scaling.laws.forms.base import Estimate
from cs_scaling.laws.forms.curves import Downstream
from cs_scaling.laws.grouping import related_groups
from cs_scaling.laws.solver import OBJECTIVES

_SIGMOID = Downstream(x="loss", y="accuracy", method="accuracy")
_RESAMPLES = 100
LEAST_POINTS = 5


@dataclass(frozen=True, eq=False)
class ScoreMap:
    """Fitted to `points`, and to one more at which a loss of 0 answers everything."""

    points: pd.DataFrame
    estimate: Estimate

    @classmethod
    def fit(cls, points: pd.DataFrame) -> Self:
        """`points` have `loss` and `accuracy`."""
        anchored = pd.DataFrame({"loss": [*points["loss"], 0.0], "accuracy": [*points["accuracy"], 1.0]})
        return cls(points, _SIGMOID.estimate(anchored, OBJECTIVES["squares"], np.ones(len(anchored))))

    def __call__(self, loss: np.ndarray) -> np.ndarray:
        return _SIGMOID.evaluate(self.estimate.coefficients, {"loss": loss})

    @cached_property
    def noise(self) -> float:
        """The deviation of one score from the curve, among the better half of the points."""
        better = self.points[self.points["loss"] <= self.points["loss"].median()]
        misses = better["accuracy"] - self(better["loss"].to_numpy())
        return float(np.sqrt((misses**2).mean() * len(self.points) / max(len(self.points) - 3, 1)))

    def deviation(self, loss: np.ndarray) -> np.ndarray:
        """Of the curve at these losses, as whole runs are resampled."""
        if not (drawn := self._resampled):
            return np.zeros(len(loss))
        return np.nanstd(_SIGMOID.evaluate({name: each[:, None] for name, each in drawn.items()}, {"loss": loss}), 0)

    @cached_property
    def _resampled(self) -> dict[str, np.ndarray]:
        def refit(weights: np.ndarray) -> dict[str, np.ndarray]:
            return self.estimate.refit(np.pad(weights, ((0, 0), (0, 1)), constant_values=1))

        return resample(refit, [related_groups(self.points)], _RESAMPLES, 0).values
