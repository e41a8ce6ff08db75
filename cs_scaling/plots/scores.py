"""The figure of a benchmark's score against a loss."""

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from cs_scaling.plots.style import PALETTE, axes, finished, plain


def plot_score(
    points: pd.DataFrame,
    curve: pd.DataFrame,
    predictions: pd.DataFrame,
    labels: tuple[str, str],
    *,
    ax: Axes | None = None,
) -> Figure:
    """`score` against `loss`, which `labels` name in the opposite order. Predictions have both ranges as well."""
    ax = axes(ax, *map(plain, labels))
    ax.plot(
        points["loss"], points["score"], "o", color=PALETTE[0], markersize=4 if len(points) < 100 else 2, label="Runs"
    )
    if len(curve):
        ax.plot(curve["loss"], curve["score"], color=PALETTE[2], label="Map")
    if len(run := predictions.dropna(subset="score")):
        across = [run["loss"] - run["low"], run["high"] - run["loss"]]
        up = [(run["score"] - run["score_low"]).clip(lower=0), (run["score_high"] - run["score"]).clip(lower=0)]
        ax.errorbar(run["loss"], run["score"], up, across, "*", markersize=11, color=PALETTE[1], label="Forecast")
    ax.invert_xaxis()
    return finished(ax, "upper left")
