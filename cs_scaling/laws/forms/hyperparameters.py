"""The best learning rate and batch size as powers of N and D."""

from dataclasses import dataclass, replace
from numbers import Real
from typing import Self

import numpy as np
import pandas as pd

from cs_scaling.errors import InputError
from cs_scaling.laws.forms.base import Arrays, Estimate, Form
from cs_scaling.laws.forms.frontiers import regress, require_log_squares
from cs_scaling.laws.grouping import (
    above_best,
    batch_column,
    collinear,
    count_levels,
    replicate_groups,
    size_length_groups,
)
from cs_scaling.laws.recipes import mixed_recipes
from cs_scaling.laws.screening import Selection, TooFewRunsError, finished_runs
from cs_scaling.laws.solver import Objective
from cs_scaling.laws.tables.runs import origin


@dataclass(frozen=True)
class Hyperparameters(Form):
    """Li et al. 2025, "Predictable scale" (Step Law): regressions over runs within `tolerance` of the best.

    An exponent that the runs cannot determine, such as q when every run has the same length, is zero.
    """

    tolerance: float = 0.0025
    batch: str = ""

    name = "hyperparameters"
    output = "lr"
    default_objective = "log_squares"

    @property
    def formula(self) -> str:
        return "lr = c·N^p·D^q" + (f", {self.batch} = c_batch·D^r" if self.batch else "")

    def bind(self, runs: pd.DataFrame) -> Self:
        if not (isinstance(self.tolerance, Real) and self.tolerance >= 0):
            raise InputError(f"tolerance is a share of the best loss, such as 0.0025; got {self.tolerance!r}.")
        return replace(self, batch=self.batch or batch_column(runs) or "")

    def select(self, runs: pd.DataFrame) -> Selection:
        selection = finished_runs(runs, also=["lr", self.batch] if self.batch else ["lr"])
        rows = selection.rows
        selection = selection.warn(mixed_recipes(rows))
        pair, setting = size_length_groups(rows), replicate_groups(rows)
        worse = above_best(rows, setting, pair, self.tolerance)
        alone = pd.Series(setting, rows.index).groupby(pair).transform("nunique") < 2
        selection = selection.without(alone, "no other rate or batch size was tried at this size and length")
        reason = f"over {self.tolerance:.2%} above the best loss at this size and length"
        selection = selection.without(worse[selection.rows.index], reason)
        if self.batch == "batch_size":
            return selection.warn("The table has no batch_tokens, so batch sizes are in its own unit, not in tokens.")
        return selection

    def check(self, rows: pd.DataFrame) -> None:
        if (count := len(set(size_length_groups(rows)))) < 2:
            raise TooFewRunsError(
                f"{origin(rows).source}: the hyperparameters law needs several rates tried at each of 2 or more pairs "
                f"of size and length, and the table has {count}. Add an axis of rates, each twice the last."
            )

    def units(self, rows: pd.DataFrame) -> np.ndarray:
        return size_length_groups(rows)

    def estimate(self, rows: pd.DataFrame, objective: Objective, weights: np.ndarray) -> Estimate:
        require_log_squares(self.name, objective)
        logs = np.log(rows[["params", "tokens"]].to_numpy())
        varies = np.array([count_levels(rows[name]) > 1 for name in self.inputs])
        # Where D moves in step with N, as at fixed tokens per parameter, the rate's whole trend is given to N.
        for_rate, for_batch = varies & [True, not collinear(rows)], varies & [False, True]

        def law(column: str, used: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, ...]:
            found = regress(logs[:, used], np.log(rows[column].to_numpy()), weights)
            exponents = np.zeros((2, len(weights)))
            exponents[used] = found[:, 1:].T
            return np.exp(found[:, 0]), *exponents

        def refit(weights: np.ndarray) -> dict[str, np.ndarray]:
            found = dict(zip("cpq", law("lr", for_rate, weights), strict=True))
            if self.batch:
                found["c_batch"], _, found["r"] = law(self.batch, for_batch, weights)
            return found

        best = {name: float(value[0]) for name, value in refit(weights[None, :]).items()}
        misses = np.log(self.evaluate(best, self.features(rows)) / rows["lr"].to_numpy())
        return Estimate(best, float(misses @ misses), refit)

    def evaluate(self, c: Arrays, x: Arrays) -> np.ndarray:
        return c["c"] * x["params"] ** c["p"] * x["tokens"] ** c["q"]

    def outputs(self, c: Arrays, x: Arrays) -> dict[str, np.ndarray]:
        batch = {self.batch: c["c_batch"] * x["tokens"] ** c["r"]} if self.batch else {}
        return {"lr": self.evaluate(c, x), **batch}
