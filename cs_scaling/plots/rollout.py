"""Figures of simulated rollouts."""

from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, NullLocator, PercentFormatter

from cs_scaling.plots.scales import scaled_axes
from cs_scaling.plots.style import PALETTE, axes, figure_of, finished, plain

_LABELS = {
    "max_staleness": "Staleness allowed (versions)",
    "n_lanes": "Lanes",
    "throughput": "Responses trained per unit of time",
    "length_bias": "Change in mean length",
}
_TRAINER_ROW = -2


def plot_timeline(
    trace: pd.DataFrame, steps: pd.DataFrame | Mapping[str, list[float]], *, ax: Axes | None = None
) -> Figure:
    """A bar for each response on its lane, coloured by its fate, under a bar for each training step."""
    ax = axes(ax, "Time", "Lane")
    groups = {
        "training step": (pd.DataFrame(steps).assign(lane=_TRAINER_ROW), PALETTE[6]),
        "lag 0": (trace[trace["lag"] == 0], PALETTE[0]),
        "lag 1": (trace[trace["lag"] == 1], PALETTE[5]),
        "lag 2 or more": (trace[trace["lag"] > 1], PALETTE[4]),
        "dropped": (trace[trace["dropped"]], PALETTE[1]),
        "not yet used": (trace[trace["lag"].isna() & ~trace["dropped"]], "#cccccc"),
    }
    for label, (bars, colour) in groups.items():
        if len(bars):
            x = bars[["start", "end", "end", "start"]].to_numpy(float)
            y = bars[["lane"]].to_numpy(float) + np.array([-0.4, -0.4, 0.4, 0.4])
            corners = list(np.dstack([x, y]))
            ax.add_collection(PolyCollection(corners, facecolor=colour, edgecolor="white", linewidth=0.5, label=label))
    n_lanes = int(trace["lane"].max()) + 1
    lanes = range(0, n_lanes, max(1, n_lanes // 8))
    ax.set_yticks([_TRAINER_ROW, *lanes], ["trainer", *map(str, lanes)])
    ax.set(xlim=(0, max(steps["end"])), ylim=(n_lanes, _TRAINER_ROW - 1))
    ax.grid(False)
    ax.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=3, frameon=False, fontsize="small")
    return figure_of(ax)


def plot_metric(settings: pd.DataFrame, x: str, y: str, *, ax: Axes | None = None) -> Figure:
    """`y` against `x`, with a line for each value of the column `line`."""
    ax = axes(ax, _LABELS.get(x, x), _LABELS.get(y, y), logx=x == "n_lanes")
    for number, (name, points) in enumerate(settings.groupby("line", sort=False)):
        means = points.groupby(x)[y].mean()
        ax.plot(means.index, means.to_numpy(), marker="os^vD<>"[number % 7], markersize=4, label=plain(name))
    if x == "n_lanes":
        ticks = sorted(settings[x].unique())
        ax.set_xticks(ticks, [f"{tick:,}" for tick in ticks])
        ax.xaxis.set_minor_locator(NullLocator())
    else:
        ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    if y == "length_bias":
        ax.yaxis.set_major_formatter(PercentFormatter(1))
    else:
        ax.set_ylim(bottom=0)
    if settings["line"].nunique() > 1:
        ax.legend(frameon=False, fontsize="small")
    return figure_of(ax)


def plot_lengths(
    edges: Sequence[float], trained: Sequence[int], dropped: Sequence[int], *, ax: Axes | None = None
) -> Figure:
    """A histogram of lengths, with the dropped responses stacked on the trained."""
    ax = scaled_axes(ax, "Length of a response (time)", "Responses", log=(True, False))
    ax.stairs(trained, edges, fill=True, color=PALETTE[0], label="trained on")
    ax.stairs(np.add(trained, dropped), edges, baseline=trained, fill=True, color=PALETTE[1], label="dropped")
    return finished(ax)
