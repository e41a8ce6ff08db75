"""Figures of laws, residuals and backtests."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, PercentFormatter

from cs_scaling.io.units import format_count
from cs_scaling.plots.scales import scaled_axes, shade_by
from cs_scaling.plots.style import PALETTE, finished

_ERROR = "Predicted / observed − 1"
_LEAST_ERROR = 0.001


def _points(ax: Axes, table: pd.DataFrame, x: str, y: str, colour: str = "params") -> ScalarMappable | None:
    """Scatter the rows, shaded by `colour` where it varies."""
    varies = colour != x and colour in table and table[colour].nunique() > 1 and (table[colour] > 0).all()
    shades = shade_by(ax, table[colour], colour) if varies else None
    colours = shades.to_rgba(table[colour].to_numpy(dtype=float)) if shades else PALETTE[0]
    ax.scatter(table[x], table[y], s=22 if len(table) < 200 else 8, c=colours, linewidths=0, zorder=3)
    return shades


def without_wild_ranges(frontier: pd.DataFrame, runs: pd.DataFrame) -> pd.DataFrame:
    """The frontier with no range at the small budgets where the fits disagree wildly, as it would dwarf the figure.

    There the best size is below every run's, or the range is wider than all the runs' losses together.
    """
    if not ({"params", "low", "high"} <= set(frontier.columns) and "params" in runs):
        return frontier
    too_wide = frontier["high"] / frontier["low"] > runs["loss"].max() / runs["loss"].min()
    wild = ((frontier["params"] < runs["params"].min()) | too_wide) & (frontier["flops"] < runs["flops"].max())
    return frontier.assign(low=frontier["low"].mask(wild), high=frontier["high"].mask(wild))


def plot_frontier(
    runs: pd.DataFrame, frontier: pd.DataFrame, predictions: pd.DataFrame | None = None, *, ax: Axes | None = None
) -> Figure:
    """Loss against compute.

    `runs` has flops, loss and params. `frontier` is the best loss at each budget: flops, loss, and low and high for a
    band. Below the largest run, that is left out where the best params are below every run's, or it is wider than the
    runs' losses. `predictions` has flops, loss, low and high; the furthest that has params_low and params_high is
    labelled with its best size.
    """
    ax = scaled_axes(ax, "flops", "loss")
    _points(ax, runs, "flops", "loss")
    ax.plot(frontier["flops"], frontier["loss"], color=PALETTE[1], label="Best loss for the budget")
    if "low" in frontier:
        band = without_wild_ranges(frontier, runs)
        ax.fill_between(band["flops"], band["low"], band["high"], color=PALETTE[1], alpha=0.18, lw=0, label="90% range")
    if predictions is not None and len(predictions):
        reach = predictions["loss"] - predictions["low"], predictions["high"] - predictions["loss"]
        ax.errorbar(predictions["flops"], predictions["loss"], reach, fmt="D", ms=4, color="black", label="Forecast")
        if "params_low" in predictions and len(sized := predictions.dropna(subset="params_low")):
            _label_size(ax, sized.loc[sized["flops"].idxmax()])
    return finished(ax, "upper right")


def _label_size(ax: Axes, run: pd.Series) -> None:
    best, low, high = map(format_count, run[["params", "params_low", "params_high"]])
    place = {"xytext": (-10, -4), "textcoords": "offset points", "ha": "right", "va": "center", "fontsize": "small"}
    ax.annotate(f"{best} parameters ({low} to {high})", (run["flops"], run["low"]), **place)  # type: ignore[arg-type]


def plot_curve(
    points: pd.DataFrame,
    lines: pd.DataFrame,
    x: str,
    y: str,
    *,
    colour: str = "params",
    log: tuple[bool, bool] = (True, True),
    ax: Axes | None = None,
) -> Figure:
    """Points, and fitted lines through them: one line for each value of `lines["line"]`, or a single one."""
    ax = scaled_axes(ax, x, y, log=log)
    shades = _points(ax, points, x, y, colour)
    for _, line in lines.groupby(lines["line"] if "line" in lines else np.zeros(len(lines))):
        shade = shades.to_rgba(line[colour].iloc[0]) if shades and colour in line else PALETTE[1]
        ax.plot(line[x], line[y], color=shade, linewidth=1.2, zorder=4)
    return finished(ax)


def plot_residuals(residuals: pd.DataFrame, x: str = "flops", *, ax: Axes | None = None) -> Figure:
    """The relative `error` of each fitted run against `x`, as in `Law.residuals`."""
    ax = scaled_axes(ax, x, _ERROR, log=(True, False))
    _points(ax, residuals, x, "error", "tokens" if x == "params" else "params")
    _mark_errors(ax)
    return finished(ax)


def plot_backtest(backtest: pd.DataFrame, *, ax: Axes | None = None) -> Figure:
    """The `error` on hidden runs against their `reach`, for each `fold`, as in `Forecast.backtest`."""
    ax = scaled_axes(ax, "Hidden run's compute / largest fitted run's", _ERROR, log=(True, False))
    for (fold, runs), colour in zip(backtest.groupby("fold"), PALETTE, strict=False):
        ax.scatter(runs["reach"], runs["error"], s=18, color=colour, alpha=0.8, linewidths=0, label=f"Fold {fold}")
    if backtest.empty:
        ax.set_xlim(1, 10)
        ax.text(0.5, 0.6, "Too few runs for a backtest", transform=ax.transAxes, ha="center")
    ax.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}×"))
    _mark_errors(ax)
    return finished(ax)


def _mark_errors(ax: Axes) -> None:
    """Percents around a line at 0, over enough of a range that rounding does not look like a pattern."""
    ax.axhline(0, color=PALETTE[-1], linewidth=0.8)
    low, high = ax.get_ylim()
    ax.set_ylim(min(low, -_LEAST_ERROR), max(high, _LEAST_ERROR))
    ax.yaxis.set_major_formatter(PercentFormatter(1))
