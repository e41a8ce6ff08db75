"""`forecast`: the best prediction of larger runs, with a range that was tested on the user's own table."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property, partial
from itertools import product
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from cs_scaling.config.devices import parse_budget
from cs_scaling.errors import InputError
from cs_scaling.io.units import format_count, positive
from cs_scaling.laws.allocation import Allocation, CostModel, FlopCount
from cs_scaling.laws.arguments import Amount, as_arrays, as_budgets
from cs_scaling.laws.display import Displayed
from cs_scaling.laws.ensemble import (
    FREE_FORMS,
    Ensemble,
    EnsembleConfig,
    Fold,
    backtest_members,
    build_ensemble,
    usual_members,
)
from cs_scaling.laws.experts import TotalParams, expert_config, largest_within
from cs_scaling.laws.fitting import poor_fit
from cs_scaling.laws.forms import make_form
from cs_scaling.laws.forms.base import Formula
from cs_scaling.laws.forms.curves import Power
from cs_scaling.laws.forms.surfaces import Overtraining
from cs_scaling.laws.grouping import collinear, experts_of, varies_experts
from cs_scaling.laws.members import Member, run_weights
from cs_scaling.laws.prior import LEAST_PARAMS
from cs_scaling.laws.repeats import CHEAP_EPOCHS, data_sizes
from cs_scaling.laws.screening import Exclusion, TooFewRunsError, loss_runs, without_diverged
from cs_scaling.laws.tables.runs import Table, at_one_length, gives_lengths, load_runs, origin
from cs_scaling.laws.targets import are_budgets, load_targets, only_length, target_sizes
from cs_scaling.laws.trends import NoBestSizeError, largest_off_trend, missing_trend, optimum_out_of_reach

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_EMPHASES = (0.0, 0.5, 1.0)
_SIZES = ["params", "tokens", "flops"]


@dataclass(frozen=True, eq=False, repr=False)
class Forecast(Displayed):
    """What `forecast` returns.

    `predictions` has a row for each run asked about, then one for each budget: `params`, `tokens`, `flops`, `loss`,
    the 90% range `low` to `high`, and `reach`, its compute over the largest fitted run's. A budget's row adds the 90%
    range of the best size, `params_low` to `params_high`, and the share by which the loss is higher at each of those
    ends, `params_low_cost` and `params_high_cost`. `backtest` has a row for each run hidden in each `fold`: its sizes,
    `observed`, `predicted`, `error` and `reach`. Where the runs have experts, all rows add `experts`, and predictions
    add `params_total`. `ensemble` and `cost` are internal, and may change.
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

    def _given(self, unique_tokens: np.ndarray | float, experts: np.ndarray | float) -> Ensemble:
        """The ensemble for runs that have this much data, and so many experts."""
        return replace(self.ensemble, unique_tokens=unique_tokens).with_experts(experts)

    @property
    def mean_error(self) -> float:
        """The mean absolute relative error on the fitted runs; `folds` has the error on hidden ones.

        Runs count by the root of their compute, since the fits are meant to follow the larger ones.
        """
        params, tokens, loss = self.runs[["params", "tokens", "loss"]].to_numpy().T
        predicted = self._given(data_sizes(self.runs), experts_of(self.runs)).loss(params, tokens)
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
        laws = ", ".join(f"{law} {share:.0%}" for law, share in shares.items() if share >= 0.005)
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
        if (reason := missing_trend(runs := self.commonest_runs)) or not _splits_budgets(self.ensemble):
            return reason
        return optimum_out_of_reach(runs, self.ensemble.with_experts(experts_of(runs)[0]).loss)

    def predict(self, params: Any = None, tokens: Any = None, flops: Any = None, experts: Any = None) -> pd.DataFrame:
        """Rows like those of `predictions`, with no further fitting. Give two of the sizes, as numbers or arrays."""
        given = {"params": params, "tokens": tokens, "flops": flops, "experts": experts}
        arrays = as_arrays({name: values for name, values in given.items() if values is not None})
        if len(arrays.keys() - {"experts"}) < (1 if (length := only_length(self.runs)) else 2):
            raise InputError("Give two of params, tokens and flops, as in predict(params=7e9, tokens=140e9).")
        return self._at(load_targets({name: array.ravel() for name, array in arrays.items()}, length=length))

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
        flops, cost = (
            parse_budget(flops),
            self.cost.limited(inference_tokens, unique_tokens, max_params, max_params_total),
        )
        if self.no_best_size:
            raise NoBestSizeError.of(self.runs, self.no_best_size)
        data = self.unique_tokens if unique_tokens is None else cost.max_tokens
        choices = self.experts_tried if experts is None else [positive("experts", experts, "8")]
        return min((self._allocate(flops, cost, data, each) for each in choices), key=lambda run: run.loss)

    def _allocate(self, flops: float, cost: CostModel, unique_tokens: float, experts: float) -> Allocation:
        ensemble = self._given(unique_tokens, experts)
        cost = replace(cost, max_params=min(cost.max_params, largest_within(self.runs, experts, cost.max_params_total)))
        if not _splits_budgets(ensemble):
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

    def _at(self, targets: pd.DataFrame) -> pd.DataFrame:
        if are_budgets(targets):
            return self.frontier(targets["flops"])
        if "experts" not in targets and varies_experts(self.runs):
            raise InputError("The runs differ in their number of experts, so each run to predict needs `experts` too.")
        experts = experts_of(targets) if "experts" in targets else np.full(len(targets), self.experts_tried[0])
        return self._rows(self._data_for(targets), experts, *target_sizes(targets, self.cost.count))

    def _data_for(self, targets: pd.DataFrame) -> np.ndarray:
        """The unique tokens of each run to predict: its own where it gives them, or else the table's."""
        own = targets.reindex(columns=["unique_tokens"])["unique_tokens"].to_numpy(dtype=float)
        return np.where(own > 0, own, self.unique_tokens)

    def _rows(
        self, unique: np.ndarray | float, experts: np.ndarray, params: np.ndarray, tokens: np.ndarray, flops: np.ndarray
    ) -> pd.DataFrame:
        ensemble = self._given(unique, experts)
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
        return table if self.gives_lengths else table.assign(tokens=np.nan, flops=np.nan)

    def plot(self, *, ax: "Axes | None" = None) -> "Figure":
        """The runs, the best loss for each budget with its range, and the predictions."""
        from cs_scaling.plots.laws import plot_frontier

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


def forecast(
    table: Table,
    at: Table | None = None,
    budgets: Amount | Iterable[Amount] | None = None,
    *,
    law: str | Callable[..., Any] | None = None,
    columns: Mapping[str, str] | None = None,
    where: str | None = None,
    inference_tokens: Amount = 0,
    unique_tokens: Amount | None = None,
    max_params: Amount | None = None,
    max_params_total: Amount | None = None,
) -> Forecast:
    """Predict the loss of the runs in `at`, and of the best run for each of `budgets`, with 90% ranges.

    `at` is a table with any two of params, tokens and flops. With neither `at` nor `budgets`, the budget is ten times
    the largest run's. `law` restricts the method to one law in params and tokens, by name or as a function.
    A budget also pays for serving `inference_tokens`, and its size is at most `max_params`. `unique_tokens` is how
    much data the runs to predict will have, by default the table's; repeats count for less. Where the runs differ in
    `experts`, a budget also gets the best number of those, with at most `max_params_total` parameters in all.
    Where the runs give no best size, a budget raises `NoBestSizeError`, and there is no default one.
    Nothing is random, and nothing is resampled.
    """
    if isinstance(at, int | float):
        raise InputError(f"`at` is a table of runs to predict. For a budget, write forecast(table, budgets={at:g}).")
    runs = load_runs(table, columns=columns, where=where)
    targets = None if at is None else load_targets(at, columns, only_length(runs))
    asked = [] if budgets is None else as_budgets(budgets)
    also = ["experts"] * (varies_experts(runs) and (law is None or "experts" in make_form(law, {}).inputs))
    selection = without_diverged(loss_runs(at_one_length(runs) if also else runs, also))
    rows = selection.rows
    with selection.explaining_exclusions():
        usual = expert_config if varies_experts(rows) else default_config
        config = usual(rows) if law is None else _config_for_law(law, runs)
        config.members[0].form.check(rows)
    cost = CostModel(FlopCount.of(rows)).limited(inference_tokens, None, max_params, max_params_total)
    data = None if unique_tokens is None else positive("unique_tokens", unique_tokens, "1e11")
    folds = backtest_members(rows, config.members)
    ensemble = build_ensemble(rows, config, [member.fit(rows) for member in config.members], folds)
    backtest = _backtest_table(folds, ensemble.weights)
    ensemble = replace(ensemble, unique_tokens=data or ensemble.unique_tokens)
    has_lengths, used = gives_lengths(runs), origin(runs).columns
    backtest = backtest if has_lengths else backtest.assign(tokens=np.nan, flops=np.nan)
    result = Forecast(ensemble, backtest, pd.DataFrame(), selection.excluded, (), used, cost, has_lengths)

    if targets is None and not asked and not result.no_best_size:
        asked = [10 * rows["flops"].max()]
    parts = [] if targets is None else [result._at(targets)]
    parts += [result.frontier(asked)] if asked or not parts else []
    result = replace(result, predictions=pd.concat(parts, ignore_index=True))
    first_budget = 0 if targets is None or are_budgets(targets) else len(targets)
    unique = np.full(len(result.predictions), result.unique_tokens)
    if targets is not None and first_budget:
        unique[:first_budget] = result._data_for(targets)
    warnings = _forecast_warnings(result, result.predictions[first_budget:], unique)
    return replace(result, warnings=(*selection.warnings, *warnings))


def default_config(rows: pd.DataFrame) -> EnsembleConfig:
    """The usual method, or the richest simpler one that these runs can support."""
    members = partial(usual_members, prior_applies=rows["params"].max() >= LEAST_PARAMS)
    if all(form.can_fit(rows) for form in FREE_FORMS) and not collinear(rows):
        return EnsembleConfig(members(*FREE_FORMS))
    for form in (Overtraining(), Power(), Power(fixed={"E": 0.0})):
        if form.can_fit(rows):
            return EnsembleConfig(members(form), untested=2 * EnsembleConfig.untested)
    raise TooFewRunsError(
        f"{origin(rows).source}: a forecast needs at least 3 usable runs that differ in compute, and the table has "
        f"{rows['flops'].nunique()}. For a good one, train 4 sizes, each at 3 lengths."
    )


def _config_for_law(law: str | Callable[..., Any], runs: pd.DataFrame) -> EnsembleConfig:
    form = make_form(law, {}).bind(runs)
    if not isinstance(form, Formula) or form.output != "loss" or not set(form.inputs) <= {*_SIZES, "experts"}:
        raise InputError(
            f"The {form.name} law cannot forecast: that takes a formula for the loss in params and tokens."
        )
    return EnsembleConfig(tuple(Member(form, emphasis) for emphasis in _EMPHASES))


def _splits_budgets(ensemble: Ensemble) -> bool:
    return {"params", "tokens"} <= set(ensemble.fits[0].member.form.inputs) and not collinear(ensemble.runs)


def _backtest_table(folds: Sequence[Fold], weights: np.ndarray) -> pd.DataFrame:
    columns, tables = ["fold", *_SIZES, "observed", "predicted", "error", "reach"], []
    for number, fold in enumerate(folds, 1):
        ratio, observed = np.exp(weights @ fold.errors), fold.hidden["loss"]
        found = {"observed": observed, "predicted": observed * ratio, "error": ratio - 1, "reach": fold.reach}
        shown = [*columns, *["experts"] * ("experts" in fold.hidden)]
        tables.append(fold.hidden.assign(fold=number, **found)[shown])
    return pd.concat(tables) if tables else pd.DataFrame(columns=columns, dtype=float)


def _forecast_warnings(result: Forecast, allocated: pd.DataFrame, unique: np.ndarray) -> Iterator[str]:
    """`allocated` are the predictions whose size was chosen for a budget, and `unique` the data of each prediction."""
    folds, reach = result.folds, result.predictions["reach"].max()
    if not (is_one_length := only_length(result.runs)):
        yield from [result.no_best_size] if result.no_best_size else largest_off_trend(result.commonest_runs)
    yield from _untried_experts(result, allocated)
    yield from poor_fit("the forecast", result.mean_error)
    if folds.empty:
        yield (
            f"Too little evidence: {result.n_runs} runs are too few for a backtest, so the range is a wide guess. "
            "Train at least 4 sizes, each at 3 lengths."
        )
    elif len(folds) == 1:
        yield "Little evidence: the range rests on a single backtest. Add smaller sizes, which cost little."
    if (widest := (result.predictions["high"] / result.predictions["loss"]).max() - 1) > 0.1:
        yield (
            f"The range reaches {widest:.0%} above the forecast: these runs say little about that far. "
            "Add runs nearer to the target, and see what `audit` finds."
        )
    if len(folds) and reach > 3 * folds["reach"].max():
        yield (
            f"The forecast reaches {format_count(reach)} times the largest run's compute, and the backtest only "
            f"{folds['reach'].max():.3g} times. The range assumes that errors keep growing at the same rate."
        )
    if is_one_length:
        if ((result.predictions["tokens"] / is_one_length - 1).abs() > 0.02).any():
            yield f"All runs have {format_count(is_one_length)} tokens, and the forecast is for that length alone."
    elif not _splits_budgets(result.ensemble):
        kept = " Budgets keep the best run's tokens per parameter." if len(allocated) else ""
        yield f"This forecast cannot tell the effect of size from that of length; train 3 sizes at 3 lengths.{kept}"
    else:
        yield from _untried_ratio(result.runs, allocated)
    if (epochs := (result.predictions["tokens"] / unique).max()) > CHEAP_EPOCHS:
        yield (
            f"The forecast repeats the unique tokens for up to {epochs:.3g} epochs. It counts repeats for less, but "
            f"past about {CHEAP_EPOCHS} epochs a large model may overfit, and do much worse. Add data."
        )


def _untried_ratio(runs: pd.DataFrame, allocated: pd.DataFrame) -> Iterator[str]:
    tried, chosen = (table["tokens"] / table["params"] for table in (runs, allocated))
    if len(outside := chosen[~chosen.between(tried.min(), tried.max())]):
        ratio = outside.iloc[0]
        yield (
            f"The best size is a guess: it has {ratio:.3g} tokens per parameter, and the runs have {tried.min():.3g} "
            f"to {tried.max():.3g}. Add {'shorter runs of larger' if ratio < tried.min() else 'longer runs of smaller'}"
            " models."
        )


def _untried_experts(result: Forecast, allocated: pd.DataFrame) -> Iterator[str]:
    if "experts" not in result.predictions:
        return
    fewest, *_, most = result.experts_tried * 2
    if not result.predictions["experts"].between(fewest, most).all():
        yield f"The runs have {fewest:g} to {most:g} experts. The range does not cover a number outside that."
    if fewest < most and (allocated["experts"] == most).any() and math.isinf(result.cost.max_params_total):
        yield (
            f"The most experts that were tried, {most:g}, do best, and more may do better still. To keep the model "
            "within its memory, give --max-params-total."
        )
