"""The report's sections on scaling. Each sets the recipes side by side, and is None where it has nothing to show."""

from collections.abc import Iterable, Mapping
from functools import partial

import numpy as np
import pandas as pd

from cs_scaling.io.units import format_count, format_flops, format_number
from cs_scaling.plots.budgets import (
    mark_extrapolation,
    plot_allocation,
    plot_expectation,
    plot_frontiers,
    plot_isoflop,
    plot_multipliers,
)
from cs_scaling.plots.laws import plot_backtest, plot_frontier, plot_residuals, without_wild_ranges
from cs_scaling.plots.runs import plot_loss_curves, plot_sensitivity
from cs_scaling.plots.section import Section
from cs_scaling.report.beyond_loss import benchmarks, mixtures
from cs_scaling.report.experts import experts
from cs_scaling.report.formatting import REAL_SHAPE, format_loss, format_range
from cs_scaling.report.inputs import Analysis, LawFit, StudyData, labelled
from cs_scaling.report.watch import on_track, stability, validation_curves


def expectation(data: StudyData, analysis: Analysis) -> Section | None:
    if not (recorded := data.recorded_forecast) or analysis.best_setting.empty:
        return None
    figure = plot_expectation(analysis.best_setting, recorded.loss, recorded.low, recorded.high)
    text = "The grid file records a forecast for this run. It held if the mean loss over seeds lies in its 90% range."
    return Section("The recorded forecast", [text], [(figure, "Each run's loss, beside the forecast.")])


def recipes(data: StudyData, analysis: Analysis) -> Section | None:
    figures, forecasts = [], analysis.forecasts
    if len(forecasts) > 1:
        frontiers = {name: without_wild_ranges(each.frontier, each.runs) for name, each in forecasts.items()}
        figure = plot_frontiers(frontiers, colours=analysis.colours)
        mark_extrapolation(figure.axes[0], max(each.runs["flops"].max() for each in forecasts.values()))
        figures.append((figure, "Each recipe's best loss for a budget, with its 90% range."))
    if analysis.baseline is not None:
        caption = f"Compute multipliers against {analysis.baseline}, with 90% intervals."
        figures.append((plot_multipliers(analysis.multipliers, analysis.baseline, colours=analysis.colours), caption))
    text = (
        "These runs follow several recipes, so each is fitted alone. A multiplier of 2 means that a recipe reaches the "
        "baseline's loss on half the FLOPs; `cs-scaling compare` takes any other baseline."
    )
    return Section("Recipes", [text], figures) if figures else None


def loss_curves(data: StudyData, analysis: Analysis) -> Section | None:
    curves = data.curves
    curves = curves[np.isfinite(curves["loss"]) & (curves["loss"] > 0)]
    if curves.empty:
        return None
    draw = partial(plot_loss_curves, smooth=data.is_sweep, ylabel="Training loss" if data.is_sweep else "Loss")
    captions = {"tokens": "Against tokens.", "flops": "Against compute."}
    along = [x for x in captions if (curves[x] > 0).any()] or ["step"]
    if "params" in curves and curves["params"].nunique() == 1:  # against compute, it would be the same picture
        along = along[:1]
    if len(analysis.recipes) < 2:
        figures = [(draw(curves, x), captions.get(x, "Against steps.")) for x in along]
    else:
        parts = {r.name: _curves_of(data, r.runs) for r in analysis.recipes}
        figures = [(draw(rows, along[0]), name) for name, rows in parts.items() if (rows["loss"] > 0).any()]
    text = "A line for each run, with a dot at its end."
    if data.is_sweep:
        text += " These are training losses, smoothed; the laws are fitted to the final validation loss."
    return Section("Loss curves", [text], figures)


def _curves_of(data: StudyData, runs: pd.DataFrame) -> pd.DataFrame:
    curves = data.curves
    return curves[curves["run_id"].isin(runs["run_id"]) if data.is_sweep else curves.index.isin(runs.index)]


def isoflops(data: StudyData, analysis: Analysis) -> Section | None:
    figures = []
    for recipe in analysis.recipes:
        if curves := recipe.isoflops:
            how = "Interpolated between each size's finished runs." if curves.interpolated else "Each dot is a run."
            figures.append((plot_isoflop(curves.points, curves.minima), recipe.label(how)))
    text = (
        "The loss of each size at equal compute, which assumes no law. A budget's best size has a star only where "
        "both a smaller and a larger model did worse."
    )
    return Section("IsoFLOP curves", [text], figures) if figures else None


def frontier(data: StudyData, analysis: Analysis) -> Section | None:
    figures = []
    for recipe in analysis.recipes:
        if forecast := recipe.forecast:
            figure = plot_frontier(recipe.best, forecast.frontier, forecast.predictions)
            mark_extrapolation(figure.axes[0], recipe.best["flops"].max())
            figures.append((figure, recipe.label(f"The forecast is {forecast.method}.")))
    text = (
        "Each dot is a finished run, at its best rate and batch size. The line is the best loss that a budget can "
        "buy. Its range comes from the backtest, and widens with the distance from the runs. Budgets past the "
        "largest run are shaded."
    )
    return Section("The frontier", [text, *_caveats(data, analysis)], figures) if figures else None


def _caveats(data: StudyData, analysis: Analysis) -> list[str]:
    """Why the laws' best run is not the one with which the page opens."""
    if analysis.mixture:
        return ["This is for the mixture that was trained at several sizes, and not for the best one."]
    if data.limits.get("inference_tokens"):
        return ["The lines are for training alone. The forecast runs also pay for serving the target's tokens."]
    return [REAL_SHAPE] if data.decision else []


def allocation(data: StudyData, analysis: Analysis) -> Section | None:
    figures, rows = [], []
    for recipe in analysis.recipes:
        if not (forecast := recipe.forecast) or not forecast.has_size_range:
            continue
        curves, largest = recipe.isoflops, recipe.best["flops"].max()
        figure = plot_allocation(forecast.frontier, curves.minima if curves else None, largest=largest)
        dots = " Dots are the IsoFLOP minima." if curves and len(curves.minima) else ""
        figures.append((figure, recipe.label(f"The bands are 90% ranges.{dots}")))
        for run in forecast.allocations.itertuples():
            found = {
                "FLOPs": format_flops(run.flops),
                "Parameters": format_count(run.params),
                "Best size, 90% range": format_range(run.params_low, run.params_high),
                "Cost at its ends": f"{run.params_low_cost:.1%} and {run.params_high_cost:.1%}",
                "Tokens": format_count(run.tokens),
                "Tokens per parameter": format_count(run.tokens / run.params),
                "Loss": format_loss(run.loss),
                "90% range": f"{format_loss(run.low)} to {format_loss(run.high)}",
            }
            rows.append((recipe.name, found))
    text = (
        "How to split a budget between size and tokens. `cs-scaling forecast --budget FLOPS` "
        "answers for any other budget, and `--write-grid` writes that run's config."
    )
    return Section("Allocation", [text, *_caveats(data, analysis)], figures, _table(rows)) if figures else None


def law(data: StudyData, analysis: Analysis) -> Section | None:
    paragraphs, figures, rows = [], [], []
    for recipe in analysis.recipes:
        if recipe.too_few_runs and not data.recorded_forecast:
            paragraphs.append(recipe.label(f"Too few runs: {recipe.too_few_runs}"))
        if not (fitted := recipe.law):
            continue
        paragraphs.append(recipe.label(_equation(fitted)))
        if len(analysis.recipes) == 1:
            figures.append((fitted.plot(), "The runs, and this law's best loss for each budget."))
        figure = plot_residuals(fitted.residuals)
        figures.append((figure, recipe.label("Residuals. A slope or a bend means that the law will drift.")))
        names = list(fitted.coefficients)
        rows.append((recipe.name, {"": "Value"} | {name: format_number(fitted.coefficients[name]) for name in names}))
        if fitted.intervals:
            ends = {name: " to ".join(map(format_number, fitted.intervals[name])) for name in names}
            rows.append((recipe.name, {"": "90% interval"} | ends))
    if figures:
        paragraphs.append(
            "The intervals are from a bootstrap, and assume that the law is exact. These coefficients are rounded; "
            "`cs-scaling fit --json` gives them in full."
        )
    return Section("The Chinchilla law", paragraphs, figures, _table(rows)) if paragraphs else None


def _equation(fitted: LawFit) -> str:
    c = {name: format_number(value) for name, value in fitted.coefficients.items()}
    return (
        f"`L = {c['E']} + {c['A']} / N^{c['alpha']} + {c['B']} / D^{c['beta']}` fits {len(fitted.residuals):,} runs "
        f"with a mean error of {fitted.mean_error:.2%}, where N is parameters and D is tokens."
    )


def sensitivity(data: StudyData, analysis: Analysis) -> Section | None:
    figures = []
    for recipe in analysis.recipes:
        for x, runs in recipe.sensitivity.items():
            caption = f"What a wrong {'rate' if x == 'lr' else 'batch size'} costs."
            figures.append((plot_sensitivity(runs, x), recipe.label(caption)))
    text = (
        "A line for each size and length, with a large dot at its best value. Where that dot is at the end of its "
        "line, a better value may lie further out."
    )
    return Section("Rate sensitivity", [text], figures) if figures else None


def backtest(data: StudyData, analysis: Analysis) -> Section | None:
    figures, rows = [], []
    for name, forecast in analysis.forecasts.items():
        if len(folds := forecast.folds):
            figures.append((plot_backtest(forecast.backtest), labelled(name, "The error on each hidden run.")))
            for fold in folds.itertuples():
                found = {"Fold": fold.fold, "Runs fitted": fold.fitted, "Runs hidden": fold.hidden}
                errors = {"Mean error": f"{fold.mean_error:.2%}", "Bias": f"{fold.bias:+z.2%}"}
                rows.append((name, found | {"Reach": f"{fold.reach:.3g}×"} | errors))
    text = (
        "Each fold hides the largest runs, fits the rest, and predicts those that it hid. These errors weigh the "
        "fits in the forecast, and set the width of its range."
    )
    return Section("Backtest", [text], figures, _table(rows)) if figures else None


SECTIONS = (
    on_track, expectation, mixtures, experts, recipes, loss_curves, validation_curves, stability, isoflops, frontier,
    allocation, benchmarks, law, sensitivity, backtest,
)  # fmt: skip


def _table(rows: Iterable[tuple[str, Mapping[str, object]]]) -> pd.DataFrame | None:
    table = pd.DataFrame([({"Recipe": name} if name else {}) | dict(row) for name, row in rows])
    return table if len(table) else None
