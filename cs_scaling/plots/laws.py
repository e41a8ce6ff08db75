"""Figures of laws, residuals and backtests. Each takes plain tables, and draws on `ax` or on a new figure."""

from typing import cast

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter, PercentFormatter

from cs_scaling.plots.style import PALETTE, axes, plain
from cs_scaling.units import format_count

_LABELS = {"flops": "Training FLOPs", "params": "Parameters", "tokens": "Tokens", "loss": "Loss", "lr": "Learning rate"}


def _axes(ax: Axes | None, x: str, y: str, *, logx: bool = True, logy: bool = False) -> Axes:
    return axes(ax, plain(_LABELS.get(x, x)), plain(_LABELS.get(y, y)), logx=logx, logy=logy)


def _done(ax: Axes) -> Figure:
    if ax.get_legend_handles_labels()[0]:
        ax.legend(frameon=False)
    if ax.get_yscale() == "log" and ax.get_ylim()[1] < 20 * ax.get_ylim()[0]:
        ax.yaxis.set_major_locator(LogLocator(subs="all"))
        ax.yaxis.set_major_formatter(FuncFormatter(lambda value, _: format_count(value)))
        ax.yaxis.set_minor_formatter(NullFormatter())
    return cast(Figure, ax.get_figure(root=True))


def _points(ax: Axes, table: pd.DataFrame, x: str, y: str, colour: str = "params") -> ScalarMappable | None:
    """Scatter the rows, shaded by `colour` where it varies."""
    size = 22 if len(table) < 200 else 8
    if colour == x or colour not in table or table[colour].nunique() < 2:
        ax.scatter(table[x], table[y], s=size, color=PALETTE[0], linewidths=0, zorder=3)
        return None
    dots = ax.scatter(table[x], table[y], s=size, c=table[colour], norm=LogNorm(), linewidths=0, zorder=3)
    bar = ax.figure.colorbar(dots, ax=ax, label=plain(_LABELS.get(colour, colour)), pad=0.02)
    if colour != "flops":
        bar.set_ticks(ticks := np.geomspace(table[colour].min(), table[colour].max(), 4).tolist())
        bar.set_ticklabels([format_count(tick) for tick in ticks])
        bar.minorticks_off()
    return dots


def plot_frontier(
    runs: pd.DataFrame, frontier: pd.DataFrame, predictions: pd.DataFrame | None = None, ax: Axes | None = None
) -> Figure:
    """Loss against compute.

    `runs` has flops, loss and params. `frontier` is the best loss at each budget: flops, loss, and low and high for a
    band. `predictions` has flops, loss, low and high.
    """
    ax = _axes(ax, "flops", "loss", logy=True)
    _points(ax, runs, "flops", "loss")
    ax.plot(frontier["flops"], frontier["loss"], color=PALETTE[1], label="Best loss for the budget")
    if "low" in frontier:
        band = frontier["flops"], frontier["low"], frontier["high"]
        ax.fill_between(*band, color=PALETTE[1], alpha=0.18, linewidth=0, label="90% range")
    if predictions is not None and len(predictions):
        reach = predictions["loss"] - predictions["low"], predictions["high"] - predictions["loss"]
        ax.errorbar(predictions["flops"], predictions["loss"], reach, fmt="D", ms=4, color="black", label="Forecast")
    return _done(ax)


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
    ax = _axes(ax, x, y, logx=log[0], logy=log[1])
    dots = _points(ax, points, x, y, colour)
    for _, line in lines.groupby(lines["line"] if "line" in lines else np.zeros(len(lines))):
        shade = dots.to_rgba(line[colour].iloc[0]) if dots and colour in line else PALETTE[1]
        ax.plot(line[x], line[y], color=shade, linewidth=1.2, zorder=4)
    return _done(ax)


def plot_residuals(residuals: pd.DataFrame, x: str = "flops", ax: Axes | None = None) -> Figure:
    """The relative `error` of each fitted run against `x`, as in `Law.residuals`."""
    ax = _axes(ax, x, "Predicted / observed − 1")
    ax.axhline(0, color=PALETTE[-1], linewidth=0.8)
    _points(ax, residuals, x, "error", "tokens" if x == "params" else "params")
    ax.yaxis.set_major_formatter(PercentFormatter(1))
    return _done(ax)


def plot_backtest(backtest: pd.DataFrame, ax: Axes | None = None) -> Figure:
    """The `error` on hidden runs against their `reach`, for each `fold`, as in `Forecast.backtest`."""
    ax = _axes(ax, "Hidden run's compute / largest fitted run's", "Predicted / observed − 1")
    ax.axhline(0, color=PALETTE[-1], linewidth=0.8)
    for (fold, runs), colour in zip(backtest.groupby("fold"), PALETTE, strict=False):
        ax.scatter(runs["reach"], runs["error"], s=18, color=colour, alpha=0.8, linewidths=0, label=f"Fold {fold}")
    if backtest.empty:
        ax.set_xlim(1, 10)
        ax.text(0.5, 0.6, "Too few runs for a backtest", transform=ax.transAxes, ha="center")
    ax.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    ax.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}×"))
    ax.xaxis.set_minor_formatter(NullFormatter())
    ax.yaxis.set_major_formatter(PercentFormatter(1))
    return _done(ax)
