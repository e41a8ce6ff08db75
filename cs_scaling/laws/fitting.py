"""`fit` and the `Law` that it returns: select the runs, estimate the coefficients, and bootstrap their intervals."""

import json
import math
import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import asdict, dataclass, field, fields, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from cs_scaling.config.devices import parse_budget
from cs_scaling.errors import InputError, did_you_mean
from cs_scaling.io.files import typed_path, write_atomically
from cs_scaling.io.units import positive
from cs_scaling.laws.allocation import Allocation, CostModel, FlopCount, LossAt, budget_for
from cs_scaling.laws.arguments import Amount
from cs_scaling.laws.bootstrap import MIN_UNITS, Draws, check_resampling, resample
from cs_scaling.laws.display import Displayed
from cs_scaling.laws.forms import make_form
from cs_scaling.laws.forms.base import Arrays, Estimate, Form, Formula
from cs_scaling.laws.forms.custom import Custom
from cs_scaling.laws.forms.frontiers import Envelope, Frontier
from cs_scaling.laws.forms.hyperparameters import Hyperparameters
from cs_scaling.laws.forms.surfaces import Surface
from cs_scaling.laws.grouping import collinear
from cs_scaling.laws.long_tables import usual_resamples
from cs_scaling.laws.screening import Exclusion, list_rows, loss_runs, seem_diverged
from cs_scaling.laws.seeds import what_to_resample
from cs_scaling.laws.solver import OBJECTIVES
from cs_scaling.laws.tables.runs import Table, load_runs, origin
from cs_scaling.laws.trends import NoBestSizeError, largest_off_trend, missing_trend, no_fall_with, optimum_out_of_reach

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

POOR_FIT = 0.03
"""The mean error past which a law does not describe its runs."""
FORMAT, VERSION = "cs_scaling.law", 1
_SAVED_COLUMNS = ("params", "tokens", "flops", "loss", "unique_tokens", "schedule", "run", "run_id", "warmup_steps")


@dataclass(frozen=True, eq=False, repr=False)
class Law(Displayed):
    """What `fit` returns.

    `runs` are the rows that were fitted, `excluded` the others with their reasons, and `columns` the table's name for
    each of our columns. `objective` is the minimum of the objective named `objective_name`.
    `form` and `draws` are internal, and may change.
    """

    form: Form
    coefficients: dict[str, float]
    objective: float
    objective_name: str
    runs: pd.DataFrame
    excluded: tuple[Exclusion, ...] = ()
    warnings: tuple[str, ...] = ()
    columns: Mapping[str, str] = field(default_factory=dict)
    draws: Draws = field(default_factory=Draws)

    @property
    def name(self) -> str:
        return self.form.name

    @property
    def formula(self) -> str:
        return self.form.formula

    @property
    def n_runs(self) -> int:
        return len(self.runs)

    @cached_property
    def intervals(self) -> dict[str, tuple[float, float]]:
        """The 90% bootstrap interval of each coefficient; empty where there were no resamples."""
        return {name: self.draws.interval(values) for name, values in self.draws.values.items()}

    @cached_property
    def residuals(self) -> pd.DataFrame:
        """The fitted points with `observed`, `predicted`, and `error`: predicted/observed − 1."""
        points = self.form.points(self.runs) if isinstance(self.form, Frontier) else self.runs
        return self._compared(points, self.coefficients)

    @property
    def mean_error(self) -> float:
        """The mean absolute relative error on the fitted runs. A forecast's is larger."""
        return float(self.residuals["error"].replace([np.inf, -np.inf], np.nan).abs().mean())

    def predict(self, *, of: str | None = None, **inputs: Any) -> Any:
        """The law's output at numbers or arrays, as in `predict(params=7e9, tokens=140e9)`.

        `of` picks among several outputs: `of="batch_tokens"` for `hyperparameters`, `of="params"` for `isoflop`.
        """
        outputs = self.form.outputs(self.coefficients, self.form.arguments(inputs))
        if (name := of or self.form.output) not in outputs:
            raise InputError(f"The {self.name} law does not predict {name!r}. {did_you_mean(name, outputs)}")
        return outputs[name] if np.ndim(outputs[name]) else float(outputs[name])

    @cached_property
    def no_best_size(self) -> str | None:
        """Why these runs give no best size for a budget, and which runs would; or else None."""
        if not (self.form.is_surface or isinstance(self.form, Frontier)):
            return None
        if (reason := missing_trend(self.runs)) or isinstance(self.form, Frontier) or collinear(self.runs):
            return reason
        return optimum_out_of_reach(self.runs, self._surface(self.coefficients, math.inf))

    def _surface(self, c: Arrays, unique: float) -> LossAt:
        return lambda n, d: self.form.evaluate(c, {"params": n, "tokens": d, "unique_tokens": unique})

    def allocate(
        self,
        flops: Amount | None = None,
        *,
        loss: float | None = None,
        inference_tokens: Amount = 0,
        unique_tokens: Amount | None = None,
    ) -> Allocation:
        """The best size and length for a budget of `flops`, or the cheapest that reaches `loss`.

        The budget also pays for `inference_tokens`. With `unique_tokens`, the `data_constrained` law weighs repeating
        them, and any other law trains on no more than that. Raises `NoBestSizeError` where the runs give no best size.
        """
        if (flops is None) == (loss is None):
            raise InputError("Give a budget or a target, and not both: allocate(1e21) or allocate(loss=2.1).")
        budget = None if flops is None else parse_budget(flops)
        target = 0.0 if loss is None else positive("The target loss", loss, "2.1")
        if self.no_best_size:
            raise NoBestSizeError.of(self.runs, self.no_best_size)
        if isinstance(self.form, Frontier):
            if inference_tokens or unique_tokens is not None:
                raise InputError(f"The {self.name} law knows only the optimum. For other loads, use --law chinchilla.")
            return self._on_frontier(budget or budget_for(lambda flops: self.predict(flops=flops), target))
        if not self.form.is_surface:
            raise InputError(f"The {self.name} law gives no loss for a size and a length. Use --law chinchilla.")
        cost = CostModel(FlopCount.of(self.runs)).limited(inference_tokens, unique_tokens)
        unique = cost.max_tokens
        if "unique_tokens" in self.form.inputs:  # such a law may repeat them
            cost = replace(cost, max_tokens=math.inf)
        best = self._surface(self.coefficients, unique)
        budget = budget or budget_for(lambda flops: cost.best_loss(best, flops), target)
        allocation = cost.allocate(best, budget)
        if not self.draws.values:
            return allocation
        drawn = self._surface({name: values[:, None] for name, values in self.draws.values.items()}, unique)
        sizes = cost.best_params(drawn, budget)
        return replace(allocation, params_interval=self.draws.interval(sizes))

    def _on_frontier(self, flops: float) -> Allocation:
        best = {name: self.predict(flops=flops, of=name) for name in ("params", "tokens", "loss")}
        if not self.draws.values:
            return Allocation(flops, **best)
        sizes = self.form.outputs(self.draws.values, {"flops": flops})["params"]
        return Allocation(flops, **best, params_interval=self.draws.interval(sizes))

    @cached_property
    def backtest(self) -> pd.DataFrame:
        """The errors on larger runs of the law refitted to the smaller, in up to four folds.

        The columns are those of `residuals`, with `fold` and `reach`: a run's size over the largest that its fold saw.
        """
        if not isinstance(self.form, Formula) or self.name == "multi_power":
            raise InputError(f"The {self.name} law has no backtest by size. Use forecast() to test predicted losses.")
        scale, tables = self.form.scale(self.runs), []
        for fold, seen in enumerate(self.form.folds(self.runs), 1):
            found = self.form.estimate(self.runs[seen], OBJECTIVES[self.objective_name], np.ones(seen.sum()))
            table = self._compared(self.runs[~seen], found.coefficients)
            tables.append(table.assign(fold=fold, reach=scale[~seen] / scale[seen].max()))
        return pd.concat(tables) if tables else self.residuals[:0].assign(fold=0, reach=1.0)

    def _compared(self, rows: pd.DataFrame, coefficients: Arrays) -> pd.DataFrame:
        predicted, observed = self.form.evaluate(coefficients, self.form.features(rows)), rows[self.form.output]
        shown = [name for name in dict.fromkeys((*self.form.inputs, "params", "tokens", "flops")) if name in rows]
        return rows[shown].assign(observed=observed, predicted=predicted, error=predicted / observed - 1)

    def plot(self, *, ax: "Axes | None" = None) -> "Figure":
        """The runs and the law, as a matplotlib figure."""
        from cs_scaling.laws.figures import law_figure

        return law_figure(self.form, self.coefficients, self.runs, self.residuals, ax)

    def to_dict(self) -> dict[str, Any]:
        return {
            "law": self.name,
            "formula": self.formula,
            "n_runs": self.n_runs,
            "coefficients": self.coefficients,
            "intervals": {name: list(interval) for name, interval in self.intervals.items()},
            "objective": self.objective,
            "objective_name": self.objective_name,
            "mean_error": self.mean_error,
            "columns": dict(self.columns),
            "excluded": [asdict(exclusion) for exclusion in self.excluded],
            "warnings": list(self.warnings),
        }

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the law as JSON at full precision, for `load_law`."""
        options = {each.name: getattr(self.form, each.name) for each in fields(self.form) if each.name != "function"}
        columns = dict.fromkeys((*self.form.inputs, self.form.output, *_SAVED_COLUMNS))
        content = {
            "format": FORMAT,
            "version": VERSION,
            **self.to_dict(),
            "own_function": isinstance(self.form, Custom),
            "options": options,
            "rows": (self.runs.index + 1).tolist(),
            "runs": {name: self.runs[name].tolist() for name in columns if name in self.runs},
            "resampled_units": self.draws.units,
            "resamples": {name: values.tolist() for name, values in self.draws.values.items()},
        }
        strict = json.loads(json.dumps(content, default=float), parse_constant=lambda _: None)  # JSON has no NaN
        if (target := typed_path(path)).is_dir():
            raise InputError(f"{path}: that is a folder. Name a file, such as law.json.")
        write_atomically(target, json.dumps(strict, indent=1) + "\n")

    def summary(self) -> pd.DataFrame:
        """Each coefficient's `value`, and the `low` and `high` ends of its interval where there are any."""
        rows = {name: (value, *self.intervals.get(name, (np.nan, np.nan))) for name, value in self.coefficients.items()}
        return pd.DataFrame.from_dict(rows, orient="index", columns=["value", "low", "high"]).dropna(axis=1, how="all")

    def _display(self) -> tuple[str, pd.DataFrame, tuple[str, ...]]:
        left_out = f", {len(self.excluded)} left out" if self.excluded else ""
        headline = f"{self.name}: {self.formula} ({self.n_runs} runs{left_out}; mean error {self.mean_error:.2%})"
        return headline, self.summary(), self.warnings


def fit(
    table: Table,
    law: str | Callable[..., Any] = "chinchilla",
    *,
    objective: str | None = None,
    resamples: int | None = None,
    seed: int = 0,
    columns: Mapping[str, str] | None = None,
    where: str | None = None,
    **options: Any,
) -> Law:
    """Fit a law, given by name or as a function, to anything that `load_runs` reads.

    `objective` is `huber` (on the log of the loss; the default for most laws), `squares` or `log_squares`.
    `resamples` is the size of the bootstrap, 1,000 for most laws; 0 skips it. `options` are the law's own, such as
    `x` and `y` for `power`, `method` for `isoflop`, or `fixed={"E": 0}`.
    """
    form = make_form(law, options)
    objective = objective or form.default_objective
    if objective not in OBJECTIVES:
        raise InputError(f"There is no objective {objective!r}. {did_you_mean(objective, OBJECTIVES)}")
    runs = load_runs(table, columns=columns, where=where)
    resamples = usual_resamples(form.default_resamples, len(runs)) if resamples is None else resamples
    check_resampling(resamples, seed)
    form = form.bind(runs)
    # An envelope falls whatever the runs do, so they are judged before it is drawn.
    if isinstance(form, Envelope) and (reason := missing_trend(loss_runs(runs).rows)):
        raise NoBestSizeError.of(runs, reason)
    selection = form.select(runs)
    rows = selection.rows
    with selection.explaining_exclusions():
        form.check(rows)
    estimate = form.estimate(rows, OBJECTIVES[objective], np.ones(len(rows)))
    draws = resample(estimate.refit, _resampling_units(form, estimate, rows), resamples, seed)
    used = origin(runs).columns
    fitted = Law(form, estimate.coefficients, estimate.objective, objective, rows, selection.excluded, (), used, draws)
    return replace(fitted, warnings=(*selection.warnings, *_fit_warnings(fitted, estimate, resamples)))


def _resampling_units(form: Form, estimate: Estimate, rows: pd.DataFrame) -> list[np.ndarray]:
    if not isinstance(form, Surface):
        return [form.units(rows)]
    errors = np.log(form.evaluate(estimate.coefficients, form.features(rows)) / rows["loss"].to_numpy())
    return what_to_resample(rows, form.units(rows), errors)


def poor_fit(what: str, mean_error: float) -> Iterator[str]:
    """A warning, if a law of the loss misses the very runs that it was fitted to."""
    if mean_error > POOR_FIT:
        yield (
            f"Poor fit: {what} misses the runs that it was fitted to by {mean_error:.1%} on average, where a sound "
            "ladder gives about 1%. Do not rely on what it predicts. Look for runs that are badly tuned, far too "
            "short, repeating their data, or already at the lowest loss that the task allows."
        )


def _poor_fit_of_output(law: Law) -> Iterator[str]:
    """A score may be near 0 or span decades, so its errors are large only beside how much it varies."""
    observed, predicted = law.residuals[["observed", "predicted"]].to_numpy(dtype=float).T
    if min(observed.min(), predicted.min()) > 0 and law.objective_name != "squares":
        observed, predicted = np.log(observed), np.log(predicted)
    missed, spread = np.abs(predicted - observed).mean(), np.abs(observed - observed.mean()).mean()
    if law.mean_error > POOR_FIT and missed > spread / 3:
        yield (
            f"Poor fit: the {law.name} law misses {law.form.output} by {law.mean_error:.1%} on average, so "
            f"{' and '.join(law.form.inputs)} leaves much of it unexplained. Do not rely on what it predicts. Check "
            "--x and --y, or fit like runs alone with --where."
        )


def _trend_warnings(law: Law) -> Iterator[str]:
    if law.no_best_size:
        yield law.no_best_size
    elif law.form.is_surface:
        yield from largest_off_trend(law.runs)
    elif law.form.output == "loss" and law.form.inputs in (("params",), ("tokens",), ("flops",)):
        yield from no_fall_with(law.runs, *law.form.inputs)


def _fit_warnings(law: Law, estimate: Estimate, resamples: int) -> Iterator[str]:
    yield from _trend_warnings(law)
    if law.form.output == "loss":
        yield from poor_fit(f"the {law.name} law", law.mean_error)
    elif not isinstance(law.form, Hyperparameters):  # the best rate and batch are only known to a step of their grid
        yield from _poor_fit_of_output(law)
    if not estimate.converged:
        yield "The solver was still creeping when it stopped: these runs barely determine the coefficients."
    for name in estimate.at_bounds:
        yield (
            f"The {law.name} law's {name} ended at a limit of its range ({law.coefficients[name]:.3g}), so these runs "
            "do not determine it."
        )
    if resamples and law.draws.units < MIN_UNITS:
        yield f"There are no intervals: they need {MIN_UNITS} independent runs, and the table has {law.draws.units}."
    elif resamples and (units := law.form.units(law.runs).max() + 1) < 8:
        yield f"The intervals are rough: they rest on {units} independent runs, trunks or budgets."
    if isinstance(law.form, Formula) and law.n_runs <= law.form.free + 1:
        yield f"{law.n_runs} runs for {law.form.free} coefficients: a close fit says nothing about the law. Add runs."
    if isinstance(law.form, Surface):
        if collinear(law.runs):
            yield (
                "Tokens follow from size in these runs, so the effects of the two cannot be told apart, and "
                "allocations are guesses. Train some sizes for 4 times more and 4 times fewer tokens."
            )
        if (diverged := seem_diverged(law.runs)).any():
            yield (
                f"The loss in {list_rows(law.runs.index[diverged] + 1)} is far above that of smaller runs. "
                "If those runs failed, leave them out with --where."
            )
