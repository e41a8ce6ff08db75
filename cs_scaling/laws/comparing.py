"""`compare`: how much compute each recipe saves against a baseline, across scale."""

from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from cs_scaling.errors import InputError, did_you_mean
from cs_scaling.laws import checks
from cs_scaling.laws.allocation import FlopCount
from cs_scaling.laws.bootstrap import MAX_RESAMPLES, Draws, resample
from cs_scaling.laws.forms.base import Arrays, Estimate, Formula, TooFewRunsError
from cs_scaling.laws.forms.curves import Power
from cs_scaling.laws.forms.surfaces import Chinchilla
from cs_scaling.laws.law import as_html, as_text
from cs_scaling.laws.screening import (
    Exclusion,
    Selection,
    best_tuned,
    cells,
    count_levels,
    families,
    finished_runs,
    in_step,
    levels,
    seem_diverged,
    settings,
)
from cs_scaling.laws.solver import OBJECTIVES
from cs_scaling.laws.tables.runs import Table, load_runs, origin, split_runs

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

MAX_RECIPES = 50
SCALES = 5
FURTHEST = 1000
"""A multiplier past this factor, either way, is given as this."""
_BASELINES = ("baseline", "base", "adamw", "adam")


@dataclass(frozen=True, eq=False)
class Comparison:
    """What `compare` returns. A multiplier of 2 means that a recipe reaches the baseline's loss on half the FLOPs.

    `multipliers` has a row for each `recipe` at each of the baseline's budgets: `flops`, the baseline's `loss`, the
    `multiplier`, its 90% interval `low` to `high`, and whether it is `extrapolated` beyond the recipe's runs.
    `overall` has each recipe's geometric mean over those budgets, and `tuning` says how well each was tuned.
    """

    by: str
    baseline: str
    multipliers: pd.DataFrame
    overall: pd.DataFrame
    tuning: pd.DataFrame
    excluded: tuple[Exclusion, ...]
    warnings: tuple[str, ...]

    def plot(self, ax: "Axes | None" = None) -> "Figure":
        """Each recipe's multiplier against compute, with its interval."""
        from cs_scaling.plots.compare import plot_multipliers

        return plot_multipliers(self.multipliers, self.baseline, ax)

    def to_dict(self) -> dict[str, Any]:
        scales = {
            name: rows.drop(columns="recipe").to_dict("records") for name, rows in self.multipliers.groupby("recipe")
        }
        overall = self.overall.set_index("recipe").to_dict("index")
        return {
            "by": self.by,
            "baseline": self.baseline,
            "recipes": {name: found | {"scales": scales[name]} for name, found in overall.items()},
            "tuning": self.tuning.set_index("recipe").to_dict("index"),
            "excluded": [asdict(exclusion) for exclusion in self.excluded],
            "warnings": list(self.warnings),
        }

    def _headline(self) -> str:
        return f"Compute multipliers by {self.by}, against {self.baseline}"

    def __repr__(self) -> str:
        return as_text(self._headline(), self.multipliers, self.warnings)

    def _repr_html_(self) -> str:
        return as_html(self._headline(), self.multipliers, self.warnings)


@dataclass(frozen=True, eq=False)
class _Recipe:
    finished: Selection
    best: Selection

    @property
    def rows(self) -> pd.DataFrame:
        return self.best.rows

    @property
    def has_surface(self) -> bool:
        """Whether the runs tell the effects of size and length apart."""
        enough = min(count_levels(self.rows[name]) for name in ("params", "tokens")) >= 3
        return enough and len(set(cells(self.rows))) >= 7 and not in_step(self.rows)


def compare(
    table: Table,
    by: str,
    *,
    baseline: str | None = None,
    resamples: int = 400,
    seed: int = 0,
    columns: Mapping[str, str] | None = None,
    where: str | None = None,
) -> Comparison:
    """Compare the recipes that the column `by` names, each at its best rate, batch and split of the budget.

    The baseline is by default the recipe named `baseline` or `adamw`, or else the first in the table.
    """
    if not 0 <= resamples <= MAX_RESAMPLES or seed < 0:
        raise InputError(f"resamples must be from 0 to {MAX_RESAMPLES:,}, and seed 0 or more; got {resamples}, {seed}.")
    runs = load_runs(table, columns=columns, where=where)
    source, groups = origin(runs).source, split_runs(runs, by)
    if not 2 <= len(groups) <= MAX_RECIPES:
        raise InputError(
            f"{source}: {by} has {len(groups)} different values, and a comparison takes 2 to {MAX_RECIPES}."
        )
    usual = next((name for known in _BASELINES for name in groups if name.casefold() == known), next(iter(groups)))
    baseline = usual if baseline is None else str(baseline)
    if baseline not in groups:
        raise InputError(f"{source}: no run has {by} = {baseline!r}. {did_you_mean(baseline, groups)}")

    recipes = {name: _screened(rows) for name, rows in groups.items()}
    warnings = [warning for recipe in recipes.values() for warning in recipe.finished.warnings]
    tables, overall = [], []
    for name in [name for name in recipes if name != baseline]:
        try:
            scales, mean = _multipliers({baseline: recipes[baseline], name: recipes[name]}, resamples, seed, warnings)
        except TooFewRunsError as error:
            warnings.append(str(error))
            continue
        tables.append(scales.assign(recipe=name)[["recipe", *scales]])
        overall.append({"recipe": name, **mean})
    if not tables:
        raise TooFewRunsError(f"{source}: {warnings[-1]}")
    tuning = pd.DataFrame([{"recipe": name, **_effort(r)} for name, r in recipes.items() if len(r.rows)])
    excluded = sorted((e for recipe in recipes.values() for e in recipe.best.excluded), key=lambda e: e.row)
    doubts = tuple(dict.fromkeys([*warnings, *_unfairness(tuning)]))
    return Comparison(
        by, baseline, pd.concat(tables, ignore_index=True), pd.DataFrame(overall), tuning, (*excluded,), doubts
    )


def _screened(runs: pd.DataFrame) -> _Recipe:
    finished = finished_runs(runs)
    best = best_tuned(finished)
    return _Recipe(finished, best.without(seem_diverged(best.rows), "loss is far above that of smaller runs"))


def _multipliers(
    pair: Mapping[str, _Recipe], resamples: int, seed: int, warnings: list[str]
) -> tuple[pd.DataFrame, dict[str, float]]:
    """Both recipes get the same form and the same resamples, so that what the form misses in both cancels."""
    (base_name, base), (name, other) = pair.items()
    for label, recipe in pair.items():
        if (count := count_levels(recipe.rows["flops"], 0.1)) < 3:
            raise TooFewRunsError(f"{label} has finished runs at {count} budgets, and a comparison needs 3. Add some.")
    form: Formula = Chinchilla()
    fitted = [base.rows, other.rows]
    if not (base.has_surface and other.has_surface):
        fitted = [_best_by_budget(rows) for rows in fitted]
        form = Power() if min(count_levels(rows["flops"], 0.1) for rows in fitted) > 4 else Power(fixed={"E": 0.0})
    low, high = max(rows["flops"].min() for rows in fitted), min(rows["flops"].max() for rows in fitted)
    if low >= high:
        warnings.append(
            f"The runs of {name} and {base_name} have no budget in common, so this compares extrapolations."
        )
        low, high = base.rows["flops"].min(), base.rows["flops"].max()
    # The ends of a grid of sizes and lengths have only its corners, so the scales start a little inside.
    budgets = np.geomspace(low, high, SCALES + 1)[1:]
    wide = np.geomspace(low / FURTHEST, high * FURTHEST, 160)
    fits = [form.estimate(rows, OBJECTIVES["log_squares"], np.ones(len(rows))) for rows in fitted]

    def multipliers(base_fit: Arrays, other_fit: Arrays) -> tuple[np.ndarray, np.ndarray]:
        losses, curves = _frontier(form, base_fit, fitted[0], budgets), _frontier(form, other_fit, fitted[1], wide)
        needed = [np.interp(-loss, -curve, np.log(wide)) for loss, curve in zip(losses, curves, strict=True)]
        return (budgets / np.exp(needed)).clip(1 / FURTHEST, FURTHEST), losses

    def refit(weights: np.ndarray) -> dict[str, np.ndarray]:
        parts = np.split(weights, [len(fitted[0])], axis=1)
        return {"multipliers": multipliers(*(fit.refit(part) for fit, part in zip(fits, parts, strict=True)))[0]}

    (found,), (losses,) = multipliers(*(fit.coefficients for fit in fits))
    draws = resample(Estimate({}, 0.0, refit), _units(fitted), resamples, seed)
    if resamples and draws.units < 5:
        warnings.append(f"The interval for {name} is rough: it rests on {draws.units} independent sizes or runs.")
    drawn = draws.values.get("multipliers", np.full((1, SCALES), np.nan))
    scales = pd.DataFrame([_with_interval(found[i], drawn[:, i], draws) for i in range(SCALES)])
    beyond = ~pd.Series(budgets / found).between(fitted[1]["flops"].min() / 1.05, fitted[1]["flops"].max() * 1.05)
    scales = pd.concat([pd.DataFrame({"flops": budgets, "loss": losses}), scales], axis=1).assign(extrapolated=beyond)
    return scales, _with_interval(np.exp(np.log(found).mean()), np.exp(np.log(drawn).mean(axis=1)), draws)


def _with_interval(value: float, drawn: np.ndarray, draws: Draws) -> dict[str, float]:
    low, high = draws.interval(drawn)
    return {"multiplier": float(value), "low": min(low, float(value)), "high": max(high, float(value))}


def _best_by_budget(rows: pd.DataFrame) -> pd.DataFrame:
    """At each budget the best size, with its seeds."""
    mean = rows["loss"].groupby(cells(rows)).transform("mean")
    return rows[mean == mean.groupby(levels(rows["flops"], 0.1)).transform("min")]


def _units(fitted: list[pd.DataFrame]) -> np.ndarray:
    """What is drawn together: each size where runs share trunks, and otherwise each size and length."""
    both = pd.concat(fitted)
    if any(families(rows).max() + 1 < len(rows) for rows in fitted):
        return levels(both["params"], 0.05)
    return pd.factorize(levels(both["params"], 0.05) * len(both) + levels(both["tokens"], 0.05))[0]


def _frontier(form: Formula, coefficients: Arrays, rows: pd.DataFrame, budgets: np.ndarray) -> np.ndarray:
    """The best loss [fit, budget], among the numbers of tokens per parameter that were tried."""
    fits = {name: np.reshape(values, (-1, 1, 1)) for name, values in coefficients.items()}
    tried, count, flops = rows["tokens"] / rows["params"], FlopCount.of(rows), budgets[:, None]
    ratios = np.geomspace(tried.min(), tried.max(), 25)
    params = np.sqrt(flops / (6 * ratios))
    for _ in range(4):
        params = np.sqrt(flops * params / (count.per_token(params) * ratios))
    with np.errstate(all="ignore"):
        return form.evaluate(fits, {"params": params, "tokens": ratios * params, "flops": flops}).min(axis=2)


def _effort(recipe: _Recipe) -> dict[str, float]:
    """Usable runs, rates and batches tried for each size and length, and the share whose best rate is bracketed."""
    rows = recipe.finished.rows
    rungs = len(set(cells(rows)))
    try:
        open_ended = {
            row for finding in checks.learning_rate(checks.Study(recipe.finished, recipe.rows)) for row in finding.rows
        }
        bracketed = 1 - len(open_ended) / rungs
    except checks.CannotCheckError:
        bracketed = np.nan
    return {"runs": len(rows), "settings": len(set(settings(rows))) / rungs, "bracketed": bracketed}


def _unfairness(tuning: pd.DataFrame) -> Iterator[str]:
    if tuning["settings"].max() == 1:
        yield "Each recipe has one rate and batch at each size, so this may compare their tuning and not the recipes."
        return
    most = tuning.sort_values(["bracketed", "settings"]).iloc[-1]
    for own in tuning.itertuples():
        if own.bracketed < most.bracketed - 0.25 or (own.settings < 0.7 * most.settings and own.bracketed != 1):
            shares = np.nan_to_num([own.bracketed, most.bracketed])
            yield (
                f"{own.recipe} was tuned less than {most.recipe}, so it may be better than it looks: it has "
                f"{own.settings:.2g} settings at each size and length against {most.settings:.2g}, and its best rate "
                f"is bracketed at {shares[0]:.0%} of them against {shares[1]:.0%}. Add rates for it."
            )
