"""What a forecast knows, and the questions that it answers without further fitting."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from itertools import product
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from cs_scaling.config.devices import parse_budget
from cs_scaling.errors import InputError
from cs_scaling.io.units import positive
from cs_scaling.laws.allocation import Allocation, CostModel
from cs_scaling.laws.arguments import Amount, as_arrays, as_budgets
from cs_scaling.laws.display import Displayed
from cs_scaling.laws.ensemble import Ensemble
from cs_scaling.laws.experts import TotalParams, largest_within
from cs_scaling.laws.grouping import experts_of, varies_experts
from cs_scaling.laws.members import run_weights
from cs_scaling.laws.repeats import data_sizes
from cs_scaling.laws.scores import ScoreForecast
from cs_scaling.laws.screening import Exclusion
from cs_scaling.laws.targets import are_budgets, load_targets, only_length, target_sizes
from cs_scaling.laws.trends import NoBestSizeError, missing_trend, optimum_out_of_reach

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure


@dataclass(frozen=True, eq=False, repr=False)
class Forecast(Displayed):
    """What `forecast` returns.

    `predictions` has a row for each run asked about, then one for each budget: `params`, `tokens`, `flops`, `loss`,
    the 90% range `low` to `high`, and `reach`, its compute over the largest fitted run's. A budget's row adds the 90%
    range of the best size, `params_low` to `params_high`, and the share by which the loss is higher at each of those
    ends, `params_low_cost` and `params_high_cost`. `backtest` has a row for each run hidden in each `fold`: its sizes,
    `observed`, `predicted`, `error` and `reach`. Where the runs have experts, all rows add `experts`, and predictions
    add `params_total`. With a score, they add `score`, `score_low` and `score_high`, and the same three of the task's
    loss, `via`. `ensemble`, `cost` and `score` are internal, and may change.
    """

    ensemble: Ensemble
    backtest: pd.DataFrame
    predictions: pd.DataFrame
    excluded: tuple[Exclusion, ...]
    warnings: tuple[str, ...]
    columns: Mapping[str, str]
    cost: CostModel = field(default_factory=CostModel)
    gives_lengths: bool = True
    """False for a study of experts whose table does not say how long its runs were."""
    score: ScoreForecast | None = None

    @property
    def runs(self) -> pd.DataFrame:
        return self.ensemble.runs

    @property
    def n_runs(self) -> int:
        return len(self.runs)

    @property
    def unique_tokens(self) -> float:
        """How much data there is, or infinity where nothing tells. Tokens beyond it count for less."""
        return float(self.ensemble.unique_tokens)

    @property
    def experts_tried(self) -> list[float]:
        return np.unique(experts_of(self.runs)).tolist()

    @property
    def commonest_runs(self) -> pd.DataFrame:
        """Those of the number of experts that has most. Trends in size and length are judged on them."""
        experts = pd.Series(experts_of(self.runs), self.runs.index)
        return self.runs[experts == experts.mode()[0]]

    @property
    def mean_error(self) -> float:
        """The mean absolute relative error on the fitted runs; `folds` has the error on hidden ones.

        Runs count by the root of their compute, since the fits are meant to follow the larger ones.
        """
        params, tokens, loss = self.runs[["params", "tokens", "loss"]].to_numpy().T
        predicted = self.ensemble.given(data_sizes(self.runs), experts_of(self.runs)).loss(params, tokens)
        return float(np.average(np.abs(predicted / loss - 1), weights=run_weights(self.runs, 0.5)))

    @property
    def members(self) -> pd.DataFrame:
        """Each fit that is averaged: its `law`, the power of compute that weighs its runs, and its own `weight`."""
        rows = [(fit.member.name, fit.member.emphasis) for fit in self.ensemble.fits]
        return pd.DataFrame(rows, columns=["law", "emphasis"]).assign(weight=self.ensemble.weights)

    @property
    def method(self) -> str:
        shares = self.members.groupby("law")["weight"].sum().sort_values(ascending=False)
        how = "with no backtest" if self.backtest.empty else "by backtest error"
        if len(shares := shares[shares >= 0.005]) == 1:
            others = ", which outweighs the others" * (self.members["law"].nunique() > 1)
            untested = ", with no backtest" * self.backtest.empty
            return f"a fit of one law ({shares.index[0]}){others}{untested}"
        laws = ", ".join(f"{share:.0%} {law}" for law, share in shares.items())
        return f"the mean of {len(self.members)} fits, weighted {how} ({laws})"

    @property
    def folds(self) -> pd.DataFrame:
        """The backtest by fold: runs `fitted` and `hidden`, the largest `reach`, `mean_error` and signed `bias`."""
        folds = self.backtest.assign(miss=self.backtest["error"].abs()).groupby("fold")
        table = folds.agg(
            hidden=("miss", "size"), reach=("reach", "max"), mean_error=("miss", "mean"), bias=("error", "mean")
        )
        table.insert(0, "fitted", self.n_runs - table["hidden"])
        return table.reset_index()

    @cached_property
    def no_best_size(self) -> str | None:
        """Why these runs give no best size for a budget, and which runs would; None where they give one."""
        if only_length(self.runs):
            return "All runs have one length, so a budget cannot be split. Give --at sizes and experts, or add lengths."
        if (reason := missing_trend(runs := self.commonest_runs)) or not self.ensemble.splits_budgets:
            return reason
        return optimum_out_of_reach(runs, self.ensemble.with_experts(experts_of(runs)[0]).loss)

    def predict(self, params: Any = None, tokens: Any = None, flops: Any = None, experts: Any = None) -> pd.DataFrame:
        """Rows like those of `predictions`, with no further fitting. Give two of the sizes, as numbers or arrays."""
        given = {"params": params, "tokens": tokens, "flops": flops, "experts": experts}
        arrays = as_arrays({name: values for name, values in given.items() if values is not None})
        if len(arrays.keys() - {"experts"}) < (1 if (length := only_length(self.runs)) else 2):
            raise InputError("Give two of params, tokens and flops, as in predict(params=7e9, tokens=140e9).")
        self._check_experts(arrays.get("experts", []))
        return self.at(load_targets({name: array.ravel() for name, array in arrays.items()}, length=length))

    def _check_experts(self, asked: np.ndarray | list[float]) -> None:
        if len(tried := self.experts_tried) == 1 and (np.fmax(asked, 1) != tried[0]).any():
            raise InputError(
                f"Every fitted run has experts = {tried[0]:g}. To predict another number, train 3 sizes with it."
            )

    def allocate(
        self,
        flops: Amount,
        *,
        inference_tokens: Amount = 0,
        unique_tokens: Amount | None = None,
        max_params: Amount | None = None,
        max_params_total: Amount | None = None,
        experts: float | None = None,
    ) -> Allocation:
        """The size, length and number of experts with the lowest forecast loss for a budget.

        The budget also pays for `inference_tokens`, and the size is at most `max_params`, or `max_params_total` with
        all experts counted; these are by default as given to `forecast`. The run trains on no more than
        `unique_tokens`, and without those it may repeat its data. It has `experts`, or the best number of those tried.
        Raises `NoBestSizeError` where the runs give no best size.
        """
        flops = parse_budget(flops)
        cost = self.cost.limited(inference_tokens, unique_tokens, max_params, max_params_total)
        if self.no_best_size:
            raise NoBestSizeError.of(self.runs, self.no_best_size)
        data = self.unique_tokens if unique_tokens is None else cost.max_tokens
        choices = self.experts_tried if experts is None else [positive("experts", experts, "8")]
        self._check_experts(choices)
        return min((self._allocate(flops, cost, data, each) for each in choices), key=lambda run: run.loss)

    def _allocate(self, flops: float, cost: CostModel, unique_tokens: float, experts: float) -> Allocation:
        ensemble = self.ensemble.given(unique_tokens, experts)
        cost = replace(cost, max_params=min(cost.max_params, largest_within(self.runs, experts, cost.max_params_total)))
        if not ensemble.splits_budgets:
            best = self.runs.loc[self.runs["loss"].idxmin()]
            size = min(best["params"] * (flops / best["flops"]) ** 0.5, cost.max_params)
            return replace(cost.run(ensemble.loss, flops, size), experts=experts)
        unlimited = replace(cost, max_params=math.inf)
        size = unlimited.best_params(ensemble.loss, flops).item()
        margin = ensemble.size_margin(unlimited, flops, size)
        low, high = np.minimum(size * np.exp([-margin, margin]), cost.largest(flops)).tolist()
        return replace(cost.allocate(ensemble.loss, flops), params_interval=(low, high), experts=experts)

    def frontier(self, budgets: Amount | Iterable[Amount]) -> pd.DataFrame:
        """Rows like those of `predictions` for the best run at each budget."""
        return self._allocated(map(self.allocate, as_budgets(budgets)))

    def by_experts(self, budgets: Amount | Iterable[Amount]) -> pd.DataFrame:
        """The same for each number of experts that was tried."""
        asked = product(as_budgets(budgets), self.experts_tried)
        return self._allocated(self.allocate(budget, experts=experts) for budget, experts in asked)

    def _allocated(self, runs: Iterable[Allocation]) -> pd.DataFrame:
        best = [
            (run.params, run.tokens, run.flops, run.experts, *(run.params_interval or [np.nan] * 2)) for run in runs
        ]
        params, tokens, flops, experts, *ends = np.reshape(best, (-1, 6)).T
        table = self._rows(self.unique_tokens, experts, params, tokens, flops)
        ensemble = self.ensemble.with_experts(experts)
        low, high = (ensemble.loss(end, self.cost.tokens(flops, end)) / table["loss"] - 1 for end in ends)
        reach = table["reach"] * tokens / (tokens + self.cost.inference_tokens / 3)
        return table.assign(
            reach=reach, params_low=ends[0], params_high=ends[1], params_low_cost=low, params_high_cost=high
        )

    def at(self, targets: pd.DataFrame) -> pd.DataFrame:
        if are_budgets(targets):
            return self.frontier(targets["flops"])
        if "experts" not in targets and varies_experts(self.runs):
            raise InputError("The runs differ in their number of experts, so each run to predict needs `experts` too.")
        experts = experts_of(targets) if "experts" in targets else np.full(len(targets), self.experts_tried[0])
        return self._rows(self.data_for(targets), experts, *target_sizes(targets, self.cost.count))

    def data_for(self, targets: pd.DataFrame) -> np.ndarray:
        """The unique tokens of each run to predict: its own where it gives them, or else the table's."""
        own = targets.reindex(columns=["unique_tokens"])["unique_tokens"].to_numpy(dtype=float)
        return np.where(own > 0, own, self.unique_tokens)

    def _rows(
        self, unique: np.ndarray | float, experts: np.ndarray, params: np.ndarray, tokens: np.ndarray, flops: np.ndarray
    ) -> pd.DataFrame:
        ensemble = self.ensemble.given(unique, experts)
        loss, margin = ensemble.loss(params, tokens), ensemble.margin(params, tokens)
        table = pd.DataFrame({"params": params, "tokens": tokens, "flops": flops, "loss": loss})
        table = table.assign(
            low=loss * np.exp(-margin), high=loss * np.exp(margin), reach=flops / self.runs["flops"].max()
        )
        if self.experts_tried != [1]:
            counts = {each: TotalParams.of(self.runs, each) for each in set(experts)}
            totals = [
                count.at(n) if (count := counts[each]) else np.nan for each, n in zip(experts, params, strict=True)
            ]
            table = table.assign(experts=experts, params_total=totals)
        if self.score:
            table = table.assign(**self.score.columns(params, tokens, unique, experts))
        return table if self.gives_lengths else table.assign(tokens=np.nan, flops=np.nan)

    def plot(self, *, ax: "Axes | None" = None) -> "Figure":
        """The runs, the best loss for each budget with its range, and the predictions; or a score against its loss."""
        from cs_scaling.plots.laws import plot_frontier

        if self.score:
            return self.score.plot(self.predictions, ax)
        if self.no_best_size and self.gives_lengths:  # so the line is the runs' own best
            reached = self.runs.groupby("flops")["loss"].min().cummin().reset_index()
            return plot_frontier(self.runs, reached, self.predictions, ax=ax)
        flops = self.runs["flops"]
        budgets = np.geomspace(flops.min(), max([10 * flops.max(), *(1.5 * self.predictions["flops"])]), 30)
        affordable = budgets[[self.cost.largest(budget) > 1 for budget in budgets]]
        return plot_frontier(self.runs, self.frontier(affordable), self.predictions, ax=ax)

    def to_dict(self) -> dict[str, Any]:
        folds = self.folds
        budgets = self.predictions["flops"][self.predictions.reindex(columns=["params_low"])["params_low"].notna()]
        return {
            "method": self.method,
            "members": self.members.to_dict("records"),
            "n_runs": self.n_runs,
            "mean_error": self.mean_error,
            "predictions": self.predictions.to_dict("records"),
            **({"by_experts": self.by_experts(budgets).to_dict("records")} if varies_experts(self.runs) else {}),
            **({"score": self.score.to_dict()} if self.score else {}),
            "no_best_size": self.no_best_size,
            "backtest": {
                "folds": folds.to_dict("records"),
                "mean_error": float(folds["mean_error"].mean()) if len(folds) else None,
                "reach": float(folds["reach"].max()) if len(folds) else None,
                "scatter": self.ensemble.scatter,
                "drift": self.ensemble.drift,
            },
            "columns": dict(self.columns),
            "excluded": [asdict(exclusion) for exclusion in self.excluded],
            "warnings": list(self.warnings),
        }

    def _display(self) -> tuple[str, pd.DataFrame, tuple[str, ...]]:
        folds = self.folds
        tested = f"; backtest error {folds['mean_error'].mean():.2%} out to {folds['reach'].max():.3g}× the compute"
        headline = f"Forecast from {self.n_runs} runs: {self.method}{tested if len(folds) else ''}"
        return headline, self.predictions, self.warnings
