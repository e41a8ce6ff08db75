"""Figures of how to spend a budget, and of what one recipe saves against another."""

from collections.abc import Mapping

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, MaxNLocator

from cs_scaling.plots.scales import LABELS, scaled_axes, shade_by
from cs_scaling.plots.style import PALETTE, axes, colours_of, figure_of, finished, plain

_ONE_BUDGET = 1.021
"""Whole steps miss a budget by up to 1% on either side."""


def plot_isoflop(points: pd.DataFrame, minima: pd.DataFrame | None = None, *, ax: Axes | None = None) -> Figure:
    """`loss` against `params`, with a line for each budget: the rows whose `flops` are within 2% of a neighbour's.

    `minima` has the same columns, and is starred.
    """
    ax = scaled_axes(ax, "params", "loss")
    points = points.sort_values("flops", ignore_index=True)
    budgets = points["flops"].groupby((points["flops"] > _ONE_BUDGET * points["flops"].shift()).cumsum())
    points["flops"] = budgets.transform("median")
    shades = shade_by(ax, points["flops"], "flops")
    for flops, budget in points.groupby("flops"):
        colour, line = shades.to_rgba(flops), budget.groupby("params")["loss"].mean()
        ax.plot(line.index, line, color=colour, linewidth=1.2)
        ax.plot(budget["params"], budget["loss"], "o", color=colour, markersize=4.5 if len(points) < 100 else 3)
    if minima is not None and len(minima):
        star = {"marker": "*", "markersize": 12, "markeredgecolor": "white", "markeredgewidth": 0.6, "linestyle": ":"}
        ax.plot(minima["params"], minima["loss"], color=PALETTE[1], label="Best size", **star)  # type: ignore[arg-type]
    return finished(ax)


def plot_allocation(
    best: pd.DataFrame, minima: pd.DataFrame | None = None, *, largest: float | None = None, ax: Axes | None = None
) -> Figure:
    """The best `params` and `tokens` against `flops`, as in `Forecast.frontier`.

    `params_low` to `params_high`, and the same for tokens, are drawn as bands where `best` has them. `minima` are
    measured optima, drawn as dots. Budgets past `largest`, the largest run's, are marked as extrapolation.
    """
    ax = scaled_axes(ax, "flops", "params", ylabel="Parameters or tokens")
    for name, colour in (("tokens", PALETTE[2]), ("params", PALETTE[0])):
        slope = np.polyfit(np.log(best["flops"]), np.log(best[name]), 1)[0]
        ax.plot(best["flops"], best[name], color=colour, label=f"{LABELS[name]}, growing as compute^{slope:.2f}")
        if f"{name}_low" in best:
            ax.fill_between(best["flops"], best[f"{name}_low"], best[f"{name}_high"], color=colour, alpha=0.15, lw=0)
        if minima is not None:
            ax.plot(minima["flops"], minima[name], "o", color=colour, markersize=5, markeredgecolor="white")
    ax.set_xlim(best["flops"].min(), best["flops"].max())
    if largest is not None:
        mark_extrapolation(ax, largest)
    return finished(ax, "upper left")


def plot_frontiers(
    frontiers: Mapping[str, pd.DataFrame], *, colours: Mapping[str, str] | None = None, ax: Axes | None = None
) -> Figure:
    """Several recipes' best `loss` against `flops`, by name, each with the band `low` to `high` if it has one."""
    ax = scaled_axes(ax, "flops", "loss", ylabel="Best loss for the budget")
    colours = colours or colours_of(frontiers)
    for name, frontier in frontiers.items():
        colour = colours[name]
        ax.plot(frontier["flops"], frontier["loss"], color=colour, label=plain(name))
        if "low" in frontier:
            ax.fill_between(frontier["flops"], frontier["low"], frontier["high"], color=colour, alpha=0.15, lw=0)
    return finished(ax, "upper right")


def plot_expectation(runs: pd.DataFrame, loss: float, low: float, high: float, *, ax: Axes | None = None) -> Figure:
    """Each run's `loss` beside a forecast of it and the forecast's range."""
    ax = axes(ax, "Run", "Loss")
    ax.axhspan(low, high, color=PALETTE[1], alpha=0.15, linewidth=0, label="90% range")
    ax.axhline(loss, color=PALETTE[1], label="Forecast")
    ax.plot(np.arange(1, len(runs) + 1), runs["loss"], "o", color=PALETTE[0], label="Measured")
    ax.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    ax.set_xlim(0.5, len(runs) + 0.5)
    ax.use_sticky_edges = False
    ax.margins(y=0.35)
    return finished(ax, "upper right")


def mark_extrapolation(ax: Axes, largest: float) -> None:
    """Shade the budgets past the largest that was trained."""
    left, right = ax.get_xlim()
    if largest < right:
        ax.axvspan(largest, right, color="black", alpha=0.04, linewidth=0, zorder=0, label="Beyond the largest run")
        ax.set_xlim(left, right)


def plot_multipliers(
    multipliers: pd.DataFrame, baseline: str, *, colours: Mapping[str, str] | None = None, ax: Axes | None = None
) -> Figure:
    """Each recipe's compute multiplier against compute. The table has recipe, flops, multiplier, low and high."""
    ax = scaled_axes(ax, "flops", "multiplier", ylabel="Compute multiplier")
    ax.set_xlabel(f"Training FLOPs of {plain(baseline)}")
    colours = colours or colours_of([baseline, *map(str, multipliers["recipe"])])
    ax.axhline(1, color=colours[baseline], linewidth=1, linestyle="--", label=plain(baseline))
    for recipe, rows in multipliers.groupby("recipe", sort=False):
        colour = colours[str(recipe)]
        ax.plot(rows["flops"], rows["multiplier"], marker="o", color=colour, label=plain(recipe))
        ax.fill_between(rows["flops"], rows["low"], rows["high"], color=colour, alpha=0.15, linewidth=0)
    ax.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:.3g}×"))
    ax.legend(frameon=False, ncols=4, loc="lower left", bbox_to_anchor=(0, 1))
    return figure_of(ax)
